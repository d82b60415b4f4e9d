"""Cross-products, formed once for all candidate columns. After this, no fit reads a record.

Within each level g of the largest grouping factor, Z_g = Q_g R_g. Any column then splits into
C_g = Q_g' w_g, which the random effects can explain, and a remainder that they cannot. Both enter
the likelihood as sums of squares, so nothing cancels however large the variances are.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from covstep.adapter import Floats
from covstep_mixedlm.numerics.entries import Entries
from covstep_mixedlm.spec import Grouping

_CHUNK = 50_000
_SPARSE_COST, _MOST_PAIRS = 25, 30_000_000
"""A sparse multiplication against a dense one, and how many may be stored."""


def indicator(grouping: Grouping, columns: Floats) -> sparse.csr_array:
    """Records by (column, level)."""
    records, size = columns.shape
    indices = np.arange(size) * grouping.levels + grouping.codes[:, None]
    return sparse.csr_array(
        (columns.ravel(), indices.ravel(), np.arange(0, records * size + 1, size)),
        shape=(records, grouping.levels * size),
    )


def _qr_by_level(grouping: Grouping) -> tuple[Floats, Floats]:
    """Gram-Schmidt in all levels at once. A level with too few records gets zero columns."""
    codes, levels, size = grouping.codes, grouping.levels, grouping.size
    q, r = grouping.z.copy(), np.zeros((size, size, levels))
    for b in range(size):
        before = np.bincount(codes, q[:, b] ** 2, levels)
        for a in [*range(b)] * 2:
            overlap = np.bincount(codes, q[:, a] * q[:, b], levels)
            q[:, b] -= q[:, a] * overlap[codes]
            r[a, b] += overlap
        after = np.bincount(codes, q[:, b] ** 2, levels)
        r[b, b] = np.where(after > 1e-22 * before, np.sqrt(after), 0.0)
        q[:, b] /= np.where(r[b, b] > 0, r[b, b], np.inf)[codes]
    return q, r


class Products:
    """R_g, C_g and the sums of squares of the remainders. A last, blank column is for padding."""

    def __init__(self, w: Floats, groupings: Sequence[Grouping]) -> None:
        (first, *others), (self.records, self.blank) = groupings, w.shape
        self.groupings, self.entries = groupings, Entries(groupings)
        basis, self.r = _qr_by_level(first)
        q = indicator(first, basis)
        z = sparse.hstack([indicator(g, g.z) for g in others], format="csr") if others else None
        self.outside = 0 if z is None else z.shape[1]
        """How many random effects the other factors have."""

        c = np.zeros((self.blank + 1, first.size, first.levels))
        for column, values in zip(c, w.T):
            column[:] = [np.bincount(first.codes, own * values, first.levels) for own in basis.T]
        self.c, flat = c, c[:-1].reshape(self.blank, -1)
        self.within, self.w_z = np.zeros((len(c), len(c))), np.zeros((len(c), self.outside))
        for start in range(0, self.records, _CHUNK):
            rows = slice(start, start + _CHUNK)
            remainder = w[rows] - (q[rows] if self.records > _CHUNK else q) @ flat.T
            self.within[:-1, :-1] += remainder.T @ remainder
            if z is not None:
                self.w_z[:-1] += (z[rows].T @ remainder).T
        self.gram = (self.within[:-1, :-1] + flat @ flat.T) / self.records
        if z is not None:
            # The other factors' columns, split in the same way.
            self.coupling = Coupling(sparse.csr_array(q.T @ z), first.size)
            identity = np.eye(first.size)[None, :, :, None] * np.ones(first.levels)
            self.z_z = (z.T @ z).toarray() - self.coupling.summed(identity)[0]


class Coupling:
    """C_g for the random effects of the other factors. Most levels meet only a few of them."""

    def __init__(self, c: sparse.csr_array, size: int) -> None:
        rows, self._outside = c.shape
        self._shape, self._c, self._turned = (size, rows // size), c, c.T
        count = (np.diff(c.indptr).reshape(self._shape).sum(axis=0).astype(float) ** 2).sum()
        cells = rows * self._outside
        self._pairs: Any = None
        if count * _SPARSE_COST + 1e5 < cells * self._outside and count < max(_MOST_PAIRS, cells):
            parts = [c[a * self._shape[1] : (a + 1) * self._shape[1]] for a in range(size)]
            self._pairs = sparse.vstack([_row_pairs(a, b) for a in parts for b in parts], "csr")
        else:
            self._dense = c.toarray().reshape(*self._shape, -1)

    def times(self, x: Floats) -> Floats:
        """C_g x, by (..., random effect, level)."""
        found = np.ascontiguousarray((self._c @ x.reshape(-1, self._outside).T).T)
        return found.reshape(*x.shape[:-1], *self._shape)

    def gathered(self, x: Floats) -> Floats:
        """The sum of C_g' x_g."""
        found = np.ascontiguousarray((self._turned @ x.reshape(-1, self._c.shape[0]).T).T)
        return found.reshape(*x.shape[:-2], -1)

    def summed(self, blocks: Floats) -> Floats:
        """The sum of C_g' M_g C_g."""
        if self._pairs is not None:
            found = np.array([own.ravel() @ self._pairs for own in blocks])
            return found.reshape(len(blocks), self._outside, -1)
        flat = self._dense.reshape(-1, self._outside)
        weighted = np.einsum("mabg,bgx->magx", blocks, self._dense)
        return np.asarray(flat.T @ weighted.reshape(len(blocks), *flat.shape))

    def by_level(self, matrices: Floats) -> Floats:
        """C_g K C_g'."""
        if self._pairs is not None:
            found = np.array([self._pairs @ own.ravel() for own in matrices])
            return found.reshape(len(matrices), self._shape[0], *self._shape)
        return np.asarray(np.vecdot((self._dense @ matrices[:, None])[:, :, None], self._dense))


def _row_pairs(first: Any, second: Any) -> sparse.csr_array:
    """Each row is the flattened outer product of the two matrices' rows."""
    counts, others, width = np.diff(first.indptr), np.diff(second.indptr), first.shape[1]
    each = others.repeat(counts)
    partners = np.arange(each.sum())
    partners += (second.indptr[:-1].repeat(counts) + each - each.cumsum()).repeat(each)
    values = first.data.repeat(each) * second.data[partners]
    columns = (first.indices * width).repeat(each) + second.indices[partners]
    starts = np.append(0, (counts * others).cumsum()).astype(columns.dtype)
    return sparse.csr_array((values, columns, starts), shape=(len(counts), width**2))
