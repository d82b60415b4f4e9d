# Real fits: one that the user saved, and the one that is handed back.

describe <- function(path, with_data) {
  fit <- readRDS(path)
  general <- inherits(fit, "glmmTMB")
  if (!general && !(isS4(fit) && requireNamespace("lme4") && inherits(fit, c("lmerMod", "glmerMod")))) {
    stop("it is not a fit of glmmTMB, lmer or glmer")
  }
  call <- getCall(fit)
  text <- function(x) if (!is.null(x)) deparse1(x, control = "digits17")
  family <- sub("^Negative Binomial.*", "nbinom2", family(fit)$family)
  forms <- if (general) fit$modelInfo$allForm else list(formula = formula(fit))
  for (name in intersect(c("map", "priors"), names(call))) stop("covstep cannot honour its `", name, "`")
  if (with_data && !is.null(call$subset)) stop("it has a `subset`. Give the formula instead, with `ignore`")
  if (!general && !is.null(call$weights) && family %in% c("gaussian", "Gamma")) {
    stop("lme4's weights are precisions, and glmmTMB's are frequencies. Give the formula, with `dispersion`")
  }
  if (!general && !is.null(call$offset)) forms$formula[[3]] <- call("+", forms$formula[[3]], call("offset", call$offset))
  if (!general) forms$formula[[3]] <- lme4::expandDoubleVerts(forms$formula[[3]])
  frame <- model.frame(fit)
  # The whole data frame is there only if it was saved along with the formula.
  whole <- tryCatch(as.data.frame(eval(call$data, environment(forms$formula))), error = function(e) NULL)
  if (!is.null(whole) && all(rownames(frame) %in% rownames(whole))) frame <- whole[rownames(frame), , drop = FALSE]
  if (is.name(call$weights)) names(frame)[names(frame) == "(weights)"] <- as.character(call$weights)
  reml <- if (general) fit$modelInfo$REML else lme4::isREML(fit)
  list(
    model = list(
      formula = text(forms$formula), family = family, link = family(fit)$link, weights = text(call$weights),
      dispersion = if (!family %in% c("binomial", "poisson")) text(forms$dispformula),
      zero_inflation = text(forms$ziformula)
    ),
    data = as_columns(Filter(function(column) NCOL(column) == 1, frame)),
    notes = as.list(c(
      if (reml) "The saved fit is by REML, which cannot compare fixed effects. It is refitted by ML.",
      if (!general && isTRUE(fit@devcomp$dims["nAGQ"] != 1)) "The saved fit's nAGQ is not used: every fit is by Laplace."
    ))
  )
}

# glmmTMB would take a bare exp() for its spatial structure.
HOMES <- c(ns = "splines", bs = "splines", exp = "base")
CONSTANTS <- list(`NA` = NA, `Inf` = Inf)

as_language <- function(tree) {
  if (!is.null(tree[["name"]])) return(if (tree$name %in% names(CONSTANTS)) CONSTANTS[[tree$name]] else as.name(tree$name))
  if (is.null(tree[["call"]])) return(tree$value)
  name <- if (tree$call %in% names(HOMES)) c(HOMES[[tree$call]], tree$call) else strsplit(tree$call, "::")[[1]]
  head <- if (length(name) > 1) call("::", as.name(name[1]), as.name(name[2])) else as.name(tree$call)
  arguments <- lapply(tree$arguments, as_language)
  if (any(nzchar(tree$names))) names(arguments) <- unlist(tree$names)
  as.call(c(head, arguments))
}

# Our optimum in the plain model's own parameters. Its random terms may stand in another order.
start_for <- function(setup, predictors, blocks) {
  matrices <- setup$data.tmb[c("X", "Xzi", "Xdisp")]
  start <- Map(function(eta, x) if (NCOL(x) && length(x)) unname(qr.coef(qr(x), eta)), predictors, matrices)
  if (!is.null(setup$mapArg$betadisp)) start$betadisp <- NULL
  for (term in setup$condReStruc) {
    alike <- function(b) b$structure == names(term$blockCode) && b$levels == term$blockReps && nrow(b$covariance) == term$blockSize
    block <- blocks[[index <- Position(alike, blocks)]]
    blocks[[index]] <- NULL
    if (block$structure == "us" && term$blockSize > 1) {
      correlation <- (1 - 1e-9) * cov2cor(block$covariance) + 1e-9 * diag(term$blockSize)
      block$theta <- c(log(diag(block$covariance)) / 2, glmmTMB::put_cor(correlation))
    }
    start$theta <- c(start$theta, block$theta)
  }
  Filter(length, start)
}

plain_fit <- function(formula, dispersion, inflation, weights, family, link, data, predictors, blocks, loglik) {
  versions()
  # The data is saved with the fit, so that update() and predict() work in any session.
  home <- new.env(parent = globalenv())
  home$analysis_data <- list2DF(lapply(data, function(column) {
    if (is.list(column)) factor(column$codes, seq_along(column$levels) - 1, unlist(column$levels)) else column
  }))
  maker <- if (family %in% c("nbinom1", "nbinom2", "beta")) call("::", quote(glmmTMB), as.name(sub("beta", "beta_family", family))) else as.name(family)
  call <- as.call(c(
    quote(glmmTMB::glmmTMB), formula = as_language(formula), data = quote(analysis_data),
    family = as.call(list(maker, link = link)), ziformula = call("~", as_language(inflation)),
    if (!family %in% c("binomial", "poisson")) list(dispformula = call("~", as_language(dispersion))),
    if (!is.null(weights)) list(weights = as_language(weights))
  ))
  with_more <- function(...) eval(as.call(c(as.list(call), list(...))), home)
  found <- function(fit) if (is.null(fit)) NaN else -fit$fit$objective
  fit <- tryCatch(with_more(start = start_for(with_more(doFit = FALSE), predictors, blocks)), error = function(e) NULL)
  if (!isTRUE(abs(found(fit) - loglik) < 0.02)) fit <- with_more()
  fit$call$start <- NULL
  list(loglik = found(fit), rds = as_rds(fit))
}
