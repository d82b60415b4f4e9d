# Small questions about model code.

is_call_to <- function(x, names) is.call(x) && is.name(x[[1]]) && as.character(x[[1]]) %in% names

is_assignment <- function(x) is_call_to(x, c("<-", "=")) && is.name(x[[2]])

all_symbols <- function(code) unlist(lapply(code, all.vars, unique = FALSE))

# Every call to one of `names`, at any depth, in reading order.
calls_to <- function(x, names) {
  if (!is.call(x) && !is.list(x)) {
    return(list())
  }
  c(if (is_call_to(x, names)) list(x), do.call(c, lapply(as.list(x), calls_to, names)))
}

assignments <- function(code) Filter(is_assignment, calls_to(code, c("<-", "=")))

assigned_names <- function(code) vapply(assignments(code), function(x) as.character(x[[2]]), "")

# Each variable's first definition. A certain one is unconditional and never assigned again.
definitions <- function(code, only_certain = FALSE) {
  found <- setNames(lapply(assignments(code), `[[`, 3), assigned_names(code))
  if (!only_certain) {
    return(found[!duplicated(names(found))])
  }
  certain <- setdiff(
    assigned_names(Filter(is_assignment, code)),
    names(found)[duplicated(names(found))]
  )
  found[certain]
}

replace_symbols <- function(x, values) do.call(substitute, list(x, values))

# `x` with the definitions in `known` written into it, the last first.
inline <- function(x, known) {
  for (name in rev(names(known))) {
    x <- replace_symbols(x, setNames(list(call("(", known[[name]])), name))
  }
  x
}

unwrap <- function(x) if (is_call_to(x, "(")) unwrap(x[[2]]) else x

# The parts that these operators join, through any brackets.
operands <- function(x, operators) {
  x <- unwrap(x)
  if (!is_call_to(x, operators)) {
    return(list(x))
  }
  do.call(c, lapply(as.list(x)[-1], operands, operators))
}

factors_of <- function(x) operands(x, c("*", "/"))

summands_of <- function(x) operands(x, c("+", "-"))

mentions <- function(x, names) any(all.vars(x) %in% names)

# `x` with each outermost part that `wanted` accepts replaced by `change(part)`.
rewrite <- function(x, wanted, change) {
  if (wanted(x)) {
    return(change(x))
  }
  if (!is.call(x)) {
    return(x)
  }
  as.call(c(x[[1]], lapply(as.list(x)[-1], rewrite, wanted, change)))
}

# The parts joined by an infix operator.
chain <- function(operator, parts) Reduce(function(a, b) call(operator, a, b), parts)

replace_first <- function(x, part, change) {
  done <- FALSE
  rewrite(x, function(y) !done && identical(y, part), function(y) {
    done <<- TRUE
    change(y)
  })
}
