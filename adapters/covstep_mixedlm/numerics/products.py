"""Cross-products, formed once for all candidate columns. After this, no fit reads a record.

Within each level g of the largest grouping factor, Z_g = Q_g R_g. Any column then splits into
C_g = Q_g' w_g, which the random effects can explain, and a remainder that they cannot. Both enter
the likelihood as sums of squares, so nothing cancels however large the variances are.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from covstep.adapter import Floats
from covstep_mixedlm.spec import Grouping, Spec

_CHUNK = 50_000
_SMALL = 20_000_000
"""Up to so many multiplications, dense products cost less than setting up sparse ones."""


def indicator(grouping: Grouping, columns: Floats, by_level: bool) -> sparse.csr_array:
    """Records by (level, column) if `by_level`, else by (column, level)."""
    records, size = columns.shape
    codes, place = grouping.codes[:, None], np.arange(size)
    indices = codes * size + place if by_level else place * grouping.levels + codes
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
    """R_g, C_g and the sums of squares of the remainders."""

    def __init__(self, spec: Spec) -> None:
        w, (first, *others) = spec.w, spec.groupings
        self.groupings, width = spec.groupings, w.shape[1]
        self.records = len(w)
        basis, self.r = _qr_by_level(first)
        q = indicator(first, basis, by_level=False)
        z = (
            sparse.hstack([indicator(g, g.z, True) for g in others], format="csr")
            if others
            else None
        )
        chunks = [slice(start, start + _CHUNK) for start in range(0, self.records, _CHUNK)]

        c = np.zeros((q.shape[1], width))
        for column in range(width):
            c[:, column] = w[:, column] @ q
        self.c = np.ascontiguousarray(c.T).reshape(width, first.size, first.levels)
        self.within = np.zeros((width, width))
        self.z_within_w = np.zeros((0 if z is None else z.shape[1], width))
        for rows in chunks:
            remainder = w[rows] - q[rows] @ c
            self.within += remainder.T @ remainder
            if z is not None:
                self.z_within_w += z[rows].T @ remainder
        self.gram = (self.within + c.T @ c) / self.records
        if z is not None:
            # The other factors' columns, split in the same way.
            z_c = sparse.csr_array(q.T @ z)
            self.z_within = (z.T @ z - z_c.T @ z_c).toarray()
            self._small = z_c.shape[0] * z_c.shape[1] ** 2 <= _SMALL
            self.z_c: Any = z_c.toarray() if self._small else z_c

    def spread(self, roots: Sequence[Floats]) -> Any:
        """The block-diagonal matrix that has each other factor's root once for each level."""
        pairs = zip((grouping.levels for grouping in self.groupings[1:]), roots)
        if not self._small:
            return sparse.block_diag([sparse.kron(sparse.eye_array(n), r) for n, r in pairs], "csr")
        blocks = [np.kron(np.eye(levels), root) for levels, root in pairs]
        return block_diag(*blocks) if blocks[1:] else blocks[0]
