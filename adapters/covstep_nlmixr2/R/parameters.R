# Which variables of a model can carry an effect, and in what way. slots.R puts it in.

LINKS <- c("expit", "probitInv", "pnorm", "phi", "plogis")

ERROR_SIZES <- c(
  "add",
  "prop",
  "propT",
  "propF",
  "pow",
  "powT",
  "powF",
  "lnorm",
  "logitNorm",
  "probitNorm"
)

# The rows of the ini block that are thetas, and no part of a residual model.
theta_rows <- function(ini) !is.na(ini$ntheta) & is.na(ini$err)

is_exponential <- function(x) {
  is_call_to(x, "exp") || (is_call_to(x, c("^", "**")) && is.numeric(x[[2]]))
}

is_one_plus_exp <- function(x) {
  parts <- summands_of(x)
  is_call_to(x, "+") &&
    length(parts) == 2 &&
    any(vapply(parts, identical, NA, 1)) &&
    any(vapply(parts, is_call_to, NA, "exp"))
}

# "log", "link" (expit and the like), "logistic" (the same, written out) or "plain".
scale_of <- function(expanded, thetas, etas) {
  parts <- factors_of(expanded)
  lead <- Filter(function(x) mentions(x, etas), parts)
  if (!length(lead)) {
    lead <- Filter(function(x) mentions(x, thetas), parts)
  }
  if (length(lead) == 1 && is_call_to(lead[[1]], "ifelse")) {
    branches <- Filter(function(x) mentions(x, c(thetas, etas)), as.list(lead[[1]])[3:4])
    scales <- vapply(branches, scale_of, "", thetas, etas)
    return(if (length(scales) && all(scales == "log")) "log" else "plain")
  }
  if (any(vapply(lead, is_one_plus_exp, NA))) {
    bare <- Filter(Negate(is_one_plus_exp), lead)
    inner <- unlist(lapply(Filter(is_one_plus_exp, lead), all.vars))
    if (all(unlist(lapply(bare, all.vars)) %in% inner)) return("logistic")
  }
  if (is_call_to(lead[[1]], LINKS)) {
    return("link")
  }
  if (any(vapply(lead, is_exponential, NA))) "log" else "plain"
}

# The names that stand as summands inside exp() or a link, directly or through other variables.
shifts_of <- function(code, functions = c("exp", LINKS)) {
  known <- definitions(code, only_certain = TRUE)
  within <- function(x) {
    names <- vapply(Filter(is.name, summands_of(x)), as.character, "")
    c(names, unlist(lapply(known[intersect(names, names(known))], within)))
  }
  # With bounds, expit() is no plain logit.
  uses <- Filter(function(x) length(functions) > 1 || length(x) == 2, calls_to(code, functions))
  unique(unlist(lapply(uses, function(x) within(x[[2]]))))
}

# A theta that is used as it stands becomes a parameter through `name <- tv.name`.
promote <- function(ui, names) {
  code <- ui$lstExpr
  ini <- ui$iniDf
  for (name in intersect(names, ini$name)) {
    ini[ini$name == name, c("err", "condition")] <- NA_character_
    ini$name[ini$name == name] <- typical_name(name)
    code <- c(call("<-", as.name(name), as.name(typical_name(name))), code)
  }
  list(code = code, ini = ini)
}

typical_name <- function(name) paste0("tv.", name)

slot_parameters <- function(slots) unique(vapply(slots, `[[`, "", "parameter"))

# A variable's definition, with those of all earlier variables written into it.
expansion_of <- function(name, code) {
  known <- definitions(code)
  inline(known[[name]], known[seq_len(match(name, names(known)) - 1)])
}

# Whatever can carry an effect, and whether an eta stands in its own line.
parameter_names <- function(ui) {
  thetas <- ui$iniDf$name[theta_rows(ui$iniDf)]
  sizes <- ui$iniDf$name[ui$iniDf$err %in% ERROR_SIZES]
  known <- definitions(ui$lstExpr)
  static <- Filter(
    function(name) {
      expanded <- expansion_of(name, ui$lstExpr)
      mentions(expanded, thetas) &&
        !mentions(expanded, ui$state) &&
        !"linCmt" %in% all.names(expanded)
    },
    names(known)
  )
  has_eta <- lapply(known[static], mentions, eta_rows(ui$iniDf)$name)
  c(has_eta, sapply(setdiff(c(thetas, sizes), static), function(name) FALSE, simplify = FALSE))
}

# The ways in which a factor and any other effect enter a parameter, and what else it allows.
describe_parameter <- function(source, name, data) {
  model <- promote(parsed(source), name)
  expanded <- expansion_of(name, model$code)
  etas <- eta_rows(model$ini)$name
  scale <- scale_of(expanded, model$ini$name[theta_rows(model$ini)], etas)
  values <- tryCatch(
    value_of(model, name, initial_values(model$ini), as_frame(data)),
    error = function(e) NA
  )
  is_shift <- scale == "plain" && name %in% shifts_of(model$code)
  is_single <- name %in% names(definitions(model$code, only_certain = TRUE))
  ways <- switch(
    scale,
    log = "whole",
    link = "link",
    logistic = "logistic",
    plain = if (is_shift) {
      "beside"
    } else if (!mentions(expanded, etas) && isTRUE(all(values > 0))) {
      "whole"
    } else {
      c("typical", "beside")
    }
  )
  at <- which(vapply(model$code, function(x) name %in% assigned_names(list(x)), NA))
  if (!is_single && ways[1] != "whole") {
    stop("it is assigned more than once and is not log-normal")
  }
  if (name %in% all_symbols(model$code[setdiff(min(at):max(at), at)])) {
    stop("it is used before its last assignment")
  }
  needed <- switch(scale, link = LINKS, logistic = "exp")
  if (length(needed) && !length(calls_to(definitions(model$code)[[name]], needed))) {
    stop("its transformation is applied in another variable; name that one")
  }
  is_bare <- is_single && scale == "plain" && !is_shift && !mentions(expanded, etas)
  is_share <- is_bare && isTRUE(all(values > 0 & values < 1))
  is_size <- name %in% parsed(source)$iniDf$name[parsed(source)$iniDf$err %in% ERROR_SIZES]
  reach <- if (is_bare && !is_size) range_of(model, name, as_frame(data)) else c(0, Inf)
  is_logit <- scale == "logistic" ||
    scale == "link" && !length(calls_to(expanded, setdiff(LINKS, c("expit", "plogis"))))
  size <- mean(abs(values))
  list(
    factor = ways[1],
    other = rev(ways)[1],
    size = if (!is_shift && isTRUE(size > 1e-5)) size else 1,
    # For the levels of a factor, where the parameter may change its sign.
    signed = if (reach[1] < 0) {
      "beside"
    } else if (scale == "log" && is_single && isTRUE(all(values < 0))) {
      "added"
    },
    is_fraction = is_share && reach[1] >= 0 && reach[2] >= 0.99 && reach[2] <= 1,
    additive = if (is_single && (scale != "log" || has_typical_value(model, name))) "added",
    proportional = if (ways[1] == "typical" || is_shift) "typical" else "whole",
    logit = if (is_logit) {
      ways[1]
    } else if (is_share) {
      "odds"
    }
  )
}

# The values that a parameter takes as its thetas go to their bounds, one at a time and all at once.
range_of <- function(model, name, data) {
  ini <- model$ini[
    theta_rows(model$ini) &
      !model$ini$fix &
      model$ini$name %in% all.vars(expansion_of(name, model$code)),
  ]
  far <- 1e3 * pmax(abs(ini$est), 1)
  ends <- lapply(list(pmax(ini$lower, -far), pmin(ini$upper, far)), function(x) {
    as.list(setNames(x, ini$name))
  })
  corners <- c(ends, do.call(c, lapply(ends, function(end) split(end, seq_along(end)))))
  at <- function(corner) value_of(model, name, modifyList(initial_values(model$ini), corner), data)
  tryCatch(range(unlist(lapply(corners, at)), na.rm = TRUE), error = function(e) c(0, Inf))
}

# The thetas' initial values, and 0 for each eta.
initial_values <- function(ini) as.list(setNames(ifelse(is.na(ini$ntheta), 0, ini$est), ini$name))

# A parameter's value for each record of `data`.
value_of <- function(model, name, values, data) {
  values <- c(values, data, list(t = data$TIME, time = data$TIME))
  eval(expansion_of(name, model$code), values, asNamespace("rxode2"))
}

# A function from thetas, data and the slot's value to the parameter's value, with the etas at 0.
parameter_function <- function(source, slot) {
  model <- with_slots(promote(parsed(source), slot$parameter), list(slot), list(quote(covstepSlot)))
  function(thetas, data, offset) {
    values <- modifyList(initial_values(model$ini), c(as.list(thetas), list(covstepSlot = offset)))
    value_of(model, slot$parameter, values, data)
  }
}

# For each estimated theta that acts on this parameter alone: the change of the slot, row by row,
# that equals a unit change of it. An effect that these columns span adds no parameter.
spanned_columns <- function(source, slot, size, data) {
  model <- promote(parsed(source), slot$parameter)
  ini <- model$ini[theta_rows(model$ini), ]
  certain <- definitions(model$code, only_certain = TRUE)
  if (!slot$parameter %in% names(certain)) {
    return(list())
  }
  uses <- table(all_symbols(model$code))
  private <- certain[setdiff(intersect(names(certain), names(uses)[uses == 2]), slot$parameter)]
  own <- intersect(ini$name[!ini$fix], all.vars(inline(certain[[slot$parameter]], private)))
  value <- parameter_function(source, slot)
  data <- as_frame(data)
  # Away from the initial values, where 0 or 1 would make unlike things look alike.
  at <- setNames(ini$est * 1.0137 + 1e-6, ini$name)
  slope <- function(f, h) (f(h) - f(-h)) / (2 * h)
  by_slot <- slope(function(h) value(at, data, h), 1e-5 * size)
  lapply(own[uses[own] == 1], function(theta) {
    moved <- function(h) value(replace(at, theta, at[[theta]] + h), data, 0)
    cbind(rep_len(slope(moved, 1e-5 * max(abs(at[[theta]]), 0.01)) / by_slot, nrow(data)))
  })
}
