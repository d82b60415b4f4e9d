# Models whose likelihood covstep would get wrong. Each check stops with the cause.

RESIDUAL_TERMS <- c(
  ERROR_SIZES,
  "boxCox",
  "yeoJohnson",
  "tbs",
  "tbsYj",
  "logn",
  "dlnorm",
  "dlogn",
  "combined1",
  "combined2",
  "comb1",
  "comb2",
  "var"
)

refuse_endpoints <- function(ui) {
  if (is.null(ui$predDf)) {
    stop("the model has no endpoint, such as `cp ~ prop(prop.sd)`")
  }
  if (any(ui$predDf$distribution != "norm")) {
    stop("only endpoints with a normal residual error are supported")
  }
  for (line in ui$lstExpr[ui$predDf$line]) {
    error <- if (is_call_to(line[[3]], "|")) line[[3]][[2]] else line[[3]]
    for (term in Filter(function(x) !is_call_to(x, RESIDUAL_TERMS), operands(error, "+"))) {
      stop(deparse1(term), " is not supported in a residual model")
    }
    refuse_dropped_errors(ui, operands(error, "+"))
  }
}

# rxode2 parses these, and then keeps no trace of a part of them.
refuse_dropped_errors <- function(ui, terms) {
  errors <- ui$iniDf$name[!is.na(ui$iniDf$err)]
  keeps_numbers <- !all(errors %in% all_symbols(ui$lstExpr))
  for (role in ROLES) {
    own <- Filter(function(term) is_call_to(term, role[[2]]), terms)
    if (length(own) > 1) {
      stop(
        deparse1(own[[1]]),
        " and ",
        deparse1(own[[2]]),
        " are the same kind of residual error. Keep one"
      )
    }
  }
  is_number <- function(x) !length(all.vars(x)) && !anyNA(eval(x))
  for (term in terms) {
    parameters <- utils::head(
      as.list(term)[-1],
      if (is_call_to(term, c("pow", "powT", "powF"))) 2 else 1
    )
    if (!keeps_numbers && any(vapply(parameters, is_number, NA))) {
      stop(
        "this nlmixr2 cannot use the number in ",
        deparse1(term),
        ". Give it a name in the ini block, with fix()"
      )
    }
  }
}

refuse_population <- function(ui) {
  ini <- ui$iniDf
  if (all(is.na(ini$neta1))) {
    stop("the model has no random effects")
  }
  if (length(ui$mixProbs)) {
    stop("mixture models are not supported")
  }
  if (length(with_prior <- ini$name[!is.na(ini[["prior"]])])) {
    stop(
      with_prior[1],
      " has a prior, and likelihood-ratio tests need plain maximum likelihood. Remove it, or fix the parameter"
    )
  }
  if (length(with_shape <- ini$name[!is.na(ini[["etaDist"]])])) {
    stop(with_shape[1], " has a declared distribution, and only normal etas are supported")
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
  if (length(zero)) {
    stop(
      "the variance of ",
      zero[1],
      " starts at 0, so nlmixr2 would drop it. ",
      "Give it a positive start, or fix it"
    )
  }
}

refuse_neighbouring_records <- function(ui) {
  if (utils::packageVersion("rxode2") >= "5.1.3") {
    return()
  }
  values <- lapply(calls_to(ui$lstExpr, c("<-", "=", "~")), `[[`, 3)
  for (use in calls_to(values, c("lag", "lead", "diff", "first", "last"))) {
    stop(
      "before 5.1.3 rxode2 gets ",
      deparse1(use),
      " wrong. Put those values in a column of the data"
    )
  }
}
