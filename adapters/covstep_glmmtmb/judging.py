"""What can be wrong with a fit: separation and overdispersion."""

import numpy as np
from scipy.special import chdtrc

from covstep.adapter import Floats, Ints
from covstep_glmmtmb.families import LINKS
from covstep_glmmtmb.spec import Spec


def is_separated(spec: Spec, columns: Ints, coefficients: Floats) -> bool:
    """Whether the outcomes are separated, so that some coefficient has no finite estimate.

    That is so if some change of the coefficients suits every record (Albert and Anderson 1984). A
    linear program looks for one.
    """
    x = spec.w[:, columns]
    share = spec.y / spec.trials
    binomial = spec.model.family == "binomial"
    sign = binomial * (share == 1) - 1.0 * (share == 0)
    if not sign.any() or spec.model.family == "gaussian":
        return False
    mean = LINKS[spec.model.link].inverse(x @ coefficients + spec.offset)
    if mean.min() > 1e-3 * share.mean() and not (binomial and mean.max() > 0.999):
        return False
    # Imported here: it takes longer than most fits.
    from scipy.optimize import linprog

    ends = x[sign != 0] * sign[sign != 0, None]
    inside = x[sign == 0]
    solution = linprog(
        -ends.sum(axis=0), -ends, np.zeros(len(ends)), inside, np.zeros(len(inside)), (-1, 1)
    )
    return bool(solution.success and -(solution.fun or 0) > 1e-4)


def overdispersion(spec: Spec, pearson: Floats, parameters: int) -> list[str]:
    """A sentence if Pearson's residuals vary more than a family with no dispersion allows.

    Residuals from the subjects' own predictions are small, so this errs towards silence.
    """
    if spec.model.distribution.dispersion or spec.trials.max() == 1 == spec.y.max():
        return []
    total = float(spec.frequencies @ pearson**2)
    df = float(spec.frequencies.sum()) - parameters
    if df < 1 or total < 1.2 * df or chdtrc(df, total) > 0.005:
        return []
    advice = (
        'Use family = "nbinom2"'
        if spec.model.family == "poisson"
        else "Add a random effect for each record"
    )
    return [
        f"The residual variance is {total / df:.1f} times what the family {spec.model.family} "
        f"allows, so null effects enter too often. {advice}."
    ]
