# A call from R as the JSON file that the command reads. Every key passes through as it is.

candidates <- function(parameters, covariates, ...) {
  block <- if (missing(covariates)) {
    list(effects = parameters)
  } else if (missing(parameters)) {
    list(covariates = covariates)
  } else {
    list(parameters = parameters, covariates = covariates)
  }
  list(c(block, list(...)))
}

# Formulas as text, and named vectors as lists, for JSON.
as_plain <- function(x) {
  if (is.language(x)) {
    return(deparse1(x, control = "digits17"))
  }
  if (is.list(x) || !is.null(names(x))) lapply(x, as_plain) else x
}

as_columns <- function(data) {
  if (!is.list(data) && !is.matrix(data)) {
    refuse("{.arg data} must be a data frame or a path.")
  }
  lapply(Filter(function(column) NCOL(column) == 1, as.list(as.data.frame(data))), as_column)
}

as_column <- function(x) {
  if (is.factor(x)) {
    return(list(levels = I(paste(levels(x))), codes = I(as.integer(x) - 1L)))
  }
  if (inherits(x, c("Date", "POSIXt"))) {
    return(list(days = I(as.numeric(as.POSIXct(x)) / 86400)))
  }
  # SPSS declares some values missing, and zap_labels() makes those NA.
  if (inherits(x, "haven_labelled")) {
    x <- haven::zap_labels(x)
  }
  if (is.logical(x)) {
    return(I(as.vector(x)))
  }
  is_number <- is.numeric(x) || identical(class(x), "difftime")
  if (!is_number || inherits(x, "integer64") && any(abs(x) > 2^53, na.rm = TRUE)) {
    return(I(as.character(x)))
  }
  x <- as.double(x)
  # JSON has no infinity, and null would make it a missing value.
  I(
    if (any(is.infinite(x))) {
      lapply(x, function(value) if (is.infinite(value)) format(value) else value)
    } else {
      x
    }
  )
}

refuse <- function(message) {
  cli::cli_abort(message, class = "covstep_error", call = NULL, .envir = parent.frame())
}

# A fit of lme4 or glmmTMB holds only the name of its data, which the command cannot look up.
# The command checks that what is found here is what was fitted.
data_of <- function(model) {
  if (!inherits(model, c("glmmTMB", "merMod"))) {
    return(NULL)
  }
  given <- stats::getCall(model)$data
  for (where in c(environment(stats::formula(model)), rev(sys.frames())[-1], globalenv())) {
    data <- tryCatch(as.data.frame(eval(given, where)), error = function(e) NULL)
    if (length(data)) return(data)
  }
  NULL
}

# The short values that a formula finds outside its data, such as the knots of a spline.
constants_of <- function(formula, data) {
  names <- setdiff(all.vars(formula), c(names(data), "pi", "T", "F"))
  found <- mget(names, environment(formula), ifnotfound = list(NULL), inherits = TRUE)
  Filter(function(x) is.atomic(x) && length(x) %in% 1:20, found)
}

# The fit with its data frame inside it, so that the saved file stands alone.
with_data <- function(model, data) {
  if (is.null(data)) {
    return(model)
  }
  attr(model, "covstep_constants") <- constants_of(stats::formula(model), data)
  if (isS4(model)) {
    model@call$data <- data
  } else {
    model$call$data <- data
  }
  model
}

# Writes the call, and any fit, into the run folder. Gives the paths of both.
write_call <- function(model, candidates, data, settings, out) {
  if (is.function(settings$family)) {
    settings$family <- settings$family()
  }
  if (inherits(settings$family, "family")) {
    settings[c("family", "link")] <- settings$family[c("family", "link")]
  }
  is_text <- is.character(model) || inherits(model, "formula")
  call <- c(
    list(
      model = if (is_text) as_plain(model) else "base.rds",
      candidates = as_plain(as.list(candidates))
    ),
    if (!is.null(data)) {
      list(data = if (is.character(data)) normalizePath(data) else as_columns(data))
    },
    as_plain(Filter(Negate(is.null), settings))
  )
  if (is.character(model) && file.exists(model)) {
    call$model <- normalizePath(model)
  }
  text <- jsonlite::toJSON(call, auto_unbox = TRUE, digits = I(17), na = "null")
  # The same call finds the same folder, and so resumes.
  traits <- tryCatch(format(stats::logLik(model), digits = 15), error = function(e) {
    deparse(if (inherits(model, "rxUi")) model$fun else model)
  })
  own <- data_of(model)
  if (length(own)) {
    traits <- c(
      traits,
      class(model),
      deparse(stats::formula(model)),
      cli::hash_obj_md5(lapply(own, as.vector))
    )
  }
  key <- cli::hash_md5(paste(c(text, traits), collapse = "\n"))
  out <- if (is.null(out)) file.path(tempdir(), paste0("covstep-", key)) else out
  inputs <- file.path(out, "inputs", key)
  dir.create(inputs, recursive = TRUE, showWarnings = FALSE)
  if (!is_text) {
    saveRDS(with_data(model, own), file.path(inputs, "base.rds"))
  }
  writeLines(enc2utf8(text), file.path(inputs, "call.json"), useBytes = TRUE)
  list(plan = normalizePath(file.path(inputs, "call.json")), folder = normalizePath(out))
}
