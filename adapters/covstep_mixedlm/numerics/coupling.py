"""How the levels of the largest grouping factor meet the random effects of the others.

The notation is that of `products`: at level g the largest factor's columns are Z_g = Q_g R_g, and
C_g = Q_g' w_g is the part of any columns w that they explain. Here w is the other factors' Z.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from covstep.adapter import Floats
from covstep_mixedlm.spec import Grouping
from covstep_shared.by_group import by_group

_SPARSE_COST = 25
"""How many dense multiplications one sparse one costs."""
_MOST_PAIRS = 30_000_000
"""How many products of two entries may be stored."""


class Coupling:
    """C_g for the random effects of the other factors. Most levels meet only a few of them."""

    def __init__(self, first: Grouping, basis: Floats, others: Sequence[Grouping]) -> None:
        """`basis` is Q_g of the `first` factor, by (record, effect)."""
        self.z = sparse.hstack([by_group(g.codes, g.levels, g.z) for g in others], format="csr")
        c = sparse.csr_array(by_group(first.codes, first.levels, basis).T @ self.z)
        size = first.size
        rows, self._outside = c.shape
        self._shape = (size, rows // size)
        self._c = c
        self._c_transposed = c.T
        count = (np.diff(c.indptr).reshape(self._shape).sum(axis=0).astype(float) ** 2).sum()
        cells = rows * self._outside
        self._pairs: Any = None
        """If C is sparse enough, the outer products of each level's rows, by (effect, effect,
        level).
        """
        if count * _SPARSE_COST + 1e5 < cells * self._outside and count < max(_MOST_PAIRS, cells):
            parts = [c[a * self._shape[1] : (a + 1) * self._shape[1]] for a in range(size)]
            self._pairs = sparse.vstack([_row_pairs(a, b) for a in parts for b in parts], "csr")
        else:
            self._dense = c.toarray().reshape(*self._shape, -1)
        identity = np.eye(size)[None, :, :, None] * np.ones(first.levels)
        self.within = (self.z.T @ self.z).toarray() - self.summed(identity)[0]
        """The sums of squares of their remainders."""

    def times(self, x: Floats) -> Floats:
        """C_g x, by (..., random effect, level)."""
        product = np.ascontiguousarray((self._c @ x.reshape(-1, self._outside).T).T)
        return product.reshape(*x.shape[:-1], *self._shape)

    def gathered(self, x: Floats) -> Floats:
        """The sum over levels of C_g' x_g, for x by (..., effect, level)."""
        product = np.ascontiguousarray((self._c_transposed @ x.reshape(-1, self._c.shape[0]).T).T)
        return product.reshape(*x.shape[:-2], -1)

    def summed(self, blocks: Floats) -> Floats:
        """The sum over levels of C_g' M_g C_g, for `blocks` M by (model, effect, effect, level)."""
        if self._pairs is not None:
            product = np.array([own.ravel() @ self._pairs for own in blocks])
            return product.reshape(len(blocks), self._outside, -1)
        flat = self._dense.reshape(-1, self._outside)
        weighted = np.einsum("mabg,bgx->magx", blocks, self._dense)
        return np.asarray(flat.T @ weighted.reshape(len(blocks), *flat.shape))

    def by_level(self, matrices: Floats) -> Floats:
        """C_g K C_g' by (model, effect, effect, level), for each of the `matrices` K."""
        if self._pairs is not None:
            product = np.array([self._pairs @ own.ravel() for own in matrices])
            return product.reshape(len(matrices), self._shape[0], *self._shape)
        return np.asarray(np.vecdot((self._dense @ matrices[:, None])[:, :, None], self._dense))


def _row_pairs(first: Any, second: Any) -> sparse.csr_array:
    """Each row is the flattened outer product of the two matrices' rows."""
    counts = np.diff(first.indptr)
    others = np.diff(second.indptr)
    width = first.shape[1]
    each = others.repeat(counts)
    partners = np.arange(each.sum())
    partners += (second.indptr[:-1].repeat(counts) + each - each.cumsum()).repeat(each)
    values = first.data.repeat(each) * second.data[partners]
    columns = (first.indices * width).repeat(each) + second.indices[partners]
    starts = np.append(0, (counts * others).cumsum()).astype(columns.dtype)
    return sparse.csr_array((values, columns, starts), shape=(len(counts), width**2))
