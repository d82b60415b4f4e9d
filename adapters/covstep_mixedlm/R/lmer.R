# The lmer fit that is handed back to whoever gave one.

# Our optimum as lme4's theta. Its random terms may stand in another order.
theta_for <- function(terms, blocks) {
  unlist(
    Map(
      function(columns, group) {
        alike <- function(block) {
          setequal(unlist(block$group), strsplit(gsub("[()`]", "", group), ":")[[1]]) &&
            nrow(block$covariance) == length(columns) &&
            block$has_intercept == ("(Intercept)" %in% columns)
        }
        block <- blocks[[index <- Position(alike, blocks)]]
        blocks[[index]] <<- NULL
        root <- t(chol(
          block$covariance + diag(1e-10 * diag(block$covariance) + 1e-300, length(columns))
        ))
        root[lower.tri(root, diag = TRUE)]
      },
      terms,
      names(terms)
    ),
    use.names = FALSE
  )
}

plain_fit <- function(formula, data, by_reml, with_tests, blocks, loglik) {
  home <- home_of(data)
  maker <- if (with_tests && requireNamespace("lmerTest")) {
    quote(lmerTest::lmer)
  } else {
    quote(lme4::lmer)
  }
  call <- as.call(list(
    maker,
    formula = as_language(formula),
    data = quote(analysis_data),
    REML = by_reml
  ))
  loglik_of <- function(fit) as.numeric(logLik(fit, REML = FALSE))
  terms <- lme4::lFormula(eval(call$formula, home), home$analysis_data)$reTrms$cnms
  fit <- refitted(call, home, function(with_more) theta_for(terms, blocks), loglik_of, loglik)
  fit@call$start <- NULL
  list(loglik = loglik_of(fit), rds = as_rds(fit))
}
