"""Maximum likelihood for linear mixed models, from cross-products.

    y = X b + Z u + e,    Var(u) = sigma^2 Psi,    Var(y) = sigma^2 V,    V = I + Z Psi Z'

b and sigma^2 have closed forms at any Psi, so only Psi is searched for (Bates, Maechler, Bolker and
Walker, 2015). Psi is held as a "root": any matrix with root @ root' = Psi. Read in this order:

    entries     where the free entries of Psi stand
    products    the cross-products of all candidate columns, formed once
    variance    all that depends on V alone; `coupling` serves it where factors are crossed
    deviance    the profiled deviance, with its gradient and Hessian
    steps       the next step from a point; `newton` takes such steps to the optimum
    batch       many models fitted together, from one or several starts
    strata      each effect's degrees of freedom; `reml` has those of the reported estimates

Arrays hold a stack of models on their first axis, and a grouping factor's levels on their last.
No operation mixes two models, so a fit is the same to the last bit in any company.
"""
