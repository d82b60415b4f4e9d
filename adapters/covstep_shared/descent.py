"""Quasi-Newton descent within a box, on a function that is cheap to evaluate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from covstep.adapter import Floats

MAX_ITERATIONS = 80


class Sloped(Protocol):
    """A function's value at one point."""

    @property
    def total(self) -> float: ...

    @property
    def gradient(self) -> Floats: ...


V = TypeVar("V", bound=Sloped)


@dataclass(frozen=True)
class Descent(Generic[V]):
    """Where a descent ended."""

    x: Floats
    value: V
    hessian: Floats


def positive_definite(hessian: Floats) -> Floats:
    """Near its bound a variance has almost no curvature, and an idle theta has none."""
    return np.asarray(hessian + np.diag(1e-7 * np.abs(hessian.diagonal()) + 1e-4))


def newton(hessian: Floats, gradient: Floats, low: Floats, high: Floats) -> Floats:
    """The step to the quadratic's minimum between `low` and `high`, by an active set."""
    step = np.zeros(len(gradient))
    held = np.zeros(len(gradient), dtype=bool)
    for _ in range(3 * len(step)):
        slope = gradient + hessian @ step
        rest = np.zeros(len(step))
        rest[~held] = -np.linalg.solve(hessian[np.ix_(~held, ~held)], slope[~held])
        room = np.where(
            rest, (np.where(rest > 0, high, low) - step) / np.where(rest, rest, 1), np.inf
        )
        if room.min() < 1:
            step = step + max(room.min(), 0) * rest
            held[room.argmin()] = True
            continue
        step = step + rest
        inward = (gradient + hessian @ step) * np.where(step - low < high - step, -1, 1) * held
        if inward.max() <= 1e-12:
            break
        held[inward.argmax()] = False
    return np.asarray(np.clip(step, low, high))


def descend(
    function: Callable[[Floats, V], V],
    start: Descent[V],
    low: Floats,
    high: Floats,
    gain: float,
) -> Descent[V]:
    """Until less than `gain` is left. `function` is given a nearby value, for its modes."""
    x = start.x
    here = start.value
    hessian = start.hessian
    for _ in range(MAX_ITERATIONS):
        step = newton(hessian, here.gradient, low - x, high - x)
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
    """With Powell's damping, to keep it positive definite."""
    expected = hessian @ step
    curvature = float(step @ expected)
    seen = float(step @ change)
    if curvature <= 0:
        return hessian
    if seen < 0.2 * curvature:
        mix = 0.8 * curvature / (curvature - seen)
        change = mix * change + (1 - mix) * expected
        seen = 0.2 * curvature
    updated = hessian - np.outer(expected, expected) / curvature + np.outer(change, change) / seen
    # A step across a jump in the gradient can leave nothing of what was known.
    sizes = np.sqrt(np.abs(updated.diagonal()))
    scaled = updated / np.outer(sizes, sizes)
    is_sound = np.isfinite(scaled).all() and np.linalg.eigvalsh(scaled)[0] > 1e-13
    return updated if is_sound else hessian
