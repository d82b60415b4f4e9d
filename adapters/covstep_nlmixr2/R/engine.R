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
    chain("+", Map(function(n, k) bquote(.(input(n)) * (.(occasion) == .(k))), numbers, seq_along(numbers) + 0))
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
  at <- vapply(ui$predDf$line, function(line) Position(function(x) identical(x, ui$lstExpr[[line]]), model$code), 0)
  for_variance <- if (shape$without_etas) without_etas(model) else list(lines = NULL, value = identity)
  values <- lapply(seq_along(ends), function(number) {
    row <- ui$predDf[number, ]
    prediction <- if (row$linCmt) quote(linCmt()) else as.name(row$var)
    roles <- lapply(Filter(function(name) !name %in% model$thetas, ends[[number]]$roles), str2lang)
    if (shape$without_etas && !is.null(ends[[number]]$roles$prop)) roles$typical <- prediction
    c(list(f = prediction, endpoint = number), lapply(roles, for_variance$value))
  })
  output <- function(name, value) assigning(paste0("covstep.", name), value)
  code <- lapply(seq_along(model$code), function(index) {
    if (!index %in% at) return(lapply(c(model$code[[index]], for_variance$lines[[index]]), unprinted))
    number <- match(index, at)
    lines <- unname(Map(output, names(values[[number]]), values[[number]]))
    if (length(ends) == 1) return(lines)
    list(call("if", call("==", quote(CMT), ui$predDf$cmt[number]), as.call(c(quote(`{`), lines))))
  })
  outputs <- unique(unlist(lapply(values, names)))
  lines <- c(lapply(outputs, output, 0), do.call(c, code), ui$cmtLines, ui$dvidLine)
  text <- unlist(lapply(lines, deparse, width.cutoff = 500, control = NULL))
  list(model = rxode2::rxode2(paste(text, collapse = "\n")), outputs = outputs)
}

unprinted <- function(line) rewrite(line, is_assignment, function(x) call("~", x[[2]], x[[3]]))

# Before version 7, FOCE works out the residual variance from the subject's own compartments, but
# with every eta at 0 in the lines that lead from them to the prediction. These are those lines.
without_etas <- function(model) {
  names <- unique(assigned_names(model$code))
  random <- paste0("covstepIn", length(model$thetas) + seq_len(model$random))
  twins <- setNames(c(lapply(paste0("covstep0.", seq_along(names)), as.name), rep(0, model$random)), c(names, random))
  value <- function(x) replace_symbols(x, twins)
  is_plain <- function(x) length(assignments(list(x))) == length(calls_to(x, c("<-", "=", "~")))
  lines <- lapply(model$code, function(x) if (length(assignments(list(x))) && is_plain(x)) value(x))
  list(lines = lines, value = value)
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

# logitNorm() and probitNorm() take no variable for their sd, but propF() of 1 is the same error.
with_free_sd <- function(line) {
  rewrite(line, function(x) is_call_to(x, c("logitNorm", "probitNorm")) && is.name(x[[2]]), function(x) {
    call("+", replace(x, 2, NA), call("propF", x[[2]], quote(covstepOne)))
  })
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
  code <- lapply(model$code, with_free_sd)
  one <- if ("covstepOne" %in% all_symbols(code)) quote(covstepOne <- 1)
  ini <- c(quote(covstepZero <- 0), lapply(seq_len(model$random), function(k) call("~", unit(k), 1)))
  block <- function(name, lines) call(name, as.call(c(quote(`{`), lines)))
  definition <- call("function", NULL, call("{", block("ini", ini), block("model", c(random, one, code))))
  suppressWarnings(as_ui(eval(definition, globalenv())))
}

# nlmixr2's objective for each subject at the given etas, and what it really used.
score <- function(key, shape, linked, est, settings, data, etas, with_records) {
  ui <- remember(paste("scorer", key), function() scoring_model(shape, linked))
  control <- make_control(est, settings, calcTables = FALSE, etaMat = etas, resetEtaP = 0,
                          maxInnerIterations = 0L)
  fit <- nlmixr2est::nlmixr2(ui, as_frame(data), est, control)
  control <- fit$foceiControl
  by_subject <- fit$etaObf
  # A subject that it cannot evaluate gets NA while etas are sought, but 0 when they are given.
  by_subject$OBJI[by_subject$OBJI == 0] <- NA
  list(
    ofv = cbind(by_subject$OBJI),
    loglik = as.numeric(stats::logLik(fit)),
    etas = data.matrix(by_subject[paste0("covstepZ", seq_len(ncol(etas)))]) + 0,
    hessians = cbind(unlist(fit$phiH, use.names = FALSE)),
    records = if (with_records) used_records(fit$dataSav),
    method = list(est = fit$est, interaction = as.numeric(control$interaction), nAGQ = as.numeric(control$nAGQ)),
    settings = deparse1(c(control[c(LIKELIHOOD_SETTINGS, "adjLik", "fo")],
                          unclass(control$rxControl)[c(SOLVER_SETTINGS, TOLERANCES)]))
  )
}

used_records <- function(events) {
  columns <- intersect(c("nlmixrRowNums", "TIME", "DV", "CMT", "CENS", "LIMIT"), names(events))
  data.matrix(events[events$EVID == 0, columns]) + 0
}
