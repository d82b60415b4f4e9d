metabolite <- function() {
  ini({
    tka <- log(1.3)
    tcl <- log(4)
    tv <- log(50)
    tclm <- log(2)
    tvm <- log(30)
    eta.ka ~ 0.3
    eta.cl ~ 0.15
    eta.v ~ 0.1
    eta.clm ~ 0.1
    parent.sd <- 0.25
    product.sd <- 0.25
  })
  model({
    ka <- exp(tka + eta.ka)
    cl <- exp(tcl + eta.cl)
    v <- exp(tv + eta.v)
    clm <- exp(tclm + eta.clm)
    vm <- exp(tvm)
    d/dt(gut) <- -ka * gut
    d/dt(blood) <- ka * gut - cl / v * blood
    d/dt(formed) <- cl / v * blood - clm / vm * formed
    parent <- blood / v
    product <- formed / vm
    parent ~ prop(parent.sd)
    product ~ prop(product.sd)
  })
}
