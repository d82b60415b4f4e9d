# Models as the user would write them, run through nlmixr2's front door.

# The ini block with these estimates as its initial values.
with_estimates <- function(ini, estimates) {
  names <- names(estimates$thetas)
  row <- ifelse(names %in% ini$name, match(names, ini$name), match(names, typical_name(ini$name)))
  ini$est[row] <- unlist(estimates$thetas)
  for (entry in omega_entries(ini, unlist(estimates$etas))) {
    ini$est[entry$row] <- estimates$omega[entry$i, entry$j]
  }
  ini
}

# A form's code is in t, x and m. x - -5 is written x + 5.
filled <- function(template, term, ...) {
  code <- replace_symbols(
    str2lang(template),
    list(t = as.name(term$theta), x = as.name(term$column), m = term$reference, ...)
  )
  rewrite(
    code,
    function(x) is_call_to(x, "-") && length(x) == 3 && is.numeric(x[[3]]) && x[[3]] < 0,
    function(x) call("+", x[[2]], -x[[3]])
  )
}

# What one slot's terms come to: a product of factors if it `multiplies`, and else a sum.
effect_code <- function(terms, multiplies) {
  total <- function(terms) lapply(terms, function(term) filled(term$code, term))
  groups <- vapply(terms, `[[`, "", "group")
  groups <- split(terms, factor(groups, unique(groups)))
  # A user's form has no terms, and inside a link it is the log of its factor.
  summands <- function(group) {
    if (group[[1]]$code == "0") {
      list(call("log", filled(group[[1]]$factor, group[[1]])))
    } else {
      total(group)
    }
  }
  if (!multiplies) {
    return(chain("+", do.call(c, lapply(groups, summands))))
  }
  chain(
    "*",
    lapply(groups, function(group) {
      factor <- filled(group[[1]]$factor, group[[1]])
      flat <- rewrite(
        factor,
        function(x) is_call_to(x, "+") && identical(x[[3]], quote(terms)),
        function(x) chain("+", c(x[[2]], total(group)))
      )
      replace_symbols(flat, list(terms = chain("+", total(group))))
    })
  )
}

effect_tree <- function(terms, multiplies) as_tree(effect_code(terms, multiplies))

# The ini block with a theta for each of these terms.
coefficient_rows <- function(ini, terms) {
  terms <- terms[!duplicated(vapply(terms, `[[`, "", "theta"))]
  rows <- ini[rep(which(!is.na(ini$ntheta))[1], length(terms)), ]
  field <- function(name) unlist(lapply(terms, `[[`, name))
  rows[c("name", "est", "lower", "upper", "fix")] <- lapply(
    c("theta", "value", "lower", "upper", "fixed"),
    field
  )
  rows[c("label", "backTransform", "condition", "err")] <- NA_character_
  rows$ntheta <- max(ini$ntheta, na.rm = TRUE) + seq_along(terms)
  rbind(ini[!is.na(ini$ntheta), ], rows, ini[is.na(ini$ntheta), ])
}

# The user's model with these terms added, and any `estimates` as initial values.
with_effects <- function(source, terms, estimates = NULL, parameters = NULL) {
  slots <- unique(lapply(terms, `[[`, "slot"))
  model <- promote(parsed(source), c(slot_parameters(slots), parameters))
  if (!is.null(estimates)) {
    model$ini <- with_estimates(model$ini, estimates)
  }
  model <- with_terms(
    model,
    slots,
    lapply(slots, function(slot) {
      effect_code(Filter(function(term) identical(term$slot, slot), terms), slot$multiplies)
    })
  )
  if (length(terms)) {
    model$ini <- coefficient_rows(model$ini, terms)
  }
  model
}

plain_code <- function(source, estimates, terms) {
  as.list(code_lines(with_effects(source, terms, estimates)$code))
}

# That model as source, in a form that nlmixr2 gets right. `occasions` has, for each eta that is to
# be written out, the values of its column.
plain_source <- function(source, estimates, terms, occasions) {
  model <- with_effects(source, terms, estimates)
  if (length(occasions)) {
    model <- with_occasions_written_out(model, estimates, occasions)
  }
  code <- with_sharp_switches(model$code, c(eta_rows(model$ini)$name, parsed(source)$state))
  ini <- with_whole_blocks(model$ini)
  # Version 7 would move a theta of 0.
  ini$est[!is.na(ini$ntheta) & !ini$fix & ini$est == 0] <- 1e-12
  list(
    source = rebuilt_source(from_source(source), ini, with_dose_times(code)),
    sharpened = !identical(code, model$code)
  )
}

# A fit at the model's initial values, from one call for each of the `blocks` of subjects. nlmixr2
# finds a block's etas itself, unless it has them. `covariance` is put in the fit for its own.
plain_fit <- function(source, data, blocks, cores, est, settings, row_column, covariance) {
  model <- eval(str2lang(source), globalenv())
  set_table_interpolation(settings$rxControl$covsInterpolation)
  fit_of <- function(block) {
    given <- if (!is.null(block$etas)) {
      list(etaMat = block$etas, resetEtaP = 0, maxInnerIterations = 0L)
    }
    control <- do.call(make_control, c(list(est, settings, calcTables = TRUE), given))
    table <- nlmixr2est::tableControl(keep = row_column, cwres = TRUE)
    nlmixr2est::nlmixr2(model, as_frame(block$data), est, control, table = table)
  }
  if (length(blocks) > 1) {
    # It then keeps what it has derived and compiled.
    model <- as_ui(model)
  }
  fit <- fit_of(blocks[[1]])
  if (length(blocks) > 1) {
    others <- on_cores(blocks[-1], function(block) fit_parts(fit_of(block)), cores)
    fit <- joined_fit(fit, c(list(fit_parts(fit)), others))
  }
  fit <- without_added_rows(fit, as_frame(data), row_column)
  if (!is.null(covariance)) {
    set_covariance(fit, covariance)
  }
  list(
    loglik = as.numeric(stats::logLik(fit)),
    warnings = as.list(fit$runInfo),
    rds = as_rds(fit)
  )
}

TABLE_SOLVER <- get0(".foceiSolveWithId", asNamespace("nlmixr2est"))

# For its tables nlmixr2 5 carries covariates forward, whatever rule its likelihood had.
set_table_interpolation <- function(rule) {
  solver <- function(..., covsInterpolation = if (is.null(rule)) "locf" else rule) {
    TABLE_SOLVER(..., covsInterpolation = covsInterpolation)
  }
  if (!is.null(TABLE_SOLVER)) {
    utils::assignInNamespace(".foceiSolveWithId", solver, "nlmixr2est")
  }
}

# setCov() would compile the model once more, so the fit's table of parameters is filled in here.
set_covariance <- function(fit, covariance) {
  table <- fit$parFixedDf
  names <- unlist(covariance$names)
  place <- match(rownames(table), names)
  place[is.na(place)] <- match(typical_name(rownames(table)), names)[is.na(place)]
  kept <- !is.na(place)
  se <- sqrt(diag(covariance$matrix))[place]
  back <- Map(back_transform, table$Estimate, table$`Back-transformed`)
  end <- function(sign) {
    unlist(Map(function(f, x) f(x), back, table$Estimate + sign * stats::qnorm(0.975) * se))
  }
  errors <- list(SE = se, `%RSE` = abs(100 * se / table$Estimate))
  table <- inserted(
    inserted(table, errors, "Estimate"),
    list(`CI Lower` = end(-1), `CI Upper` = end(1)),
    "Back-transformed"
  )

  printed <- fit$parFixed
  shown <- function(x) ifelse(is.na(x), "", as.character(signif(x, 3)))
  interval <- ifelse(
    is.na(table$`CI Lower`),
    "",
    sprintf(" (%s, %s)", shown(table$`CI Lower`), shown(table$`CI Upper`))
  )
  at <- grep("^Back-transformed", names(printed))
  printed[[at]] <- paste0(shown(table$`Back-transformed`), interval)
  names(printed)[at] <- "Back-transformed(95%CI)"

  state <- fit$env
  state$parFixedDf <- table
  state$parFixed <- inserted(printed, lapply(errors, shown), "Est.")
  state$cov <- matrix(
    covariance$matrix[place[kept], place[kept]],
    sum(kept),
    dimnames = rep(list(rownames(table)[kept]), 2)
  )
  state$covMethod <- covariance$method
  if (!identical(fit$parFixedDf$SE, se) || !identical(fit$cov, state$cov)) {
    stop("this version of nlmixr2est did not take the standard errors")
  }
}

# The function by which nlmixr2 turned `estimate` into what it has `shown`.
back_transform <- function(estimate, shown) {
  known <- Filter(
    function(f) isTRUE(all.equal(f(estimate), shown)),
    list(identity, exp, stats::plogis, stats::pnorm)
  )
  c(known, function(x) NA_real_)[[1]]
}

# The table with these columns placed after the one named `after`.
inserted <- function(table, columns, after) {
  others <- setdiff(names(table), names(columns))
  table[names(columns)] <- columns
  table[append(others, names(columns), match(after, others))]
}

# The call that evaluates final_model.R as covstep did, for the comment at its top.
control_call <- function(est, settings, with_etas) {
  if (length(settings$rxControl)) {
    settings$rxControl <- as.call(c(quote(rxode2::rxControl), settings$rxControl))
  }
  settings$sigdig <- max(4, settings$sigdig)
  if (with_etas) {
    settings <- modifyList(
      settings,
      list(etaMat = quote(readRDS("final_fit.rds")$etaMat), resetEtaP = 0, maxInnerIterations = 0)
    )
  }
  evaluating <- list(maxOuterIterations = 0, covMethod = "")
  deparse1(as.call(c(as.name(paste0(est, "Control")), evaluating, settings)))
}

saem_estimates <- function(source, data, etas) {
  control <- nlmixr2est::saemControl(print = 0, seed = 99, covMethod = 0L, calcTables = FALSE)
  ini <- nlmixr2est::nlmixr2(from_source(source), as_frame(data), "saem", control)$finalUi$iniDf
  list(
    thetas = as.list(setNames(ini$est, ini$name)[!is.na(ini$ntheta)]),
    omega = omega_of(ini, unlist(etas))
  )
}

# A parameter at each of the `offsets` of its slot, for a contrast.
parameter_values <- function(source, slot, thetas, data, offsets) {
  cbind(parameter_function(source, slot)(thetas, as_frame(data), offsets))
}
