"""FOCEi on an expansion of the predictions, in NumPy. The model is only a function to solve.

FOCEi is first-order conditional estimation with interaction, as derived by Wang (2007). Its
objective function value (OFV) is -2 loglik, less a constant. The terms used here:

    coordinates x   what the optimiser moves: thetas, variances and the effects' coefficients
    directions z    what differs between subjects: each parameter that has an eta or an effect.
                    The first q directions are random, and the others are fixed by x.
    slot            a place in the model's code where an input, such as an effect, is put
    g               -2 log of the joint density of a subject's records and random directions
    mode            the random directions that minimise g: their most likely values
    stencil         the points about a centre at which the model is solved, for its derivatives
    expansion       each record's mean and log variance, as quadratics in z about that centre

Read in this order:

    population, coefficients     the two parts of x
    wiring, layout, prior        from x to the distribution of each subject's z
    residuals, expansion         from z to each record's mean and log variance
    objective                    the OFV and its derivatives on an expansion
    surface                      the OFV at any x, with each subject's mode found anew
    fitting                      minimise, expand again, and stop when nothing is left to gain
    direct, general              the likelihood with no expansion: a check, and other approximations

Subjects and records are the last axis of an array, unless it is a stack of matrices.
"""
