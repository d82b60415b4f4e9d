"""Gram-Schmidt orthogonalisation, over all records or within every group of them at once."""

import numpy as np

from covstep.adapter import Floats, Ints


class GramSchmidt:
    """An orthonormal basis that is built one column at a time. Every column is by record.

    Each column is orthogonalised twice, since one pass leaves rounding error of the size of what
    it removed. In a group where the earlier columns span a new one, that one becomes zero.
    """

    def __init__(self, tolerance: float, groups: Ints | None = None) -> None:
        """A column is spanned if no more than `tolerance` of its sum of squares is left.

        `groups` numbers each record's group from 0. Without it, all records are one group.
        """
        self._tolerance = tolerance
        self._groups = groups
        self.columns: list[Floats] = []

    def products(self, a: Floats, b: Floats) -> Floats:
        """The inner product of two columns in each group."""
        if self._groups is None:
            return np.array([a @ b])
        return np.asarray(np.bincount(self._groups, a * b), dtype=float)

    def _by_record(self, by_group: Floats) -> Floats:
        return by_group if self._groups is None else by_group[self._groups]

    def residuals(self, column: Floats) -> Floats:
        """What the basis leaves of a column."""
        for unit in self.columns:
            column = column - unit * self._by_record(self.products(unit, column))
        return column

    def orthonormalised(self, column: Floats, scale: float | None = None) -> tuple[Floats, Floats]:
        """What would be added for `column`, and its coordinates by (basis column, group).

        The last coordinate is on the new column itself, and is 0 where that is spanned. `scale` is
        the sum of squares that the tolerance is a share of, if not the column's in each group.
        """
        before = self.products(column, column)
        coordinates = np.zeros((len(self.columns) + 1, len(before)))
        for _ in range(2):
            for index, unit in enumerate(self.columns):
                overlap = self.products(unit, column)
                column = column - unit * self._by_record(overlap)
                coordinates[index] += overlap
        after = self.products(column, column)
        is_new = after > self._tolerance * (before if scale is None else scale)
        coordinates[-1] = np.where(is_new, np.sqrt(after), 0.0)
        return column / self._by_record(np.where(is_new, coordinates[-1], np.inf)), coordinates

    def add(self, column: Floats, scale: float | None = None) -> Floats:
        """Extends the basis, and gives the column's coordinates as `orthonormalised` does."""
        unit, coordinates = self.orthonormalised(column, scale)
        self.columns.append(unit)
        return coordinates
