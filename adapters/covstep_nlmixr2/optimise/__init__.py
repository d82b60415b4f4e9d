"""FOCEi on an expansion of the predictions, in NumPy. The model is only a function to solve.

    population, wiring, layout   from an optimiser's coordinates x to each subject's parameters z
    residuals, expansion         each record's mean and log variance, as quadratics in z
    objective                    the OFV and its derivatives on those quadratics
    descent, fitting             minimise, expand again, and stop when nothing is left to gain
    direct, general              the likelihood with no expansion: a check, and other approximations

Subjects and records are the last axis of every array.
"""
