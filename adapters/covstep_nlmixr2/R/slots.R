# Putting an effect into a model's code. Its way is one of those that parameters.R finds:
#
#   whole     a factor on the parameter
#   typical   a factor on its typical value, where an eta is added to that
#   beside    a term beside its typical value
#   added     the same for any parameter, inside whatever multiplies it
#   link      a term inside expit() or the like
#   logistic  the same, where that is written out
#   odds      a term on the logit of a fraction

# `random` are the etas, and the variables that hold one.
with_term <- function(rhs, way, term, ini, random) {
  add_inside <- function(sign) {
    function(x) {
      x[[2]] <- call(sign, x[[2]], term)
      x
    }
  }
  switch(
    way,
    whole = with_bracketed_links(chain("*", c(rhs, operands_kept(term)))),
    typical = on_typical(rhs, ini, function(x) chain("*", c(x, operands_kept(term))), TRUE),
    beside = on_typical(rhs, ini, function(x) call("+", x, term), FALSE),
    added = {
      parts <- apart(rhs, random)
      if (is.null(parts$typical)) {
        call("+", rhs, term)
      } else {
        chain("*", c(call("+", parts$typical, term), parts$random))
      }
    },
    # Unlike expit(logit(p) + term), this is smooth at 0 and 1.
    odds = bquote(.(rhs) / (.(rhs) + (1 - .(rhs)) * exp(-(.(term))))),
    link = {
      first <- calls_to(rhs, LINKS)[[1]]
      rewrite(rhs, function(x) identical(x, first), add_inside("+"))
    },
    logistic = {
      odds_form <- length(calls_to(rhs, "exp")) > 1
      rewrite(rhs, function(x) is_call_to(x, "exp"), add_inside(if (odds_form) "+" else "-"))
    }
  )
}

# A product as its typical value and its random factors: exp(a + eta) is exp(a) and exp(eta).
apart <- function(x, random) {
  x <- unwrap(x)
  if (!mentions(x, random)) {
    return(list(typical = x))
  }
  if (is_call_to(x, "*")) {
    sides <- lapply(as.list(x)[-1], apart, random)
    return(list(
      typical = chain("*", unlist(lapply(sides, `[[`, "typical"))),
      random = unlist(lapply(sides, `[[`, "random"))
    ))
  }
  if (is_call_to(x, "/") && !mentions(x[[3]], random)) {
    above <- apart(x[[2]], random)
    if (!is.null(above$typical)) {
      return(list(typical = call("/", above$typical, x[[3]]), random = above$random))
    }
  }
  if (is_call_to(x, "exp")) {
    parts <- operands(x[[2]], "+")
    is_random <- vapply(parts, mentions, NA, random)
    exp_of <- function(own) call("exp", chain("+", parts[own]))
    if (!all(is_random)) {
      return(list(typical = exp_of(!is_random), random = list(exp_of(is_random))))
    }
  }
  list(random = list(x))
}

# In a + b + eta the typical value is a + b. In a * (1 + eta) it is a, and a factor takes it whole.
on_typical <- function(rhs, ini, change, multiplies) {
  if (!multiplies) {
    typical <- Find(function(x) mentions(x, ini$name[theta_rows(ini)]), factors_of(rhs))
    return(
      if (is.null(typical) || length(factors_of(rhs)) == 1) {
        change(rhs)
      } else {
        replace_first(rhs, typical, change)
      }
    )
  }
  parts <- operands(rhs, "+")
  is_eta <- function(x) is.name(x) && as.character(x) %in% eta_rows(ini)$name
  random <- vapply(parts, function(x) any(vapply(operands(x, "*"), is_eta, NA)), NA)
  if (all(random) || !any(random)) {
    change(rhs)
  } else {
    chain("+", c(change(chain("+", parts[!random])), parts[random]))
  }
}

# The factors of a product, each with its own brackets.
operands_kept <- function(x) if (is_call_to(x, "*")) c(operands_kept(x[[2]]), x[[3]]) else list(x)

# The model with each slot's code in its parameter's line. Terms that are part of a typical value go
# in first, then factors, and last the terms that stand beside it.
with_terms <- function(model, slots, terms) {
  random <- random_names(model)
  rank <- function(slot) {
    if (slot$way == "added") {
      1
    } else if (slot$multiplies) {
      2
    } else {
      3
    }
  }
  for (index in order(vapply(slots, rank, 0))) {
    name <- slots[[index]]$parameter
    at <- max(which(vapply(model$code, function(x) name %in% assigned_names(list(x)), NA)))
    if (!name %in% names(definitions(model$code, only_certain = TRUE))) {
      model$code <- append(model$code, call("<-", as.name(name), as.name(name)), at)
      at <- at + 1
    }
    # The typical value can be found only where the etas show.
    if (slots[[index]]$way %in% c("added", "typical")) {
      earlier <- definitions(model$code[seq_len(at - 1)], only_certain = TRUE)
      model$code[[at]][[3]] <- inline(
        model$code[[at]][[3]],
        earlier[intersect(names(earlier), random)]
      )
    }
    model$code[[at]][[3]] <- with_term(
      model$code[[at]][[3]],
      slots[[index]]$way,
      terms[[index]],
      model$ini,
      random
    )
  }
  model
}

# The model with a symbol in each slot. One that multiplies holds the log of its factor.
with_slots <- function(model, slots, symbols) {
  with_terms(
    model,
    slots,
    Map(function(slot, x) if (slot$multiplies) call("exp", x) else x, slots, symbols)
  )
}

# Whether a log-normal parameter is plainly a typical value times its random factors.
has_typical_value <- function(model, name) {
  certain <- definitions(model$code, only_certain = TRUE)
  parts <- apart(
    inline(certain[[name]], certain[seq_len(match(name, names(certain)) - 1)]),
    random_names(model)
  )
  hidden <- setdiff(random_names(model), eta_rows(model$ini)$name)
  !is.null(parts$typical) && !any(all_symbols(parts$random) %in% hidden)
}

# The etas, and the variables that hold one.
random_names <- function(model) {
  random <- eta_rows(model$ini)$name
  for (x in assignments(model$code)) {
    if (mentions(x[[3]], random)) random <- c(random, as.character(x[[2]]))
  }
  random
}
