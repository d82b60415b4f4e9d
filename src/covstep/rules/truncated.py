"""Inference on a normal mean, given that its estimate fell in a known set.

Everything is in standard errors from the estimate, which is therefore at 0.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_ndtr

from covstep.rules.quadratic import Floats

Spans = tuple[tuple[float, float], ...]
_FAR = 1e3
_ODDS = math.log(0.975 / 0.025)


def spans_where(
    holds: Callable[[NDArray[np.intp], Floats], Sequence[bool]], points: Sequence[Sequence[float]]
) -> list[Spans]:
    """On each of several lines, where `holds`; nowhere if it fails at 0. It is given lines' numbers
    and places on them, and is taken to change at most once between two of a line's `points`.
    """
    states: list[dict[float, bool]] = [{} for _ in points]
    asked = [(line, point) for line, own in enumerate(points) for point in (0.0, *own)]
    while asked:
        lines, places = zip(*asked)
        for (line, place), state in zip(asked, holds(np.array(lines), np.array(places))):
            states[line][place] = bool(state)
        # An edge matters by its distance from the estimate.
        asked = [
            (line, (low + high) / 2)
            for line in sorted(set(lines))
            for low, high in _changes(states[line])
            if states[line][0]
            and high - low > min(0.25, max(1e-4, 0.08 * min(abs(low), abs(high))))
        ]
    return list(map(_spans, states))


def _changes(states: Mapping[float, bool]) -> list[tuple[float, float]]:
    return [(low, high) for low, high in pairwise(sorted(states)) if states[low] != states[high]]


def _spans(states: Mapping[float, bool]) -> Spans:
    edges = [-math.inf] * states[min(states)] + [sum(pair) / 2 for pair in _changes(states)]
    return tuple(zip(edges[::2], [*edges[1::2], math.inf])) if states[0] else ()


def _log_mass(low: float, high: float) -> float:
    if low > 0:
        low, high = -high, -low
    upper = float(log_ndtr(high))
    return upper + math.log(max(-math.expm1(log_ndtr(low) - upper), 1e-300))


def _log_odds(spans: Spans, mean: float) -> float:
    """That an estimate in `spans` lies above 0. They rise with the mean."""
    below = [_log_mass(a - mean, min(b, 0) - mean) for a, b in spans if a < 0]
    above = [_log_mass(max(a, 0) - mean, b - mean) for a, b in spans if b > 0]
    return float(np.logaddexp.reduce(above) - np.logaddexp.reduce(below))


def p_value(spans: Spans, mean: float) -> float:
    return float(2 * expit(-abs(_log_odds(spans, mean))))


@lru_cache(1024)
def interval(spans: Spans) -> tuple[float, float]:
    """The means whose p is at least 0.05. An end that the data do not bound is infinite."""

    def end(odds: float) -> float:
        low, high = -_FAR, _FAR
        while high - low > 1e-6:
            middle = (low + high) / 2
            low, high = (middle, high) if _log_odds(spans, middle) < odds else (low, middle)
        return low

    low, high = end(-_ODDS), end(_ODDS)
    return -math.inf if low < 1 - _FAR else low, math.inf if high > _FAR - 1 else high
