"""Whether a model's variances are good enough for its tests to hold their level."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import fdtrc, ndtr

from covstep.adapter import Floats, Ints
from covstep_shared.gram_schmidt import GramSchmidt

LEVEL = 0.005
"""Shared among the slopes that are tried, so that few sound models draw a finding."""
FEWEST_CLUSTERS = 6
MANY_CLUSTERS = 200


class WithinResiduals:
    """Residuals, less all that each subject's own random effects could explain.

    If the model is right they are independent noise, whatever the variances between subjects.
    """

    def __init__(self, subjects: Ints, residuals: Floats, random: Sequence[Floats]) -> None:
        """All three are by record, and `random` has a column for each random effect.

        A subject's records stand together, in order. The residuals have one variance.
        """
        self._subjects = subjects
        self._basis = GramSchmidt(1e-12, subjects)
        for column in random:
            self._basis.add(column)
        self._residuals = self._basis.residuals(residuals)
        self._df = len(subjects) - round(sum(float(unit @ unit) for unit in self._basis.columns))

    def omitted(self, columns: Mapping[str, Floats]) -> list[str]:
        """The columns whose slopes differ between subjects, by an F test. The worst is first."""
        ratios = {}
        for name, column in columns.items():
            unit, _ = self._basis.orthonormalised(column)
            slopes = self._basis.products(unit, self._residuals)
            weights = self._basis.products(unit, column)
            count = round(float(unit @ unit))
            between = count - 1
            within = self._df - count
            error = self._residuals @ self._residuals - slopes @ slopes
            if between < 2 or within < 2 or error <= 0:
                continue
            spread = slopes @ slopes - (slopes @ weights) ** 2 / (weights @ weights)
            ratio = spread / between / (error / within)
            if ratio > 1.25 and fdtrc(between, within, ratio) < LEVEL / len(columns):
                ratios[name] = ratio
        return sorted(ratios, key=ratios.__getitem__, reverse=True)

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

        lagged_basis = list(map(lagged, self._basis.columns))
        df = self._df
        residuals = self._residuals
        if df < 5 or not residuals.any():
            return None
        trace = -sum(unit @ other for unit, other in zip(self._basis.columns, lagged_basis))
        inner = (
            self._basis.products(unit, other)
            for unit in self._basis.columns
            for other in lagged_basis
        )
        square = linked.sum() / 2 - 2 * sum(t @ t for t in lagged_basis) + sum(s @ s for s in inner)
        variance = 2 * (square - trace**2 / df) / (df * (df + 2))
        excess = float(residuals @ lagged(residuals) / (residuals @ residuals) - trace / df)
        unusual = variance > 1e-12 and ndtr(-excess / math.sqrt(variance)) < LEVEL
        return excess if unusual and excess > 0.05 else None


def robust_p_values(
    estimates: Floats, scores: Floats, information: Floats, places: Mapping[str, Sequence[int]]
) -> dict[str, float]:
    """Cluster-robust Wald tests, from how the estimates move as each cluster is left out.

    That is the jackknife estimator CR3 (Bell and McCaffrey 2002). `scores` are by (cluster,
    coordinate). `information` is by cluster too, or is the total if the clusters are so many that
    no one matters. `places` are each effect's coordinates.
    """
    if (clusters := len(scores)) < FEWEST_CLUSTERS:
        return {}
    total = information.sum(axis=0) if information.ndim == 3 else information
    ridge = np.diag(1e-8 * total.diagonal() + 1e-300)
    if information.ndim == 3:
        moves = np.linalg.solve(total - information + ridge, scores[..., None])[..., 0]
    else:
        moves = np.linalg.solve(total + ridge, scores.T).T
    p_values = {}
    for name, columns in places.items():
        if 0 < (df := len(columns)) < clusters - 1:
            own = moves[:, columns]
            size = estimates[list(columns)]
            wald = size @ np.linalg.lstsq(own.T @ own * (clusters - 1) / clusters, size)[0]
            p_values[name] = float(
                fdtrc(df, clusters - df, wald * (clusters - df) / (df * (clusters - 1)))
            )
    return p_values
