"""All that depends on V = I + Z Psi Z' alone, for a stack of Psi.

The largest grouping factor is eliminated level by level, through L L' = I + R Psi R'. Throughout,
T = Z' inv(V) Z, and E and F are the changes of Psi by its free entries. `Parts` are columns with a
value for each random effect: for each grouping factor, by (model, column, effect, level).
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from covstep.adapter import Floats
from covstep_mixedlm.numerics.products import Products

Parts = Sequence[Floats]
_FLOOR = 1e-8
"""Adding this over the number of records to a variance changes the deviance by less than this."""


def apply(blocks: Floats, x: Floats) -> Floats:
    """Each level's block times its entries in each column of `x`."""
    return np.einsum("mabg,mpbg->mpag", blocks, x)  # type: ignore[no-any-return]


def flatten(x: Floats) -> Floats:
    """All axes after the first two as one."""
    return x.reshape(*x.shape[:2], -1)


def _inverse_cholesky(v: Floats) -> tuple[Floats, Floats]:
    """inv(L) for each level, and the sum of log|V|. Loops over a few entries beat LAPACK here."""
    lower = dict[tuple[int, int], Floats]()
    inverse = np.zeros(v.shape)
    logs = []
    for i in range(v.shape[1]):
        for j in range(i + 1):
            rest = v[:, i, j]
            for k in range(j):
                rest = rest - lower[i, k] * lower[j, k]
            if j < i:
                lower[i, j] = rest * inverse[:, j, j]
        # V - I is positive semi-definite, so no pivot is below 1 but for rounding.
        pivot = np.maximum(rest, 0) + 1
        inverse[:, i, i] = 1 / np.sqrt(pivot)
        logs.append(np.log(pivot))
        for j in range(i):
            total = lower[i, j] * inverse[:, j, j]
            for k in range(j + 1, i):
                total += lower[i, k] * inverse[:, k, j]
            inverse[:, i, j] = -total * inverse[:, i, i]
    return inverse, sum(logs[1:], logs[0]).sum(axis=1)


class Variance:
    """V for a stack of Psi, where there is a single grouping factor."""

    def __init__(self, products: Products, roots: Floats) -> None:
        self.products = products
        self.roots = roots
        self._changes = products.entries.changes
        size = len(products.r)
        self._flat = self._changes[0].reshape(-1, size**2)
        scaled = roots[:, None, :size, :size].mT @ products.r
        self.whiten, self.log_det = _inverse_cholesky(np.einsum("macg,mbcg->mabg", scaled, scaled))
        self.f = np.einsum("mabg,bcg->macg", self.whiten, products.r)
        """inv(L) R, by (model, effect, effect, level). `whiten` is inv(L), in the same shape."""
        self._t = np.einsum("mabg,macg->mbcg", self.f, self.f)
        """The blocks of T, which are f'f."""

    def times_e(self, parts: Parts) -> Parts:
        """E x, for each E and each column x."""
        found = (np.einsum("eab,mpbg->mepag", e, x) for e, x in zip(self._changes, parts))
        return [x.reshape(len(x), -1, *x.shape[3:]) for x in found]

    def factor_t(self, parts: Parts) -> tuple[Floats, Floats]:
        """Two sets of rows, such that left @ right' holds x' T y for all pairs of columns."""
        rows = flatten(apply(self.f, parts[0]))
        return rows, rows

    def sandwich(self, parts: Parts) -> Floats:
        """x' E T F x, summed over the columns."""
        return self._trace_pairs(np.einsum("mpag,mpbg->mabg", parts[0], parts[0]))

    def _trace_pairs(self, other: Floats) -> Floats:
        """The first factor's sum over levels of tr(E T F other)."""
        size, levels = other.shape[2:]
        sums = self._t.reshape(-1, size**2, levels) @ other.reshape(-1, size**2, levels).mT
        sums = sums.reshape(-1, *(size,) * 4).transpose(0, 1, 3, 2, 4).reshape(sums.shape)
        return np.asarray(self._flat @ sums @ self._flat.T)

    def _trace(self, blocks: Floats) -> Floats:
        """The first factor's sum over levels of tr(E block), for each E."""
        return np.asarray(np.vecdot(flatten(blocks.sum(axis=3)[:, None]), self._flat))

    @cached_property
    def traces(self) -> tuple[Floats, Floats]:
        """tr(T E) and tr(T E T F)."""
        return self._trace(self._t), self._trace_pairs(self._t)


class JointVariance(Variance):
    """With more grouping factors. Their random effects are eliminated together, as one system.

    They are measured in their own standard deviations, which a floor keeps above zero. Let V_1 be
    the first factor's V alone, Y = Z_1' inv(V_1) Z_2 and N = inv(I + Z_2' inv(V_1) Z_2). Then

        T = [T_1 - Y N Y',  Y N;  N Y',  I - N].
    """

    def __init__(self, products: Products, roots: Floats) -> None:
        super().__init__(products, roots)
        axes, sizes = products.entries.axes(roots)
        sizes = np.sqrt(sizes**2 + _FLOOR / products.records)[:, None]
        self._roots = products.entries.split(axes * sizes)[1:]
        self._inverses = products.entries.split((axes / sizes).mT)[1:]
        self._ends = np.cumsum([0, *(g.total for g in products.groupings[1:])])
        weights = np.einsum("mabg,macg->mbcg", self.whiten, self.whiten)
        coupling = products.coupling
        inner = self._both_sides(coupling.within + coupling.summed(weights), self._roots)
        _diagonal(inner)[:] += 1
        self._uppers = []
        for member, matrix in enumerate(inner):
            upper, failed = lapack.dpotrf(matrix.T, overwrite_a=True)
            self._uppers.append(np.eye(len(upper)) if failed else upper)
            self.log_det[member] += np.nan if failed else 2 * np.log(upper.diagonal()).sum()

    def _split(self, x: Floats) -> Parts:
        """Rows of the joint system as `Parts`, one for each of the other factors."""
        spans = zip(self._ends, self._ends[1:], self._roots)
        return [x[..., a:b].reshape(*x.shape[:2], root.shape[1], -1) for a, b, root in spans]

    def _times(self, parts: Parts, blocks: Sequence[Floats]) -> Floats:
        """Rows of the joint system, times each factor's block once for each of its levels."""
        found = [flatten(np.einsum("mpag,mab->mpbg", *pair)) for pair in zip(parts, blocks)]
        return np.concatenate(found, axis=2) if found[1:] else found[0]

    def _both_sides(self, matrices: Floats, blocks: Sequence[Floats]) -> Floats:
        """B' M B for each of the `matrices` M, where B repeats each factor's block by level."""
        half = np.ascontiguousarray(self._times(self._split(matrices), blocks).mT)
        return self._times(self._split(half), blocks)

    def cross_z2(self, whitened: Floats, within: Floats | float = 0.0) -> Floats:
        """x' inv(V_1) Z_2, from each column's inv(L) C and its remainder's products."""
        gathered = self.products.coupling.gathered(apply(self.whiten.swapaxes(1, 2), whitened))
        return self._times(self._split(gathered + within), self._roots)

    def explained(self, cross_z2: Floats) -> Floats:
        """What the other factors explain of some columns: cross_z2 N cross_z2'.

        It is by triangular solves. With N itself, the difference that it enters would lose digits.
        """
        uppers = self._uppers * (len(cross_z2) // len(self._uppers))
        half = np.array([lapack.dtrtrs(u, x.T, trans=1)[0].T for u, x in zip(uppers, cross_z2)])
        return np.asarray(half @ half.mT)

    @cached_property
    def _n(self) -> Floats:
        triangles = np.array([lapack.dpotri(upper)[0].T for upper in self._uppers])
        whole = np.add(triangles, triangles.mT, order="C")
        _diagonal(whole)[:] /= 2
        return np.asarray(whole)

    @cached_property
    def _i_minus_n(self) -> Floats:
        """I - N. Near a variance of zero it is tiny, and must be formed before it is multiplied."""
        left = -self._n
        _diagonal(left)[:] += 1
        return left

    def predicted(self, cross_z2: Floats) -> tuple[Floats, Parts]:
        """For some columns x, inv(L) C of the others' predictions, and Z_2' inv(V) x."""
        solved = self._split(cross_z2 @ self._n)
        effects = self._times(solved, [root.mT for root in self._roots])
        scores = self._split(self._times(solved, self._inverses))
        return apply(self.whiten, self.products.coupling.times(effects)), scores

    def factor_t(self, parts: Parts) -> tuple[Floats, Floats]:
        first = apply(self.f, parts[0])
        rest = self._times(parts[1:], [inverse.mT for inverse in self._inverses])
        cross_z2 = self.cross_z2(first)
        both = cross_z2 @ self._n + rest @ self._i_minus_n
        left = np.concatenate([flatten(first), rest - both, both], axis=2)
        return left, np.concatenate([flatten(first), cross_z2, rest], axis=2)

    def sandwich(self, parts: Parts) -> Floats:
        shape = len(parts[0]), self.products.entries.count, -1
        left, right = (rows.reshape(shape) for rows in self.factor_t(self.times_e(parts)))
        return np.asarray(left @ right.mT)

    @cached_property
    def traces(self) -> tuple[Floats, Floats]:
        n = self._n
        coupling = self.products.coupling
        # For each level Y = h C, and `taken` is Y N Y'.
        h = np.einsum("mabg,macg->mbcg", self.f, self.whiten)
        taken = coupling.by_level(self._both_sides(n, [root.mT for root in self._roots]))
        taken = apply(h, apply(h, taken).swapaxes(1, 2))
        trace_te = self._trace(self._t - taken)
        trace_tetf = self._trace_pairs(self._t - 2 * taken)
        # The rest of tr(T E T F) is in traces of products: of Y'EY N for the first factor's
        # entries, and of (I - N) E and N E for the others'.
        through = []
        own = []
        turned = []
        for entry, changes in enumerate(zip(*self._changes)):
            if changes[0].any():
                blocks = np.einsum("mabg,macg->mbcg", h, np.einsum("ab,mbcg->macg", changes[0], h))
                through.append(self._both_sides(coupling.summed(blocks), self._roots) @ n)
                continue
            blocks = [i @ e @ i.mT for i, e in zip(self._inverses, changes[1:])]
            own.append(self._times(self._split(self._i_minus_n), blocks))
            turned.append(self._times(self._split(n), blocks))
            trace_te[:, entry] = _diagonal(own[-1]).sum(axis=1)
        first = len(through)
        trace_tetf[:, :first, :first] += _product_traces(through, through)
        trace_tetf[:, first:, first:] = _product_traces(own, own)
        trace_tetf[:, first:, :first] = _product_traces(turned, through, transpose=False)
        trace_tetf[:, :first, first:] = trace_tetf[:, first:, :first].mT
        return trace_te, (trace_tetf + trace_tetf.mT) / 2


def _diagonal(matrices: Floats) -> Floats:
    return np.einsum("mii->mi", matrices)  # type: ignore[no-any-return]


def _product_traces(firsts: Parts, seconds: Parts, transpose: bool = True) -> Floats:
    """tr(A B) for each pair, or else tr(A' B)."""
    left = [a.reshape(len(a), -1) for a in firsts]
    right = ((b.mT if transpose else b).reshape(len(b), -1) for b in seconds)
    return np.array([[np.vecdot(a, b) for a in left] for b in right]).T
