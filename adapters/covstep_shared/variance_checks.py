"""Whether a model's variances are good enough for its tests to hold their level."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import fdtrc, ndtr

from covstep.adapter import Floats, Ints

LEVEL = 0.005
"""Shared among the slopes that are tried, so that few sound models draw a finding."""
FEWEST_CLUSTERS = 6
MANY_CLUSTERS = 200


class WithinResiduals:
    """Residuals, less all that each subject's own random effects could explain.

    If the model is right they are independent noise, whatever the variances between subjects.
    """

    def __init__(self, subjects: Ints, residuals: Floats, random: Sequence[Floats]) -> None:
        """A subject's records stand together, in order. Residuals have one variance."""
        self._subjects = subjects
        self._basis = list[Floats]()
        for column in random:
            self._basis.append(self._unit(column))
        self._left = self._less(residuals)
        self._df = len(subjects) - round(sum(float(unit @ unit) for unit in self._basis))

    def _sums(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self._subjects, values), dtype=float)

    def _less(self, column: Floats) -> Floats:
        for unit in self._basis:
            column = column - unit * self._sums(unit * column)[self._subjects]
        return column

    def _unit(self, column: Floats) -> Floats:
        rest = self._less(self._less(column))
        size = self._sums(rest**2)
        whole = self._sums(column**2)
        return np.asarray(
            rest / np.sqrt(np.where(size > 1e-12 * whole, size, np.inf))[self._subjects]
        )

    def omitted(self, columns: Mapping[str, Floats]) -> list[str]:
        """The columns whose slopes differ between subjects, by an F test."""
        found = {}
        for name, column in columns.items():
            unit = self._unit(column)
            slopes = self._sums(unit * self._left)
            weights = self._sums(unit * column)
            count = round(float(unit @ unit))
            between = count - 1
            within = self._df - count
            error = self._left @ self._left - slopes @ slopes
            if between < 2 or within < 2 or error <= 0:
                continue
            spread = slopes @ slopes - (slopes @ weights) ** 2 / (weights @ weights)
            ratio = spread / between / (error / within)
            if ratio > 1.25 and fdtrc(between, within, ratio) < LEVEL / len(columns):
                found[name] = ratio
        return sorted(found, key=found.__getitem__, reverse=True)

    def serial(self, follows: Floats | None = None) -> float | None:
        """The correlation of neighbouring residuals, if it is too large for chance.

        This is Durbin and Watson's test, with the exact mean and variance. `follows` is 0 where
        a record is no neighbour of the one before.
        """
        linked = (np.diff(self._subjects) == 0) * (1.0 if follows is None else follows)

        def lagged(values: Floats) -> Floats:
            after = np.append(values[1:] * linked, 0)
            before = np.append(0, values[:-1] * linked)
            return np.asarray((after + before) / 2)

        turned = list(map(lagged, self._basis))
        df = self._df
        left = self._left
        if df < 5 or not left.any():
            return None
        trace = -sum(unit @ other for unit, other in zip(self._basis, turned))
        inner = (self._sums(unit * other) for unit in self._basis for other in turned)
        square = linked.sum() / 2 - 2 * sum(t @ t for t in turned) + sum(s @ s for s in inner)
        variance = 2 * (square - trace**2 / df) / (df * (df + 2))
        excess = float(left @ lagged(left) / (left @ left) - trace / df)
        unusual = variance > 1e-12 and ndtr(-excess / math.sqrt(variance)) < LEVEL
        return excess if unusual and excess > 0.05 else None


def robust_p_values(
    estimates: Floats, scores: Floats, information: Floats, places: Mapping[str, Sequence[int]]
) -> dict[str, float]:
    """Cluster-robust tests (CR3), from how the estimates move as each cluster is left out.

    `scores` are by cluster and coordinate. `information` is by cluster too, or is the total if
    they are so many that no one matters. `places` are each effect's coordinates.
    """
    if (clusters := len(scores)) < FEWEST_CLUSTERS:
        return {}
    total = information.sum(axis=0) if information.ndim == 3 else information
    ridge = np.diag(1e-8 * total.diagonal() + 1e-300)
    if information.ndim == 3:
        moves = np.linalg.solve(total - information + ridge, scores[..., None])[..., 0]
    else:
        moves = np.linalg.solve(total + ridge, scores.T).T
    found = {}
    for name, columns in places.items():
        if 0 < (df := len(columns)) < clusters - 1:
            own = moves[:, columns]
            size = estimates[list(columns)]
            wald = size @ np.linalg.lstsq(own.T @ own * (clusters - 1) / clusters, size)[0]
            found[name] = float(
                fdtrc(df, clusters - df, wald * (clusters - df) / (df * (clusters - 1)))
            )
    return found
