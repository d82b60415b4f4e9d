line <- function() {
  ini({
    intercept <- 11
    slope <- 0.1
    eta.level ~ 2
    add.sd <- 1
  })
  model({
    level <- intercept + eta.level
    y <- level + slope * time
    y ~ add(add.sd)
  })
}
