"""A fit: minimise on an expansion, expand again there, and stop when nothing is left to gain.

It is a trust-region method. A step counts only if the OFV has fallen on a fresh expansion, centred
on every subject's own mode.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.optimise.objective import Value
from covstep_nlmixr2.optimise.surface import GAIN, MAX_ROUNDS, SETTLED, Point, Surface
from covstep_shared.descent import Descent
from covstep_shared.r.attempts import Unsolved

NOISE = 0.04
"""So much OFV may be left to gain, if no step can find it."""
ROUGH = 2.0
"""What is accepted instead of NOISE where the likelihood has kinks, or Laplace's sharp bends."""
_UNFELT = 0.01
"""A coordinate with less curvature than this has next to no effect on the OFV."""
_TINY = 1e-3
"""An initial value that may say nothing of its theta's size."""
_LEAPS = np.arange(1.5, 25, 1.5)
"""In a coordinate that is a logarithm far from zero."""


def step_from_parent(surface: Surface, x: Floats, modes: Floats) -> tuple[float, Descent[Value]]:
    """From a nearby model's optimum: the OFV at `x`, and the best that its expansion shows."""
    point = surface.around(x, modes)
    if not math.isfinite(point.value.total):
        raise Unsolved("its parent's optimum could not be expanded")
    return point.value.total, surface.step(point, 1.5)


def minimise(
    surface: Surface,
    x: Floats,
    modes: Floats | None,
    thorough: bool,
    report: Callable[[float], None] = lambda ofv: None,
) -> Point:
    """The optimum from `x`. `modes` are those of a nearby model's optimum, if there is one."""
    here = None
    hessian = None
    change = math.inf
    if modes is not None:
        before, found = step_from_parent(surface, x, modes)
        change = before - found.value.total
        hessian = found.hessian
        here = _trial(surface, found, change)
        if here and here.value.total > before + 1:
            here = hessian = None
    here = here or surface.at(x, modes, 10 * SETTLED)
    here = converge(surface, here, hessian if change < 10 else None, report)
    # A small change of the model leaves each subject in the mode that was best for its parent.
    if thorough or change > 2:
        while better := surface.other_modes(here, try_all=thorough or modes is None):
            before = here.value.total
            here = converge(surface, better, None, report)
            if here.value.total > before - GAIN:
                break
    for _ in surface.layout.population.coordinates:
        if not (revived := _revived(surface, here)):
            break
        here = converge(surface, revived, None, report)
    return _variances_to_bounds(surface, here)


def _revived(surface: Surface, point: Point) -> Point | None:
    """A better point, if a parameter is so near to zero that its slope hides what it could gain.

    Initial values from an earlier fit are often so.
    """
    population = surface.layout.population
    curvatures = point.value.expected_hessian().diagonal()
    for index, coordinate in enumerate(population.coordinates):
        if curvatures[index] > _UNFELT or not coordinate.curve.startswith("asinh"):
            continue
        theta = population.thetas[population.free[index]] if index < len(population.free) else None
        if theta.residual if theta else coordinate.is_variance:
            direction = math.copysign(1, point.x[index])
        elif theta and abs(theta.start) < _TINY:
            direction = -math.copysign(1, point.value.gradient[index])
        else:
            continue
        if better := _until_felt(surface, point, index, direction):
            return better
    return None


def _until_felt(surface: Surface, point: Point, index: int, direction: float) -> Point | None:
    """Moves one coordinate ever further until the OFV changes. Gives the point if it has fallen."""
    layout = surface.layout
    is_theta = index < len(layout.population.free)
    ends = np.clip(point.x[index] + direction * _LEAPS, layout.lower[index], layout.upper[index])
    for end in dict.fromkeys(ends.tolist()):
        x = point.x.copy()
        x[index] = end
        # An expansion holds for any omega, but only near its own thetas.
        value = point.value if is_theta else surface.value_at(point, x, point.value)
        if is_theta or value.total < point.value.total - NOISE:
            there = _trial(surface, Descent(x, value, np.empty(0)), 0.0)
            if not there or there.value.total < point.value.total - NOISE:
                return there
            value = there.value
        if not value.total < point.value.total + NOISE:
            break
    return None


def _trial(surface: Surface, found: Descent[Value], gain: float) -> Point | None:
    """A fresh expansion where a step ended, or None if the model cannot be solved there.

    A large `gain` shows even if the modes are only roughly right, so they are sought less closely.
    """
    try:
        return surface.at(found.x, found.value.modes, float(np.clip(SETTLED * gain, SETTLED, 0.2)))
    except Unsolved:
        return None


def converge(
    surface: Surface,
    here: Point,
    hessian: Floats | None = None,
    report: Callable[[float], None] = lambda ofv: None,
) -> Point:
    """The nearest optimum. Raises `Unsolved` if more is left to gain than a step can find."""
    here, left = _trust_region(surface, here, hessian, 1.0, report)
    if left > NOISE and (in_dose_timing := surface.layout.in_dose_timing).any():
        # A lag time that sits on a sampling time must not hold the other parameters back.
        here, left = _trust_region(surface, here, None, np.where(in_dose_timing, 0.0, 1.0), report)
    is_rough = surface.layout.population.has_kinks or surface.method.observed_hessian
    if left > (ROUGH if is_rough or here.value.at.is_near_fold else NOISE):
        raise Unsolved(f"the optimiser stalled with about {left:.2g} of OFV left to gain")
    return replace(here, gain_left=left if left > NOISE else 0.0)


def _trust_region(
    surface: Surface,
    here: Point,
    hessian: Floats | None,
    free: Floats | float,
    report: Callable[[float], None],
) -> tuple[Point, float]:
    """The trust-region loop: the best point, and the gain that is promised but cannot be found.

    `free` scales the region's radius along each coordinate, and holds those where it is 0.
    """
    radius = 1.0
    hessian_correction = None
    poor = 0
    is_smooth = not surface.layout.population.has_kinks
    for _ in range(MAX_ROUNDS):
        if not math.isfinite(here.value.total):
            raise Unsolved("its likelihood is not finite")
        report(here.value.total)
        found = surface.step(here, radius * free, hessian, hessian_correction)
        gain = here.value.total - found.value.total
        length = np.abs(found.x - here.x).max()
        drift = np.abs(here.value.modes - here.expansion.centre[: len(here.value.modes)]).max()
        if gain < GAIN and drift <= 2 * SETTLED:
            if radius < 1 and length > 0.99 * radius:
                gain = (
                    here.value.total
                    - surface.step(here, free, None, hessian_correction).value.total
                )
            return here, gain
        there = _trial(surface, found, gain) if gain >= GAIN else None
        share = (here.value.total - there.value.total) / gain if there else -math.inf
        poor += (is_poor := share < 0.25 and gain < 10)
        if poor and any(p.value.at.is_near_fold for p in (here, there) if p):
            # A change of gradient across a jump says nothing of the curvature.
            is_smooth = False
            hessian_correction = None
        if there and poor and gain < 10 and is_smooth:
            missed = there.value.gradient - found.value.gradient
            hessian_correction = _with_secant(hessian_correction, found.x - here.x, missed)
        if there and share > 0:
            here = there
            hessian = found.hessian if gain < 10 else None
        elif drift > 2 * SETTLED:
            here = surface.at(here.x, here.value.modes)
            continue
        if is_poor and poor % 6 == 5 and is_smooth:
            # On a flat ridge what the expansion misses decides where the floor lies.
            hessian_correction = np.nan_to_num(surface.hessian_correction(here))
            hessian = None
        radius = length / 3 if share < 0.25 else max(radius, 2 * length) if share > 0.6 else radius
    raise Unsolved(f"the OFV was still falling after {MAX_ROUNDS} expansions")


def _with_secant(correction: Floats | None, step: Floats, missed: Floats) -> Floats:
    """The correction of the Hessian, changed to explain the gradient that a `step` found `missed`.

    This is Powell's symmetric update, as in structured quasi-Newton methods (Dennis et al. 1981).
    """
    along = step / (step @ step)
    change = np.outer(missed, along) + np.outer(along, missed)
    change -= (missed @ step) * np.outer(along, along)
    return np.asarray(np.nan_to_num(change) + (0 if correction is None else correction))


def _variances_to_bounds(surface: Surface, point: Point) -> Point:
    """Put a variance on its bound where that is no worse, so that it is reported there."""
    layout = surface.layout
    for index, coordinate in enumerate(layout.population.coordinates):
        if coordinate.is_variance and layout.lower[index] < point.x[index] < 0.5:
            x = point.x.copy()
            x[index] = layout.lower[index]
            if (value := surface.value_at(point, x, point.value)).total < point.value.total + GAIN:
                trial = _trial(surface, Descent(x, value, np.empty(0)), 0.0)
                point = trial if trial and trial.value.total < point.value.total + GAIN else point
    return point
