# linCmt() written out as ODEs, for methods that get linCmt() wrong.

with_odes <- function(source) {
  ui <- from_source(source)
  code <- ui$lstExpr
  ends <- ui$predDf$line
  text <- c(code_lines(code[-ends]), if (any(ui$predDf$linCmt)) "covstepF <- linCmt()")
  solved <- rxode2::rxNorm(rxode2::rxGetLin(paste(text, collapse = "\n")))
  found <- as.list(str2lang(regmatches(solved, regexpr("linCmtA\\([^)]*\\)", solved))))
  # Its last arguments are the parameterisation, six parameters and ka. One that is absent is 0.
  given <- setNames(utils::tail(found, 8), c("kind", "first", "v", "a1", "b1", "a2", "b2", "ka"))
  if (!given$kind %in% 1:2) stop("its linCmt() has neither clearances nor rate constants")
  rate <- function(flow, volume) if (given$kind == 1) call("/", flow, volume) else flow
  central <- bquote(-.(rate(given$first, given$v)) * central)
  lines <- list()
  for (number in which(vapply(given[c("a1", "a2")], is.name, NA))) {
    out <- given[[paste0("a", number)]]
    back <- given[[paste0("b", number)]]
    state <- as.name(paste0("peripheral", number))
    flow <- bquote(.(rate(out, given$v)) * central - .(if (given$kind == 1) call("/", out, back) else back) * .(state))
    central <- bquote(.(central) - (.(flow)))
    lines <- c(lines, bquote(d/dt(.(state)) <- .(flow)))
  }
  oral <- is.name(given$ka)
  if (oral) central <- bquote(.(central) + .(given$ka) * depot)
  lines <- c(if (oral) bquote(d/dt(depot) <- -.(given$ka) * depot), bquote(d/dt(central) <- .(central)),
             lines, bquote(concentration <- central / .(given$v)))
  first <- Position(function(x) length(calls_to(x, "linCmt")) > 0, code)
  code <- lapply(code, rewrite, function(x) is_call_to(x, "linCmt"), function(x) quote(concentration))
  ini <- ui$iniDf
  ini$condition[ini$condition %in% "rxLinCmt"] <- "concentration"
  assign("iniDf", ini, envir = ui)
  assign("lstExpr", c(if (oral) quote(cmt(depot)), quote(cmt(central)), append(code, lines, first - 1)), envir = ui)
  as_source(ui)
}
