# linCmt() written out as ODEs. It is never solved as such, since rxode2 5.0 often gets it wrong.

# rxode2's own reading of the call: its parameterisation, six parameters and ka, each 0 if absent.
lincmt_arguments <- function(ui) {
  ends <- ui$predDf$line
  bare <- lapply(ui$lstExpr[ends[ui$predDf$linCmt]], function(line) {
    call("<-", quote(covstepF), line[[2]])
  })
  text <- paste(code_lines(c(ui$lstExpr[-ends], bare)), collapse = "\n")
  solved <- rxode2::rxNorm(rxode2::rxGetLin(text))
  found <- as.list(str2lang(regmatches(solved, regexpr("linCmtA\\([^)]*\\)", solved))))
  setNames(utils::tail(found, 8), c("kind", "p1", "v1", "p2", "p3", "p4", "p5", "ka"))
}

# The volume and the rate constants, in those parameters. The kinds are rxode2's: 1 has clearances,
# 2 rate constants, 3 Vss, 4 and 5 exponents with k21 or A/B, 10 and 11 exponents with coefficients.
micro_constants <- function(kind, peripherals) {
  if (kind == 1) {
    return(alist(v = v1, k10 = p1 / v1, k12 = p2 / v1, k21 = p2 / p3, k13 = p4 / v1, k31 = p4 / p5))
  }
  if (kind == 2) {
    return(alist(v = v1, k10 = p1, k12 = p2, k21 = p3, k13 = p4, k31 = p5))
  }
  if (kind == 3) {
    return(alist(v = v1, k10 = p1 / v1, k12 = p2 / v1, k21 = p2 / (p3 - v1)))
  }
  from_k21 <- alist(k10 = p1 * p2 / k21, k12 = p1 + p2 - k21 - k10)
  if (kind == 4) {
    return(c(alist(v = v1, k21 = p3), from_k21))
  }
  if (kind == 5) {
    return(c(alist(v = v1, k21 = (p3 * p2 + p1) / (p3 + 1)), from_k21))
  }
  c(
    list(A = if (kind == 10) quote(v1) else quote(1 / v1)),
    switch(
      peripherals + 1,
      alist(v = 1 / A, k10 = p1),
      c(alist(v = 1 / (A + p3), k21 = (A * p2 + p3 * p1) * v), from_k21),
      alist(
        v = 1 / (A + p3 + p5),
        total = (A * (p2 + p4) + p3 * (p1 + p4) + p5 * (p1 + p2)) * v,
        product = (A * p2 * p4 + p3 * p1 * p4 + p5 * p1 * p2) * v,
        k21 = (total + sqrt(total^2 - 4 * product)) / 2,
        k31 = total - k21,
        k10 = p1 * p2 * p4 / product,
        k12 = (p1 * p2 + p1 * p4 + p2 * p4 - k21 * (p1 + p2 + p4) - k10 * k31 + k21^2) /
          (k31 - k21),
        k13 = p1 + p2 + p4 - k10 - k12 - total
      )
    )
  )
}

# The lines that stand for linCmt(), and the concentration that it gives.
lincmt_equations <- function(given) {
  peripherals <- sum(vapply(given[c("p2", "p4")], is.name, NA))
  k <- micro_constants(given$kind, peripherals)
  lines <- list()
  if (given$kind <= 3) {
    k <- lapply(k, replace_symbols, given)
  } else {
    variables <- sapply(names(k), function(name) as.name(paste0("lin.", name)))
    lines <- unname(Map(
      function(name, value) call("<-", name, replace_symbols(value, c(given, variables))),
      variables,
      k
    ))
    k <- variables
  }
  oral <- is.name(given$ka)
  central <- if (oral) {
    bquote(.(given$ka) * depot - .(k$k10) * central)
  } else {
    bquote(-.(k$k10) * central)
  }
  outer <- list()
  for (number in seq_len(peripherals)) {
    state <- as.name(paste0("peripheral", number))
    out <- call("*", k[[c("k12", "k13")[number]]], quote(central))
    back <- call("*", k[[c("k21", "k31")[number]]], state)
    central <- bquote(.(central) - .(out) + .(back))
    outer <- c(outer, bquote(d / dt(.(state)) <- .(out) - .(back)))
  }
  depot <- if (oral) bquote(d / dt(depot) <- -.(given$ka) * depot)
  list(
    lines = c(lines, depot, bquote(d / dt(central) <- .(central)), outer),
    value = bquote(central / .(k$v))
  )
}

# The compartments keep their numbers. The peripheral ones, which had none, come last.
with_odes <- function(source) {
  ui <- from_source(source)
  equations <- lincmt_equations(lincmt_arguments(ui))
  code <- ui$lstExpr
  is_lincmt <- function(x) is_call_to(x, "linCmt")
  first <- Position(function(x) length(calls_to(x, "linCmt")) > 0, code)
  bare <- ui$predDf$line[ui$predDf$linCmt]
  code[bare] <- lapply(code[bare], rewrite, is_lincmt, function(x) quote(concentration))
  code <- lapply(code, rewrite, is_lincmt, function(x) equations$value)
  lines <- c(equations$lines, if (length(bare)) call("<-", quote(concentration), equations$value))
  numbered <- lapply(ui$stateDf[["Compartment Name"]], function(name) call("cmt", as.name(name)))
  ini <- ui$iniDf
  ini$condition[ini$condition %in% "rxLinCmt"] <- "concentration"
  list(
    source = rebuilt_source(
      ui,
      ini,
      unique_declarations(c(numbered, append(code, lines, first - 1)))
    ),
    numbered = length(numbered)
  )
}

unique_declarations <- function(code) {
  code[!(duplicated(code) & vapply(code, is_call_to, NA, "cmt"))]
}
