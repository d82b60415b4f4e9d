"""glmmTMB's objective with every candidate's columns in it, and its minimum for any one model.

A model holds the other coefficients at zero. Coordinates x are the parameters over their scales,
in glmmTMB's order: the mean's coefficients, the zero inflation's, the dispersion's, and theta.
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

GAIN = 4e-6
"""A fit has converged when less deviance than this is left to gain."""
STALL = 0.004
"""One that no longer moves has failed, if a fresh Hessian still promises this much."""
COLLAPSED = -4.0
_STEP = 1e-4
_RADIUS = 2.0
_ROUNDS = 30


class Unsolved(Exception):
    """No maximum was reached from this start."""


@dataclass(frozen=True)
class Value:
    """The deviance and its gradient."""

    total: float
    gradient: Floats


class Tape:
    """One `Spec` in R."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._data = spec.for_r()
        self._key = digest(*_arrays(self._data))
        self.unit = float(spec.response.std()) or 1.0 if LINKS[spec.model.link].has_units else 1.0
        sizes = [len(spec.names), len(spec.inflation.names), len(spec.dispersion.names)]
        ends = np.cumsum([0, *sizes, *map(_parameters, spec.blocks)])
        self.mean, self.inflation, self.dispersion, *self.thetas = map(np.arange, ends, ends[1:])
        self.size = int(ends[-1])
        self.evaluations = 0
        self.sds = np.concatenate([t[: b.sds] for t, b in zip(self.thetas, spec.blocks)])
        self.scale = np.ones(self.size)
        self.scale[self.mean] = self.unit
        self.shift = np.zeros(self.size)
        self.shift[self.sds] = math.log(self.unit)
        if spec.model.family == "gaussian":
            size = np.full(len(spec.y), math.log(spec.y.std() or 1))
            self.shift[self.dispersion] = np.linalg.lstsq(spec.dispersion.w, size)[0]
        self._rows: tuple[bytes, dict[int, Floats]] = b"", {}

    def call(self, function: str, x: Floats, **arguments: Any) -> Any:
        """R may have been replaced, or have let this tape go."""
        arguments |= {"key": self._key, "par": self.natural(x)}
        if (found := self.spec.session.call(function, **arguments)) is None:
            self.spec.session.call("record_tape", key=self._key, data=self._data)
            found = self.spec.session.call(function, **arguments)
        return found

    def natural(self, x: Floats) -> Floats:
        return np.asarray(self.shift + self.scale * x)

    @cached_property
    def start(self) -> Floats:
        x = np.zeros(self.size)
        base = list(self.spec.base)
        x[base] = self.spec.a[base, -1] / self.unit
        x[self.sds] = -0.7
        rare = np.full(len(self.spec.y), -2.0)
        x[self.inflation] = np.linalg.lstsq(self.spec.inflation.w, rare)[0]
        return np.asarray(x)

    def value(self, x: Floats, fresh: bool = False) -> Value:
        """If `fresh`, nothing that was evaluated before has any part in it."""
        self.evaluations += 1
        found = 2 * np.atleast_1d(self.call("objective", x, fresh=fresh))
        if not np.isfinite(found).all():
            return Value(math.inf, np.zeros(self.size))
        return Value(float(found[0]), found[1:] * self.scale)

    def hessian(self, x: Floats, free: Ints) -> Floats:
        """A step's candidates all start from one point, so they share its rows."""
        if self._rows[0] != x.tobytes():
            self._rows = x.tobytes(), {-1: self.value(x, True).gradient}
        rows = self._rows[1]
        for index in (index for index in free.tolist() if index not in rows):
            moved = self.value(x + _STEP * (np.arange(self.size) == index), True)
            rows[index] = (moved.gradient - rows[-1]) / _STEP
        found = np.array([rows[index][free] for index in free.tolist()])
        return np.asarray((found + found.T) / 2)

    def minimise(self, start: Floats, free: Ints, near: Floats) -> tuple[Floats, float]:
        """`near` is a point whose Hessian will do."""
        x = start.copy()
        hessian = positive(self.hessian(near, free))

        def function(own: Floats, _: object = None, fresh: bool = False) -> Value:
            x[free] = own
            found = self.value(x, fresh)
            return Value(found.total, found.gradient[free])

        here = Descent(start[free], function(start[free], fresh=True), hessian)
        if math.isinf(here.value.total):
            raise Unsolved("its likelihood is not finite at the start")
        for _ in range(_ROUNDS):
            before = here
            here = descend(function, here, here.x - _RADIUS, here.x + _RADIUS, GAIN)
            x[free] = here.x
            slope = here.value.gradient
            if np.abs(here.x - before.x).max() > 0.99 * _RADIUS:
                continue
            left = slope @ np.linalg.solve(here.hessian, slope) / 2
            if left < 10 * GAIN or (left < STALL and before.value.total - here.value.total < GAIN):
                return x, here.value.total
            if before.value.total - here.value.total < GAIN and before.hessian is not hessian:
                raise Unsolved(f"the optimiser stalled with about {left:.2g} of deviance left")
            here = Descent(here.x, here.value, positive(self.hessian(x.copy(), free)))
        raise Unsolved(f"the deviance was still falling after {_ROUNDS} rounds")


def positive(hessian: Floats) -> Floats:
    sizes, axes = np.linalg.eigh(hessian)
    return np.asarray(axes * np.maximum(np.abs(sizes), 1e-4) @ axes.T)


def _parameters(block: Block) -> int:
    size = len(block.names)
    return {"us": size * (size + 1) // 2, "diag": size, "cs": size + 1, "ar1": 2}[block.structure]


def _arrays(data: Any) -> Iterator[Any]:
    for part in data.values():
        if isinstance(part, list):
            yield from (array for block in part for array in _arrays(block))
        else:
            yield part
