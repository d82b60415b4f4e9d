"""The base model, held against the fit that the user gave."""

import numpy as np

from covstep.adapter import Floats
from covstep_mixedlm.fits import Fits
from covstep_mixedlm.spec import Spec
from covstep_shared.formula.given import GivenFit


def check(given: GivenFit, spec: Spec) -> None:
    """Refuses a given fit that is not the model which we read.

    `spec` is the user's formula alone, on the fit's own records.
    """
    given.check_records(spec.records, spec.response, np.ones(len(spec.w)), spec.offset)
    given.coefficients(given.mean, spec.w[:, :-1], "fixed effects")
    blocks = [("us", g.codes, g.z[:, block]) for g in spec.groupings for block in g.blocks]
    covariances = given.covariances(blocks)
    if given.loglik is None or not given.residual_variance:
        return
    fits = Fits(spec)
    root = np.zeros((fits.entries.size,) * 2)
    for block, covariance in zip(fits.entries.blocks, covariances):
        root[block, block] = _root(covariance / given.residual_variance)
    # The fixed effects and the residual variance are profiled out, here as in the fit.
    fitted = fits.batches.fitted(np.arange(fits.response + 1), root)
    given.check_loglik(-float(fitted.profile.deviance[0]) / 2, 1e-3 + 1e-8 * abs(given.loglik))


def _root(covariance: Floats) -> Floats:
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return np.asarray(eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))
