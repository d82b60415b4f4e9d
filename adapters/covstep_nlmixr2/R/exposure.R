# The final model for typical subjects, under a regimen that the plan states.

exposure_model <- function(code) {
  is_endpoint <- function(x) is_call_to(x, "~") && length(calls_to(x[[3]], RESIDUAL_TERMS)) > 0
  text <- unlist(lapply(Filter(Negate(is_endpoint), code), deparse, width.cutoff = 500, control = NULL))
  rxode2::rxode2(paste(text, collapse = "\n"))
}

# `values` has a row for each subject. Gives each variable by time and subject.
exposures <- function(source, estimates, terms, values, regimen, times, variables) {
  code <- with_effects(source, estimates, terms)$code
  model <- remember(paste("exposure", digest::digest(code)), function() exposure_model(code))
  values <- as_frame(values)
  values[setdiff(model$params, names(values))] <- 0
  dose <- data.frame(time = 0, evid = 1, Filter(Negate(is.null), regimen))
  events <- dose[rep(1, 1 + length(times)), ]
  events[-1, names(dose) != "cmt"] <- 0
  events$time[-1] <- times
  solved <- rxode2::rxSolve(model, values[model$params], events, returnType = "data.frame", addDosing = FALSE,
                            atol = 1e-11, rtol = 1e-9, ssAtol = 1e-11, ssRtol = 1e-9, maxSS = 10000L, cores = 1L)
  sapply(unlist(variables), simplify = FALSE, function(name) {
    matrix(if (name %in% names(solved)) solved[[name]] else rep(values[[name]], each = length(times)), length(times))
  })
}
