# Plain glmmTMB on each row of a table of models, and some saved fits. Prints loglik and df.
suppressWarnings(suppressMessages({ library(glmmTMB); library(splines) }))
setwd(commandArgs(TRUE))
data <- read.csv("data.csv")
models <- read.csv("models.csv", colClasses = "character")
for (m in split(models, seq_len(nrow(models)))) {
  family <- get(sub("beta", "beta_family", m$family))
  fit <- suppressWarnings(do.call(glmmTMB, c(
    list(as.formula(m$formula), data, if (nzchar(m$link)) family(link = m$link) else family(), se = TRUE),
    if (nzchar(m$dispersion)) list(dispformula = as.formula(m$dispersion)),
    if (nzchar(m$zero_inflation)) list(ziformula = as.formula(m$zero_inflation)),
    if (nzchar(m$weights)) list(weights = data[[m$weights]])
  )))
  cat("figures", -fit$fit$objective, length(fit$fit$par), coef(summary(fit))$cond["x", 1:2], "\n")
}
saved <- local({
  own <- data
  list(glmer = lme4::glmer(count ~ visit + (1 | id), own, poisson), lmer = lme4::lmer(normal ~ visit + (1 | id), own),
       glmmtmb = glmmTMB(count ~ visit + (1 | id), own, nbinom2))
})
for (name in names(saved)) saveRDS(saved[[name]], paste0(name, ".rds"))
saved$lmer <- lme4::refitML(saved$lmer)
for (fit in saved) cat("saved", logLik(fit), "\n")
