# Two compartments. CYCLE, the number of the dose, changes within subjects.
nimotuzumab <- function() {
  ini({
    tcl <- log(0.01)
    tv <- log(1.5)
    tq <- log(0.01)
    tvp <- log(5)
    eta.cl ~ 0.2
    eta.v ~ 0.2
    log.sd <- 0.5
  })
  model({
    cl <- exp(tcl + eta.cl)
    v <- exp(tv + eta.v)
    q <- exp(tq)
    vp <- exp(tvp)
    cp <- log(linCmt())
    cp ~ add(log.sd)
  })
}
