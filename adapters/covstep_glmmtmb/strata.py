"""How many independent units stand behind each effect, coefficient and contrast.

An effect that the random effects of some groups span is judged by the coarsest such groups.
Anything else is estimated partly between groups and partly within them. Let s be each level's
share of its variance, in the linear mixed model that approximates the fit (Breslow and Clayton
1993). Then by Satterthwaite's rule

    1 / df = sum of s^2 / (the level's df).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from covstep.adapter import Floats, Ints, Stratum
from covstep_glmmtmb.spec import Block, Spec
from covstep_shared.by_group import by_group
from covstep_shared.gram_schmidt import GramSchmidt

Working = tuple[Floats, Sequence[Floats]]
"""The linear model that approximates a fit: each record's weight, and each block's covariance."""
_SPANNED = 1e-10
"""The share of a column's sum of squares that rounding may leave."""
_INFINITE_DF = 1e5
"""With more df than this, F is chi-square."""


@dataclass(frozen=True)
class _Level:
    """The intercepts of one random term, or its slopes."""

    group: str
    codes: Ints
    z: Floats
    """By (record, random effect). For the slopes it has the intercept too."""
    random_effects: int
    """How many random effects its coefficients are shared among."""
    within: Floats
    """The mean cross-products of the conditioned columns' residuals on `z` within groups."""
    intercepts: "_Level | None" = None
    """For the slopes, the level of their intercepts."""

    @property
    def units(self) -> int:
        return int(self.codes.max()) + 1

    def spans(self, raw: Floats, names: Sequence[str]) -> bool:
        """Whether `z` spans some of the user's columns within every group.

        `raw` has those columns' coordinates on the conditioned ones, which are called `names`.
        """
        if self.intercepts or (self.z == 1).all():
            # A large offset, as of a date, would hide what varies.
            raw = raw * (np.array(names) != "(Intercept)")[:, None]
        left = (raw * (self.within @ raw)).sum(axis=0)
        return bool((left <= _SPANNED * (raw**2).sum(axis=0)).all())

    def count(self, columns: Ints) -> int:
        """How many of a model's coefficients lie here, however its formula is spelt."""
        spanned = np.linalg.eigvalsh(self.within[np.ix_(columns, columns)]) <= _SPANNED
        return int(spanned.sum()) - (self.intercepts.count(columns) if self.intercepts else 0)


class Strata:
    """Counts degrees of freedom for the models of one `Spec`."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @cached_property
    def levels(self) -> list[_Level]:
        """The levels of every random term, the coarsest first."""
        levels = []
        ones = np.ones((len(self.spec.w), 1))
        for block in self.spec.blocks:
            intercepts = self._level(block, ones, 1, None) if _has_intercept(block) else None
            levels += [intercepts] if intercepts else []
            slopes = len(block.names) - bool(intercepts)
            if slopes and block.structure in ("us", "diag"):
                levels.append(self._level(block, block.w, slopes, intercepts))
        return sorted(levels, key=lambda level: level.units)

    def _level(
        self, block: Block, z: Floats, random_effects: int, intercepts: _Level | None
    ) -> _Level:
        codes = self.spec.records.groups[block.group].codes
        residuals = _residuals_within(codes, z, self.spec.w[:, :-1])
        return _Level(
            block.group,
            codes,
            z,
            random_effects,
            residuals.T @ residuals / len(residuals),
            intercepts,
        )

    def of(
        self, columns: Ints, places: Mapping[str, Sequence[int]], working: Callable[[], Working]
    ) -> dict[str, Stratum]:
        """Each effect's stratum. `places` are those of its columns among the model's `columns`.

        `working` is called only if some effect lies at no one level.
        """
        strata = {}
        shares = None
        for name, own in ((name, list(own)) for name, own in places.items() if own):
            raw = self.spec.a[:-1, columns[own]]
            if level := next((x for x in self.levels if x.spans(raw, self.spec.names)), None):
                count = max(len(own), math.ceil(level.count(columns) / level.random_effects))
                strata[name] = Stratum(level.units, max(0, level.units - count))
                continue
            shares = shares or VarianceShares(self, columns, working())
            stratum = shares.stratum(np.eye(len(columns))[own])
            if math.isfinite(stratum.residual_df):
                strata[name] = stratum
        return strata


class VarianceShares:
    """How the variance of one model's coefficients divides among the levels."""

    def __init__(self, strata: Strata, columns: Ints, working: Working) -> None:
        spec = strata.spec
        weights, covariances = working
        self._levels = strata.levels
        # With the records weighted, their covariance is V = I + Z Z'.
        root = np.sqrt(weights)[:, None]
        parts = []
        for block, covariance in zip(spec.blocks, covariances):
            eigenvalues, eigenvectors = np.linalg.eigh(covariance)
            own = block.w @ (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))
            codes = spec.records.groups[block.group].codes
            parts.append(by_group(codes, int(codes.max()) + 1, root * own))
        z = sparse.hstack(parts, format="csc")
        x = root * spec.w[:, columns]
        inner = sparse.csc_array(z.T @ z + sparse.eye_array(z.shape[1]))
        effects = splu(inner, "MMD_AT_PLUS_A", 0.0).solve(z.T @ x)
        rest = x - z @ effects
        # X' inv(V) X as sums of squares, so that nothing cancels.
        eigenvalues, eigenvectors = np.linalg.eigh(rest.T @ rest + effects.T @ effects)
        self._whiten = eigenvectors / np.sqrt(
            np.maximum(eigenvalues, 1e-14 * eigenvalues.max(initial=0))
        )

        # The whitened coefficients are estimated by rest' y. Each level takes its part of that.
        rest = rest @ self._whiten
        pieces = []
        for level in self._levels:
            left = _residuals_within(level.codes, root * level.z, rest)
            pieces.append(rest - left)
            rest = left
        self._variances = np.array([a.T @ a + (z.T @ a).T @ (z.T @ a) for a in (*pieces, rest)])
        """The whitened coefficients' covariance that comes from each level, and last from within
        all.
        """
        counts = np.linalg.solve(self._variances.sum(axis=0), self._variances).trace(
            axis1=1, axis2=2
        )

        between = max((level.units for level in self._levels), default=0)
        # With no dispersion to estimate, nothing is lost to few records.
        within = max(len(x) - between, between) if spec.model.distribution.dispersion else math.inf
        self._units = np.array([*(level.units for level in self._levels), within])
        spreads = [*(level.random_effects for level in self._levels), 1]
        self._df = np.maximum(self._units - counts / spreads, 1e-3)

    def stratum(self, combinations: Floats) -> Stratum:
        """The df of a joint test of the rows, which combine the conditioned coefficients."""
        directions = np.linalg.qr((combinations @ self._whiten).T)[0]
        parts = (directions.T @ self._variances @ directions).trace(axis1=1, axis2=2)
        shares = parts / parts.sum()
        # One grouping factor's intercepts and slopes are estimated from the same units.
        groups = np.array([*(level.group for level in self._levels), ""])
        weights = shares * ((groups == groups[:, None]) @ shares)
        by_units = weights @ (1 / self._units)
        by_df = weights @ (1 / self._df)
        if by_df < 1 / _INFINITE_DF:
            return Stratum(math.inf, math.inf)
        return Stratum(round(1 / by_units, 3), round(1 / by_df, 3))


def _residuals_within(codes: Ints, z: Floats, x: Floats) -> Floats:
    """The residuals of each column of `x`, regressed on `z` within every group."""
    basis = GramSchmidt(1e-16, codes)
    for column in z.T:
        basis.add(column, scale=column @ column)
    q = by_group(codes, int(codes.max()) + 1, np.column_stack(basis.columns))
    return np.asarray(x - q @ (q.T @ x))


def _has_intercept(block: Block) -> bool:
    ones = np.ones(len(block.w))
    return bool(np.allclose(block.w @ np.linalg.lstsq(block.w, ones)[0], ones))
