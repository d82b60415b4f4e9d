saturable <- function() {
  ini({
    tka <- log(1.3)
    tcl <- log(4)
    tv <- log(50)
    tq <- log(6)
    tvp <- log(120)
    tvmax <- log(2)
    tkm <- log(1)
    eta.ka ~ 0.3
    eta.cl ~ 0.15
    eta.v ~ 0.1
    prop.sd <- 0.25
    add.sd <- 0.02
  })
  model({
    ka <- exp(tka + eta.ka)
    cl <- exp(tcl + eta.cl)
    v <- exp(tv + eta.v)
    q <- exp(tq)
    vp <- exp(tvp)
    vmax <- exp(tvmax)
    km <- exp(tkm)
    cp <- blood / v
    d/dt(gut) <- -ka * gut
    d/dt(blood) <- ka * gut - cl / v * blood - q / v * blood + q / vp * tissue - vmax * cp / (km + cp)
    d/dt(tissue) <- q / v * blood - q / vp * tissue
    cp ~ prop(prop.sd) + add(add.sd)
  })
}
