# Fits each formula by ML with lme4's defaults, and prints the CPU seconds and the log likelihoods.
# Usage: Rscript lme4_loop.R DATA.csv FORMULAS.txt CATEGORICAL...
suppressMessages(library(lme4))
arguments <- commandArgs(trailingOnly = TRUE)
formulas <- lapply(readLines(arguments[2]), as.formula)
fit <- function(formula) logLik(suppressWarnings(suppressMessages(lmer(formula, data, REML = FALSE))))
# The first fit loads more code, which counts as an import.
data <- sleepstudy
invisible(fit(Reaction ~ Days + (Days | Subject)))
seconds <- system.time({
  data <- read.csv(arguments[1])
  data[arguments[-(1:2)]] <- lapply(data[arguments[-(1:2)]], factor)
  logliks <- vapply(formulas, fit, 0)
})
seconds <- seconds[["user.self"]] + seconds[["sys.self"]]
cat(seconds, format(logliks, digits = 12))
