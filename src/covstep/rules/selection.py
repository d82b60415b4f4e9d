"""Selective inference: for which values of an estimate would its effect have been selected?

The data are shifted along the one line that changes the estimate and nothing independent of it,
and the search is replayed at each shift. The condition is only that this effect is selected, in
any of its forms, whatever else is. Liu, Markovic and Tibshirani (2018) do so for the lasso. To
condition on the whole model would let a near tie between any two effects truncate every estimate.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import numpy as np

from covstep.rules.comparison import CHI_SQUARE
from covstep.rules.effects import BASE, Model
from covstep.rules.quadratic import Floats, Line
from covstep.rules.replay import Finished, Replay
from covstep.rules.walk import penalty

_RIVALS, _RELATED = 10, 0.2
"""So many candidates are replayed beside an effect, of those that are so correlated with it."""
_ALIKE = 0.85
"""A candidate that is so correlated with an effect counts as another form of it."""
_THICKEST = 1 / 18
"""The most that is added to 1 / df. It widens the interval of a strong effect by 8%."""
_ABOUT_THE_ESTIMATE = (-4.0, -2.0, -1.0, 0.0, 1.5, 4.0)
_ABOUT_THE_NULL = (-7.0, 0.0, 7.0)
"""The first shifts to be tried, in standard errors. Between two, one change is found at most."""


def region(search: Finished, effects: Model, weights: Floats) -> Floats | None:
    """Where all of `effects` are selected, as the estimate `weights @ coefficients` is shifted.

    Each row is the low and high end of a span, as a change in that estimate. None if no replay
    repeats the search.
    """
    line = search.quadratic.line(search.trace.final.model, weights)
    if line is None:
        return None
    correlations = search.quadratic.correlations(effects, line)
    conditions = [_in_any_form(search, name, correlations) for name in effects]

    def is_selected(replay: Replay, shift: float) -> bool:
        model = replay.final_model(shift)
        return all(condition(model) for condition in conditions)

    for replay in _replays(search, effects, line, correlations):
        if is_selected(replay, 0.0):
            shifts = [*_ABOUT_THE_ESTIMATE, *(z - line.z for z in _ABOUT_THE_NULL)]
            return line.se * _spans(cache(partial(is_selected, replay)), sorted(shifts))
    return None


def reduced_df(search: Finished, effects: Model, df: float) -> float:
    """The df of a selected estimate, where its plain interval has `df`.

    Null effects that got in by chance make the model fit too well, and pass part of their error on
    to the others. A null candidate takes E[z^2 - 1; z^2 > critical] df on average in this way. How
    that thickens the tails is a calibration, and no theorem.
    """
    rules, space = search.rules, search.space
    if rules.steered or rules.method == "best_subset":
        critical = penalty(rules.criterion, search.trace.base)
    else:
        level = rules.stay if rules.method == "backward" else min(rules.enter, rules.stay)
        critical = CHI_SQUARE.critical(level, 1)
    each = math.sqrt(2 * critical / math.pi) * math.exp(-critical / 2)
    targets = {space.effects[name].target for name in effects}
    rejected = (space.effects[name] for name in space.reachable() - search.trace.final.model)
    count = len({e.covariates or e.name for e in rejected if e.target in targets})
    return 1 / (1 / df + min(count * each / df, _THICKEST))


def _in_any_form(
    search: Finished, name: str, correlations: dict[str, float]
) -> Callable[[Model], bool]:
    """Whether a model holds the effect, or another form in its place."""
    space, own = search.space, search.space.effects[name]
    forms = {
        other.name
        for other in map(space.effects.__getitem__, space.candidates)
        if correlations[other.name] > _ALIKE
        or (own.covariates and (other.target, other.covariates) == (own.target, own.covariates))
    }
    # Where age and its square are both selected, neither stands in for the other.
    beside = len(forms & space.without(search.trace.final.model, [name]))
    return lambda model: name in model or len(forms & model) > beside


def _replays(
    search: Finished, effects: Model, line: Line, correlations: dict[str, float]
) -> Iterator[Replay]:
    """A quick replay among the related candidates, then one that is sure to repeat the search."""
    space, trace = search.space, search.trace
    stratum = trace.final.strata.get(space.ordered(effects)[0])
    related = [name for name in space.reachable() if correlations[name] > _RELATED]
    related = sorted(space.ordered(related), key=lambda name: -correlations[name])
    free = effects.union(related[: _RIVALS + len(effects)])
    if search.rules.method == "best_subset":
        # Forward and backward steps by the criterion stand in for it, from the best model.
        search = replace(search, rules=replace(search.rules, method="scm", steered=True))
        leavers = effects.intersection(space.removable(trace.final.model))
        yield Replay(search, line, stratum, free, trace.final.model - leavers)
        yield Replay(search, line, stratum, free, trace.final.model)
    else:
        yield Replay(search, line, stratum, free, space.start)
        moved = BASE.union(*(fit.model for fit in trace.visited))
        yield Replay(search, line, stratum, free | moved, space.start)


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
