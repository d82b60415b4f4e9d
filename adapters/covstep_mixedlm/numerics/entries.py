"""Psi, the random effects' covariance over sigma^2, as one block-diagonal matrix."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from covstep.adapter import Floats
from covstep_mixedlm.spec import Grouping


class Entries:
    """Where the free entries of Psi stand. Psi itself is held as any root: root @ root'."""

    def __init__(self, groupings: Sequence[Grouping]) -> None:
        ends = np.cumsum([0, *(grouping.size for grouping in groupings)]).tolist()
        self.size = ends[-1]
        """Psi has this many rows."""
        self.factors = [slice(start, stop) for start, stop in pairwise(ends)]
        """Each grouping factor's rows."""
        self.blocks = [
            slice(start + block.start, start + block.stop)
            for start, grouping in zip(ends, groupings)
            for block in grouping.blocks
        ]
        """The rows of each set of random effects that may correlate."""
        pairs = [
            (i, j)
            for b in self.blocks
            for i in range(b.start, b.stop)
            for j in range(b.start, i + 1)
        ]
        self.i, self.j = np.array(pairs).T
        """Each free entry's row and column, in the lower triangle."""
        self.count = len(pairs)
        self.local = [
            (factor, i - place.start, j - place.start)
            for i, j in pairs
            for factor, place in enumerate(self.factors)
            if place.start <= i < place.stop
        ]
        """Each entry's grouping factor, and its row and column there."""
        lower = np.zeros((self.count, self.size, self.size))
        lower[range(self.count), self.i, self.j] = 1
        self.lower = lower.reshape(self.count, -1)
        """By (entry, flattened Psi): 1 where the entry stands."""
        self.whole = np.maximum(lower, lower.mT)
        """How each free entry changes Psi, by (entry, row, column)."""
        self.changes = [self.whole[:, place, place].copy() for place in self.factors]
        """The same for each grouping factor's own rows."""
        self.resolution = np.repeat(
            [np.bincount(g.codes).max() ** -0.5 for g in groupings], np.diff(ends)
        )
        """By row, the least relative standard deviation that any level would notice."""
        # These two keep a singular Psi invertible: one scales its diagonal, and one is added.
        self._inflation = 1 + 1e-12 * np.eye(self.size)
        self._least_psi = np.diag(self.resolution**2)

    def distances(self, roots: Floats, others: Floats) -> Floats:
        """For stacks of roots, how far each Psi is from the other's, relative to that one."""
        theirs = others @ others.mT
        change = np.linalg.solve(
            theirs * self._inflation + self._least_psi, roots @ roots.mT - theirs
        )
        return np.asarray(np.abs((change * change.mT).reshape(len(change), -1).sum(axis=1)) ** 0.5)

    def split(self, root: Floats) -> list[Floats]:
        """Each grouping factor's block of a root, or of a stack of roots."""
        return [root[..., place, place] for place in self.factors]

    def join(self, roots: Sequence[Sequence[Sequence[float]]]) -> Floats:
        """One root from each grouping factor's block."""
        whole = np.zeros((self.size, self.size))
        for place, root in zip(self.factors, roots):
            whole[place, place] = root
        return whole

    def axes(self, roots: Floats) -> tuple[Floats, Floats]:
        """Each Psi's eigenvectors and the roots of its eigenvalues, largest first in each block."""
        axes = np.zeros(roots.shape)
        sizes = np.empty(roots.shape[:2])
        for block in self.blocks:
            part = roots[:, block, block]
            if part.shape[1] == 1:
                axes[:, block, block] = 1
                sizes[:, block] = np.abs(part[:, 0])
            else:
                axes[:, block, block], sizes[:, block], _ = np.linalg.svd(part)
        return axes, sizes

    def scattered(self, seed: int) -> Floats:
        """A random root to start from."""
        rng = np.random.default_rng(seed)
        lower = np.zeros((self.size, self.size))
        lower[self.i, self.j] = rng.standard_normal(self.count)
        return np.asarray(np.exp(rng.standard_normal(self.size))[:, None] * lower)
