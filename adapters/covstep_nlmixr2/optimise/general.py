"""The general route: the same optimiser, on an approximation that an expansion does not give.

The expansion still finds the modes. What the approximation adds to FOCEi is then evaluated directly,
at each point and at its neighbour along every coordinate.
"""

from dataclasses import replace

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.optimise.direct import Approximation, Direct
from covstep_nlmixr2.optimise.expansion import Expansion
from covstep_nlmixr2.optimise.fitting import Point, Surface
from covstep_nlmixr2.optimise.layout import Prior
from covstep_nlmixr2.optimise.wiring import Unsolved

_STEP = 0.002


class CorrectedSurface(Surface):
    """A surface whose points carry that correction."""

    def __init__(self, first_order: Surface, method: Approximation) -> None:
        super().__init__(first_order.layout, first_order.predictor, method.interaction, {})
        self.first_order, self._method = first_order, method

    def _correction(self, point: Point, x: Floats) -> Floats:
        value = self.on(point, x, point.value, 1e-7)
        etas = self.layout.etas(value.modes, value.prior)
        direct = Direct(self.layout, self.predictor, self._method, x).evaluate(etas)
        return np.asarray(direct.each - value.each)

    def _point(self, x: Floats, prior: Prior, expansion: Expansion, reach: Floats) -> Point:
        point = super()._point(x, prior, expansion, reach)
        steps = np.where(self.layout.upper - x > _STEP, _STEP, -_STEP)
        here, *nearby = (self._correction(point, at) for at in (x, *(x + np.diag(steps))))
        slopes = (np.array(nearby) - here) / steps[:, None]
        if unsolved := (~np.isfinite(slopes)).any(axis=0).sum():
            raise Unsolved(f"{unsolved} subjects have no likelihood around their etas")
        tilted = replace(point, tilt=np.vstack([here, slopes]))
        return replace(tilted, value=self.on(tilted, x, point.value))
