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

as_plain <- function(x) {
  if (is.language(x)) return(deparse1(x, control = "digits17"))
  if (is.list(x) || !is.null(names(x))) lapply(x, as_plain) else x
}

as_columns <- function(data) {
  lapply(as.data.frame(data), function(column) {
    if (NCOL(column) > 1) cli::cli_abort("A column of the data is a matrix. Split it.", call = NULL)
    if (is.factor(column)) return(list(levels = I(levels(column)), codes = I(as.integer(column) - 1L)))
    I(if (is.numeric(column) || is.logical(column)) as.vector(column) else as.character(column))
  })
}

# A fit of lme4 or glmmTMB holds only the name of its data, which the command cannot look up.
with_its_data <- function(model, caller) {
  if (!inherits(model, c("glmmTMB", "merMod"))) return(model)
  given <- stats::getCall(model)$data
  look <- function(where) tryCatch(as.data.frame(eval(given, where)), error = function(e) NULL)
  data <- Find(length, lapply(list(environment(stats::formula(model)), caller), look))
  if (isS4(model)) model@call$data <- data else model$call$data <- data
  model
}

write_call <- function(model, candidates, data, settings, out, caller) {
  if (is.function(settings$family)) settings$family <- settings$family()
  if (inherits(settings$family, "family")) settings[c("family", "link")] <- settings$family[c("family", "link")]
  is_text <- is.character(model) || inherits(model, "formula")
  call <- c(
    list(model = if (is_text) as_plain(model) else "base.rds", candidates = as_plain(as.list(candidates))),
    if (!is.null(data)) list(data = if (is.character(data)) normalizePath(data) else as_columns(data)),
    as_plain(Filter(Negate(is.null), settings))
  )
  if (is.character(model) && file.exists(model)) call$model <- normalizePath(model)
  text <- jsonlite::toJSON(call, auto_unbox = TRUE, digits = I(17), na = "null")
  # The same call finds the same folder, and so resumes.
  traits <- tryCatch(stats::logLik(model), error = function(e) deparse(if (inherits(model, "rxUi")) model$fun else model))
  key <- cli::hash_md5(paste(c(text, format(traits, digits = 15)), collapse = "\n"))
  out <- if (is.null(out)) file.path(tempdir(), paste0("covstep-", key)) else out
  inputs <- file.path(out, "inputs", key)
  dir.create(inputs, recursive = TRUE, showWarnings = FALSE)
  if (!is_text) saveRDS(with_its_data(model, caller), file.path(inputs, "base.rds"))
  writeLines(enc2utf8(text), file.path(inputs, "call.json"), useBytes = TRUE)
  list(plan = normalizePath(file.path(inputs, "call.json")), folder = normalizePath(out))
}
