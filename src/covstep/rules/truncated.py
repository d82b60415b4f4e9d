"""Inference on a normal mean, given that its estimate fell in a known set.

Everything is in standard errors from the estimate, which is therefore at 0.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
from scipy.special import expit, log_ndtr

Spans = Sequence[tuple[float, float]]
_FAR = 1e3
_ODDS = math.log(0.975 / 0.025)


def spans_where(holds: Callable[[float], bool], points: Iterable[float]) -> Spans:
    """Where `holds`, as it does at 0. It is taken to change at most once between two points."""
    states = {0.0: True} | {point: holds(point) for point in points}
    edges = [-math.inf] if states[min(states)] else []
    for low, high in pairwise(sorted(states)):
        if (first := states[low]) != states[high]:
            # An edge matters by its distance from the estimate.
            while high - low > min(0.25, max(1e-4, 0.08 * min(abs(low), abs(high)))):
                middle = (low + high) / 2
                low, high = (middle, high) if holds(middle) == first else (low, middle)
            edges.append((low + high) / 2)
    return list(zip(edges[::2], [*edges[1::2], math.inf]))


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
