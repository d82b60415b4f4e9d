# Which variables of a model can carry an effect, on what scale, and how the effect is put in.

LINKS <- c("expit", "probitInv", "pnorm", "phi", "plogis")

theta_rows <- function(ini) !is.na(ini$ntheta) & is.na(ini$err)

is_exponential <- function(x) is_call_to(x, "exp") || (is_call_to(x, c("^", "**")) && is.numeric(x[[2]]))

is_one_plus_exp <- function(x) {
  parts <- summands_of(x)
  is_call_to(x, "+") && length(parts) == 2 && any(vapply(parts, identical, NA, 1)) &&
    any(vapply(parts, is_call_to, NA, "exp"))
}

# "log", "link" (expit and the like), "logistic" (the same, written out) or "plain".
scale_of <- function(expanded, thetas, etas) {
  parts <- factors_of(expanded)
  lead <- Filter(function(x) mentions(x, etas), parts)
  if (!length(lead)) lead <- Filter(function(x) mentions(x, thetas), parts)
  if (any(vapply(lead, is_one_plus_exp, NA))) {
    bare <- Filter(Negate(is_one_plus_exp), lead)
    inner <- unlist(lapply(Filter(is_one_plus_exp, lead), all.vars))
    if (all(unlist(lapply(bare, all.vars)) %in% inner)) return("logistic")
  }
  if (is_call_to(lead[[1]], LINKS)) return("link")
  if (any(vapply(lead, is_exponential, NA))) "log" else "plain"
}

refusal <- function(name, code, scale) {
  at <- which(vapply(code, function(x) name %in% assigned_names(list(x)), NA))
  once <- name %in% names(definitions(code, only_certain = TRUE))
  if (!once && scale != "log") return("it is assigned more than once and is not log-normal")
  if (name %in% all_symbols(code[setdiff(min(at):max(at), at)])) {
    return("it is used before its last assignment")
  }
  needed <- switch(scale, link = LINKS, logistic = "exp")
  if (length(needed) && !length(calls_to(definitions(code)[[name]], needed))) {
    return("its transformation is applied in another variable; name that one")
  }
  ""
}

# A theta that is used as it stands becomes a parameter through `name <- tv.name`.
promote <- function(ui, names) {
  code <- ui$lstExpr
  ini <- ui$iniDf
  for (name in intersect(names, ini$name)) {
    ini$name[ini$name == name] <- typical_name(name)
    code <- c(call("<-", as.name(name), as.name(typical_name(name))), code)
  }
  list(code = code, ini = ini)
}

typical_name <- function(name) paste0("tv.", name)

describe_parameters <- function(ui) {
  code <- ui$lstExpr
  ini <- ui$iniDf
  thetas <- ini$name[theta_rows(ini)]
  etas <- ini$name[!is.na(ini$neta1)]
  known <- definitions(code)
  found <- list()
  for (name in names(known)) {
    expanded <- inline(known[[name]], known[seq_len(match(name, names(known)) - 1)])
    dynamic <- mentions(expanded, ui$state) || "linCmt" %in% all.names(expanded)
    if (dynamic || !mentions(expanded, thetas)) next
    scale <- scale_of(expanded, thetas, etas)
    found[[name]] <- list(
      scale = scale, refusal = refusal(name, code, scale), has_eta = mentions(known[[name]], etas)
    )
  }
  for (name in thetas) found[[name]] <- list(scale = "plain", refusal = "", has_eta = FALSE)
  found
}

# On a log-normal parameter `term` is a factor; on the others it is added beside the typical value.
with_term <- function(rhs, scale, term, thetas) {
  add_inside <- function(sign) function(x) { x[[2]] <- call(sign, x[[2]], term); x }
  switch(scale,
    log = chain("*", c(rhs, operands_kept(term))),
    link = {
      first <- calls_to(rhs, LINKS)[[1]]
      rewrite(rhs, function(x) identical(x, first), add_inside("+"))
    },
    logistic = {
      odds_form <- length(calls_to(rhs, "exp")) > 1
      rewrite(rhs, function(x) is_call_to(x, "exp"), add_inside(if (odds_form) "+" else "-"))
    },
    plain = {
      typical <- Find(function(x) mentions(x, thetas), factors_of(rhs))
      if (is.null(typical) || length(factors_of(rhs)) == 1) return(call("+", rhs, term))
      rewrite(rhs, function(x) identical(x, typical), function(x) call("+", x, term))
    }
  )
}

operands_kept <- function(x) if (is_call_to(x, "*")) c(operands_kept(x[[2]]), x[[3]]) else list(x)

add_term <- function(code, name, scale, term, thetas) {
  at <- max(which(vapply(code, function(x) name %in% assigned_names(list(x)), NA)))
  if (!name %in% names(definitions(code, only_certain = TRUE))) {
    code <- append(code, call("<-", as.name(name), as.name(name)), at)
    at <- at + 1
  }
  code[[at]][[3]] <- with_term(code[[at]][[3]], scale, term, thetas)
  code
}

slot_term <- function(slot) {
  if (slot$scale == "log") call("exp", as.name(slot$column)) else as.name(slot$column)
}

# The model with one data column, its slot, added to each parameter. All effects enter through it.
with_slots <- function(ui, slots) {
  model <- promote(ui, names(slots))
  thetas <- model$ini$name[theta_rows(model$ini)]
  for (name in names(slots)) {
    model$code <- add_term(model$code, name, slots[[name]]$scale, slot_term(slots[[name]]), thetas)
  }
  model
}

rebuild <- function(ui, model) {
  assign("iniDf", model$ini, envir = ui)
  assign("lstExpr", model$code, envir = ui)
  ui
}

# A function from thetas and etas (0 unless given), data and the slot's value to the parameter's value.
parameter_function <- function(ui, name, slot) {
  model <- with_slots(ui, setNames(list(slot), name))
  known <- definitions(model$code)
  expanded <- inline(known[[name]], known[seq_len(match(name, names(known)) - 1)])
  etas <- model$ini$name[!is.na(model$ini$neta1)]
  etas <- setNames(as.list(numeric(length(etas))), etas)
  function(estimates, data, offset) {
    values <- c(modifyList(etas, as.list(estimates)), setNames(list(offset), slot$column), data)
    eval(expanded, c(values, list(t = data$TIME, time = data$TIME)), asNamespace("rxode2"))
  }
}

# For each estimated theta and each eta that acts on this parameter alone: the change of the slot,
# row by row, that equals a unit change of it.
slot_equivalents <- function(source, name, slot, data) {
  model <- promote(from_source(source), name)
  ini <- model$ini[is.na(model$ini$err) & !occasion_rows(model$ini), ]
  certain <- definitions(model$code, only_certain = TRUE)
  if (!name %in% names(certain)) return(list(size = 1, terms = list()))
  uses <- table(all_symbols(model$code))
  private <- certain[setdiff(intersect(names(certain), names(uses)[uses == 2]), name)]
  own <- intersect(ini$name[!ini$fix | !is.na(ini$neta1)], all.vars(inline(certain[[name]], private)))
  value <- parameter_function(from_source(source), name, slot)
  # Away from the initial values, where 0 or 1 would make unlike things look alike.
  at <- setNames(ini$est * 1.0137 + 1e-6, ini$name)
  slope <- function(f, h) (f(h) - f(-h)) / (2 * h)
  size <- if (slot$scale == "plain") mean(abs(value(at, data, 0))) else 1
  by_slot <- slope(function(h) value(at, data, h), 1e-5 * size)
  equivalent <- function(theta) {
    moved <- function(h) value(replace(at, theta, at[[theta]] + h), data, 0)
    column <- slope(moved, 1e-5 * max(abs(at[[theta]]), 0.01)) / by_slot
    list(at = at[[theta]], is_eta = !is.na(ini$neta1[ini$name == theta]),
         column = rep_len(column, length(data$TIME)))
  }
  list(size = size, terms = sapply(own[uses[own] == 1], equivalent, simplify = FALSE))
}
