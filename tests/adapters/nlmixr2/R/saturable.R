function() {
  ini({
    tvmax <- log(10)
    tkm <- log(3)
    tv <- log(12)
    eta.vmax ~ 0.1
    prop.sd <- 0.2
  })
  model({
    vmax <- exp(tvmax + eta.vmax)
    km <- exp(tkm)
    v <- exp(tv)
    d/dt(central) <- -vmax * central / (km * v + central)
    cp <- central / v
    cp ~ prop(prop.sd)
  })
}
