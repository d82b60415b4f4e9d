# Doses by mouth and by infusion; many ways of writing a parameter.
oral <- function() {
  ini({
    tvcl <- c(0, 4)
    tv <- log(40)
    ka <- c(0, 1.2)
    tf <- 0.5
    power.v <- fix(1)
    power.cl <- 0.7
    eta.cl + eta.v ~ c(0.09, 0.03, 0.06)
    add.sd <- 0.03
    prop.sd <- 0.1
  })
  model({
    cl <- tvcl * (WT / 70)^power.cl * exp(eta.cl)
    v <- exp(tv + eta.v) * (WT / 70)^power.v
    fraction <- expit(tf)
    d/dt(depot) <- -ka * depot
    f(depot) <- fraction
    d/dt(central) <- ka * depot - cl / v * central
    cp <- central / v
    cp ~ add(add.sd) + prop(prop.sd)
  })
}
