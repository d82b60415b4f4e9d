# Prints the individual predictions of a run's final_fit.rds, its count, and that of a simulation.
suppressMessages(library(nlmixr2))
fit <- readRDS(file.path(commandArgs(TRUE), "final_fit.rds"))
simulated <- suppressWarnings(suppressMessages(vpcSim(fit, n = 2)))
cat("\nfigures", nobs(fit), nrow(simulated), format(fit$IPRED, digits = 10), "\n")
