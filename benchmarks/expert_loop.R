# What a careful nlmixr2 user writes by hand: a fresh model for each candidate, with tuned controls.
# Usage: Rscript expert_loop.R DATA.csv RESULTS.csv MODEL.R...
suppressMessages(library(nlmixr2est))
rxode2::setRxThreads(1)
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])

fit_one <- function(path) {
  began <- proc.time()[["elapsed"]]
  ui <- rxode2::rxode2(eval(parse(path)))
  control <- foceiControl(
    outerOpt = "bobyqa", sigdig = 4, scaleC = rep(1, nrow(ui$iniDf)),
    diagOmegaBoundUpper = 1, diagOmegaBoundLower = 1, resetThetaP = 0, resetThetaFinalP = 0,
    print = 0, covMethod = "", calcTables = FALSE
  )
  fit <- suppressWarnings(suppressMessages(nlmixr2(ui, data, "focei", control)))
  data.frame(loglik = as.numeric(logLik(fit)), evaluations = max(fit$parHistData$iter),
             seconds = proc.time()[["elapsed"]] - began)
}

write.csv(do.call(rbind, lapply(arguments[-(1:2)], fit_one)), arguments[2], row.names = FALSE)
