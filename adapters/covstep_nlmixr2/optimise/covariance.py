"""The estimates' covariance, from the OFV's derivatives at the optimum."""

from collections.abc import Callable

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.optimise.surface import Point, Surface

METHODS = {
    "r": "the observed information",
    "s": "the subjects' scores",
    "r,s": "the sandwich of information and scores",
}
"""By nlmixr2's `covMethod`."""
_STEP = 1e-3


def hessian(surface: Surface, point: Point, free: Floats) -> Floats:
    """The OFV's Hessian along the rows of `free`, by central differences of its gradient."""
    up, down = (
        [surface.value_at(point, point.x + h * row, point.value, 1e-7).gradient for row in free]
        for h in (_STEP, -_STEP)
    )
    curvature = np.subtract(up, down) @ free.T / (2 * _STEP)
    curvature = (curvature + curvature.T) / 2
    # A new expansion may lie across a jump, which is no curvature.
    if not surface.layout.population.has_jumps:
        curvature += free @ surface.hessian_correction(point) @ free.T
    return np.asarray(curvature)


def covariance(
    surface: Surface, point: Point, method: str, natural: Callable[[Floats], Floats]
) -> Floats | None:
    """The covariance of the estimates `natural(x)`, by the delta method.

    A coordinate at its bound counts as known. Gives None if the likelihood is flat in some
    direction.
    """
    layout = surface.layout
    x = point.x
    free = np.eye(len(x))[(x - layout.lower > _STEP) & (layout.upper - x > _STEP)]
    scores = free @ point.value.scores / 2
    information = scores @ scores.T if method == "s" else hessian(surface, point, free) / 2
    if not len(free) or not np.isfinite(information).all() or (information.diagonal() <= 0).any():
        return None
    size = np.sqrt(information.diagonal())
    if np.linalg.eigvalsh(information / size / size[:, None])[0] < 1e-7:
        return None
    inverse = np.linalg.inv(information)
    if method == "r,s":
        inverse = inverse @ scores @ scores.T @ inverse
    slopes = np.array([natural(x + 1e-5 * row) - natural(x - 1e-5 * row) for row in free]) / 2e-5
    return np.asarray(slopes.T @ inverse @ slopes)
