# Fits each model of a run's fits.csv as a user's loop would, and prints its log likelihood.
arguments <- commandArgs(TRUE)
data <- read.csv(file.path(arguments[1], "data.csv"))
fit <- if (arguments[3] == "glmer") lme4::glmer else glmmTMB::glmmTMB
for (effects in read.csv(file.path(arguments[1], "out/fits.csv"))$effects) {
  formula <- as.formula(paste(c(arguments[2], effects[nzchar(effects)]), collapse = " + "))
  cat(format(as.numeric(logLik(fit(formula, data, family = poisson))), digits = 12), "\n")
}
