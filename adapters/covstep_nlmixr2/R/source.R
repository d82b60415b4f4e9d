# Reading the user's model, in whatever form it comes.

# These move the likelihood. The other settings of a fit belong to the outer optimiser.
LIKELIHOOD_SETTINGS <- c("interaction", "nAGQ", "addProp", "sumProd")
SOLVER_SETTINGS <- c(
  "covsInterpolation",
  "naInterpolation",
  "method",
  "addlKeepsCov",
  "addlDropSs",
  "ssAtDoseTime",
  "ss2cancelAllPending",
  "minSS",
  "maxSS"
)
TOLERANCES <- c("atol", "rtol", "ssAtol", "ssRtol")

is_fit <- function(x) inherits(x, "nlmixr2FitCore")

is_model <- function(x) {
  is_fit(x) ||
    inherits(x, "rxUi") ||
    (is.function(x) && all(c("ini", "model") %in% all.names(body(x))))
}

read_model <- function(path) {
  if (grepl("\\.rds$", path, ignore.case = TRUE)) {
    return(readRDS(path))
  }
  found <- new.env(parent = globalenv())
  last <- source(path, local = found, chdir = TRUE, encoding = "UTF-8-BOM")$value
  if (is_model(last)) {
    return(last)
  }
  models <- Filter(is_model, as.list(found))
  if (length(models) != 1) {
    stop("it defines ", length(models), " models. End the file with the name of the one to use")
  }
  models[[1]]
}

as_ui <- function(model) {
  if (is_fit(model)) {
    model <- model$finalUi
  }
  rxode2::rxUiDecompress(if (is.function(model)) with_reasons(rxode2::rxode2(model)) else model)
}

# rxode2's error may only say "see above", of messages that the user never sees.
with_reasons <- function(parsing) {
  said <- character()
  withCallingHandlers(
    parsing,
    message = function(m) {
      said <<- c(said, strsplit(cli::ansi_strip(conditionMessage(m)), "\n")[[1]])
    },
    error = function(e) {
      reasons <- trimws(grep("^(\u2139|i |[0-9]{3}:|\\s*$)", said, value = TRUE, invert = TRUE))
      if (endsWith(conditionMessage(e), "see above") && length(reasons)) {
        stop(paste(reasons, collapse = " "))
      }
    }
  )
}

# Text is the form that travels: it is free of comments and environments, and can be digested.
as_source <- function(ui) {
  definition <- ui$fun
  body(definition) <- rewrite(
    body(definition),
    function(x) is_call_to(x, "ini"),
    with_joined_blocks
  )
  lines <- deparse(
    definition,
    width.cutoff = 500,
    control = c("keepNA", "keepInteger", "niceNames")
  )
  paste(lines, collapse = "\n")
}

rebuilt_source <- function(ui, ini, code) {
  assign("iniDf", ini, envir = ui)
  assign("lstExpr", code, envir = ui)
  as_source(ui)
}

from_source <- function(source) as_ui(eval(str2lang(source), globalenv()))

# Parsing takes a fifth of a second, so what is needed of the user's model is kept.
parsed <- function(source, ui = from_source(source)) {
  remember(digest::digest(source), function() {
    parts <- c("lstExpr", "iniDf", "predDf", "state", "allCovs", "cmtLines", "dvidLine")
    sapply(parts, function(part) eval(call("$", ui, as.name(part))), simplify = FALSE)
  })
}

# The settings of a given fit that move its likelihood.
fit_settings <- function(fit) {
  control <- fit$control
  solver <- unclass(control$rxControl)
  default <- unclass(rxode2::rxControl())
  changed <- Filter(function(n) !identical(solver[[n]], default[[n]]), SOLVER_SETTINGS)
  if (isFALSE(control$genRxControl)) {
    changed <- c(changed, TOLERANCES)
  }
  settings <- unclass(control)[intersect(LIKELIHOOD_SETTINGS, names(control))]
  solver <- lapply(solver[intersect(changed, names(solver))], function(x) unname(x[1]))
  c(settings, if (length(solver)) list(rxControl = solver))
}

occasion_rows <- function(ini) !is.na(ini$neta1) & ini$condition != "id"

eta_rows <- function(ini) ini[!is.na(ini$neta1) & ini$neta1 == ini$neta2, ]

describe_file <- function(path) describe(read_model(path))

# The reverse of as_tree().
from_tree <- function(tree) {
  if (is.list(tree)) {
    return(as.call(lapply(tree, from_tree)))
  }
  if (is.character(tree)) as.name(tree) else tree
}

# For a model whose lines Python has made. Printing it puts in the brackets.
describe_trees <- function(ini, code) {
  block <- function(name, lines) list(name, c("{", lines))
  body <- from_tree(list("{", block("ini", ini), block("model", code)))
  text <- deparse(call("function", NULL, body), width.cutoff = 500)
  describe(eval(str2lang(paste(text, collapse = "\n")), globalenv()))
}

# All that prepare.py needs to know of a model. Stops for one that cannot be used.
describe <- function(model) {
  if (!is_model(model)) {
    refuse_kind(model)
  }
  ui <- as_ui(model)
  refuse_endpoints(ui)
  refuse_population(ui)
  refuse_neighbouring_records(ui)
  ini <- ui$iniDf
  code <- ui$lstExpr
  occasions <- unique(ini$condition[occasion_rows(ini)])
  covariates <- setdiff(ui$allCovs, occasions)
  plain <- with_indicators(
    lapply(code, function(x) with_bracketed_links(with_bracketed_signs(with_true_gamma(x)))),
    ui$allCovs
  )
  source <- rebuilt_source(ui, ini, plain$code)
  # Each parse changes the order of the etas in a block with a zero, and every R must have the same.
  if (identical(plain$code, code) && all(ini$est[!is.na(ini$neta1)] != 0)) {
    parsed(source, ui)
  }
  odes <- if (length(calls_to(code, "linCmt"))) with_odes(source)
  solved <- if (is.null(odes)) source else odes$source
  list(
    source = solved,
    lincmt = if (!is.null(odes)) {
      list(source = source, numbered = odes$numbered, plain = has_only_variables(code))
    },
    states = as.list(parsed(solved)$state),
    code = as.list(code_lines(code)),
    covariates = as.list(covariates),
    indicators = plain$indicators,
    modelled = as.list(Filter(function(name) length(calls_to(code, name)) > 0, c("rate", "dur"))),
    in_dose_timing = as.list(timing_names(code)),
    occasions = as.list(occasions),
    variables = as.list(unique(c(
      assigned_names(code),
      parsed(solved)$state,
      ini$name[!is.na(ini$ntheta)],
      if (any(ui$predDf$linCmt)) "concentration"
    ))),
    symbols = as.list(unique(c(all_symbols(parsed(solved)$lstExpr), ini$name))),
    parameters = parameter_names(parsed(source)),
    versions = versions(),
    settings_known = as.list(KNOWN),
    fit = if (is_fit(model)) {
      ofv <- if (
        model$est %in% c("focei", "foce", "laplace", "agq") && isTRUE(is.finite(model$objf))
      ) {
        model$objf
      }
      list(
        est = model$est,
        ofv = ofv,
        control = fit_settings(model),
        data = as_columns(model$origData)
      )
    }
  )
}

# No ODE, initial amount, or line such as alag(depot).
has_only_variables <- function(code) {
  length(assignments(code)) == length(calls_to(code, c("<-", "=")))
}

code_lines <- function(code) unlist(lapply(code, deparse, width.cutoff = 500))

# The names that decide when a dose begins or ends. Predictions have kinks along them.
timing_names <- function(code) {
  lines <- Filter(
    function(x) is_call_to(x[[2]], c("alag", "lag", "dur", "rate", "mtime")),
    calls_to(code, c("<-", "="))
  )
  unique(unlist(lapply(lines, function(x) all.vars(inline(x[[3]], definitions(code))))))
}

# nlmixr2 turns log(0) into a finite number and then converges to a wrong likelihood.
outside_domain <- function(source, data) {
  ui <- parsed(source)
  data <- as_frame(data)
  known <- definitions(ui$lstExpr, only_certain = TRUE)
  for (use in calls_to(ui$lstExpr, c("log", "log10", "log2", "^", "**"))) {
    is_power <- as.character(use[[1]]) %in% c("^", "**")
    if (is_power && !length(all.vars(use[[3]]))) {
      next
    }
    argument <- inline(use[[2]], known)
    if (!length(all.vars(argument)) || !all(all.vars(argument) %in% ui$allCovs)) {
      next
    }
    values <- eval(argument, data, asNamespace("rxode2"))
    bad <- which(if (is_power) values < 0 else values <= 0)
    if (length(bad)) return(list(code = deparse1(use), rows = as.list(bad)))
  }
  NULL
}
