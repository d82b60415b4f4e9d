"""The profiled deviance and its derivatives.

With Var(y) = sigma^2 V and V = I + Z Psi Z', the fixed effects and sigma^2 have closed forms:

    deviance = log|V| + n (1 + log(2 pi r2 / n)),    r2 = min over b of (y - Xb)' inv(V) (y - Xb)
    d deviance / d Psi = sum over levels of T - (n / r2) u u'

where T = Z' inv(V) Z and u = Z' inv(V) (y - Xb) for one level. The largest grouping factor is
eliminated level by level, through L L' = I + R Psi R'; arrays keep the level as their last axis.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from covstep.adapter import Floats, Ints
from covstep_mixedlm.numerics.products import Products


class PerfectFit(Exception):
    """No residual variance is left, so the likelihood has no maximum."""


class System:
    """The cross-products of one model's columns, with the response last."""

    def __init__(self, products: Products, columns: Ints) -> None:
        self.products, self.groupings = products, products.groupings
        self.c, self.within = products.c[columns], products.within[columns][:, columns]
        self.z_within_w = products.z_within_w[:, columns]

    def at(self, roots: Sequence[Floats]) -> "Profile":
        """`roots` holds, for each grouping factor, a matrix whose square is its Psi."""
        return (Profile if len(roots) == 1 else JointProfile)(self, roots)


def _inverse_cholesky(v: Floats) -> tuple[Floats, float]:
    """inv(L) for each level, and the sum of log|V|. Loops over a few entries beat LAPACK here."""
    size = len(v)
    lower, inverse = np.zeros(v.shape), np.zeros(v.shape)
    for i in range(size):
        for j in range(i + 1):
            rest = v[i, j]
            for k in range(j):
                rest = rest - lower[i, k] * lower[j, k]
            # V - I is positive semi-definite, so no pivot is below 1 but for rounding.
            lower[i, j] = np.sqrt(np.maximum(rest + 1, 1)) if i == j else rest * inverse[j, j]
        inverse[i, i] = 1 / lower[i, i]
        for j in range(i):
            total = lower[i, j] * inverse[j, j]
            for k in range(j + 1, i):
                total += lower[i, k] * inverse[k, j]
            inverse[i, j] = -total * inverse[i, i]
    return inverse, 2 * float(np.log(lower.diagonal()).sum())


class Profile:
    """The model at one Psi, with a single grouping factor."""

    def __init__(self, system: System, roots: Sequence[Floats]) -> None:
        self.system, self.roots = system, roots
        scaled = roots[0].T @ system.products.r
        self.whiten, self.log_det = _inverse_cholesky(np.einsum("acg,bcg->abg", scaled, scaled))
        self.d = np.einsum("abg,pbg->pag", self.whiten, system.c)
        flat = self.d.reshape(len(self.d), -1)
        self.s: Floats = self._eliminate_rest(system.within + flat @ flat.T)
        """[X y]' inv(V) [X y]."""

    def _eliminate_rest(self, s: Floats) -> Floats:
        return s

    @cached_property
    def cholesky(self) -> Floats:
        upper, failed = lapack.dpotrf(self.s)
        products = self.system.products
        floor = max(1e-12 * self.s[-1, -1], 1e-20 * products.gram[-1, -1] * products.records)
        if failed == len(self.s) or (not failed and upper[-1, -1] ** 2 <= floor):
            raise PerfectFit
        if failed:
            raise np.linalg.LinAlgError("the fixed effects are singular at these variances")
        return np.asarray(upper)

    @cached_property
    def sigma2(self) -> float:
        return float(self.cholesky[-1, -1]) ** 2 / self.system.products.records

    @cached_property
    def deviance(self) -> float:
        return self.log_det + self.system.products.records * (1 + math.log(math.tau * self.sigma2))

    @cached_property
    def inverse(self) -> Floats:
        return np.asarray(lapack.dtrtri(self.cholesky)[0])

    @cached_property
    def contrast(self) -> Floats:
        """(-b, 1), so that [X y] @ contrast is the residual."""
        return np.asarray(self.inverse[:, -1] / self.inverse[-1, -1])

    @cached_property
    def f(self) -> Floats:
        return np.asarray(np.einsum("abg,bcg->acg", self.whiten, self.system.products.r))

    @cached_property
    def t(self) -> Floats:
        return np.asarray(np.einsum("abg,acg->bcg", self.f, self.f))

    def _whitened_residual(self) -> Floats:
        return np.asarray(self.contrast @ self.d.reshape(len(self.d), -1)).reshape(self.d.shape[1:])

    @cached_property
    def u(self) -> list[Floats]:
        """For each grouping factor, by (random effect, level). Its predictions are Psi @ u."""
        return [np.einsum("abg,ag->bg", self.f, self._whitened_residual())]

    @cached_property
    def traces(self) -> list[Floats]:
        return [self.t.sum(axis=2)]

    @cached_property
    def slopes(self) -> list[Floats]:
        """d deviance / d Psi for each grouping factor."""
        return [t - u @ u.T / self.sigma2 for t, u in zip(self.traces, self.u)]

    @cached_property
    def crossed(self) -> list[Floats]:
        """Z' inv(V) [X y] for each grouping factor, by (random effect, column, level)."""
        return [np.einsum("abg,pag->bpg", self.f, self.d)]

    def times_t(self, parts: Sequence[Floats]) -> list[Floats]:
        """Z' inv(V) Z times several sets of columns, each laid out like `crossed`."""
        return [np.einsum("abg,jbpg->japg", self.t, parts[0])]

    def trace_products(self, changes: Sequence[Floats]) -> Floats:
        """tr(T E T F) for each pair of changes of Psi."""
        return _pairs(changes[0], self.t, self.t)

    def curvature(self) -> Floats | None:
        """The Hessian, as a form on flattened symmetric changes E and F of Psi.

        With a = X' inv(V) Z E u, it is

            -tr(T E T F) + 2 (u'E T F u - a' inv(S_xx) a) / sigma^2 - u'Eu u'Fu / (n sigma^4)
        """
        (u,), t, sigma2 = self.u, self.t, self.sigma2
        size, levels = u.shape
        outer = (u[:, None] * u).reshape(-1, levels)
        pairs = t.reshape(-1, levels) @ (2 / sigma2 * outer - t.reshape(-1, levels)).T
        pairs = pairs.reshape((size,) * 4).transpose(0, 2, 1, 3).reshape(size**2, size**2)
        pushed = (self.f[:, None] * u[:, None]).transpose(1, 2, 0, 3).reshape(size**2, -1)
        a = pushed @ self.d[:-1].reshape(-1, size * levels).T @ self.inverse[:-1, :-1]
        total = outer.sum(axis=1) / sigma2
        records = self.system.products.records
        return np.asarray(pairs - 2 / sigma2 * a @ a.T - total[:, None] * total / records)


def _pairs(changes: Floats, first: Floats, second: Floats) -> Floats:
    """The sum over levels of tr(E first F second), for each E and F."""
    size, flat = len(first), changes.reshape(len(changes), -1)
    sums = (first.reshape(size**2, -1) @ second.reshape(size**2, -1).T).reshape((size,) * 4)
    return np.asarray(flat @ sums.transpose(0, 2, 1, 3).reshape(size**2, -1) @ flat.T)


class JointProfile(Profile):
    """With more grouping factors. Their random effects are eliminated together, as one system."""

    def _eliminate_rest(self, s: Floats) -> Floats:
        products = self.system.products
        self.z_d = _by_level(self.whiten, products.z_c)
        self.z_z = products.z_within + _dense(self.z_d.T @ self.z_d)
        self.z_w = self.system.z_within_w + self.z_d.T @ self.d.reshape(len(self.d), -1).T
        self.root = products.spread(self.roots[1:])
        inner = self.root.T @ (self.root.T @ self.z_z).T + np.eye(len(self.z_z))
        self.upper, failed = lapack.dpotrf(inner)
        if failed:
            raise np.linalg.LinAlgError("the random effects are singular at these variances")
        self.log_det += 2 * float(np.log(self.upper.diagonal()).sum())
        half = lapack.dtrtrs(self.upper, self.root.T @ self.z_w, trans=1)[0]
        return np.asarray(s - half.T @ half)

    @cached_property
    def k(self) -> Floats:
        """The conditional covariance of the other random effects, over sigma^2."""
        triangle = lapack.dpotri(self.upper)[0]
        return np.asarray(self.root @ (self.root @ (triangle + np.triu(triangle, 1).T)).T)

    def _split(self, array: Floats) -> list[Floats]:
        """Rows of the joint system, as (level, random effect, ...) for each other factor."""
        others = self.system.groupings[1:]
        parts = np.split(array, np.cumsum([g.levels * g.size for g in others])[:-1])
        return [part.reshape(g.levels, g.size, -1) for part, g in zip(parts, others)]

    @cached_property
    def u(self) -> list[Floats]:
        pull = self.z_w @ self.contrast
        predicted = self.k @ pull
        residual = self._whitened_residual()
        residual = residual - (self.z_d @ predicted).reshape(residual.shape)
        rest = self._split(pull - self.z_z @ predicted)
        return [np.einsum("abg,ag->bg", self.f, residual), *(part[..., 0].T for part in rest)]

    @cached_property
    def y(self) -> Any:
        """Z' inv(V) Z between the first factor and the others, were V the first factor's alone."""
        return _by_level(self.f.transpose(1, 0, 2), self.z_d)

    @cached_property
    def _rows(self) -> list[Any]:
        size, _, levels = self.f.shape
        return [self.y[a * levels : (a + 1) * levels] for a in range(size)]

    @cached_property
    def _squares(self) -> Floats:
        return np.array([[_dense(one.T @ two) for two in self._rows] for one in self._rows])

    @cached_property
    def _kept(self) -> Floats:
        return np.asarray(np.eye(len(self.k)) - self.z_z @ self.k)

    @cached_property
    def traces(self) -> list[Floats]:
        rest = zip(self._split(self._kept), self._split(self.z_z))
        first = self.t.sum(axis=2) - np.tensordot(self._squares, self.k, 2)
        return [first, *(np.einsum("lam,lbm->ab", *pair) for pair in rest)]

    def _less_the_rest(self, first: Floats, rest: Floats) -> list[Floats]:
        """From products with the first factor's inv(V) alone, by (row, column), to the whole's."""
        size, _, levels = self.f.shape
        first = (first - self.y @ (self.k @ rest)).reshape(size, levels, -1)
        return [
            first.transpose(0, 2, 1),
            *(p.transpose(1, 2, 0) for p in self._split(self._kept @ rest)),
        ]

    @cached_property
    def crossed(self) -> list[Floats]:
        first = np.einsum("abg,pag->bgp", self.f, self.d).reshape(-1, len(self.d))
        return self._less_the_rest(first, self.z_w)

    def times_t(self, parts: Sequence[Floats]) -> list[Floats]:
        sets, columns = len(parts[0]), len(parts[0]) * parts[0].shape[2]
        own, first = (
            p.transpose(1, 3, 0, 2).reshape(-1, columns)
            for p in (*super().times_t(parts), parts[0])
        )
        rest = np.vstack([p.transpose(3, 1, 0, 2).reshape(-1, columns) for p in parts[1:]])
        found = self._less_the_rest(own + self.y @ rest, self.y.T @ first + self.z_z @ rest)
        return [p.reshape(len(p), sets, -1, p.shape[2]).transpose(1, 0, 2, 3) for p in found]

    def trace_products(self, changes: Sequence[Floats]) -> Floats:
        def changed(matrix: Floats, j: int) -> Floats:
            parts = zip(changes[1:], self._split(matrix))
            return np.vstack([(e[j] @ part).reshape(-1, len(matrix)) for e, part in parts])

        chunks = [slice(at, at + 2000) for at in range(0, self.t.shape[2], 2000)]
        taken = np.concatenate(
            [
                [[(b[c] * (a[c] @ self.k)).sum(axis=1) for b in self._rows] for a in self._rows]
                for c in chunks
            ],
            axis=2,
        )
        found = _pairs(changes[0], self.t, self.t - 2 * taken)
        own = [j for j, change in enumerate(changes[0]) if change.any()]
        squares, others = (
            np.tensordot(changes[0][own], self._squares, 2),
            range(len(own), len(found)),
        )
        through, among = self.k @ squares, self._kept @ self.z_z
        found[np.ix_(own, own)] += np.einsum("iab,jba->ij", through, through)
        turned = np.array([changed(among, j) for j in others])
        found[len(own) :, len(own) :] = np.einsum("iab,jba->ij", turned, turned)
        between = np.tensordot(
            self._kept @ squares, [changed(self._kept, j) for j in others], ([1, 2], [1, 2])
        )
        found[: len(own), len(own) :], found[len(own) :, : len(own)] = between, between.T
        return (found + found.T) / 2

    def curvature(self) -> None:
        """The exact form needs dense products between all levels; differences are cheaper."""


def _dense(matrix: Any) -> Floats:
    return np.asarray(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())


def _by_level(blocks: Floats, matrix: Any) -> Any:
    """Each level's block times its rows, which are in (random effect, level) order."""
    size, _, levels = blocks.shape
    if isinstance(matrix, np.ndarray):
        found = np.einsum("abg,bgm->agm", blocks, matrix.reshape(size, levels, -1))
        return found.reshape(matrix.shape)
    columns = np.arange(size) * levels + np.arange(levels)[:, None]
    starts = np.arange(0, size * size * levels + 1, size)
    cells = blocks.transpose(0, 2, 1).ravel(), np.tile(columns.ravel(), size), starts
    return sparse.csr_array(cells, shape=(size * levels,) * 2) @ matrix
