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
from covstep_shared.gram_schmidt import GramSchmidt

_CELLS = 2**18


def _qr_by_level(grouping: Grouping) -> tuple[Floats, Floats]:
    """Q by (record, effect), and R by (effect, effect, level).

    A level with too few records gets zero columns.
    """
    basis = GramSchmidt(1e-22, grouping.codes)
    r = np.zeros((grouping.size, grouping.size, grouping.levels))
    for index, column in enumerate(grouping.z.T):
        r[: index + 1, index] = basis.add(column)
    return np.array(basis.columns).T, r


class Products:
    """The cross-products of the columns of `w`, which are all candidates and then the response.

    A last, blank column is added, to pad models that have fewer columns than others.
    """

    def __init__(self, w: Floats, groupings: Sequence[Grouping]) -> None:
        first, *others = groupings
        self.records = len(w)
        self.blank = w.shape[1]
        """The blank column's number."""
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
        """C_g, by (column, effect, level)."""
        self.within = np.zeros((width, width))
        """The cross-products of the remainders."""
        self.w_z = np.zeros((width, self.outside))
        """Those of the remainders with the other factors' random effects."""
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
        """w'w over the number of records."""
