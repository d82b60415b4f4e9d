# A fit of lme4 or glmmTMB: its model, its records, and all that its likelihood rests on.

is_lme4 <- function(fit) {
  isS4(fit) && requireNamespace("lme4") && inherits(fit, c("lmerMod", "glmerMod"))
}

as_text <- function(x) if (!is.null(x)) deparse1(x, control = "digits17")

# All that saved.py needs of the fit in an .rds file.
describe <- function(path) {
  fit <- readRDS(path)
  general <- inherits(fit, "glmmTMB")
  if (general) {
    suppressWarnings(loadNamespace("glmmTMB"))
  } else if (!is_lme4(fit)) {
    refuse_kind(fit)
  }
  refuse_constraints(fit)
  call <- getCall(fit)
  frame <- model.frame(fit)
  forms <- if (general) fit$modelInfo$allForm else list(formula = lme4_formula(fit))
  family <- sub("^Negative Binomial.*", "nbinom2", family(fit)$family)
  if (is.name(call$weights)) {
    names(frame)[names(frame) == "(weights)"] <- as.character(call$weights)
  }
  # The R package brings along what the fit found in the user's session.
  home <- list2env(as.list(attr(fit, "covstep_constants")), parent = environment(forms$formula))
  data <- whole_data(call, home, frame)
  lost_rows <- !is.null(call$subset) || length(attr(frame, "na.action"))
  constants <- pinned_values(
    lapply(setdiff(unlist(lapply(forms, all.vars)), c(names(data), "pi")), as.name),
    NULL,
    home
  )
  list(
    model = list(
      formula = as_text(forms$formula),
      family = family,
      link = family(fit)$link,
      weights = as_text(call$weights),
      dispersion = if (!family %in% c("binomial", "poisson")) as_text(forms$dispformula),
      zero_inflation = as_text(forms$ziformula)
    ),
    kind = class(fit)[1],
    by_reml = if (general) isTRUE(fit$modelInfo$REML) else lme4::isREML(fit),
    nodes = if (inherits(fit, "glmerMod")) fit@devcomp$dims[["nAGQ"]] else 1,
    frame = as_columns(frame[!startsWith(names(frame), "(")]),
    data = as_columns(data),
    lacks_data = identical(data, frame),
    rows = cbind(as.numeric(match(rownames(frame), rownames(data)))),
    row_names = cbind(suppressWarnings(as.numeric(rownames(frame)))),
    pinned = c(
      constants,
      if (lost_rows) c(pinned_summaries(forms, data, home), pinned_calls(frame))
    ),
    parts = if (general) glmmtmb_parts(fit) else lme4_parts(fit)
  )
}

# Stops for a fit whose likelihood is not the plain one that covstep maximises.
refuse_constraints <- function(fit) {
  call <- getCall(fit)
  for (name in intersect(c("map", "priors"), names(call))) {
    stop("covstep cannot honour its `", name, "`")
  }
  if (!isS4(fit)) {
    return()
  }
  family <- family(fit)$family
  if (
    !is.null(call$weights) &&
      family != "binomial" &&
      family != "poisson" &&
      !startsWith(family, "Negative")
  ) {
    stop(
      "lme4's weights are precisions, and glmmTMB's are frequencies. Give the formula, with `dispersion`"
    )
  }
  # glmer.nb() leaves this mark on a fit whose theta it has estimated.
  if (startsWith(family, "Negative") && is.null(attr(fit, "nevals"))) {
    stop(
      "its theta is fixed, and covstep would estimate it. Fit it with glmer.nb(), or with glmmTMB and nbinom2"
    )
  }
}

# The formula, with the call's `offset` argument written into it.
lme4_formula <- function(fit) {
  formula <- formula(fit)
  offset <- getCall(fit)$offset
  if (!is.null(offset)) {
    formula[[3]] <- call("+", formula[[3]], call("offset", offset))
  }
  formula
}

# The data frame is there only if it was saved along with the fit. Else the fit's own variables do.
whole_data <- function(call, home, frame) {
  whole <- tryCatch(as.data.frame(eval(call$data, home)), error = function(e) NULL)
  if (!length(whole)) {
    return(frame)
  }
  # Variables that the fit found outside its data frame.
  outside <- setdiff(names(frame)[names(frame) == make.names(names(frame))], names(whole))
  whole[outside] <- frame[match(rownames(whole), rownames(frame)), outside, drop = FALSE]
  whole
}

# Pairs of an expression and its value, for those that are a few numbers or labels.
pinned_values <- function(expressions, data, home) {
  Filter(
    length,
    lapply(expressions, function(x) {
      value <- tryCatch(eval(x, data, home), error = function(e) NULL)
      if (!is.atomic(value) || !length(value) || length(value) > 20 || anyNA(value)) {
        return()
      }
      list(as_text(x), as_text(if (is.numeric(value)) as.numeric(value) else as.vector(value)))
    })
  )
}

# A mean or the like is of all rows too.
pinned_summaries <- function(forms, data, home) {
  summaries <- function(x) {
    if (!is.call(x)) {
      return(list())
    }
    is_summary <- deparse1(x[[1]]) %in% c("mean", "median", "sd", "var", "min", "max", "quantile")
    if (is_summary) list(x) else do.call(c, lapply(as.list(x), summaries))
  }
  if (is.null(attr(data, "terms"))) {
    pinned_values(do.call(c, unname(lapply(forms, summaries))), data, home)
  }
}

# R finds knots and centres before it leaves out any row. These are the calls with those written in.
pinned_calls <- function(frame) {
  written <- as.list(attr(terms(frame), "variables"))[-1]
  learnt <- as.list(attr(terms(frame), "predvars"))[-1]
  pins <- Map(
    function(before, after) {
      if (
        identical(before, after) ||
          !sub(".*::", "", deparse1(after[[1]])) %in% c("ns", "bs", "scale")
      ) {
        return()
      }
      settings <- lapply(as.list(after)[-(1:2)], function(x) {
        if (is.numeric(x)) as.numeric(x) else x
      })
      list(as_text(before), as_text(as.call(c(as.list(after)[1:2], Filter(length, settings)))))
    },
    written[seq_along(learnt)],
    learnt
  )
  Filter(length, pins)
}

# A design matrix, and its values at the estimates.
linear_predictor <- function(x, coefficients) {
  x <- as.matrix(x)
  # A column that was dropped as aliased has no coefficient.
  coefficients <- coefficients[!is.na(coefficients)]
  if (length(coefficients)) {
    list(x = x + 0, names = as.list(colnames(x)), values = x %*% coefficients)
  }
}

# `z` has a column for each random effect of each level, level by level.
random_terms <- function(z, terms, covariances, structures) {
  groups <- terms$flist[attr(terms$flist, "assign")]
  sizes <- lengths(terms$cnms)
  before <- cumsum(c(0, sizes * vapply(groups, nlevels, 0)))
  lapply(seq_along(groups), function(index) {
    size <- sizes[[index]]
    codes <- as.numeric(groups[[index]]) - 1
    cells <- cbind(
      rep(seq_along(codes), size),
      before[index] + codes * size + rep(seq_len(size), each = length(codes))
    )
    covariance <- covariances[[index]]
    # A long ar1() term has only its first two rows worked out.
    if (structures[[index]] == "ar1") {
      covariance <- ar1_covariance(covariance, size)
    }
    list(
      text = sprintf(
        "(%s | %s)",
        paste(terms$cnms[[index]], collapse = " + "),
        names(groups)[index]
      ),
      structure = structures[[index]],
      codes = cbind(codes),
      z = matrix(z[cells], ncol = size),
      covariance = matrix(covariance, size)
    )
  })
}

ar1_covariance <- function(covariance, size) {
  correlation <- attr(covariance, "correlation")
  attr(covariance, "stddev")[1]^2 *
    toeplitz(correlation[min(2, length(correlation))]^(seq_len(size) - 1))
}

# The fields of `GivenFit` in given.py, for lme4 and, below, for glmmTMB.
lme4_parts <- function(fit) {
  # Under na.exclude, lme4 pads the weights with NA, and so has no ML likelihood.
  attr(fit@frame, "na.action") <- NULL
  get <- function(name) lme4::getME(fit, name)
  is_linear <- inherits(fit, "lmerMod")
  covariances <- lme4::VarCorr(fit)
  structures <- vapply(covariances, function(x) sub("^vcmat_|^matrix$", "", class(x)[1]), "")
  family <- family(fit)
  # Under other links lme4 puts the expected curvature into Laplace's formula, and TMB the observed.
  is_comparable <- is_linear ||
    fit@devcomp$dims[["nAGQ"]] == 1 &&
      paste(family$family, family$link) %in% c("binomial logit", "poisson log")
  list(
    response = cbind(as.numeric(get("y"))),
    weights = cbind(as.numeric(weights(fit))),
    offset = cbind(as.numeric(get("offset"))),
    mean = linear_predictor(get("X"), get("beta")),
    random = random_terms(
      get("Z"),
      list(flist = get("flist"), cnms = get("cnms")),
      covariances,
      sub("^$", "us", structures)
    ),
    residual_variance = if (is_linear) sigma(fit)^2,
    loglik = if (is_comparable) as.numeric(logLik(fit, REML = FALSE))
  )
}

glmmtmb_parts <- function(fit) {
  data <- fit$obj$env$data
  coefficients <- glmmTMB::fixef(fit)
  part <- function(name, kind) {
    sparse <- data[[paste0(name, "S")]]
    linear_predictor(if (length(sparse)) sparse else data[[name]], coefficients[[kind]])
  }
  trials <- if (length(data$size)) data$size else 1
  structures <- vapply(fit$modelInfo$reStruc$condReStruc, function(term) names(term$blockCode), "")
  list(
    response = cbind(data$yobs / trials),
    weights = cbind(data$weights * trials),
    offset = cbind(as.numeric(data$offset)),
    mean = part("X", "cond"),
    inflation = part("Xzi", "zi"),
    dispersion = part("Xdisp", "disp"),
    random = if (length(structures)) {
      random_terms(data$Z, fit$modelInfo$reTrms$cond, glmmTMB::VarCorr(fit)$cond, structures)
    },
    loglik = if (!isTRUE(fit$modelInfo$REML)) -fit$fit$objective
  )
}
