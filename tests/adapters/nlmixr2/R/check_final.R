# Holds a run folder against plain nlmixr2. Prints the log likelihood of final_model.R as it stands,
# that of final_fit.rds, the sum of its standard errors, its table rows, and, if asked, the
# best log likelihood that nlmixr2's own optimiser finds from there.
suppressMessages(library(nlmixr2))
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
header <- readLines("final_model.R", 4)
fit <- suppressWarnings(suppressMessages(eval(parse(text = sub("^#", "", header[-1])))))
saved <- readRDS("final_fit.rds")
invisible(capture.output(print(saved)))
figures <- c(logLik(fit), logLik(saved), sum(saved$parFixedDf$SE, na.rm = TRUE), nrow(saved))
if (length(arguments) > 1) {
  control <- foceiControl(outerOpt = "bobyqa", rhobeg = 0.02, sigdig = 4, print = 0, covMethod = "",
                          calcTables = FALSE, resetThetaP = 0, resetThetaFinalP = 0, rhoend = 1e-3)
  figures <- c(figures, logLik(suppressWarnings(suppressMessages(nlmixr2(model, data, "focei", control)))))
}
cat("\nfigures", format(figures, digits = 12), "\n")
