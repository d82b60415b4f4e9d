# Usage: lme4_fits.R FOLDER. Fits each row of models.csv by ML, and writes lme4.csv.
suppressMessages(library(lme4))
library(splines)
setwd(commandArgs(trailingOnly = TRUE))
models <- read.csv("models.csv")
rows <- lapply(seq_len(nrow(models)), function(i) {
  # Tight, so that its standard errors are those of the optimum.
  control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-9), calc.derivs = FALSE)
  data <- read.csv(models$file[i], check.names = FALSE)
  fit <- suppressMessages(lmer(as.formula(models$formula[i]), data, REML = FALSE, control = control))
  data.frame(file = models$file[i], formula = models$formula[i],
             loglik = as.numeric(logLik(fit)), df = attr(logLik(fit), "df"),
             singular = isSingular(fit, 1e-2), se = coef(summary(fit))[, 2])
})
write.csv(do.call(rbind, rows), "lme4.csv", row.names = FALSE)
