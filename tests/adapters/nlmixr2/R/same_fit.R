# Prints the name of each part in which the final_fit.rds of two run folders differ.
suppressMessages(library(nlmixr2))
fits <- lapply(file.path(commandArgs(TRUE), "final_fit.rds"), readRDS)
parts <- function(fit) {
  etas <- intersect(c("eta.cl", "eta.v", "eta.e0"), names(fit$ranef))
  table <- subset(as.data.frame(fit), SOURCE_ROW > 0)
  # nlmixr2 draws a censored record's DV at random.
  is_censored <- if (is.null(table[["CENS"]])) FALSE else table$CENS != 0
  merged <- subset(suppressWarnings(fit$dataMergeInner), SOURCE_ROW > 0)
  list(
    table = table[!is_censored, c("TIME", "DV", "PRED", "IPRED", "IWRES", "CWRES", "SOURCE_ROW")],
    labels = lapply(table[intersect(c("CENS", "CMT"), names(fit))], as.character),
    subjects = as.character(table$ID),
    ranef = fit$ranef[etas],
    objective = fit$objDf[c("OBJF", "AIC", "BIC", "Log-likelihood")],
    loglik = c(logLik(fit), AIC(fit), BIC(fit), nobs(fit), fit$nsub),
    each = fit$etaObf$OBJI,
    shrinkage = fit$shrink[c(2, 3, 6, 7), c(etas, if (!any(is_censored)) "IWRES")],
    data = fit$origData,
    merged = merged[c("SOURCE_ROW", "TIME", "IPRED")],
    printed = length(capture.output(print(fit))) > 10
  )
}
same <- do.call(Map, c(all.equal, lapply(fits, parts), tolerance = 0.01, check.attributes = FALSE))
cat("\ncompared", length(same), names(Filter(Negate(isTRUE), same)), "\n")
