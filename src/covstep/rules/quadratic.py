"""The likelihood of every model at once, to second order about the final one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covstep.rules.effects import Model

Floats = NDArray[np.float64]
_RIDGE = 1e-11
_ALIASED = 1e-9


class Line(NamedTuple):
    """The shift of the data that changes one estimate, and nothing that is independent of it."""

    direction: Floats
    """The change in the score that raises the estimate by one standard error."""
    se: float
    z: float
    """The estimate over its standard error."""


@dataclass(frozen=True)
class Quadratic:
    """loglik(b) = score @ b - b @ information @ b / 2, over the coefficients of all effects."""

    information: Floats
    score: Floats
    columns: Mapping[str, Sequence[int]]
    """By effect, its coefficients."""
    weights: Mapping[str, Floats]
    """By the name of each estimate that belongs to an effect, how it changes with b."""

    @classmethod
    def profiled(
        cls,
        information: Floats,
        score: Floats,
        columns: Mapping[str, Sequence[int]],
        weights: Mapping[str, Floats],
        scale: bool = True,
    ) -> "Quadratic":
        """From the information and score of all parameters.

        Those that belong to no effect are profiled out. If `scale`, each coefficient is first
        scaled to unit information.
        """
        kept = sorted({index for indices in columns.values() for index in indices})
        own = np.array(kept, dtype=np.intp)
        rest = np.setdiff1d(np.arange(len(score)), own)
        size = np.sqrt(np.where(scale & (information.diagonal() > 0), information.diagonal(), 1.0))
        scaled = information / size / size[:, None]
        place = {c: i for i, c in enumerate(kept)}
        inverse = np.linalg.pinv(scaled[np.ix_(rest, rest)], rcond=1e-12, hermitian=True)
        share = scaled[np.ix_(own, rest)] @ inverse
        return cls(
            scaled[np.ix_(own, own)] - share @ scaled[np.ix_(rest, own)],
            (score / size)[own] - share @ (score / size)[rest],
            {name: [place[c] for c in indices] for name, indices in columns.items()},
            {name: (weight / size)[own] for name, weight in weights.items()},
        )

    def given(self, forced: Model) -> "Quadratic":
        """With the effects that every model has maximised out too."""
        columns = {name: own for name, own in self.columns.items() if name not in forced}
        profiled = self.profiled(self.information, self.score, columns, self.weights, scale=False)
        return profiled if forced else self

    def as_lists(self) -> list[Any]:
        weights = {name: weight.tolist() for name, weight in self.weights.items()}
        return [self.information.tolist(), self.score.tolist(), dict(self.columns), weights]

    @classmethod
    def from_lists(cls, information: Any, score: Any, columns: Any, weights: Any) -> "Quadratic":
        arrays = {name: np.array(weight) for name, weight in weights.items()}
        return cls(np.array(information), np.array(score), columns, arrays)

    def indices(self, model: Model) -> list[int]:
        return sorted({index for name in model for index in self.columns[name]})

    def line(self, model: Model, weights: Floats) -> Line | None:
        """The shift for the estimate `weights @ b` of `model`. None if that has no variance."""
        own = self.indices(model)
        covariances = _solve(self.information[np.ix_(own, own)], weights[own])
        if not (variance := float(weights[own] @ covariances)) > 0:
            return None
        se = variance**0.5
        z = float(self.score[own] @ covariances) / se
        return Line(self.information[:, own] @ covariances / se, se, z)

    def correlations(self, effects: Model, line: Line) -> dict[str, float]:
        """By effect, its largest correlation with a column of `effects`, or with the line."""
        size = np.sqrt(np.abs(self.information.diagonal()) + _ALIASED)
        own = self.indices(effects)
        products = np.column_stack([self.information[:, own] / size[own], line.direction])
        largest = (np.abs(products).max(axis=1) / size).tolist()
        return {
            name: max((largest[index] for index in indices), default=0.0)
            for name, indices in self.columns.items()
        }

    def wald(self, model: Model, names: Sequence[str], line: Line) -> list[list[float]]:
        """The Wald statistics for adding each of `names` to `model`, or for removing each from it.

        Each is a + b s + c s^2 at a shift of s along the line, and is given as [a, b, c].
        """
        if not names:
            return []
        inside = self.indices(model)
        tested = [index for name in names for index in self.columns[name]]
        scores = np.column_stack([self.score, line.direction])
        within = self.information.take(inside, 0)
        if names[0] in model:
            # The tested coefficients, and their covariance.
            places = np.searchsorted(inside, tested)
            inverse = _solve(within.take(inside, 1), np.eye(len(inside))[:, places])
            values = inverse.T @ scores[inside]
            covariance = inverse[places]
        else:
            # The tested scores less what the model accounts for, and their covariance.
            between = within.take(tested, 1)
            shares = _solve(within.take(inside, 1), between).T
            values = scores[tested] - shares @ scores[inside]
            covariance = self.information.take(tested, 0).take(tested, 1) - shares @ between
        # (effect, tested coefficient): 1 where it is the effect's. Each effect is tested alone.
        owns = np.eye(len(names)).repeat([len(self.columns[name]) for name in names], axis=1)
        weighted = _solve(covariance * (owns.T @ owns), values)
        return list((owns @ (values[:, [0, 0, 1]] * weighted[:, [0, 1, 1]] * [1, 2, 1])).tolist())

    def aliased(self, model: Model) -> set[str]:
        """The effects of `model` that others of it, or the base model, partly stand in for."""
        own = np.array(self.indices(model), dtype=np.intp)
        sizes, directions = np.linalg.eigh(self.information[own][:, own])
        caught = set(own[(directions[:, sizes < _ALIASED] ** 2).sum(axis=1) > 1e-6].tolist())
        return {name for name in model if caught.intersection(self.columns[name])}


def _solve(matrix: Floats, right: Floats) -> Floats:
    """With a ridge, so that an aliased column gains nothing."""
    return np.asarray(np.linalg.solve(matrix + _RIDGE * np.eye(len(matrix)), right))
