# The user's model with every parameter as an input. It does not depend on the candidates'
# coefficients, so whatever is built on it compiles once.
#
# The inputs are the thetas, a subject's random effects (one for each occasion) and the slots.

input <- function(number) as.name(paste0("covstepIn", number))

assigning <- function(name, value) call("<-", as.name(name), value)

# `shape` holds the source, the slots, and for each eta its number of copies.
with_inputs <- function(shape) {
  model <- promote(parsed(shape$source), slot_parameters(shape$slots))
  thetas <- model$ini[!is.na(model$ini$ntheta), ]
  copies <- unlist(shape$copies)
  last <- nrow(thetas) + cumsum(copies)
  model <- with_slots(model, shape$slots, lapply(max(last) + seq_along(shape$slots), input))
  # An error given as a number has a row in the ini block, but no name in the code.
  named <- which(is.na(thetas$err) | thetas$name %in% all_symbols(model$code))
  by_occasion <- function(eta) {
    numbers <- seq(to = last[[eta]], length.out = copies[[eta]])
    if (length(numbers) == 1) {
      return(input(numbers))
    }
    occasion <- as.name(paste0("covstepOccasion", match(eta, names(copies))))
    on_occasions(lapply(numbers, input), occasion, seq_along(numbers) + 0)
  }
  zero <- setdiff(eta_rows(model$ini)$name, names(copies))
  head <- c(
    Map(assigning, thetas$name[named], lapply(named, input)),
    Map(assigning, names(copies), lapply(names(copies), by_occasion)),
    lapply(zero, assigning, 0)
  )
  list(code = c(unname(head), model$code), thetas = thetas$name, random = sum(copies))
}

# Code that has each of the `values` on the occasion of its level.
on_occasions <- function(values, occasion, levels) {
  chain(
    "+",
    Map(function(value, level) bquote(.(value) * (.(occasion) == .(level))), values, levels)
  )
}
