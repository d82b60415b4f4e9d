"""glmmTMB's objective with every candidate's columns in it, and its minimum for any one model.

A tape is TMB's record of an objective, from which it takes derivatives. Making one is slow, so all
models share one, and each holds the other coefficients at zero. Coordinates x are the parameters
over their scales, in glmmTMB's order: the mean's coefficients, the zero inflation's, the
dispersion's, and theta, which gives the random effects' covariances.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from covstep.adapter import Floats, Ints, digest
from covstep_glmmtmb.families import LINKS
from covstep_glmmtmb.spec import Block, Spec
from covstep_shared.descent import Descent, descend
from covstep_shared.r.attempts import Unsolved

GAIN = 4e-6
"""A fit has converged when less deviance than this is left to gain."""
STALL = 0.004
"""One that no longer moves has failed, if a fresh Hessian still promises this much."""
COLLAPSED = -4.0
"""A log sd below this, in the response's own scale, is a variance of about zero."""
PERFECT = 30.0
"""A correlation's parameter beyond this is a correlation of about +-1."""
_STEP = 1e-4
_RADIUS = 2.0
_ROUNDS = 30


@dataclass(frozen=True)
class Value:
    """The deviance and its gradient."""

    total: float
    gradient: Floats


class Tape:
    """One `Spec`'s objective in R."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._data = spec.for_r()
        self._key = digest(*_arrays(self._data))
        self.unit = 1.0
        """A large change of the linear predictor."""
        if LINKS[spec.model.link].has_units:
            self.unit = float(spec.response.std()) or 1.0
        sizes = [len(spec.names), len(spec.inflation.names), len(spec.dispersion.names)]
        ends = np.cumsum([0, *sizes, *map(_parameters, spec.blocks)])
        self.mean, self.inflation, self.dispersion, *self.thetas = map(np.arange, ends, ends[1:])
        """The indices in x of each part. There is a theta for each random term."""
        self.sds = np.concatenate([t[: b.sds] for t, b in zip(self.thetas, spec.blocks)])
        """The indices of the random effects' log sds."""
        self.correlations = np.setdiff1d(np.concatenate(self.thetas), self.sds)
        """The indices of their correlations' parameters, which are infinite at +-1."""
        self.size = int(ends[-1])
        self.evaluations = 0
        self.scale = np.ones(self.size)
        self.scale[self.mean] = self.unit
        self.shift = np.zeros(self.size)
        self.shift[self.sds] = math.log(self.unit)
        if spec.model.family == "gaussian":
            size = np.full(len(spec.y), math.log(spec.y.std() or 1))
            self.shift[self.dispersion] = np.linalg.lstsq(spec.dispersion.w, size)[0]
        self._rows: tuple[bytes, dict[int, Floats]] = b"", {}
        """The latest point of `hessian`, and the rows found there. Under -1 is its gradient."""

    def call(self, function: str, x: Floats, **arguments: Any) -> Any:
        """Calls a function of R/tape.R at x. Records the tape first, if this R does not hold it."""
        arguments |= {"key": self._key, "par": self.natural(x)}
        if (result := self.spec.session.call(function, **arguments)) is None:
            self.spec.session.call("record_tape", key=self._key, data=self._data)
            result = self.spec.session.call(function, **arguments)
        return result

    def natural(self, x: Floats) -> Floats:
        """glmmTMB's parameters at x."""
        return np.asarray(self.shift + self.scale * x)

    @cached_property
    def start(self) -> Floats:
        """Starting values: least squares for the base model, and moderate variances."""
        x = np.zeros(self.size)
        base = list(self.spec.base)
        x[base] = self.spec.a[base, -1] / self.unit
        x[self.sds] = -0.7
        rare = np.full(len(self.spec.y), -2.0)
        x[self.inflation] = np.linalg.lstsq(self.spec.inflation.w, rare)[0]
        return np.asarray(x)

    def value(self, x: Floats, fresh: bool = False) -> Value:
        """The deviance at x.

        If `fresh`, TMB's search for the modes does not start from its last.
        """
        self.evaluations += 1
        numbers = 2 * np.atleast_1d(self.call("objective", x, fresh=fresh))
        if not np.isfinite(numbers).all():
            return Value(math.inf, np.zeros(self.size))
        return Value(float(numbers[0]), numbers[1:] * self.scale)

    def hessian(self, x: Floats, free: Ints) -> Floats:
        """The Hessian along the `free` coordinates, by forward differences of the gradient.

        A step's candidates all start from one point, so its rows are kept for them to share.
        """
        if self._rows[0] != x.tobytes():
            self._rows = x.tobytes(), {-1: self.value(x, True).gradient}
        rows = self._rows[1]
        for index in (index for index in free.tolist() if index not in rows):
            moved = self.value(x + _STEP * (np.arange(self.size) == index), True)
            rows[index] = (moved.gradient - rows[-1]) / _STEP
        differences = np.array([rows[index][free] for index in free.tolist()])
        return np.asarray((differences + differences.T) / 2)

    def minimise(self, start: Floats, free: Ints, hessian_at: Floats) -> tuple[Floats, float]:
        """The optimum along the `free` coordinates from `start`, and its deviance.

        The first Hessian is taken at `hessian_at`, which is the parent's optimum where there is
        one, so that it is shared.
        """
        x = start.copy()
        hessian = with_positive_eigenvalues(self.hessian(hessian_at, free))

        def function(own: Floats, _: object = None, fresh: bool = False) -> Value:
            x[free] = own
            whole = self.value(x, fresh)
            return Value(whole.total, whole.gradient[free])

        here = Descent(start[free], function(start[free], fresh=True), hessian)
        if math.isinf(here.value.total):
            raise Unsolved("its likelihood is not finite at the start")
        is_correlation = np.isin(free, self.correlations)
        for _ in range(_ROUNDS):
            before = here
            # A correlation's parameter may double in a round, or it would never get near +-1.
            radius = np.maximum(_RADIUS, np.abs(here.x) * is_correlation)
            here = descend(function, here, here.x - radius, here.x + radius, GAIN)
            x[free] = here.x
            slope = here.value.gradient
            if (np.abs(here.x - before.x) > 0.99 * radius).any():
                continue
            gain_left = slope @ np.linalg.solve(here.hessian, slope) / 2
            if gain_left < 10 * GAIN or (
                gain_left < STALL and before.value.total - here.value.total < GAIN
            ):
                return x, here.value.total
            if before.value.total - here.value.total < GAIN and before.hessian is not hessian:
                raise Unsolved(f"the optimiser stalled with about {gain_left:.2g} of deviance left")
            here = Descent(
                here.x, here.value, with_positive_eigenvalues(self.hessian(x.copy(), free))
            )
        raise Unsolved(f"the deviance was still falling after {_ROUNDS} rounds")


def with_positive_eigenvalues(hessian: Floats) -> Floats:
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    return np.asarray(eigenvectors * np.maximum(np.abs(eigenvalues), 1e-4) @ eigenvectors.T)


def _parameters(block: Block) -> int:
    """How many entries of theta a random term has."""
    size = len(block.names)
    return {"us": size * (size + 1) // 2, "diag": size, "cs": size + 1, "ar1": 2}[block.structure]


def _arrays(data: Any) -> Iterator[Any]:
    """Every value in the nested data for R, for its digest."""
    for part in data.values():
        if isinstance(part, list):
            yield from (array for block in part for array in _arrays(block))
        else:
            yield part
