# Phenobarbital with a block omega and starts far from the optimum.
block <- function() {
  ini({
    tcl <- log(0.02)
    tv <- 0.001
    eta.cl + eta.v ~ c(0.01, 0.001, 0.01)
    prop.sd <- 0.3
  })
  model({
    cl <- exp(tcl + eta.cl)
    v <- exp(tv + eta.v)
    linCmt() ~ prop(prop.sd)
  })
}
