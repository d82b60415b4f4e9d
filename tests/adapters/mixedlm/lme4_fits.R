# Usage: lme4_fits.R FOLDER. Fits each row of models.csv by ML and by REML, and writes lme4.csv.
suppressMessages(library(lme4))
library(splines)
setwd(commandArgs(trailingOnly = TRUE))
models <- read.csv("models.csv")
rows <- lapply(seq_len(nrow(models)), function(i) {
  # Tight, so that its standard errors are those of the optimum.
  control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-9), calc.derivs = FALSE)
  data <- read.csv(models$file[i], check.names = FALSE)
  fit <- suppressMessages(lmer(as.formula(models$formula[i]), data, REML = FALSE, control = control))
  reml <- suppressMessages(lmerTest::lmer(formula(fit), data, control = control))
  table <- coef(summary(reml))
  data.frame(file = models$file[i], formula = models$formula[i],
             loglik = as.numeric(logLik(fit)), parameters = attr(logLik(fit), "df"),
             singular = isSingular(reml, 1e-2), value = table[, 1], se = table[, 2], df = table[, 3], p = table[, 5])
})
write.csv(do.call(rbind, rows), "lme4.csv", row.names = FALSE)
