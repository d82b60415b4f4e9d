# What a model estimates: its thetas, etas and residual models.

# Each part of a residual model: its column in predDf, and what the ini block calls it.
ROLES <- list(
  add = list("a", c("add", "lnorm", "logitNorm", "probitNorm")),
  prop = list("b", c("prop", "propT", "propF", "pow", "powT", "powF")),
  power = list("c", c("pow2", "powT2", "powF2")),
  lambda = list("lambda", c("boxCox", "yeoJohnson")),
  of = list("f", NULL)
)

rows_as_lists <- function(frame) lapply(seq_len(nrow(frame)), function(i) as.list(frame[i, ]))

# Those of subjects first, as nlmixr2 has them. One that is fixed at zero is no random effect.
live_etas <- function(ini) {
  etas <- eta_rows(ini)
  etas <- etas[etas$est > 0, ]
  etas[order(etas$condition != "id"), ]
}

# The fields of `Theta`, `Eta` and `Endpoint` in optimise/, and omega.
describe_population <- function(source, slots) {
  model <- promote(parsed(source), slot_parameters(slots))
  shifts <- shifts_of(model$code)
  thetas <- model$ini[!is.na(model$ini$ntheta), ]
  kind <- ifelse(
    thetas$err %in% ERROR_SIZES,
    "sd",
    ifelse(thetas$name %in% shifts, "shift", "other")
  )
  etas <- live_etas(model$ini)
  logistic <- unlist(lapply(Filter(is_one_plus_exp, calls_to(model$code, "+")), all.vars))
  logs <- setdiff(shifts_of(model$code, "exp"), logistic)
  scale_of_name <- function(name) {
    ifelse(name %in% logs, "log", ifelse(name %in% shifts_of(model$code, "expit"), "logit", ""))
  }
  list(
    thetas = rows_as_lists(with(
      thetas,
      data.frame(
        name,
        start = est,
        lower,
        upper,
        fixed = fix,
        kind,
        residual = !is.na(err),
        label = as.character(label),
        scale = scale_of_name(name)
      )
    )),
    etas = rows_as_lists(with(
      etas,
      data.frame(
        name,
        fixed = fix,
        shift = name %in% shifts,
        label = as.character(label),
        scale = scale_of_name(name),
        occasion = ifelse(condition == "id", NA_character_, condition)
      )
    )),
    omega = omega_of(model$ini, etas$name),
    parameter_of = sapply(thetas$name, parameter_of, model$code, thetas$name, simplify = FALSE),
    endpoints = endpoints(source, slots)
  )
}

# The variable that is made from this theta and no other, or else the theta itself.
parameter_of <- function(theta, code, thetas) {
  users <- Filter(function(x) mentions(x, theta), definitions(code))
  if (length(users) == 1 && !mentions(users[[1]], setdiff(thetas, theta))) names(users) else theta
}

# Each endpoint's residual model. Its `roles` name the theta or variable of each part.
endpoints <- function(source, slots) {
  ui <- parsed(source)
  lapply(rows_as_lists(ui$predDf), function(end) {
    own <- ui$iniDf[ui$iniDf$condition %in% end$cond, ]
    roles <- lapply(ROLES, function(role) {
      c(stats::na.omit(end[[role[[1]]]]), own$name[own$err %in% role[[2]]])[1]
    })
    bounded <- grepl("logit|probit", end$transform)
    list(
      name = end$cond,
      roles = Filter(Negate(is.na), roles),
      transform = as.character(end$transform),
      low = if (bounded) end$trLow else 0,
      high = if (bounded) end$trHi else 1,
      of_transformed = end$errTypeF == "transformed",
      adds_sds = as.character(end$addProp),
      in_variances = isTRUE(end$variance)
    )
  })
}

omega_of <- function(ini, etas) {
  omega <- diag(length(etas))
  for (entry in omega_entries(ini, etas)) {
    omega[entry$i, entry$j] <- omega[entry$j, entry$i] <- ini$est[entry$row]
  }
  omega
}

# For each row of the ini block that joins two of `etas`: the row, and their places i and j.
omega_entries <- function(ini, etas) {
  diagonal <- eta_rows(ini)
  place <- function(row, number) {
    match(diagonal$name[diagonal$neta1 == number & diagonal$condition == ini$condition[row]], etas)
  }
  entries <- lapply(which(!is.na(ini$neta1)), function(row) {
    list(row = row, i = place(row, ini$neta1[row]), j = place(row, ini$neta2[row]))
  })
  Filter(function(entry) !anyNA(entry), entries)
}
