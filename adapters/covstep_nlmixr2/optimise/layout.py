"""One model's coordinates x, and the distribution of each subject's parameters z that they give.

x holds the population's coordinates and then those of the free coefficients. z holds the wiring's
directions, and one more for each coefficient of a covariate that varies within subjects. Of such
an effect, the subject's mean goes into its slot's direction. Under FOCE z ends with the typical
values of the random directions, for the residual variance.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covstep.adapter import Floats, Ints, digest
from covstep_nlmixr2.effects.terms import Slot, Term, offset
from covstep_nlmixr2.optimise.coefficients import CoefficientMap, TermGroup
from covstep_nlmixr2.optimise.prior import Prior
from covstep_nlmixr2.optimise.wiring import Wiring


class Layout:
    """The coordinates of the base model with these terms."""

    def __init__(self, wiring: Wiring, subjects: Ints, terms: Sequence[Term]) -> None:
        """`subjects` is by record."""
        population = wiring.population
        self.wiring = wiring
        self.population = population
        self.terms = terms
        self.subjects = subjects
        self._record_counts = np.bincount(subjects)
        self._first_records = np.cumsum(self._record_counts) - self._record_counts

        self._map = CoefficientMap(terms, subjects)
        self.keys = self._map.keys
        self.free = self._map.free
        self.base_size = len(population.coordinates)
        """How many coordinates the base model has. Those of the coefficients follow them."""
        self.names = [coordinate.name for coordinate in population.coordinates] + self.free
        self.lower = np.concatenate([population.lower, self._map.lower])
        self.upper = np.concatenate([population.upper, self._map.upper])
        self.initial = population.encode(population.initial_thetas, population.initial_omega)
        self.starts = {term.key: term.declared.start for term in terms if term.declared}
        """The starts of users' forms, whose coefficients may have no slope at their null."""

        used_slots = {term.slot for term in terms}
        self.directions = [
            direction
            for index, direction in enumerate(wiring.directions)
            if index < wiring.eta_count
            or direction.thetas
            or used_slots.intersection(direction.slots)
        ]
        self._direction_of = {
            slot: i for i, direction in enumerate(self.directions) for slot in direction.slots
        }
        self.units = np.array([direction.unit for direction in self.directions[: wiring.eta_count]])
        """By random direction, the eta that a step of 1 stands for."""
        changing = [place for group in self._map.groups if group.varies for place in group.places]
        self.varying = self.base_size + np.flatnonzero(self._map.jacobian[changing].any(axis=0))
        """The coordinates of time-varying covariates, which are directions too."""
        self._varying_directions = len(self.directions) + np.arange(len(self.varying))

        # A theta with no bounds stands for the average subject, so a far reference cannot skew x.
        unbounded = np.isinf(population.lower) & np.isinf(population.upper)
        self._intercepts = {
            index: theta
            for index, direction in enumerate(self.directions)
            for theta in [theta for theta in direction.thetas if unbounded[theta]][:1]
        }
        """By direction, the coordinate that takes up the mean of its effects."""

        self._linear = np.zeros((len(self.names), len(self.directions) + len(self.varying)))
        """By (coordinate, direction): 1 where the coordinate is simply added to the direction."""
        for index, direction in enumerate(self.directions):
            self._linear[list(direction.thetas), index] = 1
        self._linear[self.varying, self._varying_directions] = 1

    @property
    def in_dose_timing(self) -> NDArray[np.bool_]:
        """By coordinate, whether it moves the start or end of a dose."""
        thetas = [self.population.thetas[index].in_dose_timing for index in self.population.free]
        directions = self._linear[: len(thetas)][thetas].any(axis=0)
        slopes = self.prior(self.encode(self.initial, {})).slopes
        return np.asarray(slopes[:, np.flatnonzero(directions)].any(axis=(1, 2)))

    def coordinates_by_effect(self) -> dict[str, list[int]]:
        """The indices in x of each effect's free coefficients."""
        effect_of = {term.key: term.effect for term in self.terms if term.fixed is None}
        indices: dict[str, list[int]] = {}
        for key, effect in effect_of.items():
            indices.setdefault(effect, []).append(self.base_size + self.free.index(key))
        return indices

    # From estimates to x.

    def encode(self, base: Floats, coefficients: Mapping[str, float]) -> Floats:
        """x from the base model's coordinates, and coefficients. One not given is at its null."""
        x = np.concatenate([base, self._map.encode(coefficients)])
        return np.asarray(np.clip(x, self.lower, self.upper))

    def warm_start(self, warm: Mapping[str, Any]) -> tuple[Floats, Floats]:
        """x and the modes, from `Fit.warm` of this model or a nearby one."""
        return self.encode(np.array(warm["u"]), warm["coefficients"]), np.array(warm["modes"])

    def start(self, thetas: Floats, omega: Floats) -> Floats:
        """x from initial values of the base model.

        They suit the user's model, so fixed effects must not move the average subject.
        """
        x = self.encode(self.population.encode(thetas, omega), self.starts)
        for index, (direction, mean) in enumerate(zip(self.directions, self._mean_effects(x))):
            if index not in self._intercepts and direction.thetas:
                x[direction.thetas[0]] -= mean
        return np.asarray(np.clip(x, self.lower, self.upper))

    def translated(self, other: "Layout", x: Floats) -> Floats:
        """The same estimates as `x` of `other`, which has these terms on other records."""
        coefficients = self._map.encode(dict(zip(other.keys, other.coefficients(x))))
        new = np.concatenate([x[: self.base_size], coefficients])
        shift = self._mean_effects(new) - other._mean_effects(x)
        new[list(self._intercepts.values())] += shift[list(self._intercepts)]
        return new

    # From x to estimates.

    def coefficients(self, x: Floats) -> Floats:
        """The coefficients in their natural units, in the order of `keys`."""
        return self._map.decode(x[self.base_size :])

    def thetas(self, x: Floats) -> Floats:
        """The thetas as the user's model has them: for a subject at the references."""
        u = x.copy()
        u[list(self._intercepts.values())] -= self._mean_effects(x)[list(self._intercepts)]
        return self.population.decode_thetas(u)

    def etas(self, modes: Floats, prior: Prior) -> Floats:
        """The etas at these modes, in the model's own units, by (eta, subject)."""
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

    def average_subject(self, x: Floats) -> dict[str, float]:
        """The thetas that are positive by nature, out of logs, with the mean of their effects."""
        population = self.population
        typical = {}
        for index, coordinate, u in zip(population.free, population.coordinates, x):
            theta = population.thetas[index]
            value = float(coordinate.decode(u))
            if theta.scale == "log":
                typical[theta.name] = math.exp(min(value, 700))
            elif not theta.residual and (coordinate.curve == "log" or theta.lower >= 0):
                typical[theta.name] = abs(value)
        return typical

    # From x to z.

    def _subject_means(self, group: TermGroup, values: Floats) -> Floats:
        """Averages the last axis over each subject's records, unless it is already by subject."""
        if not group.varies:
            return values
        totals = np.add.reduceat(values, self._first_records, axis=-1)
        return np.asarray(totals / self._record_counts)

    def _effects(self, x: Floats) -> tuple[Floats, Floats]:
        """What the terms add to z, by (direction, subject), and its slope by each coefficient."""
        coefficients = self.coefficients(x)
        shape = (self._linear.shape[1], len(self._record_counts))
        added = np.zeros(shape)
        slopes = np.zeros((len(self.free), *shape))
        for group in self._map.groups:
            index = self._direction_of[group.terms[0].slot]
            unit = self.directions[index].unit
            total, by_coefficient = offset(group.terms, group.columns, coefficients[group.places])
            added[index] += self._subject_means(group, total) / unit
            jacobian = self._map.jacobian[group.places]
            slopes[:, index] += jacobian.T @ self._subject_means(group, by_coefficient) / unit
        return added, slopes

    def _mean_effects(self, x: Floats) -> Floats:
        """By direction, what the terms add for the average subject."""
        return np.asarray(self._effects(x)[0].mean(axis=-1))

    def prior(self, x: Floats) -> Prior:
        """The distribution of each subject's z, with its derivatives by x."""
        added, by_coefficient = self._effects(x)
        centred = list(self._intercepts)
        added[centred] -= added[centred].mean(axis=-1, keepdims=True)
        by_coefficient[:, centred] -= by_coefficient[:, centred].mean(axis=-1, keepdims=True)
        mean = (x @ self._linear)[:, None] + added
        slopes = np.repeat(self._linear[..., None], len(self._record_counts), axis=-1)
        slopes[self.base_size :] += by_coefficient
        if self.wiring.typical_variance:
            rows = np.r_[: len(mean), : self.wiring.eta_count]
            mean = mean[rows]
            slopes = slopes[:, rows]

        population = self.population
        scale = np.outer(self.units, self.units)
        omega, by_entry = (population.with_occasions(part) / scale for part in population.omega(x))
        omega_slopes = np.zeros((len(x), *omega.shape))
        omega_slopes[len(population.free) : self.base_size] = by_entry
        return Prior(mean, slopes, omega, omega_slopes)

    def at_zero_etas(self, z: Floats) -> Floats:
        """Under FOCE, sets of z with the random directions at their typical values."""
        count = self.wiring.eta_count
        return np.concatenate([z[:, -count:], z[:, count:]], axis=1)

    def distances_to_bounds(self, z: Floats) -> Floats:
        """By direction, how far z can go down and up. Past a bound the model may be undefined."""
        coordinate_of = dict(zip(self._varying_directions.tolist(), self.varying.tolist()))
        for index, direction in enumerate(self.directions):
            if direction.moved_input < len(self.population.thetas):
                coordinate_of[index] = direction.thetas[0]
        distances = np.full((len(z), 2), math.inf)
        for index, coordinate in coordinate_of.items():
            distances[index, 0] = z[index, 0] - self.lower[coordinate]
            distances[index, 1] = self.upper[coordinate] - z[index, 0]
        return distances

    def signature(self) -> list[object]:
        """A key that is equal for layouts which have the same expansion at the same z."""
        changing = [
            digest(group.columns, [t.key for t in group.terms], group.terms[0].group)
            for group in self._map.groups
            if group.varies
        ]
        return [[direction.moved_input for direction in self.directions], changing]

    # To the solver's inputs.

    def inputs(self, z: Floats) -> Floats:
        """From z by (set, direction, subject) to the solver's inputs by (set, input, subject)."""
        inputs = np.tile(self.wiring.initial_inputs()[:, None], (len(z), 1, z.shape[2]))
        for along, direction in zip(z.transpose(1, 0, 2), self.directions):
            if direction.moved_input < len(self.population.thetas):
                coordinate = self.population.coordinates[direction.thetas[0]]
                inputs[:, direction.moved_input] = coordinate.decode(along)
            else:
                initial = self.initial[list(direction.thetas)].sum()
                inputs[:, direction.moved_input] = (along - initial) * direction.unit
        return inputs

    def varying_inputs(self, z: Floats) -> dict[int, Floats]:
        """By input, how time-varying effects differ from each subject's mean, by (set, record)."""
        varying: dict[int, Floats] = {}
        x = np.zeros((len(z), len(self.names)))
        x[:, self.varying] = z[:, self._varying_directions, 0]
        for group in (group for group in self._map.groups if group.varies):
            coefficients = (self.coefficients(row)[group.places] for row in x)
            total = np.array([offset(group.terms, group.columns, c)[0] for c in coefficients])
            means = self._subject_means(group, total)[:, self.subjects]
            index = self.wiring.slot_input(group.terms[0].slot)
            varying[index] = varying.get(index, 0) + total - means
        return varying

    def offsets(self, x: Floats) -> dict[Slot, Floats]:
        """Each slot's whole value, by record."""
        offsets = {slot: np.zeros(len(self.subjects)) for slot in self.wiring.slots}
        coefficients = self.coefficients(x)
        for group in self._map.groups:
            total, _ = offset(group.terms, group.columns, coefficients[group.places])
            offsets[group.terms[0].slot] += total if group.varies else total[self.subjects]
        return offsets

    def plain_inputs(self, x: Floats, etas: Floats) -> tuple[Floats, dict[int, Floats]]:
        """The solver's two arguments for etas by (set, eta, subject), made without directions.

        Each theta, eta and slot goes into its own input, as in the user's model.
        """
        thetas = self.thetas(x)
        firsts = self._first_records
        inputs = np.zeros((len(etas), len(self.wiring.initial_inputs()), len(firsts)))
        inputs[:, : len(thetas)] = thetas[:, None]
        inputs[:, len(thetas) : len(thetas) + self.wiring.eta_count] = etas
        varying = {}
        for slot, values in self.offsets(x).items():
            inputs[:, self.wiring.slot_input(slot)] = values[firsts]
            if (change := values - values[firsts][self.subjects]).any():
                varying[self.wiring.slot_input(slot)] = np.tile(change, (len(etas), 1))
        return inputs, varying
