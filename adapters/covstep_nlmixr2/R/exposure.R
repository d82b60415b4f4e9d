# The final model with some of its variables as outputs, for a regimen that the plan states.
# Its thetas and covariates are columns of the records, and its etas are 0.

# The `parameters` of all candidates are promoted, so that the thetas have the search's names.
exposure_code <- function(source, terms, variables, parameters) {
  model <- with_effects(source, terms, parameters = unlist(parameters))
  is_endpoint <- function(x) is_call_to(x, "~") && length(calls_to(x[[3]], RESIDUAL_TERMS)) > 0
  lines <- lapply(Filter(Negate(is_endpoint), model$code), unprinted)
  outputs <- paste0("variable", seq_along(variables))
  given <- unname(Map(assigning, paste0(OUTPUT, outputs), lapply(variables, as.name)))
  list(code = c(lapply(eta_rows(model$ini)$name, assigning, 0), lines, given), outputs = outputs)
}
