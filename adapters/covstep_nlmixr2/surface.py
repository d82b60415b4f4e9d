"""One model's OFV as a function of its parameters.

A subject's OFV depends on a subject-level coefficient only through its parameter's slot. So one
probe of the slot gives the slope of every such coefficient, by the chain rule, and a gradient
costs the same however many effects the model has. A time-varying covariate is probed on its own.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.likelihood import Likelihood
from covstep_nlmixr2.session import RError
from covstep_nlmixr2.terms import SMALLEST_FACTOR, Term, multiplies, offset, positive_range

Direction = int | str
"""A coordinate's index, or the parameter whose slot is shifted."""


class Unsolved(Exception):
    """nlmixr2 cannot evaluate the model here."""


@dataclass(frozen=True)
class Point:
    x: Floats
    each: Floats
    """The OFV of each subject."""
    etas: Floats
    eta_hessians: Floats
    trouble: str = ""

    @property
    def value(self) -> float:
        return math.inf if self.trouble else float(self.each.sum())


class Surface:
    def __init__(self, likelihood: Likelihood, terms: Sequence[Term]) -> None:
        self.likelihood, self.terms = likelihood, terms
        self.slots, population = likelihood.spec.slots, likelihood.population
        self.size = len(population.coordinates)
        self.last_trouble = ""
        """Why the latest point that could not be evaluated could not."""
        self.free = [term for term in terms if term.fixed is None]
        self.columns = {term: term.column() for term in terms}
        # With a hinge the coordinates are the slopes below and above it, whose bounds are a box.
        self._below: dict[Term, Term] = {}
        for hinge in (term for term in self.free if term.form == "hinge"):
            for linear in (t for t in self.free if t.group == hinge.group and t is not hinge):
                self._below[hinge] = linear
                self.columns[linear] = np.minimum(self.columns[linear], 0)
        self.units = np.array(
            [self.slots[t.parameter].size / self.columns[t].std() for t in self.free]
        )
        ranges = np.array([self._range(term) for term in self.free]).reshape(-1, 2)
        self.lower = np.concatenate([population.lower, ranges[:, 0] / self.units])
        self.upper = np.concatenate([population.upper, ranges[:, 1] / self.units])
        self.names = [c.name for c in population.coordinates] + [term.key for term in self.free]

        routes: list[Direction] = [*range(self.size), *map(self._route, range(len(self.free)))]
        self.directions = list(dict.fromkeys(routes))
        self.routes = [self.directions.index(route) for route in routes]

    def _range(self, term: Term) -> tuple[float, float]:
        if multiplies(term, self.slots[term.parameter]):
            return positive_range(self.columns[term], SMALLEST_FACTOR)
        return -math.inf, math.inf

    def _route(self, index: int) -> Direction:
        """The direction whose probe gives a coefficient's slope."""
        term, subjects = self.free[index], self.likelihood.spec.subjects
        within = np.diff(subjects) == 0
        if any(np.diff(self.columns[t])[within].any() for t in self.terms if t.group == term.group):
            return self.size + index
        anchor = self.slots[term.parameter].anchor
        return self.names.index(anchor) if anchor else term.parameter

    def pack(self, u: Floats, coefficients: Mapping[str, float]) -> Floats:
        """Coordinates from coefficients in natural units. One that is not given is zero."""
        values = {term: coefficients.get(term.key, 0.0) for term in self.free}
        values |= {hinge: values[hinge] + values[linear] for hinge, linear in self._below.items()}
        x = np.concatenate([u, np.array(list(values.values())) / self.units])
        return np.asarray(np.clip(x, self.lower, self.upper))

    def coefficients(self, x: Floats) -> dict[str, float]:
        values = dict(zip(self.free, (x[self.size :] * self.units).tolist()))
        values |= {hinge: values[hinge] - values[linear] for hinge, linear in self._below.items()}
        return {term.key: values[term] if term.fixed is None else term.fixed for term in self.terms}

    def offsets(self, x: Floats) -> tuple[dict[str, Floats], dict[Term, Floats]]:
        values = dict(zip(self.free, x[self.size :] * self.units))
        offsets: dict[str, Floats] = {}
        slopes: dict[Term, Floats] = {}
        for name, slot in self.slots.items():
            offsets[name] = np.zeros(len(self.likelihood.spec.subjects))
            if terms := [term for term in self.terms if term.parameter == name]:
                coefficients = [values[t] if t.fixed is None else t.fixed for t in terms]
                offsets[name], by = offset(
                    terms, slot, [self.columns[t] for t in terms], coefficients
                )
                slopes |= dict(zip(terms, by))
        return offsets, slopes

    def at(
        self,
        x: Floats,
        etas: Floats,
        moves: Mapping[Direction, float] | None = None,
        optimise: bool = True,
    ) -> Point:
        """The OFV at `x`, moved along some directions."""
        x, shifts = x.copy(), dict.fromkeys(self.slots, 0.0)
        for direction, distance in (moves or {}).items():
            if isinstance(direction, str):
                shifts[direction] = distance * self.slots[direction].size
            else:
                x[direction] += distance
        offsets = {name: column + shifts[name] for name, column in self.offsets(x)[0].items()}
        try:
            each, *rest = self.likelihood(x[: self.size], offsets, etas, optimise)
        except (RError, OverflowError) as error:
            self.last_trouble = f"nlmixr2 stopped: {error}"
            return Point(x, np.full(len(etas), np.nan), etas, etas, self.last_trouble)
        # nlmixr2's own total would charge a flat 200 for each of these, and stay finite.
        unsolved = int((~np.isfinite(each)).sum())
        trouble = f"{unsolved} subjects could not be solved" if unsolved else ""
        self.last_trouble = trouble or self.last_trouble
        return Point(x, each, rest[0], rest[1], trouble)

    def room(self, x: Floats, direction: Direction) -> tuple[float, float]:
        """The distances to the lower and upper bound."""
        if isinstance(direction, str):
            return math.inf, math.inf
        return x[direction] - self.lower[direction], self.upper[direction] - x[direction]

    def weights(self, x: Floats) -> Floats:
        """For each subject, how far a unit of each coordinate moves along its direction."""
        rows = self.likelihood.first_rows
        weights = np.ones((len(rows), len(x)))
        _, slopes = self.offsets(x)
        for index, term in enumerate(self.free, self.size):
            direction, slot = self.directions[self.routes[index]], self.slots[term.parameter]
            if direction == index:
                continue
            per_unit = slot.size
            if isinstance(direction, int):
                anchor, u = self.likelihood.population.coordinates[direction], x[direction]
                per_unit = anchor.slope(u) / (anchor.decode(u) if slot.anchor_scales else 1)
            weights[:, index] = slopes[term][rows] * self.units[index - self.size] / per_unit
        return weights
