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
    if (is.list(column)) {
      return(unlist(column$levels)[as.integer(column$codes) + 1L])
    }
    replace(column, is.nan(column), NA)
  }))
}

# The reverse, for a data frame that came with a fit. Each column keeps its type.
as_columns <- function(frame) {
  lapply(Filter(function(column) NCOL(column) == 1, as.list(frame)), function(x) {
    if (inherits(x, "haven_labelled")) {
      x <- haven::zap_labels(x)
    }
    if (inherits(x, c("Date", "POSIXt"))) {
      return(list(days = cbind(as.numeric(as.POSIXct(x)) / 86400)))
    }
    if (inherits(x, "integer64")) {
      x <- bit64::as.double.integer64(x)
    }
    if (is.numeric(x) || identical(class(x), "difftime")) {
      return(cbind(as.numeric(x)))
    }
    labels <- if (is.factor(x)) x else factor(as.character(x))
    list(
      codes = cbind(as.numeric(labels) - 1),
      levels = as.list(paste(levels(labels))),
      factor = is.factor(x)
    )
  })
}

refuse_kind <- function(x) {
  backends <- c(
    lmerMod = "mixedlm",
    lmerModLmerTest = "mixedlm",
    glmerMod = "glmmtmb",
    glmmTMB = "glmmtmb",
    rxUi = "nlmixr2",
    nlmixr2FitCore = "nlmixr2"
  )
  for (kind in intersect(class(x), names(backends))) {
    stop("it is of class ", kind, ', which needs backend = "', backends[[kind]], '"')
  }
  stop(
    "it is of class ",
    class(x)[1],
    ". covstep takes a fit of lmer, glmer, glmmTMB or nlmixr2, ",
    "an nlmixr2 model, or a formula with random effects"
  )
}

as_rds <- function(x) {
  path <- tempfile()
  on.exit(unlink(path))
  saveRDS(x, path)
  readBin(path, "raw", file.size(path))
}

r_version <- function() R.version.string
