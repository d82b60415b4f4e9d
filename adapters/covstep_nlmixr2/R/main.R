# Starting nlmixr2, and the controls that it is run with.

# rxode2 makes new closures for each omega. Compiling them costs more than using them.
invisible(compiler::enableJIT(0))
# A cache of compiled models that another process shares can wait on a lock for ever.
Sys.setenv(rxTempDir = file.path(Sys.getenv("TMPDIR"), "rxode2"))
suppressMessages({
  library(rxode2)
  library(nlmixr2est)
})
setRxThreads(1)
# Without these nlmixr2 answers an error by starting again from other values, unasked.
options(nlmixr2.retryFocei = FALSE, nlmixr2.resetCache = FALSE, cli.num_colors = 1)

# Set in full: their defaults bound omega, reset thetas or retry at random, and change by version.
OURS <- list(
  maxOuterIterations = 0L,
  print = 0L,
  literalFix = FALSE,
  literalFixRes = FALSE,
  nRetries = 0L,
  resetThetaP = 0,
  resetThetaFinalP = 0,
  diagOmegaBoundUpper = 1,
  diagOmegaBoundLower = 1,
  sdLowerFact = 0,
  adjLik = TRUE,
  iovXform = "sd",
  diagXform = "sqrt",
  mceta = -1L,
  compress = FALSE,
  covMethod = "",
  boundTol = 0
)
KNOWN <- names(formals(nlmixr2est::foceiControl))
# From 5.1.3 rxSolve() would turn linear ODEs into linCmt(), and so check nothing about them.
AS_WRITTEN <- if ("useLinCmt" %in% names(formals(rxode2::rxSolve))) list(useLinCmt = FALSE)

versions <- function() {
  needed <- c(
    names(OURS),
    "etaMat",
    "resetEtaP",
    "maxInnerIterations",
    "calcTables",
    "optExpression"
  )
  if (length(lacking <- setdiff(needed, KNOWN))) {
    stop(
      "the foceiControl() of nlmixr2est ",
      packageVersion("nlmixr2est"),
      " lacks ",
      toString(lacking),
      ". covstep needs version 5 or later"
    )
  }
  sapply(c("nlmixr2est", "rxode2"), function(p) format(packageVersion(p)), simplify = FALSE)
}

# The folder that rxode2 compiles into, and what tells this R from another.
where <- function() {
  list(compiled = rxode2::rxTempDir(), r = c(R.home(), R.version.string) |> as.list())
}

# What sigdig means for the solver changes by version, so its tolerances are given one by one.
solver_settings <- function(settings) {
  unit <- 10^-max(4, settings$sigdig) / 2
  defaults <- list(
    atol = unit / 100,
    rtol = unit / 100,
    atolSens = unit / 10^1.5,
    rtolSens = unit / 10^1.5,
    ssAtol = unit,
    ssRtol = unit,
    maxsteps = 500000L
  )
  modifyList(defaults, as.list(settings$rxControl))
}

# nlmixr2's control object for the method `est`, with the user's settings and then ours.
make_control <- function(est, settings, ...) {
  settings$rxControl <- do.call(rxode2::rxControl, solver_settings(settings))
  settings$sigdig <- max(4, settings$sigdig)
  # Optimising the expressions takes longer than the few evaluations that it would speed up.
  settings <- modifyList(list(optExpression = FALSE), settings)
  make <- getExportedValue("nlmixr2est", paste0(est, "Control"))
  do.call(make, modifyList(settings, c(OURS, list(...))))
}

check_settings <- function(est, settings) make_control(est, settings)$nAGQ

# lapply() in up to `cores` forked processes, which share what this one has compiled.
on_cores <- function(items, work, cores) {
  results <- parallel::mclapply(
    items,
    work,
    mc.cores = if (.Platform$OS.type == "unix") cores else 1
  )
  for (result in results) {
    if (is.null(result)) {
      stop("a process that R had forked ended unexpectedly")
    }
    if (inherits(result, "try-error")) stop(attr(result, "condition"))
  }
  results
}
remembered <- new.env()

remember <- function(key, make) {
  if (is.null(remembered[[key]])) {
    remembered[[key]] <- make()
  }
  remembered[[key]]
}

# The settings that decide the likelihood, in words for the report.
controls_used <- function(est, settings) {
  control <- unclass(make_control(est, settings))
  solver <- unclass(control$rxControl)[c(SOLVER_SETTINGS, TOLERANCES)]
  used <- Filter(length, c(control[c(LIKELIHOOD_SETTINGS, "sigdig")], solver))
  shown <- vapply(
    used,
    function(x) if (is.null(names(x)) || !nzchar(names(x)[1])) format(x[1]) else names(x)[1],
    ""
  )
  paste0("est = ", est, ", ", toString(paste(names(used), "=", shown)))
}
