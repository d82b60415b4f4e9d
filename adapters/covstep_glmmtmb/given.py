"""The base model, held against the fit that the user gave."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from covstep.adapter import Floats
from covstep_glmmtmb.spec import Block, Spec
from covstep_glmmtmb.tape import Tape
from covstep_shared.formula.given import GivenFit

_EDGE = 1e-10
"""How far a variance is kept from 0, and a correlation from 1, where theta would be infinite."""


@dataclass(frozen=True)
class Estimates:
    """The given fit's estimates, on the user's own columns."""

    mean: dict[str, float]
    inflation: Floats
    dispersion: Floats
    covariances: list[Floats]

    def parameters(self, spec: Spec) -> Floats | None:
        """The estimates in the tape's order and on the columns of `spec`.

        None if other records have left `spec` with other columns.
        """
        sides = (spec.inflation, self.inflation), (spec.dispersion, self.dispersion)
        blocks = list(zip(spec.blocks, self.covariances))
        if any(len(matrix.names) != len(own) for matrix, own in (*sides, *blocks)):
            return None
        mean = spec.a[:-1, :-1] @ [self.mean.get(name, 0.0) for name in spec.names]
        thetas = (_theta(block, block.a @ own @ block.a.T) for block, own in blocks)
        return np.concatenate([mean, *(matrix.a @ own for matrix, own in sides), *thetas])


def check(given: GivenFit, spec: Spec, by_lme4: bool) -> Estimates:
    """Refuses a given fit that is not the model which we read, and gives its estimates.

    `spec` is the user's formula alone, on the fit's own records.
    """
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
    inverses = [np.linalg.inv(block.a) for block in spec.blocks]
    estimates = Estimates(
        dict(zip(spec.names, np.linalg.solve(spec.a[:-1, :-1], mean).tolist())),
        np.linalg.inv(spec.inflation.a) @ inflation,
        np.linalg.inv(spec.dispersion.a) @ dispersion,
        [inverse @ covariance @ inverse.T for inverse, covariance in zip(inverses, covariances)],
    )
    if given.loglik is None or (parameters := estimates.parameters(spec)) is None:
        return estimates
    tape = Tape(spec)
    ours = -tape.value((parameters - tape.shift) / tape.scale, fresh=True).total / 2
    # glmer stops its search for the random effects early, which shows in the second decimal.
    given.check_loglik(ours, 0.1 + 2e-4 * abs(ours) if by_lme4 else 0.01 + 1e-7 * abs(ours))
    return estimates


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
