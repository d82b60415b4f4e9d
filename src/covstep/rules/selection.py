"""Selective inference: for which values of an estimate would its effect have been selected?

The data are shifted along the one line that changes the estimate and nothing independent of it,
and the search is replayed at each shift. The condition is only that this effect is selected, in
any of its forms, whatever else is. Liu, Markovic and Tibshirani (2018) do so for the lasso. To
condition on the whole model would let a near tie between any two effects truncate every estimate.

A shift is in standard errors of the estimate, as the quadratic likelihood gives them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise, product

import numpy as np

from covstep.rules.comparison import CHI_SQUARE
from covstep.rules.effects import BASE, Model
from covstep.rules.methods import METHODS
from covstep.rules.quadratic import Floats, Line
from covstep.rules.replay import FinishedSearch, Replay
from covstep.rules.tests import step_test
from covstep.rules.tests.criterion import penalty

_RIVALS = 10
"""At most so many candidates are replayed beside an effect."""
_RELATED = 0.2
"""They must be correlated with it by more than this."""
_ALIKE = 0.85
"""A candidate that is correlated with an effect by more than this is a near duplicate."""
_CLEAR = 4.0
"""Beyond this |z|, a near duplicate counts as another form of the effect."""
_NEAREST_EDGE = 0.05
"""A nearer edge would give an interval that lies wholly beside its estimate."""
_THICKEST = 1 / 18
"""The most that is added to 1 / df. It widens the interval of a strong effect by 8%."""
_ABOUT_THE_ESTIMATE = (-4.0, -2.0, -1.0, 0.0, 1.5, 4.0)
_ABOUT_THE_NULL = (-7.0, 0.0, 7.0)
"""The first shifts to be tried. Between two of them, one change is found at most."""


@dataclass(frozen=True)
class Selection:
    """The selection of one effect, as one of its estimates is shifted."""

    search: FinishedSearch
    effect: str
    line: Line
    share: float = 1.0
    """Of the estimate's variance, the part along the line. The rest is from base parameters."""

    def region(self) -> Floats | None:
        """The shifts at which it is selected: a row of (low, high) for each span."""
        if (replay := self._faithful_replay()) is None:
            return None

        @cache
        def is_selected(shift: float) -> bool:
            return abs(shift) < _NEAREST_EDGE or self._is_selected(replay, shift)

        shifts = [*_ABOUT_THE_ESTIMATE, *(z - self.line.z for z in _ABOUT_THE_NULL)]
        return _spans(is_selected, sorted(shifts))

    @cached_property
    def _needed(self) -> Model:
        """The effects that must be selected: nearly always, just the estimate's own.

        Along the line, the curvature of an effect's Wald statistic is its squared correlation with
        the estimate. Where age and its square are both selected, the two coefficients are nearly
        one, and need both. A test that the estimate hardly moves would only add noise.
        """
        space = self.search.space
        quadratic = self.search.quadratic
        final = self.search.trace.final.model
        names = space.ordered(final)
        parabolas = zip(names, quadratic.wald(final, names, self.line))
        alike = {name for name, (*_, curvature) in parabolas if curvature * self.share > _ALIKE**2}
        before = space.without(final, [self.effect])
        ((*_, own),) = quadratic.wald(before, [self.effect], self.line)
        return frozenset(alike | {self.effect} if own * self.share > 0.5**2 else alike)

    @cached_property
    def _correlations(self) -> dict[str, float]:
        return self.search.quadratic.correlations(self._needed, self.line)

    def _is_selected(self, replay: Replay, shift: float) -> bool:
        """Whether each needed effect is in the replay's model, or another form in its place."""
        model = replay.final_model(shift)
        final = self.search.trace.final.model
        is_clear = abs(self.line.z + shift) > _CLEAR
        for name in self._needed - model:
            # There must be one more form than those that were selected beside it.
            beside = self.search.space.without(final, [name])
            forms = {other for other in model | beside if self._is_form(other, name, is_clear)}
            if len(forms & model) <= len(forms & beside):
                return False
        return True

    def _is_form(self, other: str, name: str, is_clear: bool) -> bool:
        """To pick the best of near duplicates biases a marginal effect, but hardly a clear one."""
        one = self.search.space.effects[name]
        two = self.search.space.effects[other]
        if one.covariates and (one.target, one.covariates) == (two.target, two.covariates):
            return True
        return is_clear and self._correlations[other] > _ALIKE

    def _faithful_replay(self) -> Replay | None:
        """The first that selects the effect on the real data, or else on nearly those."""
        for shift, replay in product([0.0, -0.5, 0.5], self._replays()):
            if self._is_selected(replay, shift):
                return replay
        return None

    def _replays(self) -> list[Replay]:
        """A quick one among the related candidates, and one that keeps closer to the search."""
        search = self.search
        space = self.search.space
        final = self.search.trace.final
        related = [name for name in space.reachable() if self._correlations[name] > _RELATED]
        related = sorted(space.ordered(related), key=lambda name: -self._correlations[name])
        free = self._needed.union(related[: _RIVALS + 1])
        stratum = final.strata.get(self.effect)
        if not METHODS[search.rules.method].takes_steps:
            # Forward and backward steps by the criterion stand in for it, from the best model.
            search = replace(search, rules=replace(search.rules, method="scm", steered=True))
            leavers = self._needed.intersection(space.removable(final.model))
            attempts = [(free, final.model - leavers), (self._needed, final.model)]
        else:
            moved = BASE.union(*(fit.model for fit in search.trace.visited))
            attempts = [(free, space.start), (free | moved, space.start)]
        return [Replay(search, self.line, stratum, *attempt) for attempt in attempts]


def reduced_df(search: FinishedSearch, effect: str, df: float) -> float:
    """The df of a selected estimate, where its plain interval has `df`.

    Null effects that got in by chance make the model fit too well, and pass part of their error on
    to the others. A null candidate takes E[z^2 - 1; z^2 > critical] df on average in this way. How
    that thickens the tails is a calibration, and no theorem.
    """
    rules = search.rules
    space = search.space
    method = METHODS[rules.method]
    if method.takes_steps and step_test(rules).has_level:
        level = min(getattr(rules, key) for key in ("enter", "stay") if key in method.keys)
        critical = CHI_SQUARE.critical(level, 1)
    else:
        critical = penalty(rules.criterion, search.trace.base)
    each = math.sqrt(2 * critical / math.pi) * math.exp(-critical / 2)
    target = space.effects[effect].target
    rejected = (space.effects[name] for name in space.reachable() - search.trace.final.model)
    count = len({other.covariates or other.name for other in rejected if other.target == target})
    return 1 / (1 / df + min(count * each / df, _THICKEST))


def _spans(holds: Callable[[float], bool], points: list[float]) -> Floats:
    """Where `holds`. Beyond the first and last of the `points` it does not change."""
    edges = [_edge(holds, a, b) for a, b in pairwise(points) if holds(a) != holds(b)]
    first = [-math.inf] if holds(points[0]) else []
    last = [math.inf] if holds(points[-1]) else []
    return np.reshape([*first, *edges, *last], (-1, 2))


def _edge(holds: Callable[[float], bool], low: float, high: float) -> float:
    """By bisection. The nearer an edge is to the estimate, the more its place matters."""
    while high - low > 0.005 * max(0.5, min(abs(low), abs(high))):
        middle = (low + high) / 2
        if holds(middle) == holds(low):
            low = middle
        else:
            high = middle
    return (low + high) / 2
