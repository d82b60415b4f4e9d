# Reading the user's model, in whatever form it comes.

# These move the likelihood. The other settings of a fit belong to the outer optimiser.
LIKELIHOOD_SETTINGS <- c("interaction", "nAGQ", "agqLow", "agqHi", "addProp", "sumProd", "stateTrim")
SOLVER_SETTINGS <- c("covsInterpolation", "naInterpolation", "method", "addlKeepsCov", "addlDropSs",
                     "ssAtDoseTime", "minSS", "maxSS")
TOLERANCES <- c("atol", "rtol", "ssAtol", "ssRtol")

is_fit <- function(x) inherits(x, "nlmixr2FitCore")

is_model <- function(x) {
  is_fit(x) || inherits(x, "rxUi") ||
    (is.function(x) && all(c("ini", "model") %in% all.names(body(x))))
}

read_model <- function(path) {
  if (grepl("\\.rds$", path, ignore.case = TRUE)) return(readRDS(path))
  found <- new.env(parent = globalenv())
  last <- source(path, local = found, chdir = TRUE, encoding = "UTF-8-BOM")$value
  if (is_model(last)) return(last)
  models <- Filter(is_model, as.list(found))
  if (length(models) != 1) {
    stop("it defines ", length(models), " models. End the file with the name of the one to use")
  }
  models[[1]]
}

as_ui <- function(model) {
  if (is_fit(model)) model <- model$finalUi
  rxode2::rxUiDecompress(if (is.function(model)) rxode2::rxode2(model) else model)
}

# Text is the form that travels: it is free of comments and environments, and can be digested.
as_source <- function(ui) {
  lines <- deparse(ui$fun, width.cutoff = 500, control = c("keepNA", "keepInteger", "niceNames"))
  paste(lines, collapse = "\n")
}

from_source <- function(source) as_ui(eval(str2lang(source), globalenv()))

# Parsing takes a fifth of a second, so what is needed of the user's model is kept.
parsed <- function(source, ui = from_source(source)) {
  remember(digest::digest(source), function() {
    parts <- c("lstExpr", "iniDf", "predDf", "state", "allCovs", "cmtLines", "dvidLine")
    sapply(parts, function(part) eval(call("$", ui, as.name(part))), simplify = FALSE)
  })
}

fit_settings <- function(fit) {
  control <- fit$control
  solver <- unclass(control$rxControl)
  default <- unclass(rxode2::rxControl())
  changed <- Filter(function(n) !identical(solver[[n]], default[[n]]), SOLVER_SETTINGS)
  if (isFALSE(control$genRxControl)) changed <- c(changed, TOLERANCES)
  settings <- unclass(control)[intersect(LIKELIHOOD_SETTINGS, names(control))]
  solver <- lapply(solver[intersect(changed, names(solver))], function(x) unname(x[1]))
  c(settings, if (length(solver)) list(rxControl = solver))
}

occasion_rows <- function(ini) !is.na(ini$neta1) & ini$condition != "id"

eta_rows <- function(ini) ini[!is.na(ini$neta1) & ini$neta1 == ini$neta2, ]

describe <- function(path) {
  model <- read_model(path)
  if (!is_model(model)) stop("it holds a ", class(model)[1], ", not an nlmixr2 model or fit")
  ui <- as_ui(model)
  ini <- ui$iniDf
  if (is.null(ui$predDf)) stop("the model has no endpoint, such as `cp ~ prop(prop.sd)`")
  if (all(is.na(ini$neta1))) stop("the model has no random effects")
  if (any(ui$predDf$distribution != "norm")) {
    stop("only endpoints with a normal residual error are supported. For others nlmixr2 can leave ",
         "etas far from their optimum, so its likelihoods cannot be compared")
  }
  if (any(grepl("logit|probit", ui$predDf$transform) & grepl("add +", ui$predDf$errType, fixed = TRUE))) {
    stop("logitNorm() and probitNorm() can have an sd or a proportional error, but not both")
  }
  if (length(ui$mixProbs)) stop("mixture models are not supported")
  code <- ui$lstExpr
  occasions <- unique(ini$condition[occasion_rows(ini)])
  etas <- ini[!is.na(ini$neta1), ]
  for (row in which(etas$neta1 != etas$neta2)) {
    joined <- etas$neta1 == etas$neta2 & etas$neta1 %in% c(etas$neta1[row], etas$neta2[row])
    if (any(etas$fix[joined] != etas$fix[row])) stop("an omega block is fixed only in part")
  }
  if (any(occasion_rows(etas) & etas$neta1 != etas$neta2)) stop("etas that vary by occasion cannot be correlated")
  zero <- etas$name[etas$neta1 == etas$neta2 & etas$est <= 0 & !etas$fix]
  if (length(zero)) stop("the variance of ", zero[1], " starts at 0, so nlmixr2 would drop it. ",
                         "Give it a positive start, or fix it")
  plain <- with_indicators(code, ui$allCovs)
  covariates <- setdiff(ui$allCovs, occasions)
  if (length(plain$indicators)) assign("lstExpr", plain$code, envir = ui)
  source <- as_source(ui)
  if (!length(plain$indicators)) parsed(source, ui)
  list(
    source = source,
    has_lincmt = length(calls_to(code, "linCmt")) > 0,
    has_odes = length(calls_to(code, "dt")) > 0,
    additive = all(ui$predDf$errType == "add" & is.na(ui$predDf$a)),
    code = as.list(code_lines(code)),
    covariates = as.list(covariates),
    indicators = plain$indicators,
    modelled = as.list(Filter(function(name) length(calls_to(code, name)) > 0, c("rate", "dur"))),
    timed = as.list(timing_names(code)),
    occasions = as.list(occasions),
    variables = as.list(unique(c(assigned_names(code), ui$state, ini$name[!is.na(ini$ntheta)], if (any(ui$predDf$linCmt)) "concentration"))),
    symbols = as.list(unique(c(all_symbols(plain$code), ini$name))),
    parameters = parameter_names(parsed(source)),
    versions = versions(),
    settings_known = as.list(KNOWN),
    fit = if (is_fit(model)) {
      list(est = model$est, control = fit_settings(model), data = as_columns(model$origData))
    }
  )
}

code_lines <- function(code) unlist(lapply(code, deparse, width.cutoff = 500))

# nlmixr2 takes SEX == "female" for false in every row. A column of 0 and 1 takes its place.
with_indicators <- function(code, covariates) {
  indicators <- list()
  is_covariate <- function(x) is.name(x) && as.character(x) %in% covariates
  is_comparison <- function(x) {
    is_call_to(x, c("==", "!=")) && any(vapply(x[-1], is.character, NA)) && any(vapply(x[-1], is_covariate, NA))
  }
  code <- lapply(code, rewrite, is_comparison, function(x) {
    wanted <- list(column = all.vars(x), level = Find(is.character, as.list(x)))
    if (!list(wanted) %in% indicators) {
      name <- gsub("[^A-Za-z0-9]+", "_", paste(wanted$column, "is", wanted$level))
      indicators[[rev(make.unique(c(all_symbols(code), names(indicators), name), "_"))[1]]] <<- wanted
    }
    call(as.character(x[[1]]), as.name(names(indicators)[match(list(wanted), indicators)]), 1)
  })
  list(code = code, indicators = indicators)
}

# The names that decide when a dose begins or ends. Predictions have kinks along them.
timing_names <- function(code) {
  lines <- Filter(function(x) is_call_to(x[[2]], c("alag", "lag", "dur", "rate", "mtime")), calls_to(code, c("<-", "=")))
  unique(unlist(lapply(lines, function(x) all.vars(inline(x[[3]], definitions(code))))))
}

# nlmixr2 turns log(0) into a finite number and then converges to a wrong likelihood.
outside_domain <- function(source, data) {
  ui <- parsed(source)
  data <- as_frame(data)
  known <- definitions(ui$lstExpr, only_certain = TRUE)
  for (use in calls_to(ui$lstExpr, c("log", "log10", "log2", "^", "**"))) {
    is_power <- as.character(use[[1]]) %in% c("^", "**")
    if (is_power && !length(all.vars(use[[3]]))) next
    argument <- inline(use[[2]], known)
    if (!length(all.vars(argument)) || !all(all.vars(argument) %in% ui$allCovs)) next
    values <- eval(argument, data, asNamespace("rxode2"))
    bad <- which(if (is_power) values < 0 else values <= 0)
    if (length(bad)) return(list(code = deparse1(use), rows = as.list(bad)))
  }
  NULL
}
