"""How many independent units stand behind each effect.

An effect that the random effects of some groups span is judged by the coarsest such groups. Any
other draws its information from several levels. Let s be its share at each: what it would lose if
that level's random effects were fixed effects, in the linear mixed model that approximates the fit
(Breslow and Clayton 1993). Then by Satterthwaite's rule

    1 / df = sum of s^2 / (the level's df).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import splu

from covstep.adapter import Floats, Ints, Stratum
from covstep_glmmtmb.spec import Block, Spec

Key = TypeVar("Key")
Working = tuple[Floats, Sequence[Floats]]
"""The linear model that approximates a fit: each record's weight, and each block's covariance."""
_VAST = 1e6
"""A variance of so many times a record's stands in for a fixed effect."""
_ENDLESS = 1e5
"""With more df than this, F is chi-square."""


@dataclass(frozen=True)
class _Level:
    """The intercepts of one random term, or its slopes."""

    codes: Ints
    z: Floats
    spanned: NDArray[np.bool_]
    """By raw column."""
    spread: int
    """Over how many random effects those columns spread."""

    @property
    def units(self) -> int:
        return int(self.codes.max()) + 1

    def stratum(self, columns: Ints, own: int, more: float = 0) -> Stratum:
        """For an effect with `own` columns here. Others that it only partly spans count `more`."""
        count = max(own, math.ceil(self.spanned[columns].sum() / self.spread)) + more
        return Stratum(self.units, max(0, self.units - count))


class Strata:
    """For the models of one `Spec`."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._raw = spec, spec.w[:, :-1] @ spec.a[:-1, :-1]

    def _spanned(self, codes: Ints, z: Floats) -> NDArray[np.bool_]:
        """Which raw columns lie, within every group, in the span of `z`."""
        rest = np.hstack([z, self._raw - self._raw.mean(axis=0) * np.all(z[:, 0] == z[0, 0])])
        whole = (rest**2).sum(axis=0)
        for index in range(z.shape[1]):
            column = rest[:, index].copy()
            sums = np.zeros((codes.max() + 1, rest.shape[1]))
            np.add.at(sums, codes, rest * column[:, None])
            size = np.where(sums[:, index] > 1e-16 * whole[index], sums[:, index], np.inf)
            rest -= column[:, None] * (sums / size[:, None])[codes]
        return np.asarray((rest**2).sum(axis=0) <= 1e-12 * whole + 1e-20)[z.shape[1] :]

    @cached_property
    def _levels(self) -> list[_Level]:
        """The coarsest first."""
        found, ones = [], np.ones((len(self._raw), 1))
        for block in self._spec.blocks:
            codes = self._spec.records.groups[block.group].codes
            constant, has_intercept = self._spanned(codes, ones), _has_intercept(block)
            if has_intercept:
                found.append(_Level(codes, ones, constant, 1))
            if block.structure in ("us", "diag") and len(block.names) > has_intercept:
                slopes = self._spanned(codes, block.w) & ~constant
                found.append(_Level(codes, block.w, slopes, len(block.names) - has_intercept))
        return sorted(found, key=lambda level: level.units)

    def of(
        self, columns: Ints, places: Mapping[Key, Sequence[int]], working: Callable[[], Working]
    ) -> dict[Key, Stratum]:
        """`places` are those among a model's `columns` of each effect, or of one coefficient."""
        found, mixed = {}, {}
        for key, own in ((key, list(own)) for key, own in places.items() if len(own)):
            home = next((x for x in self._levels if x.spanned[columns[own]].all()), None)
            if home:
                found[key] = home.stratum(columns, len(own))
            else:
                mixed[key] = own
        if not mixed:
            return found
        covariances = self._covariances(columns, working())
        # What each column keeps of its information as one level after another is taken as fixed.
        by_column = -np.diff(
            [covariances[0].diagonal() / c.diagonal() for c in covariances], axis=0
        )
        partly = ~np.any([x.spanned[columns] for x in self._levels] or [columns < 0], axis=0)
        levels = [x.stratum(columns, 0, s[partly].sum()) for x, s in zip(self._levels, by_column)]
        for key, own in mixed.items():
            blocks = [covariance[np.ix_(own, own)] for covariance in covariances]
            kept = [np.trace(np.linalg.solve(block, blocks[0])) / len(own) for block in blocks]
            shares = -np.diff([*kept, 0])
            if stratum := _combined([*levels, self._within(int(partly.sum()))], shares):
                found[key] = stratum
        return found

    def _within(self, coefficients: int) -> Stratum:
        # With no dispersion to estimate, nothing is lost to few records.
        if not self._spec.model.distribution.dispersion:
            return Stratum(math.inf, math.inf)
        spent = max((level.units for level in self._levels), default=0)
        units = max(len(self._raw) - spent, spent)
        return Stratum(units, max(0, units - coefficients))

    def _covariances(self, columns: Ints, working: Working) -> list[Floats]:
        """Of the coefficients: as fitted, and then with each level in turn also taken as fixed."""
        spec, (weights, covariances) = self._spec, working
        root = np.sqrt(weights / weights.mean())[:, None]
        x, parts = root * spec.w[:, columns], []
        for block, covariance in zip(spec.blocks, covariances):
            sizes, axes = np.linalg.eigh(covariance * weights.mean())
            z = block.w @ (axes * np.sqrt(np.maximum(sizes, 0)))
            parts.append(_by_group(spec.records.groups[block.group].codes, root * z))
        vast = _VAST * (1 + max(float(part.max()) for part in parts) ** 2)
        found = [_information(x, parts)]
        for level in self._levels:
            parts.append(_by_group(level.codes, root * level.z * math.sqrt(vast)))
            found.append(_information(x, parts))
        ridge = 1e-9 * found[0] + 1e-300 * np.eye(len(columns))
        return [np.linalg.inv(information + ridge) for information in found]


def _by_group(codes: Ints, z: Floats) -> sparse.csc_array:
    """A column for each of `z` in each group."""
    records, size = z.shape
    places = (codes[:, None] * size + np.arange(size)).ravel()
    return sparse.csc_array((z.ravel(), (np.arange(records).repeat(size), places)))


def _information(x: Floats, parts: Sequence[sparse.csc_array]) -> Floats:
    """X' inv(I + Z Z') X, as sums of squares, so that nothing cancels."""
    z = sparse.hstack(parts, format="csc")
    inner = sparse.csc_array(z.T @ z + sparse.eye_array(z.shape[1]))
    effects = splu(inner, "MMD_AT_PLUS_A", 0.0).solve(z.T @ x)
    rest = x - z @ effects
    return np.asarray(rest.T @ rest + effects.T @ effects)


def _combined(levels: Sequence[Stratum], shares: Floats) -> Stratum | None:
    used = [(level, share**2) for level, share in zip(levels, shares.tolist()) if share > 1e-4]
    by_units = sum(square / level.units for level, square in used)
    by_df = sum(square / max(level.residual_df, 1e-3) for level, square in used)
    if not by_df > 1 / _ENDLESS:
        return None
    return Stratum(round(1 / by_units, 3), round(1 / by_df, 3))


def _has_intercept(block: Block) -> bool:
    ones = np.ones(len(block.w))
    return bool(np.allclose(block.w @ np.linalg.lstsq(block.w, ones)[0], ones))
