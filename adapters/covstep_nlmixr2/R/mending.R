# Rewritings that keep a model's meaning, and steer it round a fault of rxode2 or nlmixr2.

# nlmixr2 takes SEX == "female" for false in every row. A column of 0 and 1 takes its place.
with_indicators <- function(code, covariates) {
  indicators <- list()
  is_covariate <- function(x) is.name(x) && as.character(x) %in% covariates
  is_comparison <- function(x) {
    is_call_to(x, c("==", "!=")) &&
      any(vapply(x[-1], is.character, NA)) &&
      any(vapply(x[-1], is_covariate, NA))
  }
  code <- lapply(code, rewrite, is_comparison, function(x) {
    wanted <- list(column = all.vars(x), level = Find(is.character, as.list(x)))
    if (!list(wanted) %in% indicators) {
      name <- gsub("[^A-Za-z0-9]+", "_", paste(wanted$column, "is", wanted$level))
      indicators[[rev(make.unique(c(all_symbols(code), names(indicators), name), "_"))[
        1
      ]]] <<- wanted
    }
    call(as.character(x[[1]]), as.name(names(indicators)[match(list(wanted), indicators)]), 1)
  })
  list(code = code, indicators = indicators)
}

# rxode2 works out gamma() as its logarithm, and nlmixr2 turns the other two into gamma().
with_true_gamma <- function(x) {
  rewrite(
    x,
    function(y) is_call_to(y, c("gamma", "gammafn", "factorial")) && length(y) == 2,
    function(y) {
      argument <- with_true_gamma(y[[2]])
      call(
        "exp",
        call("lgamma", if (is_call_to(y, "factorial")) call("+", argument, 1) else argument)
      )
    }
  )
}

# rxode2 cannot compile a - -b.
with_bracketed_signs <- function(x) {
  is_doubled <- function(y) is_call_to(y, c("+", "-")) && grepl("^[+-]", deparse1(y[[length(y)]]))
  rewrite(x, is_doubled, function(y) {
    y[[length(y)]] <- call("(", y[[length(y)]])
    with_bracketed_signs(y)
  })
}

# An infusion with SS = 2 into a compartment with f() stops rxode2, unless it also has a lag.
with_zero_lags <- function(source) {
  ui <- from_source(source)
  code <- ui$lstExpr
  targets <- vapply(calls_to(code, c("<-", "=")), function(x) target_name(x[[2]]), "")
  states <- Filter(
    function(state) {
      sprintf("f(%s)", state) %in% targets && !sprintf("alag(%s)", state) %in% targets
    },
    ui$state
  )
  lags <- lapply(states, function(state) call("<-", call("alag", as.name(state)), 0))
  rebuilt_source(
    ui,
    ui$iniDf,
    append(code, lags, max(which(vapply(code, function(x) length(calls_to(x, "dt")) > 0, NA))))
  )
}

# tad() has no value until a dose has been given, and nlmixr2 then gives the subject up.
with_dose_times <- function(code) {
  if (length(calls_to(code, c("is.na", "is.nan", "is.finite")))) {
    return(code)
  }
  lapply(code, rewrite, function(x) is_call_to(x, c("tad", "tlast")), function(x) {
    x[[1]] <- as.name(paste0(x[[1]], 0))
    x
  })
}

# `names`, and every variable that is worked out from them.
dependants <- function(code, names) {
  for (x in assignments(code)) {
    if (any(all.names(x[[3]]) %in% names)) names <- c(names, as.character(x[[2]]))
  }
  names
}

# nlmixr2 gives a comparison the slope of a step 0.1 wide, and so too abs(), min() and max(). In
# if (F > 0) that can move the OFV by hundreds. Scaled by 1e100, the step is too narrow to be met.
# Only what depends on `moving`, the etas and compartments, is ever differentiated.
with_sharp_switches <- function(code, moving) {
  moving <- dependants(code, c(moving, "linCmt"))
  compared <- function(operator, a, b) {
    gap <- if (identical(b, 0)) a else call("-", a, b)
    call(operator, call("*", 1e100, gap), 0)
  }
  is_switch <- function(x) {
    arguments <- if (is_call_to(x, "abs")) {
      1
    } else if (is_call_to(x, c("<", "<=", ">", ">=", "==", "!=", "min", "max"))) {
      2
    }
    identical(length(x) - 1, arguments) && any(all.names(x) %in% moving)
  }
  sharpened <- function(x) {
    rewrite(x, is_switch, function(y) {
      a <- sharpened(y[[2]])
      b <- if (length(y) > 2) sharpened(y[[3]])
      switch(
        as.character(y[[1]]),
        abs = call("ifelse", compared(">", a, 0), a, call("-", a)),
        min = call("ifelse", compared("<", a, b), a, b),
        max = call("ifelse", compared(">", a, b), a, b),
        compared(as.character(y[[1]]), a, b)
      )
    })
  }
  lapply(code, sharpened)
}

# nlmixr2 5 stops at a second eta that varies by occasion. So each occasion gets standard normal
# etas of its own, scaled by thetas: the entries of the Cholesky root of their omega.
with_occasions_written_out <- function(model, estimates, levels) {
  ini <- model$ini
  etas <- unlist(estimates$etas)
  root <- t(chol(estimates$omega))
  standard <- function(k, number) paste0(etas[k], ".z", number)
  lines <- list()
  thetas <- list()
  for (i in match(names(levels), etas)) {
    own <- eta_rows(ini)[eta_rows(ini)$name == etas[i], ]
    parts <- lapply(which(root[i, ] != 0), function(k) {
      name <- if (k == i) paste0("sd.", etas[i]) else paste0(etas[i], ".on.", etas[k])
      thetas[[name]] <<- list(
        theta = name,
        value = root[i, k],
        lower = if (k == i) 0 else -Inf,
        upper = Inf,
        fixed = own$fix
      )
      copies <- lapply(standard(k, seq_along(levels[[etas[i]]])), as.name)
      call("*", as.name(name), on_occasions(copies, as.name(own$condition), levels[[etas[i]]]))
    })
    lines <- c(lines, assigning(etas[i], chain("+", parts)))
  }
  kept <- ini[
    is.na(ini$neta1) | ini$name %in% setdiff(ini$name[!occasion_rows(ini)], names(levels)),
  ]
  numbers <- sort(unique(kept$neta1))
  kept[c("neta1", "neta2")] <- lapply(kept[c("neta1", "neta2")], match, numbers)
  names <- unlist(lapply(names(levels), function(name) {
    standard(match(name, etas), seq_along(levels[[name]]))
  }))
  added <- eta_rows(ini)[rep(1, length(names)), ]
  added[c("name", "est", "fix", "condition", "label")] <- list(names, 1, TRUE, "id", NA_character_)
  added$neta1 <- added$neta2 <- length(numbers) + seq_along(names)
  zero <- lapply(setdiff(eta_rows(ini[occasion_rows(ini), ])$name, names(levels)), assigning, 0)
  list(
    ini = coefficient_rows(rbind(kept, added), unname(thetas)),
    code = c(lines, zero, model$code)
  )
}

# rxode2 prints a block of omega row by row, and for occasions cannot read that back. Nor can it
# read one block in rows beside another that is not.
with_joined_blocks <- function(ini) {
  values_of <- function(line) if (is_call_to(line[[3]], "|")) line[[3]][[2]] else line[[3]]
  is_later_row <- function(line) is_call_to(line, "~") && length(values_of(line)) > 2
  if (!length(calls_to(Filter(is_later_row, as.list(ini[[2]])), "|"))) {
    return(ini)
  }
  lines <- list()
  for (line in as.list(ini[[2]])) {
    if (is_later_row(line)) {
      at <- Position(function(x) is_call_to(x, "~"), lines, right = TRUE)
      above <- values_of(lines[[at]])
      row <- values_of(line)
      entries <- c(if (is.call(above)) as.list(above)[-1] else above, as.list(row)[-1])
      line[[2]] <- call("+", lines[[at]][[2]], line[[2]])
      line[[3]] <- replace_first(line[[3]], row, function(x) as.call(c(row[[1]], entries)))
      lines <- lines[seq_len(at - 1)]
    }
    lines <- c(lines, line)
  }
  call("ini", as.call(lines))
}

# nlmixr2 takes no zero inside a block of omega, so a tiny covariance stands in its place.
with_whole_blocks <- function(ini) {
  etas <- eta_rows(ini)
  block <- etas$neta1
  between <- ini[!is.na(ini$neta1) & ini$neta1 != ini$neta2 & ini$est != 0, ]
  for (row in seq_len(nrow(between))) {
    joined <- block[match(c(between$neta1[row], between$neta2[row]), etas$neta1)]
    block[block %in% joined] <- min(joined)
  }
  ini <- ini[is.na(ini$neta1) | ini$neta1 == ini$neta2 | ini$est != 0, ]
  for (i in seq_along(block)) {
    for (j in which(block == block[i] & etas$neta1 < etas$neta1[i])) {
      if (any(ini$neta1 %in% etas$neta1[i] & ini$neta2 %in% etas$neta1[j])) {
        next
      }
      entry <- etas[i, ]
      entry[c("neta2", "name", "label")] <- list(
        etas$neta1[j],
        sprintf("(%s,%s)", etas$name[j], etas$name[i]),
        NA_character_
      )
      entry$est <- 1e-10 * sqrt(etas$est[i] * etas$est[j])
      ini <- rbind(ini, entry)
    }
  }
  ini[order(!is.na(ini$neta1), ini$ntheta, ini$neta1, ini$neta2), ]
}

# rxode2 writes expit(x, low, high) as a sum with no brackets, so a factor multiplies only `low`.
with_bracketed_links <- function(x) {
  if (!is.call(x)) {
    return(x)
  }
  parts <- lapply(as.list(x)[-1], with_bracketed_links)
  bracketed <- function(part) {
    if (is_call_to(part, c("expit", "probitInv"))) call("(", part) else part
  }
  as.call(c(
    x[[1]],
    if (is_call_to(x, c("*", "/", "^", "**", "-"))) lapply(parts, bracketed) else parts
  ))
}
