# What users call, and the result that they get.

covstep <- function(model, candidates, data = NULL, ..., out = NULL, quiet = FALSE) {
  if (...length() && !all(nzchar(c(...names(), "")[seq_len(...length())]))) {
    cli::cli_abort("Name each setting. Join several blocks of candidates with {.fn c}.")
  }
  run_in(write_call(model, candidates, data, list(...), out), "run", quiet)
}

# Runs a command on the call at `place`, and reads the run folder into a result.
run_in <- function(place, command, quiet, options = list()) {
  flags <- rbind(
    sprintf("--%s", chartr("_", "-", names(options))),
    vapply(options, format, "", scientific = FALSE)
  )
  summary <- follow(c(command, place$plan, "--out", place$folder, flags), quiet)
  result <- jsonlite::read_json(file.path(place$folder, "result.json"), simplifyVector = TRUE)
  result$selected <- as.character(unlist(result$selected))
  for (name in result$tables) {
    result[[name]] <- read_table(place$folder, name, result$text_columns[[name]])
  }
  if ("final_fit.rds" %in% names(result$files)) {
    result$final <- readRDS(file.path(place$folder, "final_fit.rds"))
  }
  # Reading a fit does not load its methods.
  if (!is.null(result$final)) {
    loadNamespace(package_of(result$final))
  }
  if (!result$complete) {
    cli::cli_warn("The search is not complete. Print the result to see why.")
  }
  result[c("plan_file", "folder", "summary")] <- list(place$plan, place$folder, summary)
  structure(result, class = "covstep")
}

package_of <- function(fit) {
  if (isS4(fit)) {
    attr(class(fit), "package")
  } else if (inherits(fit, "glmmTMB")) {
    "glmmTMB"
  } else {
    "nlmixr2est"
  }
}

# Left to guess, read.csv would take the F test for FALSE, and subject 007 for 7.
read_table <- function(folder, name, text_columns) {
  path <- file.path(folder, paste0(name, ".csv"))
  table <- utils::read.csv(
    path,
    colClasses = "character",
    na.strings = character(),
    check.names = FALSE,
    encoding = "UTF-8"
  )
  figures <- !names(table) %in% unlist(text_columns)
  table[figures] <- lapply(table[figures], as_figures)
  # covstep puts a quote before text that a spreadsheet would take for a formula.
  table[] <- lapply(table, function(x) {
    if (is.character(x)) sub("^'(?=['=+@\t\r-])", "", x, perl = TRUE) else x
  })
  table
}

as_figures <- function(x) {
  if (any(x %in% c("True", "False"))) {
    return(as.logical(x))
  }
  if (all(x == "")) rep(NA_real_, length(x)) else utils::type.convert(x, as.is = TRUE)
}

print.covstep <- function(x, ...) {
  writeLines(x$summary)
  invisible(x)
}

analysis <- function(command) {
  force(command)
  function(result, ..., quiet = FALSE) {
    run_in(list(plan = result$plan_file, folder = result$folder), command, quiet, list(...))
  }
}

stability <- analysis("stability")
validate <- analysis("validate")
full <- analysis("full")
compare_methods <- analysis("compare")

explain <- function(result, effect) {
  text <- plain_command("explain", "--", result$folder, effect)
  cat(text)
  invisible(text)
}

report <- function(result, open = interactive()) {
  path <- file.path(result$folder, "report.html")
  if (!file.exists(path)) {
    plain_command("report", result$folder)
  }
  if (open) {
    utils::browseURL(path)
  }
  invisible(path)
}
