"""Cross-products, formed once for all candidate columns. After this, no fit reads a record.

Within each level g of the largest grouping factor, Z_g = Q_g R_g. Any column then splits into
C_g = Q_g' w_g, which the random effects can explain, and a remainder that they cannot. Both enter
the likelihood as sums of squares, so nothing cancels however large the variances are.
"""

from collections.abc import Sequence

import numpy as np

from covstep.adapter import Floats
from covstep_mixedlm.numerics.entries import Entries
from covstep_mixedlm.spec import Grouping

_CELLS = 2**18


def _qr_by_level(grouping: Grouping) -> tuple[Floats, Floats]:
    """Gram-Schmidt in all levels at once. A level with too few records gets zero columns."""
    codes = grouping.codes
    levels = grouping.levels
    size = grouping.size
    q = grouping.z.copy("F")
    r = np.zeros((size, size, levels))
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
        (first, *others) = groupings
        (self.records, self.blank) = w.shape
        self.groupings = groupings
        self.entries = Entries(groupings)
        self.outside = sum(grouping.total for grouping in others)
        """How many random effects the other factors have."""
        basis, self.r = _qr_by_level(first)
        if others:
            # Imported here: it takes longer than a small search.
            from covstep_mixedlm.numerics.coupling import Coupling

            self.coupling = Coupling(first, basis, others)

        width = self.blank + 1
        self.c = np.zeros((width, first.size, first.levels))
        self.within, self.w_z = np.zeros((width, width)), np.zeros((width, self.outside))
        for column, values in zip(self.c, w.T):
            column[:] = [np.bincount(first.codes, own * values, first.levels) for own in basis.T]
        for start in range(0, self.records, step := max(_CELLS // width, 500)):
            rows = slice(start, start + step)
            remainder = w[rows].T.copy()
            for a, own in enumerate(basis[rows].T):
                remainder -= self.c[:-1, a, first.codes[rows]] * own
            self.within[:-1, :-1] += remainder @ remainder.T
            if others:
                self.w_z[:-1] += remainder @ self.coupling.z[rows]
        flat = self.c[:-1].reshape(self.blank, -1)
        self.gram = (self.within[:-1, :-1] + flat @ flat.T) / self.records
