"""Quasi-Newton descent within bounds, which stops on evidence and not on a flag."""

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.derivatives import Derivatives, survey
from covstep_nlmixr2.gaussian import leap
from covstep_nlmixr2.surface import Point, Surface, Unsolved

# In OFV units. Stop when less than GAIN is left; accept NOISE only where no step can find it.
GAIN, NOISE = 0.002, 0.03
# Past FAR the quadratic model is a poor guide, and its curvatures are measured again.
FAR = 10.0
STEP = 0.01
MAX_ITERATIONS = 200


def newton(hessian: Floats, here: Derivatives) -> tuple[Floats, float]:
    """The step to the quadratic's minimum over coordinates not held by a bound, and its gain."""
    surface, x, gradient = here.surface, here.point.x, here.gradient()
    low, high = x <= surface.lower + 1e-9, x >= surface.upper - 1e-9
    held = (low & (gradient > 0)) | (high & (gradient < 0))
    while True:
        step = np.zeros(len(x))
        step[~held] = -np.linalg.solve(hessian[np.ix_(~held, ~held)], gradient[~held])
        blocked = (low & (step < 0)) | (high & (step > 0))
        if not blocked.any():
            return step, float(-gradient @ step / 2)
        held |= blocked


def _begin(surface: Surface, x: Floats, etas: Floats, step: float) -> Derivatives:
    point = surface.at(x, etas)
    if point.trouble:
        raise Unsolved(f"at its starting values {point.trouble}")
    return survey(surface, point, step, careful=step > STEP)


def expected_gain(surface: Surface, x: Floats, etas: Floats) -> float:
    """By the Gaussian approximation where it applies, else by a score test."""
    here = _begin(surface, x, etas, STEP)
    return guess.gain if (guess := leap(here)) else newton(here.hessian(), here)[1]


def minimise(surface: Surface, x: Floats, etas: Floats, step: float = STEP) -> Point:
    here = _begin(surface, x, etas, step)
    # From a parent's optimum, the Gaussian approximation lands nearer than a Newton step.
    if etas.any() and newton(here.hessian(), here)[1] > 0.1 and (guess := leap(here)):
        landed = surface.at(guess.x, guess.etas)
        if here.point.value - landed.value > 5 * FAR:
            here = survey(surface, landed, step)
        elif landed.value < here.point.value:
            here = here.moved_to(landed, exact=True)
    hessian, surveyed, age, careful = here.hessian(), here.point.value, 0, step > STEP

    for _ in range(MAX_ITERATIONS):
        direction, gain = newton(hessian, here)
        better = _search(here, direction, gain) if gain > GAIN else None
        if better is None and not here.exact:
            here = here.moved_to(here.point, exact=True)
            continue
        if better is None and (gain <= GAIN or careful):
            better = _second_opinion(here) or _other_modes(here)
            if better is None and gain > NOISE:
                stalled = f"the optimiser stalled with about {gain:.2g} of OFV left to gain"
                raise Unsolved("; on the way ".join(filter(None, [stalled, surface.last_trouble])))
            if better is None:
                return _collapse(surface, here.point)

        age, careful = age + 1, better is None
        if better is None or surveyed - better.value > FAR or age > len(x):
            here = survey(surface, better or here.point, step, careful)
            hessian, surveyed, age = here.hessian(), here.point.value, 0
        else:
            # After a short step the next slopes are likely the last, and those must be exact.
            there = here.moved_to(better, exact=gain < 0.3)
            hessian = _bfgs(hessian, better.x - here.point.x, there.gradient() - here.gradient())
            here = there
    raise Unsolved(f"the OFV was still falling after {MAX_ITERATIONS} iterations")


def _search(here: Derivatives, direction: Floats, gain: float) -> Point | None:
    """Backtrack along `direction` until the OFV falls."""
    surface, point = here.surface, here.point
    length = min(1.0, 1.5 / np.abs(direction).max())
    for _ in range(8):
        x = np.clip(point.x + length * direction, surface.lower, surface.upper)
        trial = surface.at(x, here.predicted_etas(x))
        rise, promised = trial.value - point.value, 2 * gain * length
        if rise < -max(1e-3 * promised, 1e-5):
            return trial
        if promised < GAIN / 4:
            break
        # The minimum of the parabola through what is known, kept from being extreme.
        length *= float(np.clip(promised / (2 * (rise + promised)), 0.1, 0.5))
    return None


def _second_opinion(here: Derivatives) -> Point | None:
    """Measured curvatures, or the subjects' scores, show a flat ridge that BFGS can miss."""
    scores = here.scores()
    information = scores.T @ scores / 2
    for hessian in (here.hessian(), information + np.diag(1e-4 * np.diag(information) + 1e-6)):
        direction, gain = newton(hessian, here)
        better = _search(here, direction, gain) if gain > 5 * GAIN else None
        if better and better.value < here.point.value - GAIN:
            return better
    return None


def _other_modes(here: Derivatives) -> Point | None:
    """Warm etas can stay in a subject's lesser mode. Plain nlmixr2 starts them at zero."""
    surface, point = here.surface, here.point
    cold = surface.at(point.x, np.zeros_like(point.etas))
    better = cold.each < point.each - 5 * GAIN
    if not better.any():
        return None
    merged = surface.at(point.x, np.where(better[:, None], cold.etas, point.etas))
    return merged if merged.value < point.value - GAIN else None


def _collapse(surface: Surface, point: Point) -> Point:
    """Put a variance on its bound where that is no worse, so that it is reported there."""
    for index, coordinate in enumerate(surface.likelihood.population.coordinates):
        if coordinate.is_variance and surface.lower[index] < point.x[index] < 0.5:
            x = point.x.copy()
            x[index] = surface.lower[index]
            if (trial := surface.at(x, point.etas)).value < point.value + GAIN:
                point = trial
    return point


def _bfgs(hessian: Floats, step: Floats, change: Floats) -> Floats:
    """The BFGS update, with Powell's damping to keep it positive definite."""
    expected = hessian @ step
    curvature, seen = float(step @ expected), float(step @ change)
    if curvature <= 0:
        return hessian
    if seen < 0.2 * curvature:
        mix = 0.8 * curvature / (curvature - seen)
        change, seen = mix * change + (1 - mix) * expected, 0.2 * curvature
    return hessian - np.outer(expected, expected) / curvature + np.outer(change, change) / seen
