# The model that gives predictions: as a tree for Python, and compiled for rxode2.

OUTPUT <- "covstep."

# Each endpoint's line gives way to its prediction, and to any variable of its residual model.
solver_code <- function(shape) {
  if (!is.null(shape$exposure)) {
    return(do.call(exposure_code, c(list(shape$source), shape$exposure)))
  }
  ui <- parsed(shape$source)
  model <- with_inputs(shape)
  ends <- endpoints(shape$source, shape$slots)
  at <- vapply(
    ui$predDf$line,
    function(line) Position(function(x) identical(x, ui$lstExpr[[line]]), model$code),
    0
  )
  values <- lapply(seq_along(ends), function(number) {
    roles <- lapply(Filter(function(name) !name %in% model$thetas, ends[[number]]$roles), str2lang)
    c(list(f = as.name(ui$predDf$var[number]), endpoint = number + 0), roles)
  })
  output <- function(name, value) assigning(paste0(OUTPUT, name), value)
  code <- lapply(seq_along(model$code), function(index) {
    if (!index %in% at) {
      return(list(unprinted(model$code[[index]])))
    }
    number <- match(index, at)
    lines <- unname(Map(output, names(values[[number]]), values[[number]]))
    if (length(ends) == 1) {
      return(lines)
    }
    list(call("if", call("==", quote(CMT), ui$predDf$cmt[number]), as.call(c(quote(`{`), lines))))
  })
  outputs <- unique(unlist(lapply(values, names)))
  list(code = c(lapply(outputs, output, 0), do.call(c, code)), outputs = outputs)
}

# The line with ~ for <-, so that rxSolve() does not return its variable.
unprinted <- function(line) rewrite(line, is_assignment, function(x) call("~", x[[2]], x[[3]]))

SPELLINGS <- c(F = "f", lag = "alag")

# Such as "d/dt(depot)", "alag(depot)" or "effect(0)".
target_name <- function(x) {
  if (is_call_to(x, names(SPELLINGS)) && is.name(x[[2]])) {
    x[[1]] <- as.name(SPELLINGS[[as.character(x[[1]])]])
  }
  gsub("[ `]", "", deparse1(x))
}

is_setting <- function(x) is_call_to(x, c("<-", "=", "~"))

# A number, a name, or a list of a function's name and its arguments.
as_tree <- function(x) {
  if (is_setting(x)) {
    return(list("<-", target_name(x[[2]]), as_tree(x[[3]])))
  }
  if (is.call(x)) {
    return(c(list(deparse1(x[[1]], backtick = FALSE)), unname(lapply(as.list(x)[-1], as_tree))))
  }
  if (is.name(x)) {
    as.character(x)
  } else if (is.character(x)) {
    list("text")
  } else {
    as.numeric(x)
  }
}

solver_tree <- function(shape) {
  model <- solver_code(shape)
  list(
    code = lapply(model$code, as_tree),
    outputs = as.list(model$outputs),
    states = as.list(parsed(shape$source)$state)
  )
}

# `shape$probes` names lines such as d/dt(depot), whose values then become outputs too. If
# `shape$explicit`, the records already allow for lag, bioavailability, rate and duration.
solver_model <- function(shape) {
  ui <- parsed(shape$source)
  model <- solver_code(shape)
  probes <- as.character(names(shape$probes))
  variables <- sprintf("%sprobe%d", OUTPUT, seq_along(probes))
  code <- lapply(
    model$code,
    rewrite,
    function(x) is_setting(x) && target_name(x[[2]]) %in% probes,
    function(x) {
      call("{", x, assigning(variables[match(target_name(x[[2]]), probes)], x[[3]]))
    }
  )
  is_dosing <- function(x) {
    is_setting(x) &&
      is_call_to(x[[2]], c("f", "alag", "rate", "dur", names(SPELLINGS))) &&
      is.name(x[[2]][[2]])
  }
  if (shape$explicit) {
    code <- lapply(code, rewrite, is_dosing, function(x) call("~", quote(covstepUnused), x[[3]]))
  }
  reads_cmt <- "CMT" %in% all_symbols(code)
  lines <- c(
    unname(Map(assigning, variables, shape$probes)),
    code,
    if (reads_cmt) assigning(paste0(OUTPUT, "CMT"), quote(CMT)),
    if (is.null(shape$exposure)) c(ui$cmtLines, ui$dvidLine)
  )
  text <- unlist(lapply(lines, deparse, width.cutoff = 500, control = "digits17"))
  outputs <- c(model$outputs, if (reads_cmt) "CMT")
  columns <- c(setNames(paste0(OUTPUT, outputs), outputs), setNames(variables, probes))
  if (length(probes)) {
    columns <- c(columns, setNames(ui$state, sprintf("amount in %s", ui$state)))
  }
  list(model = rxode2::rxode2(paste(text, collapse = "\n")), columns = columns)
}

# `inputs` has a row for each subject of `data`, for each set in turn.
solve_sets <- function(key, shape, settings, data, inputs, rtol, cores) {
  compiled <- remember(paste("solver", key), function() solver_model(shape))
  frame <- as_frame(data)
  colnames(inputs) <- paste0("covstepIn", seq_len(ncol(inputs)))
  control <- solver_settings(settings)
  tight <- c(atol = rtol / 100, rtol = rtol, ssAtol = 1e-9, ssRtol = 1e-7)
  control[names(tight)] <- pmin(tight, unlist(control[names(tight)]))
  # With addDosing = FALSE there would be rows for EVID 2 and for mtime().
  arguments <- list(
    compiled$model,
    inputs[, !colnames(inputs) %in% names(frame), drop = FALSE],
    frame,
    addDosing = NULL,
    returnType = "data.frame",
    cores = as.integer(cores)
  )
  # Back to one thread afterwards, since a forked R hangs if it asks for more.
  setRxThreads(cores)
  on.exit(setRxThreads(1))
  solved <- unclass(do.call(rxode2::rxSolve, c(arguments, control, AS_WRITTEN)))
  lapply(compiled$columns, function(name) cbind(solved[[name]]))
}
