# Sparing rxode2 work that changes no result. It is a quarter of a small search's time.

# For each model rxode2 asks its own version, whose default takes a whole sessionInfo().
local({
  quick <- rxode2::rxVersion
  if ("version" %in% names(formals(quick))) {
    formals(quick)$version <- format(packageVersion("rxode2"))
    utils::assignInNamespace("rxVersion", quick, "rxode2")
  }
})

# It copies its options into its namespace again and again, though they have not changed.
local({
  sync <- rxode2::rxSyncOptions
  synced <- NULL
  if_changed <- function(...) {
    now <- .Options[startsWith(names(.Options), "rxode2")]
    if (nargs() || !identical(now, synced)) {
      sync(...)
      synced <<- now
    }
  }
  utils::assignInNamespace("rxSyncOptions", if_changed, "rxode2")
})

# It holds every long name or number against each constant that it knows, every time that it is met.
local({
  spelling_of <- get0(".rxFromSEnum", asNamespace("rxode2"))
  spellings <- new.env()
  remembering <- function(x) {
    key <- paste("of", as.character(x))
    if (is.null(spellings[[key]])) {
      spellings[[key]] <- spelling_of(x)
    }
    spellings[[key]]
  }
  if (!is.null(spelling_of) && identical(names(formals(spelling_of)), "x")) {
    utils::assignInNamespace(".rxFromSEnum", remembering, "rxode2")
  }
})

USERS_MAKEVARS <- tools::makevars_user()

# Whether the C compiler optimises from now on. That doubles its time.
set_optimising <- function(optimises) {
  path <- file.path(tempdir(), "Makevars")
  ours <- if (!optimises) "CFLAGS += -O0 -U_FORTIFY_SOURCE"
  writeLines(c(unlist(lapply(USERS_MAKEVARS, readLines)), ours, ""), path)
  Sys.setenv(R_MAKEVARS_USER = path)
  NULL
}
