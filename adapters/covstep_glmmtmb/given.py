"""The base model, held against the fit that the user gave."""

import numpy as np
from scipy.special import logit

from covstep.adapter import Floats
from covstep_glmmtmb.spec import Block, Spec
from covstep_glmmtmb.tape import Tape
from covstep_shared.formula.given import GivenFit

_EDGE = 1e-10
"""How far a variance is kept from 0, and a correlation from 1, where theta would be infinite."""


def check(given: GivenFit, spec: Spec, by_lme4: bool) -> None:
    """`spec` is the user's formula alone, on the fit's own records."""
    given.check_records(
        spec.records, spec.y / spec.trials, spec.frequencies * spec.trials, spec.offset
    )
    mean = given.coefficients(given.mean, spec.w[:, :-1], "fixed effects")
    groups = spec.records.groups
    covariances = given.covariances(
        [(b.structure, groups[b.group].codes, b.w) for b in spec.blocks]
    )
    inflation = given.coefficients(given.inflation, spec.inflation.w, "zero inflation's terms")
    if by_lme4:
        # Only a linear model's likelihood is compared where there is a dispersion.
        log_sd = np.log(given.residual_variance or 1) / 2
        dispersion = np.linalg.lstsq(spec.dispersion.w, np.full(len(spec.y), log_sd))[0]
    elif spec.dispersion.names:
        dispersion = given.coefficients(given.dispersion, spec.dispersion.w, "dispersion's terms")
    else:
        dispersion = np.empty(0)
    if given.loglik is None:
        return
    tape = Tape(spec)
    thetas = map(_theta, spec.blocks, covariances)
    parameters = np.concatenate([mean, inflation, dispersion, *thetas])
    ours = -tape.value((parameters - tape.shift) / tape.scale, fresh=True).total / 2
    # glmer stops its search for the random effects early, which shows in the second decimal.
    given.check_loglik(ours, 0.1 + 2e-4 * abs(ours) if by_lme4 else 0.01 + 1e-7 * abs(ours))


def _theta(block: Block, covariance: Floats) -> Floats:
    """glmmTMB's parameters for a covariance: log sds, and then those of the correlations."""
    size = len(covariance)
    sds = np.sqrt(np.maximum(covariance.diagonal(), _EDGE**2))
    correlation = (1 - _EDGE) * covariance / np.outer(sds, sds)
    np.fill_diagonal(correlation, 1)
    first = correlation[-1, -2] if size > 1 else 0.0
    if block.structure == "us":
        root = np.linalg.cholesky(correlation)
        rest = (root / root.diagonal()[:, None])[np.tril_indices(size, -1)]
    elif block.structure == "ar1":
        rest = np.array([first / np.sqrt(1 - first**2)])
    elif block.structure == "cs":
        least = 1 / max(size - 1, 1)
        rest = np.array([logit((first + least) / (1 + least))])
    else:
        rest = np.empty(0)
    return np.concatenate([np.log(sds[: block.sds]), rest])
