# nlmixr2's own objective, subject by subject, as a function without memory.
#
# nlmixr2() prepares a model, its data and its controls, and hands them to foceiFitCpp_(). We keep
# that hand-over, and repeat it with other thetas, omega and slot columns and no outer iterations.

loaded <- new.env()

make_control <- function(est, settings, ...) {
  settings$sigdig <- max(4, settings$sigdig)
  if (length(settings$rxControl)) {
    solver <- modifyList(list(sigdig = settings$sigdig, maxsteps = 500000L), settings$rxControl)
    if (any(TOLERANCES %in% names(solver))) solver$sigdig <- NULL
    settings$rxControl <- do.call(rxode2::rxControl, solver)
  }
  # Set in full: their defaults bound omega, reset thetas or retry at random, and change by version.
  ours <- list(
    maxOuterIterations = 0L, print = 0L, literalFix = FALSE, literalFixRes = FALSE, nRetries = 0L,
    resetThetaP = 0, resetThetaFinalP = 0, diagOmegaBoundUpper = 1, diagOmegaBoundLower = 1,
    sdLowerFact = 0, adjLik = TRUE, iovXform = "sd", diagXform = "sqrt", mceta = -1L, compress = FALSE
  )
  make <- getExportedValue("nlmixr2est", paste0(est, "Control"))
  do.call(make, modifyList(settings, c(ours, list(...))))
}

check_settings <- function(est, settings) {
  make_control(est, settings)
  NULL
}

as_frame <- function(data) {
  list2DF(lapply(data, function(column) if (is.list(column)) unlist(column) else column))
}

hand_over <- function(run) {
  signal <- quote(signalCondition(structure(
    class = c("hand_over", "condition"), list(input = as.list(e, all.names = TRUE))
  )))
  where <- asNamespace("nlmixr2est")
  trace("foceiFitCpp_", tracer = signal, where = where, print = FALSE)
  on.exit(untrace("foceiFitCpp_", where = where))
  tryCatch({ run(); stop("nlmixr2 never called foceiFitCpp_") }, hand_over = function(x) x$input)
}

# Compile the model with its slots, and say what there is to estimate.
load_objective <- function(source, slots, data, est, settings) {
  model <- with_slots(from_source(source), slots)
  ui <- as_ui(rebuild(from_source(source), model)$fun)
  frame <- as_frame(data)
  # Row numbers in the slots show how nlmixr2 carries a covariate to each event that it makes.
  for (slot in slots) frame[[slot$column]] <- as.numeric(seq_len(nrow(frame)))
  control <- make_control(est, settings, covMethod = "", calcTables = FALSE, resetEtaP = 0,
                          scaleType = "norm", normType = "constant")
  input <- hand_over(function() nlmixr2est::nlmixr2(ui, frame, est, control))
  input$lower[] <- -Inf
  input$upper[] <- Inf
  loaded$input <- input
  loaded$est <- est
  loaded$columns <- vapply(slots, `[[`, "", "column")
  loaded$rows <- lapply(loaded$columns, function(column) input$dataSav[[column]])

  ini <- model$ini
  row <- match(input$thetaNames, ini$name)
  occasion <- !is.na(ini$neta1[row])
  spread <- occasion | (ini$err[row] %in% SPREADS)
  shifts <- calls_to(model$code, c("exp", LINKS))
  shifts <- Filter(is.name, do.call(c, lapply(shifts, function(x) summands_of(inline(x[[2]], definitions(model$code, TRUE))))))
  eta_row <- match(input$etaNames, ini$name)
  thetas <- data.frame(
    name = input$thetaNames, start = unname(input$thetaIni), fixed = ini$fix[row],
    lower = ifelse(occasion, 0, ini$lower[row]), upper = ifelse(occasion, Inf, ini$upper[row]),
    kind = ifelse(spread, "sd", ifelse(input$thetaNames %in% all_symbols(shifts), "shift", "other"))
  )
  list(
    thetas = lapply(seq_len(nrow(thetas)), function(i) as.list(thetas[i, ])),
    etas = as.list(input$etaNames),
    etas_fixed = as.list(is.na(eta_row) | ini$fix[eta_row]),
    omega = initial_omega(ini, input$etaNames),
    finds_etas = est != "foce" || all(ui$predDf$errType == "add"),
    subjects = as.list(as.integer(if (length(input$idLvl)) input$idLvl else unique(input$dataSav$ID)))
  )
}

SPREADS <- c("add", "prop", "propT", "propF", "pow", "powT", "powF", "lnorm", "logitNorm", "probitNorm")

# nlmixr2 writes each occasion's random effect as an sd (a theta) times an eta of variance 1.
initial_omega <- function(ini, etas) {
  omega <- diag(length(etas))
  for (entry in omega_entries(ini, etas)) {
    omega[entry$i, entry$j] <- omega[entry$j, entry$i] <- ini$est[entry$row]
  }
  omega
}

omega_entries <- function(ini, etas) {
  rows <- which(!is.na(ini$neta1) & !occasion_rows(ini))
  diagonal <- rows[ini$neta1[rows] == ini$neta2[rows]]
  place <- function(number) match(ini$name[diagonal][match(number, ini$neta1[diagonal])], etas)
  entries <- lapply(rows, function(r) list(row = r, i = place(ini$neta1[r]), j = place(ini$neta2[r])))
  Filter(function(entry) !anyNA(entry), entries)
}

# The parameters of rxSymInvCholCreate(omega), which takes as long as an evaluation to make them.
omega_parameters <- function(omega) {
  root <- chol(chol2inv(chol(omega)))
  diag(root) <- sqrt(diag(root))
  root[upper.tri(root, diag = TRUE) & omega != 0]
}

# One row a subject: its OFV, its etas, and the Hessian in them. Without `optimise` the etas stay.
evaluate <- function(thetas, omega, offsets, etas, optimise) {
  e <- list2env(loaded$input, parent = emptyenv())
  e$thetaIni[] <- thetas
  e$rxInv$theta <- omega_parameters(omega)
  e$etaMat <- e$control$etaMat <- etas
  if (!optimise) e$control$maxInnerIterations <- 0L
  for (name in names(offsets)) e$dataSav[[loaded$columns[[name]]]] <- offsets[[name]][loaded$rows[[name]]]
  nlmixr2est::foceiFitCpp_(e)
  # rxode2 keeps every frame that has read a fit, and searches them all at the next read.
  rxode2::.udfEnvReset()
  if (any(abs(e$omega - omega) > 1e-6 * sqrt(diag(omega) %o% diag(omega)))) stop("it used another omega")
  refuse_tiny_variances(e$llikObs, e$dataSav$DV)
  loaded$last <- e
  found <- unclass(e$etaObf)
  cbind(found$OBJI, do.call(cbind, found[1 + seq_len(ncol(etas))]),
        matrix(unlist(e$phiH, use.names = FALSE), nrow(etas), byrow = TRUE))
}

# Where a residual variance is under sqrt(eps), nlmixr2 divides the squared residual by 1 but keeps
# the variance's log, so the OFV falls without limit. Only there can a record's term pass `highest`.
# A variance of exactly 0 (a proportional error before any dose) adds a constant, and is harmless.
refuse_tiny_variances <- function(terms, dv) {
  highest <- -log(sqrt(.Machine$double.eps)) / 2
  for (term in terms[which(terms > highest)]) {
    if (!any(abs(term - (2 * highest - dv^2 / 2)) < 1e-6, na.rm = TRUE)) {
      stop("a residual sd fell below 0.00012, where its likelihood is wrong (give DV in a smaller ",
           "unit, or add an additive error)")
    }
  }
}

# What the last evaluation really used.
read_back <- function() {
  e <- loaded$last
  used <- e$dataSav[e$dataSav$EVID == 0, ]
  columns <- intersect(c("nlmixrRowNums", "ID", "TIME", "DV", "CMT", "CENS", "LIMIT"), names(used))
  control <- loaded$input$control
  list(
    loglik = as.numeric(e$logLik),
    records = data.matrix(used[columns]) + 0,
    method = list(est = loaded$est, interaction = control$interaction, nAGQ = control$nAGQ),
    settings = deparse1(c(control[c(LIKELIHOOD_SETTINGS, "adjLik", "fo", "epsilon")],
                          unclass(control$rxControl)[c(SOLVER_SETTINGS, TOLERANCES)])),
    etas = as.list(loaded$input$etaNames[seq_len(ncol(e$etaObf) - 2)]),
    linked = (unname(e$omega) != 0) + 0
  )
}
