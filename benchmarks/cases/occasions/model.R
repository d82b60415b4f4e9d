# Two compartments as differential equations, intravenous infusion, proportional error.
mavoglurant <- function() {
  ini({
    tcl <- log(0.04)
    tv <- log(0.07)
    tq <- log(0.04)
    tvp <- log(0.1)
    eta.cl ~ 0.1
    eta.v ~ 0.1
    eta.vp ~ 0.1
    iov.cl ~ 0.02 | OCC
    prop.sd <- 0.3
  })
  model({
    cl <- exp(tcl + eta.cl + iov.cl)
    v <- exp(tv + eta.v)
    q <- exp(tq)
    vp <- exp(tvp + eta.vp)
    d/dt(central) <- -(cl + q) / v * central + q / vp * peripheral
    d/dt(peripheral) <- q / v * central - q / vp * peripheral
    cp <- central / v
    cp ~ prop(prop.sd)
  })
}
