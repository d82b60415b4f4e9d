"""Each record's mean and log variance, to second order in its subject's parameters.

One call of the solver gives a stencil about every subject's z. FOCEi needs only first derivatives
of the predictions, and its gradient second ones, so both are exact at the centre.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.residuals import LOG_OF_ZERO, Endpoint, Observations
from covstep_nlmixr2.optimise.wiring import Solver, Wiring
from covstep_shared.r.attempts import Unsolved

_MOST_PAIRED = 8


@dataclass(frozen=True)
class Expansion:
    """Two quadratics in z for each record: for its mean, or the log of that, and its log variance.

    These two are the first axis of `value`, `slopes` and `curvatures`.
    """

    observations: Observations
    """On the scale where the error is normal."""
    centre: Floats
    """By (direction, subject)."""
    value: Floats
    """By (2, record)."""
    slopes: Floats
    """By (2, direction, record)."""
    curvatures: Floats
    """By (2, direction, direction, record)."""
    sign: Floats
    """By record, the sign of a mean whose log is expanded. 0 where the mean itself is."""
    extra: Floats
    """By subject, the part of the OFV that comes from the transform: its value, and its slope and
    curvature along each direction."""

    _BY_SUBJECT = ("centre", "extra")

    def _arrays(self) -> dict[str, Floats]:
        return {f.name: getattr(self, f.name) for f in fields(self)[1:]}

    def of(self, subjects: Ints) -> "Expansion":
        """The part for these subjects."""
        observations, rows = self.observations.of(subjects)
        parts = {
            name: array[..., subjects if name in self._BY_SUBJECT else rows]
            for name, array in self._arrays().items()
        }
        return Expansion(observations, **parts)

    def patched(self, subjects: Ints, other: "Expansion") -> "Expansion":
        """With `other` in place of these subjects."""
        rows = np.isin(self.observations.subjects, subjects)
        parts = {name: array.copy() for name, array in self._arrays().items()}
        for name, array in other._arrays().items():
            parts[name][..., subjects if name in self._BY_SUBJECT else rows] = array
        return Expansion(self.observations, **parts)


@dataclass(frozen=True)
class ObservationModel:
    """A solver, with the residual models that turn its outputs into means and variances."""

    solver: Solver
    endpoints: Sequence[Endpoint]
    observations: Observations
    after_dose: NDArray[np.bool_] | None = None
    """By observation, whether it comes later than a dose."""
    is_smooth: bool = False
    """Whether the predictions have neither a solver's noise nor the kinks of a dose's timing."""

    @property
    def step(self) -> float:
        """Of the stencil. A wide one hides noise, and smooths kinks."""
        return 0.001 if self.is_smooth else 0.01

    def moments(self, layout: Layout, subjects: Ints, z: Floats) -> tuple[Observations, Floats]:
        """What `on_scale` gives for sets of z, and the observations that it is for."""
        varying = layout.varying_inputs(z)
        found = self.on_scale(layout.wiring, subjects, layout.inputs(z), varying)
        if layout.wiring.typical_variance:
            inputs = layout.inputs(layout.at_zero_etas(z))
            found[1] = self.on_scale(layout.wiring, subjects, inputs, varying)[1]
        return self.observations.of(subjects)[0], found

    def on_scale(
        self, wiring: Wiring, subjects: Ints, inputs: Floats, varying: Mapping[int, Floats]
    ) -> Floats:
        """Solves the model for several sets of inputs, on the scale where the error is normal.

        The result is by (5, set, record): the mean, the variance, y, the limit of censoring, and
        the log of the transform's slope at y.
        """
        observations, places = self.observations.of(subjects)
        # Sets that differ only in what the solver ignores, such as a residual sd, share a solve.
        thetas = {theta.name: index for index, theta in enumerate(wiring.population.thetas)}
        residual = {i for i, theta in enumerate(wiring.population.thetas) if theta.residual}
        solved_for = [i for i in range(inputs.shape[1]) if i not in residual & wiring.unused_inputs]
        signatures = np.hstack([inputs[:, solved_for].reshape(len(inputs), -1), *varying.values()])
        first: dict[bytes, int] = {}
        same = [first.setdefault(mark.tobytes(), index) for index, mark in enumerate(signatures)]
        sets = list(first.values())
        outputs = self.solver.solve(
            subjects, inputs[sets], {i: v[sets] for i, v in varying.items()}
        )
        known: dict[str, Any] = {
            name: v[np.searchsorted(sets, same)] for name, v in outputs.items()
        }

        found = np.empty((5, *known["f"].shape))
        for number, endpoint in enumerate(self.endpoints):
            rows = np.flatnonzero(observations.endpoints == number)

            def value(role: str, rows: Ints = rows, endpoint: Endpoint = endpoint) -> Any:
                if endpoint.roles[role] not in thetas:
                    return known[role][:, rows]
                return inputs[:, thetas[endpoint.roles[role]]][:, observations.subjects[rows]]

            f = known["f"][:, rows]
            power = value("lambda") if "lambda" in endpoint.roles else 1.0
            mean, _ = endpoint.transformed(f, power)
            y, log_slope = endpoint.transformed(observations.y[rows], power)
            limit, _ = endpoint.transformed(observations.limit[rows], power)
            parts = mean, endpoint.variance(f, power, value), y, limit, log_slope
            found[:, :, rows] = np.broadcast_arrays(*parts)
        if wiring.population.has_kinks and self.after_dose is not None:
            # A lag must not gain by growing past a sample that then has no error, and so no weight.
            mean, variance, y, *_ = found
            variance[(variance == 0) & (y != mean) & self.after_dose[places]] = np.nan
        return found

    def expand(self, layout: Layout, subjects: Ints, centre: Floats) -> Expansion:
        """Solves the model on a stencil about each subject's `centre`, and fits the quadratics.

        No gradient needs the cross term of two directions that are both not random, but steps along
        a ridge between them do. So it is found where that is cheap, and a narrow stencil allows it.
        """
        paired = layout.wiring.eta_count
        if self.is_smooth and len(centre) - paired <= _MOST_PAIRED:
            paired = len(centre)
        stencil = _Stencil(layout.distances_to_bounds(centre), paired, self.step)
        observations, moments = self.moments(layout, subjects, centre + stencil.moves[..., None])
        mean, variance, y, limit, log_slope = moments
        # A transform's parameter moves y too, which is the same as moving the mean the other way.
        mean = mean - (y - y[0])
        # As in nlmixr2, a variance of 0, as before any dose, counts as 1 and adds a constant.
        certain = variance[0] == 0
        log_variance = np.log(
            np.where((variance == 0).any(axis=0), variance[0] + certain, variance)
        )

        # A mean that decays is nearly linear in its log, so it is expanded there where that helps.
        plain = stencil.fit(mean)
        logged = stencil.fit(np.log(np.abs(mean)))
        nonlinearity = [np.abs(np.einsum("aan->an", fit[2])).sum(axis=0) for fit in (plain, logged)]
        floor = (
            1e-9 * np.maximum.reduceat(np.abs(mean[0]), observations.starts)[observations.subjects]
        )
        in_logs = (mean * np.sign(mean[0]) > floor).all(axis=0) & (
            3 * nonlinearity[0] > nonlinearity[1] * np.abs(mean[0])
        )
        of_mean = (np.where(in_logs, a, b) for a, b in zip(logged, plain))
        value, slopes, curvatures = map(np.array, zip(of_mean, stencil.fit(log_variance)))
        level, slope, curvature = stencil.fit(
            observations.total(LOG_OF_ZERO * certain - 2 * log_slope)
        )
        extra = np.vstack([level, slope, np.einsum("aan->an", curvature)])
        observations = observations.on_scale(y[0], limit[0])
        return Expansion(
            observations, centre, value, slopes, curvatures, np.sign(mean[0]) * in_logs, extra
        )


class _Stencil:
    """Two points along each direction, on one side if it is near a bound, and one for each pair."""

    def __init__(self, distances: Floats, paired: int, step: float) -> None:
        if (distances.sum(axis=1) < 1e-9).any():
            raise Unsolved("a parameter's bounds leave it no room")
        down, up = distances.T
        h = np.minimum(step, np.maximum(down, up) / 2)
        self._a = np.where(up >= down, h, -h)
        self._b = np.where(np.minimum(down, up) >= h, -self._a, 2 * self._a)
        pairs = [(i, j) for i, j in combinations(range(len(distances)), 2) if i < paired]
        self._i, self._j = np.array(pairs, dtype=np.intp).reshape(-1, 2).T
        first = np.diag(self._a)
        self.moves = np.vstack(
            [np.zeros(len(distances)), first, np.diag(self._b), first[self._i] + first[self._j]]
        )

    def fit(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """The value, slopes and curvatures of the quadratic through `values`, by (move, record)."""
        a = self._a[:, None]
        b = self._b[:, None]
        i = self._i
        j = self._j
        count = len(self._a)
        first, second, both = np.split(values[1:] - values[0], [count, 2 * count])
        curvatures = np.zeros((count, count, values.shape[1]))
        curvatures[range(count), range(count)] = 2 * (second / b - first / a) / (b - a)
        curvatures[i, j] = curvatures[j, i] = (both - first[i] - first[j]) / (a[i] * a[j])
        return values[0], (b * first / a - a * second / b) / (b - a), curvatures
