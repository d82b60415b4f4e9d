# One nlmixr2 fit from several, which have the same estimates and other subjects.
# nlmixr2 5 cannot evaluate a large study at once, even through nlmixr2CreateOutputFromUi().

# What a fit holds of its own subjects.
fit_parts <- function(fit) {
  parts <- mget(
    c("etaObf", "ranef", "phiH", "phiC", "objective", "nobs"),
    fit$env,
    ifnotfound = list(NULL)
  )
  c(
    parts,
    list(table = as.data.frame(fit), loglik = as.numeric(stats::logLik(fit)), runInfo = fit$runInfo)
  )
}

# `fit` is the first block's, and `parts` are those of every block.
joined_fit <- function(fit, parts) {
  each <- function(name) lapply(parts, `[[`, name)
  stacked <- function(name) as.data.frame(data.table::rbindlist(each(name), fill = TRUE))
  state <- fit$env
  table <- stacked("table")

  # A block lacks these columns if they would be all 0.
  for (name in intersect(c("CENS", "EVID"), names(table))) {
    table[[name]][is.na(table[[name]])] <- 0
  }
  for (name in c("etaObf", "ranef")) {
    state[[name]] <- stacked(name)
  }
  for (name in c("phiH", "phiC")) {
    state[[name]] <- do.call(c, each(name))
  }
  # Each record's own log likelihood is left out: nlmixr2 5 lists those in an order of its own.
  rm(list = intersect("llikObs", ls(state)), envir = state)
  state$runInfo <- unique(unlist(each("runInfo")))

  state$nsub <- nrow(state$ranef)
  state$nobs <- sum(unlist(each("nobs")))
  set_objective(state, sum(unlist(each("objective"))), sum(unlist(each("loglik"))))
  set_shrinkage(state, c(state$ranef[-1], table["IWRES"]))
  class(table) <- class(fit)
  table
}

# The fit with `data` as its study. Rows that covstep added leave its table and its count.
without_added_rows <- function(fit, data, row_column) {
  state <- fit$env
  table <- as.data.frame(fit)
  is_added <- table[[row_column]] == 0
  if (any(is_added)) {
    rm(list = intersect("llikObs", ls(state)), envir = state)
    state$nobs <- state$nobs - sum(is_added)
    set_objective(state, state$objective, as.numeric(state$logLik))
  }
  table <- `rownames<-`(table[!is_added, ], NULL)
  state$origData <- data
  state$.rownum <- match(table[[row_column]], data[[row_column]])
  class(table) <- class(fit)
  table
}

set_objective <- function(state, objective, loglik) {
  df <- attr(state$logLik, "df")
  state$objective <- objective
  state$logLik <- structure(loglik, df = df, nobs = state$nobs, class = "logLik")
  state$AIC <- -2 * loglik + 2 * df
  state$BIC <- -2 * loglik + log(state$nobs) * df
  figures <- list(OBJF = objective, AIC = state$AIC, BIC = state$BIC, `Log-likelihood` = loglik)
  state$objDf[names(figures)] <- figures
}

# `columns` are each eta's values, and last the individual weighted residuals.
set_shrinkage <- function(state, columns) {
  before <- unlist(state$shrink["sd shrinkage (%)", ])
  state$shrink[] <- Map(shrinkage_statistics, columns, c(diag(state$omega), 1))
  shown <- "Shrink(SD)%"
  rows <- which(!is.na(state$parFixedDf[[shown]]))
  shrinkage <- unlist(state$shrink["sd shrinkage (%)", ])[match(
    state$parFixedDf[rows, shown],
    before
  )]
  marks <- c(">", "<", "=", ">")[findInterval(shrinkage, c(0, 20, 30)) + 1]
  # Only a fit by FOCEi keeps this control.
  digits <- c(state$foceiControl0$sigdig, 4)[1]
  state$parFixedDf[rows, shown] <- shrinkage
  state$parFixed[rows, shown] <- sprintf(
    "%s%%%s",
    formatC(signif(shrinkage, digits), digits, format = "fg", flag = "#"),
    marks
  )
}

# The rows of a fit's `shrink`, for values whose variance should be `variance`.
shrinkage_statistics <- function(values, variance) {
  values <- stats::na.omit(values)
  moment <- function(order) mean((values - mean(values))^order)
  ratio <- stats::var(values) / variance
  t <- mean(values) / stats::sd(values) * sqrt(length(values))
  c(
    mean(values),
    stats::var(values),
    stats::sd(values),
    moment(3) / moment(2)^1.5,
    moment(4) / moment(2)^2 - 3,
    100 * (1 - ratio),
    100 * (1 - sqrt(ratio)),
    t,
    2 * stats::pt(-abs(t), length(values) - 1)
  )
}
