"""FOCEi on an expansion of the predictions, in NumPy. R is seen only as a function that solves.

    population, wiring, layout   from an optimiser's coordinates x to each subject's parameters z
    residuals, expansion         each record's mean and log variance, as quadratics in z
    objective                    the OFV and its derivatives on those quadratics
    descent, fitting             minimise, expand again, and stop when nothing is left to gain

Subjects and records are the last axis of every array.
"""
