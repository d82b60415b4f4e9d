"""The effects' coefficients, as coordinates that suit an optimiser.

A coordinate is a free coefficient's distance from its null, per standard deviation of its column.
With a hinge, the two coordinates are the slopes below and above it, so that their bounds make a
box.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.effects.terms import SMALLEST_FACTOR, Term, grouped, positive_range, slope


@dataclass(frozen=True)
class TermGroup:
    """Terms that make one factor together, with their columns."""

    terms: Sequence[Term]
    columns: Floats
    """By (term, record) if it `varies`, and else by (term, subject)."""
    varies: bool
    """Whether its covariate changes within some subject."""
    places: list[int]
    """The indices of its terms among the coefficients."""

    @classmethod
    def of(cls, terms: Sequence[Term], subjects: Ints, keys: Sequence[str]) -> "TermGroup":
        columns = np.array([term.column() for term in terms])
        places = [keys.index(term.key) for term in terms]
        same_subject = np.diff(subjects) == 0
        if np.diff(columns)[:, same_subject].any():
            return cls(terms, columns, True, places)
        first_records = np.flatnonzero(np.append(True, ~same_subject))
        return cls(terms, columns[:, first_records], False, places)


class CoefficientMap:
    """The linear map between coordinates and coefficients: coefficients = nulls + jacobian u."""

    def __init__(self, terms: Sequence[Term], subjects: Ints) -> None:
        by_key = {term.key: term for term in terms}
        self.keys = list(by_key)
        """The names of all the coefficients. One that parameters share is listed once."""
        self.free = [key for key, term in by_key.items() if term.fixed is None]
        """The names of those that are estimated, and so of the coordinates."""
        self.groups = [TermGroup.of(group, subjects, self.keys) for group in grouped(terms)]
        self._free_places = [self.keys.index(key) for key in self.free]
        self._nulls = np.array([t.null if t.fixed is None else t.fixed for t in by_key.values()])
        """For a fixed coefficient, its value."""
        self.jacobian, self.lower, self.upper = self._scaled()
        """The jacobian is by (coefficient, coordinate). The bounds are those of the coordinates."""

    def _scaled(self) -> tuple[Floats, Floats, Floats]:
        """The jacobian, and the coordinates' lower and upper bounds."""
        unscaled = np.eye(len(self.keys))[:, self._free_places]
        origins = self._nulls @ unscaled
        units = np.ones(len(self.free))
        lower = np.full(len(self.free), -math.inf)
        upper = np.full(len(self.free), math.inf)
        for group in self.groups:
            columns = {t: c for t, c in zip(group.terms, group.columns) if t.fixed is None}
            for hinge in (term for term in columns if term.form.extends):
                for line in (term for term in columns if not term.form.extends):
                    # The hinge's coefficient is the slope above less the slope below.
                    unscaled[self.keys.index(hinge.key), self.free.index(line.key)] = -1
                    columns[line] = columns[line] - columns[hinge]
                    origins[self.free.index(hinge.key)] = line.null
            for term, column in columns.items():
                index = self.free.index(term.key)
                units[index] = _unit(term, column)
                low, high = _bounds(term, column)
                lower[index] = max(low, lower[index])
                upper[index] = min(high, upper[index])
        return unscaled * units, (lower - origins) / units, (upper - origins) / units

    def encode(self, coefficients: Mapping[str, float]) -> Floats:
        """The coordinates for these coefficients. One that is not given is at its null."""
        values = np.array([coefficients.get(*pair) for pair in zip(self.keys, self._nulls)])
        distances = (values - self._nulls)[self._free_places]
        return np.linalg.solve(self.jacobian[self._free_places], distances)

    def decode(self, coordinates: Floats) -> Floats:
        """The coefficients in their natural units, in the order of `keys`."""
        return np.asarray(self._nulls + self.jacobian @ coordinates)


def _unit(term: Term, column: Floats) -> float:
    """The change of a coefficient that a step of 1 in its coordinate makes."""
    if not (declared := term.declared):
        return float(term.slot.size / (column.std() or 1))
    # A weak start must not make a step huge against the coefficient itself.
    largest = 3 * (abs(declared.start) or math.inf) if declared.null is None else math.inf
    return float(min(1 / (slope(term).std() or 1), largest))


def _bounds(term: Term, column: Floats) -> tuple[float, float]:
    """The user's bounds for the coefficient, or those that keep a linear factor positive."""
    if declared := term.declared:
        return declared.lower, declared.upper
    if term.one_plus:
        return positive_range(column, SMALLEST_FACTOR)
    return -math.inf, math.inf
