# Finding, installing and running the command.

own_environment <- function() file.path(tools::R_user_dir("covstep"), "venv")

find_command <- function() {
  chosen <- getOption("covstep.command", Sys.getenv("COVSTEP_COMMAND"))
  places <- if (nzchar(chosen)) {
    chosen
  } else {
    c(Sys.which("covstep"), file.path(own_environment(), "bin", "covstep"))
  }
  found <- Find(file.exists, places)
  if (is.null(found)) {
    cli::cli_abort(
      call = NULL,
      c(
        "The covstep command is not found.",
        i = "Run {.code install_covstep(\"path/to/the/clone\")}, or set {.code options(covstep.command = )}."
      )
    )
  }
  unname(found)
}

# So that fits are made by this very R, with the packages that this session sees.
this_r <- function() {
  c(
    "current",
    COVSTEP_R_HOME = R.home(),
    R_HOME = R.home(),
    R_LIBS = paste(.libPaths(), collapse = .Platform$path.sep)
  )
}

install_covstep <- function(source = ".", python = "python3") {
  if (!file.exists(file.path(source, "pyproject.toml"))) {
    cli::cli_abort("{.file {source}} is not a clone of covstep.")
  }
  place <- function(name) file.path(own_environment(), "bin", name)
  processx::run(python, c("-m", "venv", own_environment()), echo = TRUE)
  wanted <- paste0(normalizePath(source), "[nlmixr2]")
  processx::run(place("pip"), c("install", "--quiet", wanted), echo = TRUE, env = this_r())
  invisible(place("covstep"))
}

plain_command <- function(...) {
  done <- processx::run(
    find_command(),
    c(...),
    env = this_r(),
    error_on_status = FALSE,
    encoding = "UTF-8"
  )
  if (done$status != 0) {
    cli::cli_abort(
      "{sub('^error: ', '', trimws(done$stderr))}",
      class = "covstep_error",
      call = NULL
    )
  }
  done$stdout
}

# Shows the command's events as they come, and gives the lines of its summary.
follow <- function(arguments, quiet) {
  log <- tempfile()
  process <- processx::process$new(
    find_command(),
    c(arguments, "--events"),
    stdout = "|",
    stderr = log,
    env = this_r(),
    encoding = "UTF-8",
    cleanup_tree = TRUE
  )
  on.exit({
    if (process$is_alive()) {
      process$interrupt()
      process$wait(15000)
      cli::cli_inform("Stopped. Finished fits are kept, and the same call resumes.")
    }
    process$kill_tree()
    unlink(log)
  })
  summary <- failure <- bar <- NULL
  while (process$is_incomplete_output()) {
    process$poll_io(200)
    for (event in lapply(process$read_output_lines(), jsonlite::parse_json)) {
      if (event$event == "error") {
        failure <- event$message
      }
      if (event$event == "finished") {
        summary <- character()
      }
      if (event$event == "text" && !is.null(summary)) {
        summary <- c(summary, event$text)
      }
      if (quiet || !is.null(summary)) {
        next
      }
      switch(
        event$event,
        text = cli::cli_verbatim(event$text),
        work_started = bar <- cli::cli_progress_bar(
          event$what,
          total = event$count,
          auto_terminate = FALSE
        ),
        fit_finished = ,
        work_finished = if (!is.null(bar)) cli::cli_progress_update(id = bar)
      )
    }
  }
  process$wait()
  if (is.null(summary)) {
    if (is.null(failure)) {
      failure <- paste(utils::tail(readLines(log, warn = FALSE), 10), collapse = "\n")
    }
    cli::cli_abort("{failure}", class = "covstep_error", call = NULL)
  }
  summary
}
