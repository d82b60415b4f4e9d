# For the fit that is handed back: calls and data that Python sends as values.

# glmmTMB would take a bare exp() for its spatial structure.
HOMES <- c(ns = "splines", bs = "splines", exp = "base")
CONSTANTS <- list(`NA` = NA, `Inf` = Inf)

# A call from the tree that `as_call` in refit.py makes.
as_language <- function(tree) {
  if (!is.null(tree[["name"]])) {
    return(if (tree$name %in% names(CONSTANTS)) CONSTANTS[[tree$name]] else as.name(tree$name))
  }
  if (is.null(tree[["call"]])) {
    return(tree$value)
  }
  name <- if (tree$call %in% names(HOMES)) {
    c(HOMES[[tree$call]], tree$call)
  } else {
    strsplit(tree$call, "::")[[1]]
  }
  head <- if (length(name) > 1) {
    call("::", as.name(name[1]), as.name(name[2]))
  } else {
    as.name(tree$call)
  }
  arguments <- lapply(tree$arguments, as_language)
  if (any(nzchar(tree$names))) {
    names(arguments) <- unlist(tree$names)
  }
  as.call(c(head, arguments))
}

# Evaluates `call` from our optimum, or from its own start if that does not give `loglik`.
# `start` gets a function that evaluates the call with more arguments.
refitted <- function(call, home, start, loglik_of, loglik) {
  with_more <- function(...) eval(as.call(c(as.list(call), list(...))), home)
  fit <- tryCatch(with_more(start = start(with_more)), error = function(e) NULL)
  if (!is.null(fit) && isTRUE(abs(loglik_of(fit) - loglik) < 0.02)) fit else with_more()
}
# The data is saved with the fit, so that update() and predict() work in any session.
home_of <- function(data) {
  home <- new.env(parent = globalenv())
  home$analysis_data <- list2DF(lapply(data, function(column) {
    if (is.list(column)) {
      return(factor(column$codes, seq_along(column$levels) - 1, unlist(column$levels)))
    }
    replace(column, is.nan(column), NA)
  }))
  home
}
