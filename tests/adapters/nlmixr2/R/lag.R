# A lag time with its own eta, as NONMEM's users write parameters.
lag <- function() {
  ini({
    TVCL <- c(0, 4)
    TVV <- c(0, 40)
    TVKA <- c(0, 1.2)
    TVLAG <- c(0, 0.3)
    eta.cl ~ 0.09
    eta.v ~ 0.06
    eta.lag ~ 0.04
    add.sd <- 0.03
    prop.sd <- 0.1
  })
  model({
    CL <- TVCL * (1 + eta.cl)
    V <- TVV * exp(eta.v)
    KA <- TVKA
    d/dt(depot) <- -KA * depot
    alag(depot) <- TVLAG * exp(eta.lag)
    d/dt(central) <- KA * depot - CL / V * central
    cp <- central / V
    cp ~ add(add.sd) + prop(prop.sd)
  })
}
