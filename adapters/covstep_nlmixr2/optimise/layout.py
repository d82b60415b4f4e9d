"""One model's coordinates x, and the distribution of each subject's parameters z that they give.

x holds the population's coordinates and then the free coefficients, each per standard deviation
of its column. z holds the wiring's directions, and one more for each coefficient of a covariate
that varies within subjects. Of such an effect, the subject's mean goes into its slot's direction.
Under FOCE z ends with the typical values of the random directions, for the residual variance.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covstep.adapter import Floats, Ints, digest
from covstep_nlmixr2.effects.terms import (
    SMALLEST_FACTOR,
    Slot,
    Term,
    grouped,
    offset,
    positive_range,
    slope,
)
from covstep_nlmixr2.optimise.wiring import Wiring


@dataclass(frozen=True)
class Prior:
    """z is normal about `mean` along the random directions, and equal to it along the others."""

    mean: Floats
    """By direction and subject."""
    slopes: Floats
    """Of the mean: by coordinate, direction and subject."""
    omega: Floats
    omega_slopes: Floats
    """By coordinate."""

    @property
    def weights(self) -> Floats:
        """W, the inverse of omega."""
        return np.asarray(np.linalg.inv(self.omega), dtype=float)

    def of(self, subjects: Ints) -> "Prior":
        return Prior(
            self.mean[:, subjects], self.slopes[..., subjects], self.omega, self.omega_slopes
        )


@dataclass(frozen=True)
class _Group:
    terms: Sequence[Term]
    columns: Floats
    """By term, and by record if it `varies`, else by subject."""
    varies: bool
    places: list[int]
    """Of its terms among the coefficients."""


class Layout:
    """The coordinates of the base model with these terms."""

    def __init__(self, wiring: Wiring, subjects: Ints, terms: Sequence[Term]) -> None:
        self.wiring = wiring
        self.population = wiring.population
        self.terms = terms
        self.subjects = subjects
        self._sizes = np.bincount(subjects)
        self.size = len(self.population.coordinates)
        by_key = {term.key: term for term in terms}
        self.keys = list(by_key)
        self.free = [key for key, term in by_key.items() if term.fixed is None]
        self.names = [c.name for c in self.population.coordinates] + self.free
        self._fixed = np.array([t.null if t.fixed is None else t.fixed for t in by_key.values()])
        self.starts = {
            key: term.form.own.given.coefficients[term.coefficient or ""].start
            for key, term in by_key.items()
            if term.form.own
        }
        """Of the coefficients that may have no slope at their null."""
        self._groups = [self._group(group) for group in grouped(terms)]
        self._scale_coefficients()

        fed = {term.slot for term in terms}
        self.directions = [
            direction
            for index, direction in enumerate(wiring.directions)
            if index < wiring.random or direction.thetas or fed.intersection(direction.slots)
        ]
        self._home = {
            slot: i for i, direction in enumerate(self.directions) for slot in direction.slots
        }
        changing = [place for group in self._groups if group.varies for place in group.places]
        self.varying = self.size + np.flatnonzero(self._to_coefficients[changing].any(axis=0))
        """The coordinates that are directions too."""
        self.units = np.array([direction.unit for direction in self.directions[: wiring.random]])
        self.initial = self.population.encode(
            self.population.initial_thetas, self.population.initial_omega
        )
        # A theta with no bounds stands for the average subject, so a far reference cannot skew x.
        unbounded = np.isinf(self.population.lower) & np.isinf(self.population.upper)
        self._anchors = {
            home: anchor
            for home, direction in enumerate(self.directions)
            for anchor in [index for index in direction.thetas if unbounded[index]][:1]
        }
        self._linear = np.zeros((len(self.names), len(self.directions) + len(self.varying)))
        for home, direction in enumerate(self.directions):
            self._linear[list(direction.thetas), home] = 1
        self._linear[self.varying, len(self.directions) + np.arange(len(self.varying))] = 1

    @property
    def timed(self) -> NDArray[np.bool_]:
        """The coordinates that move the start or end of a dose."""
        thetas = [self.population.thetas[index].timed for index in self.population.free]
        homes = self._linear[: len(thetas)][thetas].any(axis=0)
        slopes = self.prior(self.pack(self.initial, {})).slopes
        return np.asarray(slopes[:, np.flatnonzero(homes)].any(axis=(1, 2)))

    def places(self) -> dict[str, list[int]]:
        """Each effect's coordinates."""
        found: dict[str, list[int]] = {}
        for key, term in {term.key: term for term in self.terms if term.fixed is None}.items():
            found.setdefault(term.effect, []).append(self.size + self.free.index(key))
        return found

    def _group(self, terms: Sequence[Term]) -> _Group:
        columns = np.array([term.column() for term in terms])
        varies = bool(np.diff(columns)[:, np.diff(self.subjects) == 0].any())
        places = [self.keys.index(term.key) for term in terms]
        firsts = np.cumsum(self._sizes) - self._sizes
        return _Group(terms, columns if varies else columns[:, firsts], varies, places)

    def _scale_coefficients(self) -> None:
        """With a hinge the coordinates are the slopes below and above it: bounds make a box."""
        to = np.eye(len(self.keys))[:, [self.keys.index(key) for key in self.free]]
        units = np.ones(len(self.free))
        lower, upper = np.full((2, len(self.free)), [[-math.inf], [math.inf]])
        origins = self._fixed @ to
        for group in self._groups:
            free = {t: c for t, c in zip(group.terms, group.columns) if t.fixed is None}
            for hinge in (term for term in free if term.form.extends):
                for line in (term for term in free if not term.form.extends):
                    to[self.keys.index(hinge.key), self.free.index(line.key)] = -1
                    free[line] = free[line] - free[hinge]
                    origins[self.free.index(hinge.key)] = line.null
            for term, column in free.items():
                index = self.free.index(term.key)
                if own := term.form.own:
                    given = own.given.coefficients[term.coefficient or ""]
                    column = slope(term)
                    lower[index] = given.lower
                    upper[index] = given.upper
                    # A weak start must not make a step huge against the coefficient itself.
                    size = 3 * (abs(given.start) or math.inf) if given.null is None else math.inf
                    units[index] = min(1 / (column.std() or 1), size)
                    continue
                units[index] = term.slot.size / (column.std() or 1)
                if term.one_plus:
                    low, high = positive_range(column, SMALLEST_FACTOR)
                    lower[index] = max(low, lower[index])
                    upper[index] = min(high, upper[index])
        self._to_coefficients = to * units
        self.lower = np.concatenate([self.population.lower, (lower - origins) / units])
        self.upper = np.concatenate([self.population.upper, (upper - origins) / units])

    def _coordinates(self, coefficients: Mapping[str, float]) -> Floats:
        free = [self.keys.index(key) for key in self.free]
        values = np.array([coefficients.get(*pair) for pair in zip(self.keys, self._fixed)])
        return np.linalg.solve(self._to_coefficients[free], (values - self._fixed)[free])

    def pack(self, u: Floats, coefficients: Mapping[str, float]) -> Floats:
        """x from the population's part of another x, and coefficients. One not given is null."""
        x = np.concatenate([u, self._coordinates(coefficients)])
        return np.asarray(np.clip(x, self.lower, self.upper))

    def resume(self, warm: Mapping[str, Any]) -> tuple[Floats, Floats]:
        """x and the modes, from a fit of this model or a nearby one."""
        return self.pack(np.array(warm["u"]), warm["coefficients"]), np.array(warm["modes"])

    def adopt(self, other: "Layout", x: Floats) -> Floats:
        """The same estimates as `x` of `other`, which has these terms on other records."""
        own = self._coordinates(dict(zip(other.keys, other.coefficients(x))))
        new = np.concatenate([x[: self.size], own])
        moved = self._effects(new)[0].mean(axis=-1)[list(self._anchors)]
        moved -= other._effects(x)[0].mean(axis=-1)[list(self._anchors)]
        new[list(self._anchors.values())] += moved
        return new

    def etas(self, modes: Floats, prior: Prior) -> Floats:
        """In the model's own units."""
        return np.asarray((modes - prior.mean[: len(modes)]) * self.units[:, None])

    def estimates(self, x: Floats) -> dict[str, float]:
        """Thetas, coefficients, variances and covariances, in natural units."""
        population = self.population
        omega = population.omega(x)[0].tolist()
        etas = [eta.name for eta in population.etas]
        return {
            **dict(zip((theta.name for theta in population.thetas), self.thetas(x).tolist())),
            **dict(zip(self.keys, self.coefficients(x).tolist())),
            **{name: omega[i][i] for i, name in enumerate(etas)},
            **{f"({etas[j]},{etas[i]})": omega[i][j] for i, j in population.entries if i != j},
        }

    def coefficients(self, x: Floats) -> Floats:
        """In natural units, in the order of `keys`."""
        return np.asarray(self._fixed + self._to_coefficients @ x[self.size :])

    def _by_subject(self, group: _Group, values: Floats) -> Floats:
        if not group.varies:
            return values
        starts = np.cumsum(self._sizes) - self._sizes
        return np.asarray(np.add.reduceat(values, starts, axis=-1) / self._sizes)

    def _effects(self, x: Floats) -> tuple[Floats, Floats]:
        """What the terms add to z, and its derivatives by their coordinates."""
        coefficients = self.coefficients(x)
        shape = (self._linear.shape[1], len(self._sizes))
        added = np.zeros(shape)
        slopes = np.zeros((len(self.free), *shape))
        for group in self._groups:
            home = self._home[group.terms[0].slot]
            total, by = offset(group.terms, group.columns, coefficients[group.places])
            unit = self.directions[home].unit
            added[home] += self._by_subject(group, total) / unit
            slopes[:, home] += (
                self._to_coefficients[group.places].T @ self._by_subject(group, by) / unit
            )
        return added, slopes

    def prior(self, x: Floats) -> Prior:
        added, by_coefficient = self._effects(x)
        homes = list(self._anchors)
        added[homes] -= added[homes].mean(axis=-1, keepdims=True)
        by_coefficient[:, homes] -= by_coefficient[:, homes].mean(axis=-1, keepdims=True)
        slopes = np.repeat(self._linear[..., None], len(self._sizes), axis=-1)
        slopes[self.size :] += by_coefficient
        scale = np.outer(self.units, self.units)
        population = self.population
        omega, by_entry = (population.spread(part) / scale for part in population.omega(x))
        omega_slopes = np.zeros((len(x), *omega.shape))
        omega_slopes[len(population.free) : self.size] = by_entry
        mean = (x @ self._linear)[:, None] + added
        if self.wiring.typical_variance:
            rows = np.r_[: len(mean), : self.wiring.random]
            mean = mean[rows]
            slopes = slopes[:, rows]
        return Prior(mean, slopes, omega, omega_slopes)

    def typical(self, z: Floats) -> Floats:
        """Under FOCE, sets of z with the etas at 0."""
        random = self.wiring.random
        return np.concatenate([z[:, -random:], z[:, random:]], axis=1)

    def average_subject(self, x: Floats) -> dict[str, float]:
        """The thetas that are positive by nature, out of logs, with the mean of their effects."""
        population = self.population
        found = {}
        for index, coordinate, u in zip(population.free, population.coordinates, x):
            theta = population.thetas[index]
            value = float(coordinate.decode(u))
            if theta.scale == "log":
                found[theta.name] = math.exp(min(value, 700))
            elif not theta.residual and (coordinate.curve == "log" or theta.lower >= 0):
                found[theta.name] = abs(value)
        return found

    def thetas(self, x: Floats) -> Floats:
        """As the user's model has them: for a subject at the references."""
        u = x.copy()
        averages = self._effects(x)[0].mean(axis=-1)
        u[list(self._anchors.values())] -= averages[list(self._anchors)]
        return self.population.decode_thetas(u)

    def start(self, thetas: Floats, omega: Floats) -> Floats:
        """These suit the user's model, so fixed effects must not move the average subject."""
        x = self.pack(self.population.encode(thetas, omega), self.starts)
        for home, average in enumerate(self._effects(x)[0].mean(axis=-1)[: len(self.directions)]):
            if home not in self._anchors and self.directions[home].thetas:
                x[self.directions[home].thetas[0]] -= average
        return np.asarray(np.clip(x, self.lower, self.upper))

    def offsets(self, x: Floats) -> dict[Slot, Floats]:
        """Each slot's whole value, by record."""
        found = {slot: np.zeros(len(self.subjects)) for slot in self.wiring.slots}
        coefficients = self.coefficients(x)
        for group in self._groups:
            total, _ = offset(group.terms, group.columns, coefficients[group.places])
            found[group.terms[0].slot] += total if group.varies else total[self.subjects]
        return found

    def plain_inputs(self, x: Floats, etas: Floats) -> tuple[Floats, dict[int, Floats]]:
        """The solver's arguments for sets of etas, with no input carrying another's value."""
        thetas = self.thetas(x)
        firsts = np.cumsum(self._sizes) - self._sizes
        inputs = np.zeros((len(etas), len(self.wiring.at_rest()), len(firsts)))
        inputs[:, : len(thetas)] = thetas[:, None]
        inputs[:, len(thetas) : len(thetas) + self.wiring.random] = etas
        varying = {}
        for slot, values in self.offsets(x).items():
            inputs[:, self.wiring.slot_input(slot)] = values[firsts]
            if (change := values - values[firsts][self.subjects]).any():
                varying[self.wiring.slot_input(slot)] = np.tile(change, (len(etas), 1))
        return inputs, varying

    def inputs(self, z: Floats) -> Floats:
        """The solver's inputs for sets of z, both by set, then row, then subject."""
        inputs = np.tile(self.wiring.at_rest()[:, None], (len(z), 1, z.shape[2]))
        for along, direction in zip(z.transpose(1, 0, 2), self.directions):
            if direction.carrier < len(self.population.thetas):
                inputs[:, direction.carrier] = self.population.coordinates[
                    direction.thetas[0]
                ].decode(along)
            else:
                at_rest = self.initial[list(direction.thetas)].sum()
                inputs[:, direction.carrier] = (along - at_rest) * direction.unit
        return inputs

    def within(self, z: Floats) -> dict[int, Floats]:
        """By input, what varies about each subject's mean: by set and record."""
        found: dict[int, Floats] = {}
        x = np.zeros((len(z), len(self.names)))
        x[:, self.varying] = z[:, len(self.directions) + np.arange(len(self.varying)), 0]
        for group in (group for group in self._groups if group.varies):
            coefficients = (self.coefficients(row)[group.places] for row in x)
            total = np.array([offset(group.terms, group.columns, c)[0] for c in coefficients])
            index = self.wiring.slot_input(group.terms[0].slot)
            found[index] = (
                found.get(index, 0) + total - self._by_subject(group, total)[:, self.subjects]
            )
        return found

    def room(self, z: Floats) -> Floats:
        """How far each direction can go down and up. Past a bound the model may not be defined."""
        bounded = {len(self.directions) + i: index for i, index in enumerate(self.varying.tolist())}
        for home, direction in enumerate(self.directions):
            if direction.carrier < len(self.population.thetas):
                bounded[home] = direction.thetas[0]
        room = np.full((len(z), 2), math.inf)
        for home, index in bounded.items():
            room[home] = z[home, 0] - self.lower[index], self.upper[index] - z[home, 0]
        return room

    def signature(self) -> list[object]:
        """Layouts with the same one have the same expansion at the same z."""
        changing = [
            digest(group.columns, [t.key for t in group.terms], group.terms[0].group)
            for group in self._groups
            if group.varies
        ]
        return [[direction.carrier for direction in self.directions], changing]
