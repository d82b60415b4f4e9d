# The one entry point. An error comes back as a value, and so do the warnings.

dispatch <- function(name, arguments) {
  warned <- character()
  keep <- function(w) {
    warned <<- c(warned, conditionMessage(w))
    tryInvokeRestart("muffleWarning")
  }
  run <- function() suppressMessages(do.call(name, arguments, envir = environment(dispatch)))
  reply <- tryCatch(
    list(value = withCallingHandlers(run(), warning = keep)),
    error = function(e) list(error = conditionMessage(e))
  )
  c(reply, list(warnings = as.list(unique(warned))))
}

# A column is numbers, or the codes and levels of text.
as_frame <- function(data) {
  list2DF(lapply(data, function(column) {
    if (is.list(column)) return(unlist(column$levels)[as.integer(column$codes) + 1L])
    replace(column, is.nan(column), NA)
  }))
}

# The reverse, for a data frame that came with a fit.
as_columns <- function(frame) {
  lapply(frame, function(column) {
    if (is.numeric(column)) return(cbind(as.numeric(column)))
    labels <- if (is.factor(column)) column else factor(as.character(column))
    list(codes = cbind(as.numeric(labels) - 1), levels = as.list(levels(labels)), factor = is.factor(column))
  })
}

as_rds <- function(x) {
  path <- tempfile()
  on.exit(unlink(path))
  saveRDS(x, path)
  readBin(path, "raw", file.size(path))
}

r_version <- function() R.version.string
