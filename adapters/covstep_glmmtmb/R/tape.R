# glmmTMB's objective for matrices that Python has built. Every name here is ours.
# A tape is TMB's record of the objective, from which it takes derivatives.

tapes <- new.env()

versions <- function() {
  # It warns when TMB is not the very version that it was built with; the fits check themselves.
  suppressWarnings(loadNamespace("glmmTMB"))
  if (packageVersion("glmmTMB") < "1.1.10") {
    stop("glmmTMB 1.1.10 or later is needed")
  }
  list(glmmTMB = format(packageVersion("glmmTMB")), TMB = format(packageVersion("TMB")))
}

family_call <- function(family, link, inflated) {
  # R's own Gamma refuses the zeros.
  name <- switch(family, beta = "beta_family", Gamma = if (inflated) "ziGamma" else "Gamma", family)
  home <- if (name %in% getNamespaceExports("stats")) quote(stats) else quote(glmmTMB)
  as.call(list(call("::", home, as.name(name)), link = link))
}

# A sample may lack a visit, which glmmTMB would drop, closing the gap. Records of no weight, in a
# group of their own, keep every visit and add nothing to the likelihood.
spare_records <- function(blocks) {
  lacking <- Filter(function(block) block$structure == "ar1" && any(colSums(block$z) == 0), blocks)
  max(0, vapply(lacking, function(block) ncol(block$z), 0))
}

# Has glmmTMB set the model up, and keeps its objective under `key`. Old tapes go when memory grows.
record_tape <- function(key, data) {
  versions()
  count <- length(data$y)
  spare <- spare_records(data$blocks)
  rows <- c(seq_len(count), rep(1, spare))
  frame <- data.frame(
    y = data$y[rows],
    shift = data$offset[rows],
    weight = c(data$frequencies, numeric(spare))
  )
  if (data$family == "binomial") {
    frame$y <- cbind(data$y, data$trials - data$y)[rows, , drop = FALSE]
  }
  for (name in c("x", "zi", "disp")) {
    frame[[name]] <- data[[name]][rows, , drop = FALSE]
  }
  columns <- function(name) if (ncol(data[[name]])) call("+", 0, as.name(name)) else 0
  right <- call("+", columns("x"), quote(offset(shift)))
  for (index in seq_along(data$blocks)) {
    block <- data$blocks[[index]]
    names <- paste0(c("z", "group"), index)
    frame[[names[1]]] <- if (block$structure == "ar1") {
      factor(c(max.col(block$z, "first"), rep_len(seq_len(ncol(block$z)), spare)))
    } else {
      block$z[rows, , drop = FALSE]
    }
    frame[[names[2]]] <- factor(c(block$codes, rep(max(block$codes) + 1, spare)))
    bar <- call("|", call("+", 0, as.name(names[1])), as.name(names[2]))
    right <- call("+", right, call(block$structure, bar))
  }
  formulas <- lapply(
    list(call("~", quote(y), right), call("~", columns("zi")), call("~", columns("disp"))),
    eval
  )
  family <- eval(family_call(data$family, data$link, inflated = ncol(data$zi) > 0))
  setup <- glmmTMB::glmmTMB(
    formulas[[1]],
    frame,
    family,
    formulas[[2]],
    formulas[[3]],
    weights = weight,
    doFit = FALSE,
    control = glmmTMB::glmmTMBControl(rank_check = "skip", parallel = 1)
  )
  held <- unlist(eapply(tapes, `[[`, "count"))
  if (sum(held) > 3 * max(held, count, 1000)) {
    rm(list = names(tapes), envir = tapes)
  }
  tapes[[key]] <- list(
    objective = glmmTMB::fitTMB(setup, doOptim = FALSE),
    count = count,
    setup = setup
  )
  TRUE
}

# TMB starts its search for the random effects from the best point so far. This makes it start at 0.
forget <- function(objective) {
  objective$env$last.par.best[objective$env$random] <- 0
  objective$env$value.best <- Inf
}

# Each of these gives NULL if the tape is not here.
with_tape <- function(use) {
  function(key, par, ...) if (!is.null(tapes[[key]])) use(tapes[[key]], par, ...)
}

# Minus the log likelihood, and then its gradient.
objective <- with_tape(function(tape, par, fresh) {
  if (fresh) {
    forget(tape$objective)
  }
  value <- as.numeric(tape$objective$fn(par))
  if (is.finite(value)) c(value, tape$objective$gr(par)) else Inf
})

# What glmmTMB really fitted, read back from the tape.
basis <- with_tape(function(tape, par) {
  data <- tape$objective$env$data
  if (length(par) != length(tape$objective$par)) {
    stop("glmmTMB has other parameters than covstep expects")
  }
  shape <- function(term) {
    sprintf("%s(%d by %d)", names(term$blockCode), term$blockSize, term$blockReps)
  }
  list(
    records = cbind(c(data$yobs, data$size, data$weights, data$Z@j, data$Z@i)),
    likelihood = sprintf(
      "Laplace, %s with the %s link",
      tape$setup$family$family,
      tape$setup$family$link
    ),
    random = paste(vapply(tape$setup$condReStruc, shape, ""), collapse = " + "),
    count = sum(data$weights > 0)
  )
})

# All the parameters, with the random effects at their modes.
at_modes <- function(tape, par) {
  forget(tape$objective)
  tape$objective$fn(par)
  tape$objective$env$last.par
}

# For each random term, its modes by (level, effect) and its covariance.
random_parts <- with_tape(function(tape, par) {
  all <- at_modes(tape, par)
  report <- tape$objective$report(all)
  terms <- tape$setup$condReStruc
  modes <- split(
    all[names(all) == "b"],
    rep(seq_along(terms), vapply(terms, function(t) t$blockSize * t$blockReps, 0))
  )
  list(
    blocks = lapply(seq_along(terms), function(index) {
      size <- terms[[index]]$blockSize
      sds <- rep_len(report$sd[[index]], size)
      correlation <- if (length(report$corr[[index]]) == size^2) {
        report$corr[[index]]
      } else {
        diag(size)
      }
      list(
        modes = matrix(modes[[index]], ncol = size, byrow = TRUE),
        covariance = correlation * outer(sds, sds)
      )
    })
  )
})

simulated <- with_tape(function(tape, par, seed) {
  set.seed(seed)
  cbind(tape$objective$simulate(at_modes(tape, par))$yobs)
})
