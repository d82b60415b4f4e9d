transit <- function() {
  ini({
    tktr <- log(2)
    tcl <- log(4)
    tv <- log(50)
    eta.ktr ~ 0.2
    eta.cl ~ 0.15
    eta.v ~ 0.1
    iov.cl ~ 0.03 | OCC
    prop.sd <- 0.25
    add.sd <- 0.02
  })
  model({
    ktr <- exp(tktr + eta.ktr)
    cl <- exp(tcl + eta.cl + iov.cl)
    v <- exp(tv + eta.v)
    d/dt(gut) <- -ktr * gut
    d/dt(step1) <- ktr * (gut - step1)
    d/dt(step2) <- ktr * (step1 - step2)
    d/dt(step3) <- ktr * (step2 - step3)
    d/dt(blood) <- ktr * step3 - cl / v * blood
    cp <- blood / v
    cp ~ prop(prop.sd) + add(add.sd)
  })
}
