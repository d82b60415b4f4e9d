# One curve, seen through every kind of residual model.
residuals <- function() {
  ini({
    ta <- 1.5
    tk <- c(0, 0.2)
    eta.a ~ 0.1
    eta.k ~ 0.1
    log.sd <- 0.2
    box.sd <- 0.3
    box.lambda <- 0.5
    yeo.sd <- 0.3
    yeo.lambda <- fix(0.7)
    logit.sd <- 0.3
    probit.sd <- 0.2
    sum.add <- 0.1
    sum.prop <- 0.1
    pow.sd <- 0.2
    pow.exponent <- 0.8
    w.size <- 0.2
    t.prop <- 0.1
  })
  model({
    a <- exp(ta + eta.a)
    k <- tk * exp(eta.k)
    y1 <- a * exp(-k * t)
    y2 <- y1
    y3 <- y1
    y4 <- y1
    y5 <- y1
    y6 <- y1
    y7 <- y1
    y8 <- y1
    y9 <- y1 + 3
    w <- w.size * sqrt(1 + y1)
    y1 ~ lnorm(log.sd)
    y2 ~ add(box.sd) + boxCox(box.lambda)
    y3 ~ add(yeo.sd) + yeoJohnson(yeo.lambda)
    y4 ~ logitNorm(logit.sd, 0, 30)
    y5 ~ probitNorm(probit.sd, 0, 30)
    y6 ~ add(sum.add) + prop(sum.prop) + combined1()
    y7 ~ pow(pow.sd, pow.exponent)
    y8 ~ add(w)
    y9 ~ lnorm(NA) + propT(t.prop)
  })
}
