# Makes `fit` from the arguments MODEL.R and DATA.csv, with controls that are not the defaults.
suppressMessages(library(nlmixr2))
arguments <- commandArgs(trailingOnly = TRUE)
control <- laplaceControl(maxOuterIterations = 0, print = 0, covMethod = "", calcTables = FALSE,
                          rxControl = rxControl(covsInterpolation = "nocb"))
fit <- nlmixr2(source(arguments[1])$value, read.csv(arguments[2]), "laplace", control)
