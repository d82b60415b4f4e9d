# Usage: given_fits.R FOLDER. Saves fits as users make them, and prints each one's log likelihood.
suppressMessages({library(lme4); library(glmmTMB); library(splines)})
setwd(commandArgs(trailingOnly = TRUE))
set.seed(2)
each <- function(x) rep(x, each = 4)
trial <- data.frame(id = each(1:24), week = c(2, 4, 8, 12), z = rnorm(96), w = runif(96, 1, 2))
trial <- within(trial, {
  arm <- factor(each(rep(c("PBO", "ACT"), 12)), c("PBO", "ACT"))
  visit <- factor(week)
  region <- factor(each(rep(c("NA", "EU", "NA"), 8)))
  centre <- sprintf("%03d", (id - 1) %/% 4)
  start <- as.Date("2020-01-01") + id^2
  y <- each(rnorm(24)) + each(rnorm(24, 0, 0.2)) * week + rnorm(96)
  n <- rnbinom(96, mu = exp(1 + each(rnorm(24, 0, 0.6))), size = 3)
  event <- factor(ifelse(y + 0.3 * week > 2, "bleed", "none"), c("none", "bleed"))
  cost <- rgamma(96, 3, 3 / exp(each(rnorm(24, 0, 0.4)))) * rbinom(96, 1, 0.8)
})
write.csv(trial[sample(96), ], "shuffled.csv", row.names = FALSE)

# `d` is saved along with the fit. `after` changes it once the fit is made.
save <- function(name, fit, after = NULL, d = trial) {
  k <- c(-0.5, 0.5)
  fit <- suppressMessages(suppressWarnings(eval(substitute(fit))))
  eval(substitute(after))
  saveRDS(fit, paste0(name, ".rds"))
  loglik <- if (inherits(fit, "glmmTMB")) -fit$fit$objective else logLik(if (isS4(fit) && isREML(fit)) update(fit, REML = FALSE) else fit)
  cat("loglik", name, format(as.numeric(loglik), digits = 12), "\n")
}
ml <- function(...) eval.parent(substitute(lmer(..., REML = FALSE)))
summed <- within(trial, contrasts(visit) <- contr.sum(4))

save("types", ml(y ~ visit + region + start + (1 | centre/id), d, subset = id > 2))
save("knots", ml(y ~ ns(w, 3) + (week || id), d, subset = w > 1.2, offset = z))
save("gaps", lmer(y ~ I(w - mean(w)):week + ns(z, knots = k) + ordered(week) + (0 + dummy(region, "EU") | centre) + (1 | id), d, na.action = na.exclude),
     d = within(trial, y[1:3] <- NA))
save("twins", glmer(event ~ (1 | id), d, binomial, subset = week > 2))
save("event", glmer(event ~ week + (1 | id), d, binomial))
save("gamma", glmmTMB(cost ~ week + (1 | id), d, ziGamma("log"), ziformula = ~arm))
save("structures", glmmTMB(y ~ visit + ar1(0 + visit | id) + (week | centre), d, dispformula = ~arm))
save("symmetric", glmmTMB(y ~ visit + cs(0 + visit | id), d, dispformula = ~0))
save("changed", ml(y ~ log(week) + (1 | id), d), d$week <- rev(d$week))
save("contrasts", glmmTMB(y ~ visit + diag(visit | centre), d), d = summed)
save("cut", ml(y ~ cut(w, 3) + (1 | id), d, subset = w > 1.3))
save("theta", glmer(n ~ week + (1 | id), d, MASS::negative.binomial(2)))
save("tampered", glmmTMB(n ~ week + (1 | id), d, poisson), fit$fit$objective <- fit$fit$objective + 1)
save("lme", nlme::lme(y ~ week, d, ~ 1 | id))
