"""The final model's predictions and residuals."""

import numpy as np
import pandas as pd

from covstep.adapter import Floats
from covstep_nlmixr2.optimise.direct import DirectLikelihood
from covstep_nlmixr2.scoring import Optimum
from covstep_nlmixr2.spec import Spec


def residuals(spec: Spec, optimum: Optimum) -> pd.DataFrame:
    """A row for each observation. A censored one shows its limit, and has no residual."""
    direct = DirectLikelihood(optimum.layout, spec.predictor, spec.approximation, optimum.x)
    rows = spec.observed
    observations = spec.predictor.observations
    individual = direct.predictions(optimum.etas)
    return pd.DataFrame(
        {
            "row": spec.engine_records.row_numbers[rows],
            "subject": np.array(spec.engine_records.subjects.labels())[rows],
            "observed": observations.y,
            "population": direct.predictions(0 * optimum.etas),
            "individual": individual,
            "residual": np.where(observations.censored == 0, observations.y - individual, np.nan),
            "standardised": _conditional_weighted(spec, direct, optimum.etas),
            "endpoint": spec.observes.take(spec.rows[rows]).labels(),
            "time": spec.engine.data["TIME"].values[rows],
        }
    )


def _conditional_weighted(spec: Spec, direct: DirectLikelihood, etas: Floats) -> Floats:
    """CWRES (Hooker, Staatz and Karlsson 2007), from the model made linear about the etas.

    With G for the slopes, y has mean f - G' eta and covariance G' omega G + the residual variances.
    """
    observations = spec.predictor.observations
    linear = direct.linearised(etas)
    centred = (
        linear.y - linear.mean + (linear.mean_slopes * etas[:, observations.subjects]).sum(axis=0)
    )
    usable = np.flatnonzero(
        (observations.censored == 0) & (linear.variance > 0) & np.isfinite(centred)
    )
    cwres = np.full(len(centred), np.nan)
    for rows in np.split(usable, np.flatnonzero(np.diff(observations.subjects[usable])) + 1):
        slopes = linear.mean_slopes[:, rows]
        covariance = slopes.T @ direct.omega @ slopes + np.diag(linear.variance[rows])
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        cwres[rows] = eigenvectors @ (centred[rows] @ eigenvectors / np.sqrt(eigenvalues))
    return cwres
