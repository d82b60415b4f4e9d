"""Quasi-Newton descent within a box, on a function that is cheap to evaluate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from covstep.adapter import Floats

MAX_ITERATIONS = 80


class Differentiable(Protocol):
    """A function's value and gradient at one point."""

    @property
    def total(self) -> float: ...

    @property
    def gradient(self) -> Floats: ...


V = TypeVar("V", bound=Differentiable)


@dataclass(frozen=True)
class Descent(Generic[V]):
    """Where a descent ended."""

    x: Floats
    value: V
    hessian: Floats


def positive_definite(hessian: Floats) -> Floats:
    """The Hessian with a small ridge.

    Near its bound a variance has almost no curvature, and a theta that does nothing has none.
    """
    return np.asarray(hessian + np.diag(1e-7 * np.abs(hessian.diagonal()) + 1e-4))


def bounded_newton_step(hessian: Floats, gradient: Floats, low: Floats, high: Floats) -> Floats:
    """The step to the quadratic's minimum between `low` and `high`, by the active-set method."""
    step = np.zeros(len(gradient))
    at_bound = np.zeros(len(gradient), dtype=bool)
    for _ in range(3 * len(step)):
        free = ~at_bound
        slope = gradient + hessian @ step
        direction = np.zeros(len(step))
        direction[free] = -np.linalg.solve(hessian[np.ix_(free, free)], slope[free])
        # By coordinate, the share of that direction which fits before its bound.
        to_bound = np.where(direction > 0, high, low) - step
        room = np.where(direction, to_bound / np.where(direction, direction, 1), np.inf)
        if room.min() < 1:
            step = step + max(room.min(), 0) * direction
            at_bound[room.argmin()] = True
            continue
        step = step + direction
        # A coordinate leaves its bound if the quadratic falls towards the inside.
        side = np.where(step - low < high - step, -1, 1)
        inward = (gradient + hessian @ step) * side * at_bound
        if inward.max() <= 1e-12:
            break
        at_bound[inward.argmax()] = False
    return np.asarray(np.clip(step, low, high))


def descend(
    function: Callable[[Floats, V], V],
    start: Descent[V],
    low: Floats,
    high: Floats,
    gain: float,
) -> Descent[V]:
    """BFGS with backtracking, between `low` and `high`, until less than `gain` is left.

    `function` is given x and its value at a nearby point, from which it may start an inner search.
    """
    x = start.x
    here = start.value
    hessian = start.hessian
    for _ in range(MAX_ITERATIONS):
        step = bounded_newton_step(hessian, here.gradient, low - x, high - x)
        if -(here.gradient + hessian @ step / 2) @ step < gain:
            break
        for _ in range(10):
            there = function(x + step, here)
            promised = -here.gradient @ step
            if there.total < here.total - 1e-4 * promised or promised < gain:
                break
            # The minimum of the parabola through what is known, kept from being extreme.
            step = step * np.clip(promised / (2 * (there.total - here.total + promised)), 0.1, 0.5)
        if not there.total < here.total:
            break
        hessian = _bfgs(hessian, step, there.gradient - here.gradient)
        x = x + step
        here = there
    return Descent(x, here, hessian)


def _bfgs(hessian: Floats, step: Floats, change: Floats) -> Floats:
    """The BFGS update for this `change` of the gradient, with Powell's damping.

    The damping keeps the Hessian positive definite (Nocedal and Wright 2006, procedure 18.2).
    """
    expected = hessian @ step
    curvature = float(step @ expected)
    observed = float(step @ change)
    if curvature <= 0:
        return hessian
    if observed < 0.2 * curvature:
        mix = 0.8 * curvature / (curvature - observed)
        change = mix * change + (1 - mix) * expected
        observed = 0.2 * curvature
    updated = (
        hessian - np.outer(expected, expected) / curvature + np.outer(change, change) / observed
    )
    # A step across a jump in the gradient can leave nothing of what was known.
    sizes = np.sqrt(np.abs(updated.diagonal()))
    scaled = updated / np.outer(sizes, sizes)
    is_sound = np.isfinite(scaled).all() and np.linalg.eigvalsh(scaled)[0] > 1e-13
    return updated if is_sound else hessian
