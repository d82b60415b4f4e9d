occasions <- function() {
  ini({
    tcl <- log(4)
    tv <- log(40)
    eta.cl ~ 0.09
    eta.v ~ 0.06
    iov.cl ~ 0.04 | occ
    prop.sd <- 0.1
  })
  model({
    cl <- exp(tcl + eta.cl + iov.cl)
    v <- exp(tv + eta.v)
    if (SEX == "female") v <- v * 0.9
    linCmt() ~ prop(prop.sd)
  })
}
