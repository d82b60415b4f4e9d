"""The profiled deviance of a stack of models, and its derivatives.

With Var(y) = sigma^2 V, the fixed effects and sigma^2 have closed forms:

    deviance = log|V| + n (1 + log(2 pi r2 / n)),    r2 = min over b of (y - Xb)' inv(V) (y - Xb)

Let u = Z' inv(V) (y - Xb) / sqrt(r2), and a_E = X' inv(V) Z E u with X whitened. Then

    gradient = tr(T E) - n u'Eu
    Hessian = -tr(T E T F) + 2n (u'E T F u - a_E' a_F) - n u'Eu u'Fu
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from covstep.adapter import Floats, Ints, SearchError
from covstep_mixedlm.numerics.variance import JointVariance, Parts, Variance, apply, flatten

VAST = 1e3
"""A standard deviation of this many residual ones may be on its way to infinity."""


class Local(NamedTuple):
    """The deviance about a stack of points, with its derivatives by the free entries of Psi."""

    deviance: Floats
    """By model."""
    solution: Floats
    """(-b, 1) / sqrt(r2), by (model, column)."""
    gradient: Floats
    """By (model, entry)."""
    hessian: Floats
    """By (model, entry, entry)."""
    information: Floats
    """The Hessian's expected value."""
    shares: Floats
    """tr(T E) / n, by (model, entry)."""
    exact: NDArray[np.bool_]
    """By model: Psi is vast, and what it leaves to the residuals could be fitted exactly."""


class Models(NamedTuple):
    """Each row of `columns` is a model, with its response last. A blank stands for no column."""

    columns: Ints
    shared: Ints = np.zeros(0, dtype=np.intp)
    """The columns that all rows begin with, or have blanks for. At one Psi their work is shared."""

    def take(self, models: Ints | slice) -> "Models":
        return Models(self.columns[models], self.shared)


class Profile:
    """The profiled deviance of a stack of models, which have a Psi each or all share one.

    The deviance is -inf for a perfect fit, and inf or NaN where the model is singular.
    """

    def __init__(self, variance: Variance, models: Models) -> None:
        self.variance = variance
        self.models = models
        self.residual_df = variance.products.records
        """What r2 is divided by."""
        self.used = models.columns != variance.products.blank
        """By (model, column): whether it is not a blank."""
        self._form_cross_products()
        self._factorise()

    def _form_cross_products(self) -> None:
        variance = self.variance
        products = variance.products
        models = self.models
        columns = models.columns
        shared = len(models.shared)
        whitened = apply(variance.whiten, products.c.take(columns[:, shared:], 0))
        self._own = own = flatten(whitened)
        self.s = products.within.take(columns[:, :, None] * len(products.c) + columns[:, None])
        """[X y]' inv(V) [X y], by (model, column, column)."""
        self.s[:, shared:, shared:] += own @ own.mT
        if shared:
            self._shared = rows = flatten(apply(variance.whiten, products.c[models.shared][None]))
            self.s[:, :shared, :shared] += rows @ rows.mT
            self.s[:, :shared, shared:] += rows @ own.mT
            self.s[:, shared:, :shared] = self.s[:, :shared, shared:].mT
            self.s *= self.used[:, :, None] & self.used[:, None]
        # A 1 on the diagonal keeps a blank column from making the matrix singular.
        flatten(self.s[:, None])[:, 0, :: columns.shape[1] + 1] += ~self.used
        if isinstance(variance, JointVariance):
            assert not shared
            self._cross_z2 = variance.cross_z2(whitened, products.w_z[columns])
            self.s -= variance.explained(self._cross_z2)

    def _factorise(self) -> None:
        variance = self.variance
        responses = self.models.columns[:, -1]
        self.inverse = np.empty(self.s.shape)
        """Of the upper Cholesky factor of s. It whitens X, and ends with (-b, 1) / sqrt(r2)."""
        self.deviance = np.empty(len(responses))
        records = variance.products.records
        sizes = variance.products.gram.diagonal()[responses].tolist()
        for member, (s, size) in enumerate(zip(self.s, sizes)):
            upper, failed = lapack.dpotrf(s.T)
            r2 = upper.item(-1) ** 2
            if failed or r2 <= max(1e-12 * s.item(-1), 1e-20 * size * records):
                self.inverse[member] = np.eye(len(s))
                self.deviance[member] = np.inf if 0 < failed < len(s) else -np.inf
            else:
                self.inverse[member] = lapack.dtrtri(upper, overwrite_c=True)[0]
                self.deviance[member] = records * (1 + math.log(math.tau * r2 / records))
        self.deviance += variance.log_det

    def zt_vinv(self, weights: Floats) -> Parts:
        """Z' inv(V) [X y] w, for each row w of `weights`. They may end with the shared columns."""
        variance = self.variance
        shared = len(self.models.shared)
        rows = weights[..., :shared] @ self._shared if shared else weights @ self._own
        if 0 < shared < weights.shape[2]:
            rows += weights[..., shared:] @ self._own
        whitened = rows.reshape(*rows.shape[:2], *variance.f.shape[2:])
        rest: Parts = ()
        if isinstance(variance, JointVariance):
            predicted, rest = variance.predicted(weights @ self._cross_z2)
            whitened -= predicted
        return [apply(variance.f.swapaxes(1, 2), whitened), *rest]

    def derivatives(self) -> Local:
        """By the formulas at the top of this file."""
        variance = self.variance
        records = self.variance.products.records
        rows = self._own
        solution = self.inverse[:, :, -1].copy()
        left, right = variance.factor_t(variance.times_e(self.zt_vinv(solution[:, None])))
        if isinstance(variance, JointVariance):
            rows = np.concatenate([rows, self._cross_z2], axis=2)
        a = left[:, :, : rows.shape[2]] @ rows.mT
        if len(self.models.shared):
            a = np.concatenate([left @ self._shared.mT, a], axis=2) * self.used[:, None]
        # Its last column is u'Eu.
        a = a @ self.inverse
        trace_te, trace_tetf = variance.traces
        gradient = trace_te - records * a[:, :, -1]
        a[:, :, -1] *= math.sqrt(0.5)
        hessian = 2 * records * (left @ right.mT - a @ a.mT) - trace_tetf
        shares = trace_te / records
        expected = trace_tetf - trace_te[:, :, None] * shares[:, None]
        if len(shares) < len(gradient):
            expected, shares = (x.repeat(len(gradient), axis=0) for x in (expected, shares))
        return Local(self.deviance, solution, gradient, hessian, expected, shares, self._exact())

    def _exact(self) -> NDArray[np.bool_]:
        """Whether each model's Psi is vast, and leaves nothing to the residual variance.

        tr(inv(V)) counts the directions that have the residual variance alone. The fixed
        effects use up some of them, and each correlation can use up one more.
        """
        roots = self.variance.roots
        entries = self.variance.products.entries
        vast = np.abs(roots).max(axis=(1, 2)) >= VAST
        if not vast.any():
            return np.zeros(len(self.s), dtype=bool)
        psi = (roots @ roots.mT)[:, entries.i, entries.j]
        used = self.used[:, :-1]
        alone = self.variance.products.records - np.vecdot(self.variance.traces[0], psi)
        left = alone - used.sum(axis=1)
        scores = self.zt_vinv(self.inverse.mT[:, :-1] * used[:, :, None])
        for root, score in zip(entries.split(roots), scores):
            left += ((root.mT[:, None] @ score) ** 2).sum(axis=(1, 2, 3))
        return np.asarray(vast & (alone > 0.95) & (left < entries.count - entries.size + 0.5))


@dataclass(frozen=True)
class Fitted:
    """One model at one Psi."""

    profile: Profile
    roots: list[Floats]
    """By grouping factor."""

    @property
    def s(self) -> Floats:
        return np.asarray(self.profile.s[0])

    @property
    def inverse(self) -> Floats:
        if not np.isfinite(self.profile.deviance[0]):
            raise SearchError("At its own estimates the model is singular, or fits perfectly.")
        return np.asarray(self.profile.inverse[0])

    @property
    def sigma2(self) -> float:
        return float(self.inverse[-1, -1] ** -2 / self.profile.residual_df)

    @property
    def contrast(self) -> Floats:
        """(-b, 1), so that [X y] @ contrast is the residual."""
        return np.asarray(self.inverse[:, -1] / self.inverse[-1, -1])

    def predicted(self, weights: Floats) -> list[Floats]:
        """The random effects of [X y] w, for each grouping factor by (w, effect, level)."""
        scores = self.profile.zt_vinv(weights.reshape(1, -1, len(self.s)))
        return [root @ root.T @ score[0] for root, score in zip(self.roots, scores)]
