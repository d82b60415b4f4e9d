"""One model's OFV as a function of x, from expansions about its subjects' modes."""

import math
from collections.abc import MutableMapping
from dataclasses import dataclass, replace

import numpy as np

from covstep.adapter import Floats, Ints, digest
from covstep_nlmixr2.optimise.expansion import Expansion, ObservationModel
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.objective import (
    Approximation,
    Conditional,
    Value,
    evaluate,
    find_modes,
)
from covstep_nlmixr2.optimise.prior import Prior
from covstep_shared.descent import Descent, descend, positive_definite
from covstep_shared.r.attempts import Unsolved

GAIN = 0.002
"""A fit has converged when less OFV than this is left to gain."""
SETTLED = 0.01
"""A mode this near to its centre needs no new expansion."""
REACH = 3.0
"""How far from its centre an expansion is trusted to find a mode."""
MAX_ROUNDS = 100
_REMEMBERED = 4
"""How many expansions are kept for other fits to start from."""
_NUDGE = 0.005
"""Of a finite difference in x."""


@dataclass(frozen=True)
class Point:
    """An x, with an expansion that is centred there."""

    x: Floats
    expansion: Expansion
    reach: Floats
    """How far each mode may go from its centre. 0 for one that lies on a kink."""
    value: Value
    correction: Floats | None = None
    """What Laplace's method or quadrature adds to each subject's OFV: its value at x in the first
    row, and its slope by each coordinate in the others."""
    gain_left: float = 0.0
    """What may be left to gain beyond a kink."""


class Surface:
    """One model's OFV as a function of x. It solves the model only to make an expansion."""

    def __init__(
        self,
        layout: Layout,
        predictor: ObservationModel,
        method: Approximation,
        memory: MutableMapping[str, Expansion],
    ) -> None:
        self.layout = layout
        self.predictor = predictor
        self.method = method
        self._memory = memory
        self.everyone = np.arange(len(predictor.observations.starts))
        self.expansions = 0

    def _expand(self, subjects: Ints, modes: Floats, prior: Prior) -> Expansion:
        self.expansions += 1
        centre = np.vstack([modes, prior.mean[len(modes) :, subjects]])
        return self.predictor.expand(self.layout, subjects, centre)

    def value_at(self, point: Point, x: Floats, near: Value, tolerance: float = 1e-4) -> Value:
        """The OFV at `x`, by the expansion at `point`."""
        prior = self.layout.prior(x)
        value = evaluate(point.expansion, prior, near.modes, point.reach, self.method, tolerance)
        if point.correction is None:
            return value
        each = value.each + point.correction[0] + (x - point.x) @ point.correction[1:]
        return replace(value, each=each, scores=value.scores + point.correction[1:])

    def _point(self, x: Floats, prior: Prior, expansion: Expansion, reach: Floats) -> Point:
        start = expansion.centre[: self.layout.wiring.eta_count]
        return Point(x, expansion, reach, evaluate(expansion, prior, start, reach, self.method))

    def around(self, x: Floats, modes: Floats) -> Point:
        """A point that is expanded about `modes` as they are, and remembered.

        All the candidates of a step start from their parent's modes, and so share one expansion.
        """
        prior = self.layout.prior(x)
        key = digest(self.layout.signature(), modes, prior.mean[len(modes) :])
        expansion = self._memory.pop(key, None) or self._expand(self.everyone, modes, prior)
        self._memory[key] = expansion
        if len(self._memory) > _REMEMBERED:
            del self._memory[next(iter(self._memory))]
        return self._point(x, prior, expansion, np.full(len(self.everyone), REACH))

    def hessian_correction(self, point: Point) -> Floats:
        """What the expansion misses of the OFV's Hessian, which rests on third derivatives."""
        point = replace(point, correction=None)
        missed = []
        steps = np.where(self.layout.upper - point.x > _NUDGE, _NUDGE, -_NUDGE)
        for x in (point.x, *(point.x + np.diag(steps))):
            old = self.value_at(point, x, point.value, 1e-7)
            expansion = self._expand(self.everyone, old.modes, old.prior)
            new = evaluate(expansion, old.prior, old.modes, point.reach, self.method, 1e-7)
            missed.append(new.gradient - old.gradient)
        found = (np.array(missed[1:]) - missed[0]) / steps[:, None]
        return np.asarray(found + found.T) / 2

    def at(self, x: Floats, guess: Floats | None = None, tolerance: float = SETTLED) -> Point:
        """A point that is expanded about each subject's mode, which is sought from `guess`."""
        prior = self.layout.prior(x)
        typical = prior.mean[: self.layout.wiring.eta_count]
        expansion = self._expand(self.everyone, typical if guess is None else guess, prior)
        if guess is not None and len(
            lost := np.flatnonzero(np.isinf(_g_at_centres(expansion, prior)))
        ):
            expansion = expansion.patched(lost, self._expand(lost, typical[:, lost], prior))
        if unsolved := np.isinf(_g_at_centres(expansion, prior)).sum():
            raise Unsolved(f"{unsolved} subjects could not be solved")
        return self._point(
            x, prior, *self._centred_on_modes(self.everyone, expansion, prior, tolerance)
        )

    def _centred_on_modes(
        self, subjects: Ints, expansion: Expansion, prior: Prior, tolerance: float
    ) -> tuple[Expansion, Floats]:
        """Move each centre to its mode, in steps that a new solve confirms."""
        radius = np.ones(len(subjects))
        moving = np.arange(len(subjects))
        for _ in range(MAX_ROUNDS):
            part = expansion.of(moving)
            own = prior.of(subjects[moving])
            centre = part.centre[: len(prior.omega)]
            modes = find_modes(part, own, centre, radius[moving], tolerance / 10)[0].modes
            distance = np.abs(modes - centre).max(axis=0)
            if not len(far := np.flatnonzero(distance > tolerance)):
                return expansion, np.where(radius > tolerance, REACH, 0.0)
            trial = self._expand(subjects[moving[far]], modes[:, far], prior)
            better = _g_at_centres(trial, own.of(far)) < _g_at_centres(part, own)[far]
            moving = moving[far]
            distance = distance[far]
            radius[moving] = np.where(
                better, np.maximum(radius[moving], 2 * distance), distance / 3
            )
            if better.any():
                expansion = expansion.patched(moving[better], trial.of(np.flatnonzero(better)))
        raise Unsolved(f"the etas of {len(moving)} subjects did not settle")

    def other_modes(self, point: Point, try_all: bool) -> Point | None:
        """A better point at the same x, if a subject has a better mode elsewhere.

        Etas that start from a parent's can stay in a lesser mode. nlmixr2 starts them at zero.
        Only subjects that look likely to have a second mode are tried, unless `try_all`.
        """
        value = point.value
        q = self.layout.wiring.eta_count
        # A second mode needs a subject that is far out, or whose g is far from quadratic.
        far_out = (value.at.eta * value.at.weighted_eta).sum(axis=0) > q + 3 * math.sqrt(2 * q)
        expected = 2 * (value.at.information(q) + value.at.weights)
        flat = np.linalg.slogdet(value.at.rows[:, :, :q])[1] < np.linalg.slogdet(expected)[1] - 0.7
        if not len(subjects := np.flatnonzero(far_out | flat | try_all)):
            return None
        typical = value.prior.mean[:q, subjects]
        starts = [typical]
        population = self.layout.population
        moves_dose = np.array([eta.in_dose_timing for eta in population.etas])
        moves_dose = moves_dose[population.declared_eta]
        if moves_dose.any():
            # A subject has a mode for its dose on either side of a sampling time.
            far = 2 * moves_dose * np.sqrt(value.prior.omega.diagonal())
            starts += [typical - far[:, None], typical + far[:, None]]
        found = (self._from_other_etas(point, subjects, start) for start in starts)
        return next(filter(None, found), None)

    def _from_other_etas(self, point: Point, subjects: Ints, start: Floats) -> Point | None:
        """A point with the modes that `subjects` reach from `start`, if any of those is better."""
        value = point.value
        q = self.layout.wiring.eta_count
        prior = value.prior.of(subjects)
        cold = self._expand(subjects, start, value.prior)
        cold, reach = self._centred_on_modes(subjects, cold, value.prior, 10 * SETTLED)
        other = evaluate(cold, prior, cold.centre[:q], reach, self.method)
        apart = np.abs(other.modes - value.modes[:, subjects]).max(axis=0) > 10 * SETTLED
        if not (better := apart & (other.each < value.each[subjects] + 0.5)).any():
            return None
        modes = value.modes.copy()
        modes[:, subjects[better]] = other.modes[:, better]
        moved = self.at(point.x, modes)
        if not (gains := moved.value.each < value.each - 5 * GAIN).any():
            return None
        return self.at(point.x, np.where(gains, moved.value.modes, value.modes))

    def step(
        self,
        point: Point,
        radius: Floats | float,
        hessian: Floats | None = None,
        hessian_correction: Floats | None = None,
    ) -> Descent[Value]:
        """The best x within `radius`, by this point's expansion alone."""

        def function(x: Floats, near: Value) -> Value:
            value = self.value_at(point, x, near)
            if hessian_correction is None:
                return value
            slope = hessian_correction @ (x - point.x) / len(value.each)
            each = value.each + slope @ (x - point.x) / 2
            return replace(value, each=each, scores=value.scores + slope[:, None])

        if hessian is None:
            hessian = positive_definite(point.value.expected_hessian())
        low = np.maximum(self.layout.lower, point.x - radius)
        high = np.minimum(self.layout.upper, point.x + radius)
        return descend(function, Descent(point.x, point.value, hessian), low, high, GAIN / 20)


def _g_at_centres(expansion: Expansion, prior: Prior) -> Floats:
    """g at each centre, where it is exact. Infinite if the subject's stencil did not solve."""
    at = Conditional(expansion, prior, prior.weights, expansion.centre[: len(prior.omega)])
    return np.where(np.isfinite(at.g + at.rows.sum(axis=(1, 2))), at.g, np.inf)
