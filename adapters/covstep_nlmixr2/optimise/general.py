"""Laplace's method and quadrature: the same optimiser, with a correction to the expansion.

The expansion still finds the modes, and nearly the value. What it misses is then evaluated
directly, at each point and at its neighbour along every coordinate.
"""

from dataclasses import replace

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.optimise.direct import DirectLikelihood
from covstep_nlmixr2.optimise.expansion import Expansion
from covstep_nlmixr2.optimise.prior import Prior
from covstep_nlmixr2.optimise.surface import SETTLED, Point, Surface
from covstep_shared.r.attempts import Unsolved

_STEP = 0.002


class CorrectedSurface(Surface):
    """A surface whose points carry that correction."""

    def at(self, x: Floats, guess: Floats | None = None, tolerance: float = SETTLED) -> Point:
        """Only at the modes themselves is g sure to curve upward, so they are never left rough."""
        return super().at(x, guess, min(tolerance, SETTLED))

    def _correction(self, point: Point, x: Floats) -> Floats:
        """By subject, the direct OFV at `x` less that of the expansion at `point`."""
        value = self.value_at(point, x, point.value, 1e-7)
        etas = self.layout.etas(value.modes, value.prior)
        direct = DirectLikelihood(self.layout, self.predictor, self.method, x).evaluate(etas)
        return np.asarray(direct.each - value.each)

    def _point(self, x: Floats, prior: Prior, expansion: Expansion, reach: Floats) -> Point:
        point = super()._point(x, prior, expansion, reach)
        steps = np.where(self.layout.upper - x > _STEP, _STEP, -_STEP)
        here, *nearby = (self._correction(point, at) for at in (x, *(x + np.diag(steps))))
        slopes = (np.array(nearby) - here) / steps[:, None]
        if unsolved := (~np.isfinite(slopes)).any(axis=0).sum():
            raise Unsolved(f"{unsolved} subjects have no likelihood around their etas")
        corrected = replace(point, correction=np.vstack([here, slopes]))
        return replace(corrected, value=self.value_at(corrected, x, point.value))
