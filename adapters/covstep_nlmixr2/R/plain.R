# Models as the user would write them, run through nlmixr2's front door.

with_estimates <- function(ini, thetas, omega, etas) {
  row <- match(names(thetas), ini$name)
  promoted <- is.na(row)
  row[promoted] <- match(names(thetas)[promoted], typical_name(ini$name))
  ini$est[row] <- unlist(thetas)^ifelse(is.na(ini$neta1[row]), 1, 2)
  for (entry in omega_entries(ini, unlist(etas))) ini$est[entry$row] <- omega[entry$i, entry$j]
  ini
}

centred <- function(term) {
  x <- as.name(term$column)
  if (term$reference < 0) call("+", x, -term$reference) else call("-", x, term$reference)
}

# The coefficient times its covariate.
linear_term <- function(term) {
  x <- as.name(term$column)
  call("*", as.name(term$theta), switch(term$form,
    power = call("log", call("/", x, term$reference)),
    hinge = call("*", call("(", centred(term)), call("(", call(">", x, term$reference))),
    factor = if (is.null(term$level)) x else call("(", call("==", x, term$level)),
    call("(", centred(term))
  ))
}

effect_term <- function(terms, scale) {
  total <- function(terms) lapply(terms, linear_term)
  if (scale != "log") return(chain("+", total(terms)))
  groups <- vapply(terms, function(term) term$group, "")
  chain("*", lapply(split(terms, factor(groups, unique(groups))), function(group) {
    first <- group[[1]]
    switch(first$form,
      power = call("^", call("(", call("/", as.name(first$column), first$reference)), as.name(first$theta)),
      linear = , hinge = call("(", chain("+", c(1, total(group)))),
      call("exp", chain("+", total(group)))
    )
  }))
}

coefficient_rows <- function(ini, terms) {
  rows <- ini[rep(which(!is.na(ini$ntheta))[1], length(terms)), ]
  field <- function(name) unlist(lapply(terms, `[[`, name))
  rows[c("name", "est", "lower", "upper", "fix")] <- lapply(c("theta", "value", "lower", "upper", "fixed"), field)
  rows[c("label", "backTransform", "condition", "err")] <- NA_character_
  rows$ntheta <- max(ini$ntheta, na.rm = TRUE) + seq_along(terms)
  rbind(ini[!is.na(ini$ntheta), ], rows, ini[is.na(ini$ntheta), ])
}

# The user's model with these estimates as initial values and these terms added, as source.
plain_source <- function(source, estimates, terms, slots) {
  ui <- from_source(source)
  targets <- vapply(terms, function(term) term$parameter, "")
  model <- promote(ui, unique(targets))
  model$ini <- with_estimates(model$ini, estimates$thetas, estimates$omega, estimates$etas)
  thetas <- model$ini$name[theta_rows(model$ini)]
  for (name in unique(targets)) {
    scale <- slots[[name]]$scale
    model$code <- add_term(model$code, name, scale, effect_term(terms[targets == name], scale), thetas)
  }
  if (length(terms)) model$ini <- coefficient_rows(model$ini, terms)
  as_source(rebuild(ui, model))
}

# Under FOCE nlmixr2 may not find the best etas (see modes.py). Otherwise it must, as a check.
plain_control <- function(est, settings, etas, ...) {
  if (est != "foce") return(make_control(est, settings, ...))
  make_control(est, settings, etaMat = etas, resetEtaP = 0, ...)
}

plain_loglik <- function(source, data, est, settings, etas) {
  control <- plain_control(est, settings, etas, covMethod = "", calcTables = FALSE)
  nlmixr2est::nlmixr2(from_source(source), as_frame(data), est, control)$env$logLik[[1]]
}

plain_fit <- function(source, data, est, settings, etas, row_column, keep) {
  ui <- from_source(source)
  # Bounds are flagged by the fitter. nlmixr2's own check can skip the covariance step far from any.
  control <- plain_control(est, settings, etas, calcTables = TRUE, boundTol = 0)
  table <- nlmixr2est::tableControl(keep = row_column)
  fit <- nlmixr2est::nlmixr2(ui, as_frame(data), est, control, table = table)
  ini <- ui$iniDf
  wanted <- c(row_column, "DV", "PRED", "IPRED", "IRES", "CWRES", "IWRES")
  list(
    loglik = fit$env$logLik[[1]],
    code = as.list(code_lines(ui$lstExpr)),
    covariance = if (is.matrix(fit$cov)) list(names = as.list(rownames(fit$cov)), matrix = fit$cov),
    residual_thetas = as.list(ini$name[!is.na(ini$err)]),
    occasion_thetas = as.list(ini$name[occasion_rows(ini)]),
    table = if (is.data.frame(fit)) lapply(as.data.frame(fit)[intersect(wanted, names(fit))], cbind),
    rds = if (keep) as_rds(fit)
  )
}

as_rds <- function(x) {
  path <- tempfile()
  on.exit(unlink(path))
  saveRDS(x, path)
  readBin(path, "raw", file.size(path))
}

# The call that evaluates final_model.R as covstep did, for the comment at its top.
control_call <- function(est, settings) {
  if (length(settings$rxControl)) settings$rxControl <- as.call(c(quote(rxControl), settings$rxControl))
  settings$sigdig <- max(4, settings$sigdig)
  if (est == "foce") settings <- c(settings, etaMat = quote(readRDS("final_fit.rds")$etaMat), resetEtaP = 0)
  deparse1(as.call(c(as.name(paste0(est, "Control")), maxOuterIterations = 0, settings)))
}

saem_estimates <- function(source, data, etas) {
  control <- nlmixr2est::saemControl(print = 0, seed = 99, covMethod = 0L, calcTables = FALSE)
  ini <- nlmixr2est::nlmixr2(from_source(source), as_frame(data), "saem", control)$finalUi$iniDf
  rows <- !is.na(ini$ntheta) | occasion_rows(ini)
  values <- ifelse(is.na(ini$neta1), ini$est, sqrt(abs(ini$est)))
  list(thetas = as.list(setNames(values, ini$name)[rows]), omega = initial_omega(ini, unlist(etas)))
}

parameter_values <- function(source, name, slot, thetas, data, offsets) {
  as.list(parameter_function(from_source(source), name, slot)(unlist(thetas), data, offsets))
}
