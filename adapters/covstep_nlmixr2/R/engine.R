# The user's model with every parameter as an input, in two guises: one that rxode2 solves, and one
# that nlmixr2 scores. Neither depends on the candidates' coefficients, so each compiles once.
#
# The inputs are the thetas, a subject's random effects (one for each occasion) and the slots.

input <- function(number) as.name(paste0("covstepIn", number))

assigning <- function(name, value) call("<-", as.name(name), value)

# `shape` holds the source, the slots, and for each eta its number of copies.
with_inputs <- function(shape) {
  model <- promote(parsed(shape$source), slot_parameters(shape$slots))
  thetas <- model$ini[!is.na(model$ini$ntheta), ]
  copies <- unlist(shape$copies)
  last <- nrow(thetas) + cumsum(copies)
  model <- with_slots(model, shape$slots, lapply(max(last) + seq_along(shape$slots), input))
  # An error given as a number has a row in the ini block, but no name in the code.
  named <- which(is.na(thetas$err) | thetas$name %in% all_symbols(model$code))
  by_occasion <- function(eta) {
    numbers <- seq(to = last[[eta]], length.out = copies[[eta]])
    if (length(numbers) == 1) return(input(numbers))
    occasion <- as.name(paste0("covstepOccasion", match(eta, names(copies))))
    chain("+", Map(function(n, k) bquote(.(input(n)) * (.(occasion) == .(k))), numbers, seq_along(numbers)))
  }
  zero <- setdiff(eta_rows(model$ini)$name, names(copies))
  head <- c(Map(assigning, thetas$name[named], lapply(named, input)),
            Map(assigning, names(copies), lapply(names(copies), by_occasion)),
            lapply(zero, assigning, 0))
  list(code = c(unname(head), model$code), thetas = thetas$name, random = sum(copies))
}

# Each endpoint's line gives way to its prediction, and to any variable of its residual model.
solver_model <- function(shape) {
  ui <- parsed(shape$source)
  model <- with_inputs(shape)
  ends <- endpoints(shape$source, shape$slots)
  roles <- lapply(ends, function(end) Filter(function(name) !name %in% model$thetas, end$roles))
  outputs <- c("f", "endpoint", unique(unlist(lapply(roles, names))))
  output <- function(name, value) assigning(paste0("covstep.", name), value)
  code <- lapply(model$code, rewrite, is_assignment, function(x) call("~", x[[2]], x[[3]]))
  for (number in seq_along(ends)) {
    row <- ui$predDf[number, ]
    prediction <- if (row$linCmt) quote(linCmt()) else as.name(row$var)
    lines <- c(output("f", prediction), output("endpoint", number),
               Map(output, names(roles[[number]]), lapply(roles[[number]], str2lang)))
    block <- as.call(c(quote(`{`), unname(lines)))
    at <- which(vapply(model$code, identical, NA, ui$lstExpr[[row$line]]))
    code[[at]] <- if (length(ends) > 1) call("if", call("==", quote(CMT), row$cmt + 0), block) else block
  }
  flat <- do.call(c, lapply(code, function(x) if (is_call_to(x, "{")) as.list(x)[-1] else list(x)))
  lines <- c(lapply(outputs, output, 0), flat, ui$cmtLines, ui$dvidLine)
  text <- unlist(lapply(lines, deparse, width.cutoff = 500, control = NULL))
  list(model = rxode2::rxode2(paste(text, collapse = "\n")), outputs = outputs)
}

compile_solver <- function(key, shape) {
  compiled <- remember(paste("solver", key), function() solver_model(shape))
  list(states = as.list(rxode2::rxModelVars(compiled$model)$state))
}

# `inputs` has a row for each subject of `data`, for each set in turn.
solve_sets <- function(key, shape, settings, data, inputs) {
  compiled <- remember(paste("solver", key), function() solver_model(shape))
  frame <- as_frame(data)
  colnames(inputs) <- paste0("covstepIn", seq_len(ncol(inputs)))
  # Tighter than nlmixr2's own, since second differences are taken.
  control <- solver_settings(settings)
  tight <- c(atol = 1e-9, rtol = 1e-7, ssAtol = 1e-9, ssRtol = 1e-7)
  control[names(tight)] <- pmin(tight, unlist(control[names(tight)]))
  arguments <- list(compiled$model, inputs[, !colnames(inputs) %in% names(frame), drop = FALSE], frame,
                    addDosing = FALSE, returnType = "data.frame", cores = 1L)
  solved <- unclass(do.call(rxode2::rxSolve, c(arguments, control)))
  observed <- if (is.null(solved$evid)) TRUE else solved$evid == 0
  sapply(compiled$outputs, function(name) cbind(solved[[paste0("covstep.", name)]][observed]), simplify = FALSE)
}

# The etas are standard normal, and the root of omega is data. So are the thetas. One call can
# therefore score many models, as blocks of subjects. `linked` is the pattern of that root.
scoring_model <- function(shape, linked) {
  model <- with_inputs(shape)
  unit <- function(k) as.name(paste0("covstepZ", k))
  random <- lapply(seq_len(model$random), function(i) {
    parts <- lapply(which(linked[i, ] != 0), function(k) call("*", as.name(paste0("covstepRoot", i, "x", k)), unit(k)))
    call("<-", input(length(model$thetas) + i), chain("+", c(if (i == 1) quote(covstepZero), parts)))
  })
  ini <- c(quote(covstepZero <- 0), lapply(seq_len(model$random), function(k) call("~", unit(k), 1)))
  block <- function(name, lines) call(name, as.call(c(quote(`{`), lines)))
  definition <- call("function", NULL, call("{", block("ini", ini), block("model", c(random, model$code))))
  suppressWarnings(as_ui(eval(definition, globalenv())))
}

# nlmixr2's objective for each subject at the given etas, and what it really used.
score <- function(key, shape, linked, est, settings, data, etas) {
  ui <- remember(paste("scorer", key), function() scoring_model(shape, linked))
  control <- make_control(est, settings, calcTables = FALSE, etaMat = etas, resetEtaP = 0,
                          maxInnerIterations = 0L)
  fit <- nlmixr2est::nlmixr2(ui, as_frame(data), est, control)
  used <- fit$dataSav
  used <- used[used$EVID == 0, intersect(c("nlmixrRowNums", "TIME", "DV", "CMT", "CENS", "LIMIT"), names(used))]
  control <- fit$foceiControl
  by_subject <- fit$etaObf
  list(
    ofv = cbind(by_subject$OBJI),
    loglik = as.numeric(stats::logLik(fit)),
    etas = data.matrix(by_subject[paste0("covstepZ", seq_len(ncol(etas)))]) + 0,
    hessians = cbind(unlist(fit$phiH, use.names = FALSE)),
    records = data.matrix(used) + 0,
    method = list(est = fit$est, interaction = as.numeric(control$interaction), nAGQ = as.numeric(control$nAGQ)),
    settings = deparse1(c(control[c(LIKELIHOOD_SETTINGS, "adjLik", "fo")],
                          unclass(control$rxControl)[c(SOLVER_SETTINGS, TOLERANCES)]))
  )
}
