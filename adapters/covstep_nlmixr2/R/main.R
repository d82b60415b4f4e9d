# The one entry point: an R error comes back as a value, and notes are not errors.

# rxode2 makes new closures for each omega. Compiling them costs more than the evaluation itself.
invisible(compiler::enableJIT(0))
suppressMessages({
  library(rxode2)
  library(nlmixr2est)
})
setRxThreads(1)
# Without these nlmixr2 answers an error by starting again from other values, unasked.
options(nlmixr2.retryFocei = FALSE, nlmixr2.resetCache = FALSE, cli.num_colors = 1)

# rxode2 calls these two for every line that it parses, which is a third of its compile time.
# Their answers depend only on their arguments and its options, so the last one is kept.
remember <- function(name) {
  real <- utils::getFromNamespace(name, "rxode2")
  last <- NULL
  utils::assignInNamespace(name, ns = "rxode2", function(...) {
    key <- list(.Options[startsWith(names(.Options), "rxode2")], ...)
    if (!identical(key, last$key)) last <<- list(key = key, value = real(...))
    last$value
  })
}
remember("rxVersion")
remember("rxSyncOptions")

dispatch <- function(name, arguments) {
  tryCatch(
    list(value = suppressWarnings(suppressMessages(do.call(name, arguments, envir = environment(dispatch))))),
    error = function(e) list(error = conditionMessage(e))
  )
}
