# nlmixr2's own objective at covstep's estimates.

# logitNorm() and probitNorm() take no variable for their sd, but propF() of 1 is the same error.
with_free_sd <- function(line) {
  rewrite(
    line,
    function(x) is_call_to(x, c("logitNorm", "probitNorm")) && is.name(x[[2]]),
    function(x) {
      if (length(calls_to(line, ROLES$prop[[2]]))) {
        stop("covstep cannot hand it ", x[[1]], "() with a second error")
      }
      call("+", replace(x, 2, NA), call("propF", x[[2]], quote(covstepOne)))
    }
  )
}

# The etas are standard normal, and the root of omega is data. So are the thetas. One call can
# therefore score many models, as blocks of subjects. `linked` is the pattern of that root.
scoring_model <- function(shape, linked) {
  model <- with_inputs(shape)
  units <- lapply(seq_len(model$random), function(k) as.name(paste0("covstepZ", k)))
  # nlmixr2 needs one theta. It is not 0, which version 7 would move.
  nothing <- quote(log(covstepTheta))
  random <- lapply(seq_len(model$random), function(i) {
    parts <- lapply(which(linked[i, ] != 0), function(k) {
      call("*", as.name(paste0("covstepRoot", i, "x", k)), units[[k]])
    })
    call("<-", input(length(model$thetas) + i), chain("+", c(if (i == 1) nothing, parts)))
  })
  code <- with_dose_times(lapply(model$code, with_free_sd))
  one <- if ("covstepOne" %in% all_symbols(code)) quote(covstepOne <- 1)
  code <- with_sharp_switches(
    c(random, one, code),
    c(vapply(units, as.character, ""), parsed(shape$source)$state)
  )
  ini <- c(quote(covstepTheta <- 1), lapply(units, function(unit) call("~", unit, 1)))
  block <- function(name, lines) call(name, as.call(c(quote(`{`), lines)))
  definition <- call("function", NULL, call("{", block("ini", ini), block("model", code)))
  suppressWarnings(as_ui(eval(definition, globalenv())))
}

# nlmixr2's objective for each subject at the given etas, and what it really used.
score <- function(key, shape, linked, est, settings, data, etas) {
  ui <- remember(paste("scorer", key), function() scoring_model(shape, linked))
  control <- make_control(
    est,
    settings,
    calcTables = FALSE,
    etaMat = etas,
    resetEtaP = 0,
    maxInnerIterations = 0L
  )
  fit <- nlmixr2est::nlmixr2(ui, as_frame(data), est, control)
  by_subject <- fit$etaObf
  # A subject that it cannot evaluate gets NA while etas are sought, but 0 when they are given.
  by_subject$OBJI[by_subject$OBJI == 0] <- NA
  list(
    ofv = cbind(by_subject$OBJI),
    loglik = as.numeric(stats::logLik(fit)),
    etas = data.matrix(by_subject[paste0("covstepZ", seq_len(ncol(etas)))]) + 0,
    hessians = cbind(unlist(fit$phiH, use.names = FALSE))
  )
}
