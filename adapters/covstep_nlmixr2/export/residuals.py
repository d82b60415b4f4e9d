"""The final model's predictions and residuals."""

import numpy as np
import pandas as pd

from covstep.adapter import Floats
from covstep_nlmixr2.optimise.direct import Direct
from covstep_nlmixr2.scoring import Optimum
from covstep_nlmixr2.spec import Spec


def residuals(spec: Spec, optimum: Optimum) -> pd.DataFrame:
    """A censored record shows its limit, and has no residual."""
    direct = Direct(optimum.layout, spec.predictor, spec.approximation, optimum.x)
    rows = spec.observed
    seen = spec.predictor.observations
    individual = direct.predictions(optimum.etas)
    return pd.DataFrame(
        {
            "row": spec.records.row_numbers[rows],
            "subject": np.array(spec.records.subjects.labels())[rows],
            "observed": seen.y,
            "population": direct.predictions(0 * optimum.etas),
            "individual": individual,
            "residual": np.where(seen.censored == 0, seen.y - individual, np.nan),
            "standardised": _conditional_weighted(spec, direct, optimum.etas),
            "endpoint": np.array([end.name for end in spec.endpoints])[seen.endpoints],
            "time": spec.engine.data["TIME"].values[rows],
        }
    )


def _conditional_weighted(spec: Spec, direct: Direct, etas: Floats) -> Floats:
    """CWRES (Hooker, Staatz and Karlsson 2007), from the model made linear about the etas.

    With G for the slopes, y has mean f - G' eta and covariance G' omega G + the residual variances.
    """
    seen = spec.predictor.observations
    at = direct.linearised(etas)
    centred = at.y - at.mean + (at.mean_slopes * etas[:, seen.subjects]).sum(axis=0)
    usable = np.flatnonzero((seen.censored == 0) & (at.variance > 0) & np.isfinite(centred))
    found = np.full(len(centred), np.nan)
    for rows in np.split(usable, np.flatnonzero(np.diff(seen.subjects[usable])) + 1):
        slopes = at.mean_slopes[:, rows]
        covariance = slopes.T @ direct.omega @ slopes + np.diag(at.variance[rows])
        sizes, axes = np.linalg.eigh(covariance)
        found[rows] = axes @ (centred[rows] @ axes / np.sqrt(sizes))
    return found
