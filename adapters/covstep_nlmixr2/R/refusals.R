# Models whose likelihood covstep would get wrong. Each check stops with the cause.

RESIDUAL_TERMS <- c(SPREADS, "boxCox", "yeoJohnson", "tbs", "tbsYj", "logn", "dlnorm", "dlogn",
                    "combined1", "combined2", "comb1", "comb2", "var")

refuse_endpoints <- function(ui) {
  if (is.null(ui$predDf)) stop("the model has no endpoint, such as `cp ~ prop(prop.sd)`")
  if (any(ui$predDf$distribution != "norm")) stop("only endpoints with a normal residual error are supported")
  for (line in ui$lstExpr[ui$predDf$line]) {
    error <- if (is_call_to(line[[3]], "|")) line[[3]][[2]] else line[[3]]
    for (term in Filter(function(x) !is_call_to(x, RESIDUAL_TERMS), operands(error, "+"))) {
      stop(deparse1(term), " is not supported in a residual model")
    }
  }
}

refuse_population <- function(ui) {
  ini <- ui$iniDf
  if (all(is.na(ini$neta1))) stop("the model has no random effects")
  if (length(ui$mixProbs)) stop("mixture models are not supported")
  if (length(with_prior <- ini$name[!is.na(ini[["prior"]])])) {
    stop(with_prior[1], " has a prior, and likelihood-ratio tests need plain maximum likelihood. Remove it, or fix the parameter")
  }
  if (any(grepl(":same:", ini$condition, fixed = TRUE))) {
    stop("same() is not supported. For etas that vary by occasion, write `iov.cl ~ 0.1 | OCC`")
  }
  etas <- ini[!is.na(ini$neta1), ]
  for (row in which(etas$neta1 != etas$neta2 & etas$est != 0)) {
    joined <- etas$neta1 == etas$neta2 & etas$neta1 %in% c(etas$neta1[row], etas$neta2[row])
    if (any(etas$fix[joined] != etas$fix[row])) stop("an omega block is fixed only in part")
  }
  zero <- etas$name[etas$neta1 == etas$neta2 & etas$est <= 0 & !etas$fix]
  if (length(zero)) stop("the variance of ", zero[1], " starts at 0, so nlmixr2 would drop it. ",
                         "Give it a positive start, or fix it")
}

refuse_neighbouring_records <- function(ui) {
  if (utils::packageVersion("rxode2") >= "5.1.3") return()
  values <- lapply(calls_to(ui$lstExpr, c("<-", "=", "~")), `[[`, 3)
  for (use in calls_to(values, c("lag", "lead", "diff", "first", "last"))) {
    stop("before 5.1.3 rxode2 gets ", deparse1(use), " wrong. Put those values in a column of the data")
  }
}
