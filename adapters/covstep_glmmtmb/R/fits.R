# The plain fit that is handed back.

# Our optimum in the plain model's own parameters. Its random terms may stand in another order.
start_for <- function(setup, predictors, blocks) {
  matrices <- setup$data.tmb[c("X", "Xzi", "Xdisp")]
  start <- Map(
    function(eta, x) if (NCOL(x) && length(x)) unname(qr.coef(qr(x), eta)),
    predictors,
    matrices
  )
  if (!is.null(setup$mapArg$betadisp)) {
    start$betadisp <- NULL
  }
  for (term in setup$condReStruc) {
    alike <- function(b) {
      b$structure == names(term$blockCode) &&
        b$levels == term$blockReps &&
        nrow(b$covariance) == term$blockSize
    }
    block <- blocks[[index <- Position(alike, blocks)]]
    blocks[[index]] <- NULL
    if (block$structure == "us" && term$blockSize > 1) {
      correlation <- (1 - 1e-9) * cov2cor(block$covariance) + 1e-9 * diag(term$blockSize)
      block$theta <- c(log(diag(block$covariance)) / 2, glmmTMB::put_cor(correlation))
    }
    start$theta <- c(start$theta, block$theta)
  }
  Filter(length, start)
}

plain_fit <- function(
  formula,
  dispersion,
  inflation,
  weights,
  family,
  link,
  data,
  predictors,
  blocks,
  loglik
) {
  versions()
  home <- home_of(data)
  zi <- as_language(inflation)
  call <- as.call(c(
    quote(glmmTMB::glmmTMB),
    formula = as_language(formula),
    data = quote(analysis_data),
    family = family_call(family, link, inflated = !identical(zi, 0)),
    ziformula = call("~", zi),
    if (!family %in% c("binomial", "poisson")) {
      list(dispformula = call("~", as_language(dispersion)))
    },
    if (!is.null(weights)) list(weights = as_language(weights))
  ))
  loglik_of <- function(fit) -fit$fit$objective
  start <- function(with_more) start_for(with_more(doFit = FALSE), predictors, blocks)
  fit <- refitted(call, home, start, loglik_of, loglik)
  fit$call$start <- NULL
  list(loglik = loglik_of(fit), rds = as_rds(fit))
}
