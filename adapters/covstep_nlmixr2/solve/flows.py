"""The three functions of a rate matrix A that linear compartments need, for many A at once.

    decay(t)        exp(A t)                         what is left of amounts after t
    infuse(t)       the integral of decay, 0 to t    what a constant input builds up
    repeat(t, n)    decay(0) + ... + decay((n-1) t)  what n inputs, t apart, add up to

A flow holds one matrix for each set and item, where an item is a stretch, a stop or a delivery of
the schedule. Amounts are by (compartment, set, item). Times are by (set, item), or by item.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.model.regimen import Mask
from covstep_nlmixr2.solve.eigen import decompose

_WORST_CONDITION = 1e5
"""Of the eigenvectors. It leaves 11 digits, of which second differences take 4."""
_ROUNDING = 1e-13
_TAYLOR = 1 / np.cumprod([1.0, *range(1, 12)]).reshape(3, 4)
"""The series' coefficients 1 / k!, in groups of four."""
_TAYLOR_NORM = 0.3


class Flow(Protocol):
    """The three functions, which work on coordinates y that suit the implementation."""

    def take(self, items: Ints) -> "Flow":
        """The flow with the matrices of these items."""

    def from_amounts(self, amounts: Floats) -> Any: ...

    def to_amounts(self, y: Any) -> Floats: ...

    def decay(self, time: Floats, y: Any) -> Any: ...

    def infuse(self, time: Floats, y: Any) -> Any: ...

    def repeat(self, time: Floats, count: Floats, y: Any) -> Any: ...


def eigen_flow(matrices: Floats) -> tuple["EigenFlow", Mask]:
    """The flow of `matrices`, and by (set, item) where it is too ill-conditioned to be used.

    That is where two eigenvalues nearly meet. `matrices` is by (row, column, set, item).
    """
    eigen = decompose(matrices)
    is_unusable = ~(eigen.condition() < _WORST_CONDITION)
    for part in eigen:
        part[..., is_unusable] = 0
    return EigenFlow(*eigen), is_unusable


def _multiply(matrices: Any, y: Any) -> Any:
    """Each set's and item's matrix times its vector."""
    return np.einsum("ijsk,jsk->isk", matrices, y)


@dataclass(frozen=True)
class EigenFlow:
    """Along A's eigenvectors each function is a scalar one. Eigenvalues may be complex."""

    eigenvalues: Any
    """The eigenvalues, by (eigenvalue, set, item)."""
    vectors: Any
    """The eigenvectors, by (row, column, set, item), like their `inverse`."""
    inverse: Any

    def take(self, items: Ints) -> "EigenFlow":
        parts = self.eigenvalues, self.vectors, self.inverse
        return EigenFlow(*(np.take(part, items, axis=-1) for part in parts))

    def from_amounts(self, amounts: Floats) -> Any:
        return _multiply(self.inverse, amounts)

    def to_amounts(self, y: Any) -> Floats:
        # An empty compartment must hold exactly 0, for `if (F > 0)` and proportional errors.
        amounts = _multiply(self.vectors, y).real
        noise = _ROUNDING * _multiply(np.abs(self.vectors), np.abs(y))
        return np.where(np.abs(amounts) < noise, 0.0, amounts)

    def decay(self, time: Floats, y: Any) -> Any:
        return np.exp(self.eigenvalues * time) * y

    def infuse(self, time: Floats, y: Any) -> Any:
        return _ratio(np.expm1(self.eigenvalues * time), self.eigenvalues, time) * y

    def repeat(self, time: Floats, count: Floats, y: Any) -> Any:
        exponent = self.eigenvalues * time
        return _ratio(np.expm1(exponent * count), np.expm1(exponent), count) * y


def _ratio(numerator: Any, denominator: Any, limit: Floats) -> Any:
    """The quotient, with `limit` where it is 0 / 0."""
    return np.where(denominator == 0, limit, numerator / np.where(denominator == 0, 1, denominator))


@dataclass(frozen=True)
class ExponentialFlow:
    """For any A, as with the repeated eigenvalues of transit compartments."""

    matrices: Floats
    """By (set, item, row, column)."""

    def take(self, items: Ints) -> "ExponentialFlow":
        return ExponentialFlow(self.matrices[:, items])

    def from_amounts(self, amounts: Floats) -> Floats:
        """As column vectors, by (set, item, compartment, 1)."""
        return amounts.transpose(1, 2, 0)[..., None]

    def to_amounts(self, y: Floats) -> Floats:
        return y[..., 0].transpose(2, 0, 1)

    def decay(self, time: Floats, y: Floats) -> Floats:
        return self._exponential(time) @ y

    def infuse(self, time: Floats, y: Floats) -> Floats:
        """With the input as one more compartment, which stays at 1 (Van Loan 1978)."""
        size = y.shape[2]
        scale = np.abs(y).max(axis=2, keepdims=True) / self._norms()[..., None, None] + 1e-300
        augmented = np.zeros((*self.matrices.shape[:2], size + 1, size + 1))
        augmented[..., :size, :size] = self.matrices
        augmented[..., :size, size:] = y / scale
        return np.asarray(ExponentialFlow(augmented)._exponential(time)[..., :size, size:] * scale)

    def repeat(self, time: Floats, count: Floats, y: Floats) -> Floats:
        """By the binary digits of `count`: `block` sums 1, 2, 4, ... inputs, `power` decays it."""
        left = np.broadcast_to(count, self.matrices.shape[:2])[..., None, None]
        if not (left > 1).any():
            return left * y
        power = self._exponential(time)
        block = y
        total = 0 * y
        while (left >= 1).any():
            total = np.where(left % 2 == 1, power @ total + block, total)
            block = block + power @ block
            power = power @ power
            left = left // 2
        return total

    def _norms(self) -> Floats:
        """Each matrix's 1-norm, kept above 0."""
        return np.asarray(np.abs(self.matrices).sum(axis=-2).max(axis=-1) + 1e-12)

    def _exponential(self, time: Floats) -> Floats:
        """exp(A t), by scaling and squaring (Moler and Van Loan 2003).

        SciPy's `expm` would work through the matrices one at a time.
        """
        needed = np.log2(np.maximum(self._norms() * np.abs(time) / _TAYLOR_NORM, 1))
        halvings = np.ceil(np.nan_to_num(needed, posinf=0))
        scaled = self.matrices * (time / 2**halvings)[..., None, None]
        scaled = scaled.reshape(-1, *scaled.shape[2:])
        exponentials = np.empty(scaled.shape)
        # Those that need as many squarings go together, in parts that fit the processor's cache.
        for count in np.unique(halvings):
            alike = np.flatnonzero(halvings == count)
            for part in np.array_split(alike, 1 + len(alike) // 500):
                exponentials[part] = np.linalg.matrix_power(_taylor(scaled[part]), 2 ** int(count))
        return exponentials.reshape(self.matrices.shape)


def _taylor(x: Floats) -> Floats:
    """exp(x) for small matrices x, as a polynomial in x^4 (Paterson and Stockmeyer 1973)."""
    square = x @ x
    powers = np.array([np.broadcast_to(np.eye(x.shape[-1]), x.shape), x, square, square @ x])
    low, middle, high = np.tensordot(_TAYLOR, powers, 1)
    fourth = square @ square
    return np.asarray(low + fourth @ (middle + fourth @ high))
