"""The eigenvalues and eigenvectors of many rate matrices at once.

Drug flows one way between groups of compartments, as from the gut to the central and peripheral
ones. In that order a rate matrix is block triangular, so its eigenvalues are those of its blocks,
and the eigenvectors follow by substitution. Blocks of one or two compartments have closed forms,
which take a tenth of LAPACK's time. Matrices are by (row, column, set, item).
"""

from collections.abc import Sequence
from functools import cache
from graphlib import TopologicalSorter
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from covstep.adapter import Floats


class Eigen(NamedTuple):
    """A = vectors diag(values) inverse. They may be complex, and are NaN where there are none."""

    values: Any
    """By (eigenvalue, set, item)."""
    vectors: Any
    inverse: Any

    def condition(self) -> Floats:
        """By (set, item), by about how much the eigenvectors magnify rounding error."""
        sizes = np.abs(self.vectors).max(axis=0) * np.abs(self.inverse).max(axis=1)
        return np.asarray(sizes.max(axis=0))

    def transposed(self) -> "Eigen":
        """That of A'."""
        return Eigen(self.values, self.inverse.swapaxes(0, 1), self.vectors.swapaxes(0, 1))


def decompose(matrices: Floats) -> Eigen:
    """The eigenvalues come in the order of the blocks."""
    flows = matrices.any(axis=(2, 3))
    order, ends = _blocks(flows.tobytes(), len(matrices))
    ordered = matrices[np.ix_(order, order)]
    blocks = [slice(*pair) for pair in pairwise(ends)]
    with np.errstate(all="ignore"):
        parts = [_of_block(ordered[block, block]) for block in blocks]
        vectors = _right_eigenvectors(ordered, blocks, parts)
        # The rows of the inverse are the eigenvectors of A', in which drug flows the other way.
        reversed_parts = [part.transposed() for part in reversed(parts)]
        left = _right_eigenvectors(ordered.swapaxes(0, 1), blocks[::-1], reversed_parts)
    values = np.concatenate([part.values for part in parts])
    original = np.argsort(order)
    return Eigen(values, vectors[original], left[original].swapaxes(0, 1))


@cache
def _blocks(flows: bytes, size: int) -> tuple[list[int], list[int]]:
    """An order of the compartments with no flow to an earlier block, and where each block ends."""
    feeds = np.frombuffer(flows, dtype=bool).reshape(size, size) | np.eye(size, dtype=bool)
    reached_from = np.linalg.matrix_power(feeds, size)
    block_of = [tuple(np.flatnonzero(row).tolist()) for row in reached_from & reached_from.T]
    upstream = {
        block: [block_of[j] for j in np.flatnonzero(reached_from[block[0]]) if j not in block]
        for block in block_of
    }
    blocks = list(TopologicalSorter(upstream).static_order())
    return [i for block in blocks for i in block], np.cumsum([0, *map(len, blocks)]).tolist()


def _of_block(block: Floats) -> Eigen:
    if len(block) == 1:
        ones = np.ones(block.shape)
        return Eigen(block[0], ones, ones)
    if len(block) == 2 and (block[0, 1] * block[1, 0] >= 0).all():
        return _of_two(block)
    values, vectors = np.linalg.eig(block.transpose(2, 3, 0, 1))
    is_singular = np.linalg.det(vectors) == 0
    vectors[is_singular] = np.eye(len(block))
    inverse = np.linalg.inv(vectors)
    inverse[is_singular] = np.nan
    parts = values.transpose(2, 0, 1), vectors.transpose(2, 3, 0, 1), inverse.transpose(2, 3, 0, 1)
    is_real = not values.imag.any()
    return Eigen(*(np.ascontiguousarray(part.real if is_real else part) for part in parts))


def _of_two(block: Floats) -> Eigen:
    """For [[a, b], [c, d]] with b c >= 0. With g as below, nothing cancels in the eigenvectors."""
    (a, b), (c, d) = block
    half = (a - d) / 2
    g = half + np.copysign(np.sqrt(half**2 + b * c), half)
    upper = _quotient(b, g)
    lower = _quotient(c, g)
    one = np.ones(g.shape)
    return Eigen(
        values=np.array([a + upper * c, d - upper * c]),
        vectors=np.array([[one, -upper], [lower, one]]),
        inverse=np.array([[one, upper], [-lower, one]]) / (1 + upper * lower),
    )


def _right_eigenvectors(matrices: Floats, blocks: Sequence[slice], parts: Sequence[Eigen]) -> Any:
    """Those of a matrix in which no block feeds an earlier one, from each block's own `parts`."""
    vectors = np.zeros(matrices.shape, np.result_type(*(part.vectors for part in parts)))
    for index, (own, part) in enumerate(zip(blocks, parts)):
        vectors[own, own] = part.vectors
        for later in range(index + 1, len(blocks)):
            rows = blocks[later]
            target = parts[later]
            # With v for the eigenvector, (lambda - A[rows, rows]) v[rows] is what flows into rows.
            inflow = sum(_product(matrices[rows, k], vectors[k, own]) for k in blocks[index:later])
            gaps = part.values[None] - target.values[:, None]
            along = _quotient(_product(target.inverse, inflow), gaps)
            vectors[rows, own] = _product(target.vectors, along)
    return vectors


def _product(a: Any, b: Any) -> Any:
    return np.einsum("ik...,kj...->ij...", a, b)


def _quotient(numerator: Any, denominator: Any) -> Any:
    """0 where nothing flows, even between compartments that have the same rate."""
    return np.where(numerator == 0, 0, numerator / denominator)
