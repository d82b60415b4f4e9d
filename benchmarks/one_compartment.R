# The base model of the shortcut study: a bolus into one compartment, in closed form.
one_compartment <- function() {
  ini({
    tcl <- log(3)
    tv <- log(50)
    eta.cl ~ 0.1
    eta.v ~ 0.1
    prop.sd <- 0.2
  })
  model({
    cl <- exp(tcl + eta.cl)
    v <- exp(tv + eta.v)
    cp <- 1e5 / v * exp(-cl / v * time)
    cp ~ prop(prop.sd)
  })
}
