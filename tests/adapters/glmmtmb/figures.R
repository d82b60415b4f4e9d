# Usage: figures.R FOLDER. What plain glmmTMB reports of two models, as a CSV file of named figures.
suppressWarnings(suppressMessages(library(glmmTMB)))
setwd(commandArgs(TRUE))
data <- read.csv("data.csv")
figures <- function(fit) {
  variances <- VarCorr(fit)$cond$id
  zero <- predict(fit, type = "zprob")
  mean <- predict(fit, type = "conditional")
  # glmmTMB's own Pearson residuals do not cover every zero-inflated family.
  variance <- if (family(fit)$family == "binomial") mean * (1 - mean) / data$n else mean + mean^2 / sigma(fit)
  expected <- (1 - zero) * mean
  observed <- if (family(fit)$family == "binomial") data$hits / data$n else data$inflated
  list(
    value = c(unlist(fixef(fit)), diag(variances), attr(variances, "correlation")[-1][seq_len(nrow(variances) - 1)]),
    se = sqrt(diag(vcov(fit, full = TRUE)))[seq_along(unlist(fixef(fit)))],
    random_effects = unlist(ranef(fit)$cond$id),
    population = predict(fit, type = "response", re.form = NA),
    individual = expected,
    standardised = (observed - expected) / sqrt((1 - zero) * (variance + mean^2) - expected^2)
  )
}
fits <- list(
  nbinom2 = glmmTMB(inflated ~ x + visit + (1 | id), data, nbinom2, ziformula = ~1),
  binomial = glmmTMB(cbind(hits, n - hits) ~ x + visit + (visit | id), data, binomial)
)
write.csv(do.call(rbind, lapply(names(fits), function(name) cbind(name, stack(figures(fits[[name]]))))), "figures.csv")
