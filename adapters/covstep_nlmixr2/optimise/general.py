"""The general route: the same optimiser, on the engine's own objective.

The expansion still finds the modes. Each point's value and gradient are then the engine's, from
one call that scores the point and its neighbours along every coordinate.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.optimise.fitting import SETTLED, Point, Surface
from covstep_nlmixr2.optimise.objective import Value
from covstep_nlmixr2.optimise.wiring import Unsolved

Scorer = Callable[[Sequence[tuple[Floats, Value]]], Floats]
"""From several x, each with its modes, to the engine's OFV by x and subject."""
_STEP = 0.005


class EngineSurface(Surface):
    """A surface whose points carry the engine's correction."""

    def __init__(self, plain: Surface, score: Scorer) -> None:
        super().__init__(plain.layout, plain.predictor, plain.interaction, {})
        self._score = score

    def at(self, x: Floats, guess: Floats | None = None, tolerance: float = SETTLED) -> Point:
        point, layout = super().at(x, guess), self.layout
        moves = _STEP * np.eye(len(x))
        ups, downs = (np.clip(x + sign * moves, layout.lower, layout.upper) for sign in (1, -1))
        nearby = [(there, self.on(point, there, point.value)) for there in (x, *ups, *downs)]
        gaps = self._score(nearby) - [value.each for _, value in nearby]
        if unsolved := np.isnan(gaps).any(axis=0).sum():
            raise Unsolved(f"nlmixr2 could not solve {unsolved} subjects")
        up, down = np.split(gaps[1:], 2)
        tilted = replace(
            point, tilt=np.vstack([gaps[0], (up - down) / np.c_[(ups - downs).diagonal()]])
        )
        return replace(tilted, value=self.on(tilted, x, point.value))
