infusion <- function() {
  ini({
    tcl <- log(4)
    tv <- log(15)
    tq <- log(20)
    tvp <- log(30)
    tq2 <- log(1.5)
    tvp2 <- log(200)
    eta.cl + eta.v ~ c(0.1, 0.01, 0.1)
    eta.q ~ 0.1
    prop.sd <- 0.25
  })
  model({
    cl <- exp(tcl + eta.cl)
    v <- exp(tv + eta.v)
    q <- exp(tq + eta.q)
    vp <- exp(tvp)
    q2 <- exp(tq2)
    vp2 <- exp(tvp2)
    linCmt() ~ prop(prop.sd)
  })
}
