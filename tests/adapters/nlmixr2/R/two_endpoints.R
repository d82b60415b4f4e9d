two_endpoints <- function() {
  ini({
    tcl <- log(4)
    tv <- log(40)
    te0 <- 100
    temax <- 0
    eta.cl ~ 0.09
    eta.e0 ~ 60
    eta.emax ~ 0.1
    pk.sd <- 0.15
    pd.sd <- 3
  })
  model({
    cl <- exp(tcl + eta.cl)
    v <- exp(tv)
    e0 <- te0 + eta.e0
    emax <- probitInv(temax + eta.emax)
    d/dt(central) <- -cl / v * central
    cp <- central / v
    effect <- e0 * (1 - emax * cp / (1 + cp))
    cp ~ prop(pk.sd)
    effect ~ add(pd.sd)
  })
}
