# Phenobarbital with a shared exponent, a form of one's own and a covariate on the residual error,
# written out as a user would. Prints the log likelihood at the given values, and after a fit.
suppressMessages(library(nlmixr2))
arguments <- commandArgs(TRUE)
model <- function() {
  ini({
    tcl <- -5
    tv <- 0.4
    eta.cl ~ 0.1
    eta.v ~ 0.1
    prop.sd <- c(0, 0.1)
    exponent <- 1
    rise <- c(-0.9, 0.3, 5)
    noise <- 0.01
  })
  model({
    cl <- exp(tcl + eta.cl) * (WT / 1.3)^exponent * (1 + rise * APGR^2 / (25 + APGR^2))
    v <- exp(tv + eta.v) * (WT / 1.3)^exponent
    size <- prop.sd * exp(noise * (APGR - 7))
    linCmt() ~ prop(size)
  })
}
values <- as.numeric(arguments[-1])
names(values) <- c("tcl", "tv", "prop.sd", "exponent", "rise", "noise", "eta.cl", "eta.v")
model <- do.call(ini, c(list(model), as.list(values)))
control <- foceiControl(print = 0, covMethod = "", calcTables = FALSE, maxOuterIterations = 60)
fit <- suppressWarnings(nlmixr2(model, read.csv(arguments[1]), "focei", control))
cat("figures", format(as.numeric(logLik(fit)), digits = 10))
