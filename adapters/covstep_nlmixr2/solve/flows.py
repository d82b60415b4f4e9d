"""The three functions of a rate matrix A that linear compartments need, for many A at once.

    decay(t)        exp(A t)                         what is left of amounts after t
    infuse(t)       the integral of decay, 0 to t    what a constant input builds up
    repeat(t, n)    decay(0) + ... + decay((n-1) t)  what n inputs, t apart, add up to

Amounts are by compartment, set and item. Times are by set and item, or by item. A flow holds one
matrix for each set and item.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from covstep.adapter import Floats, Ints

_WORST_CONDITION = 1e5
"""Of the eigenvectors. It leaves 11 digits, of which second differences take 4."""
_ROUNDING = 1e-13
_TAYLOR_TERMS = 10
_TAYLOR_NORM = 0.25


class Flow(Protocol):
    """The functions work on coordinates of the flow's own, which `enter` and `leave` convert."""

    def take(self, items: Ints) -> "Flow": ...

    def enter(self, amounts: Floats) -> Any: ...

    def leave(self, y: Any) -> Floats: ...

    def decay(self, time: Floats, y: Any) -> Any: ...

    def infuse(self, time: Floats, y: Any) -> Any: ...

    def repeat(self, time: Floats, count: Floats, y: Any) -> Any: ...


def flow_of(matrices: Floats) -> Flow:
    """`matrices` is by set, item, row and column."""
    with suppress(np.linalg.LinAlgError):
        values, vectors = np.linalg.eig(matrices)
        inverse = np.linalg.inv(vectors)
        if np.abs(inverse).max() < _WORST_CONDITION:
            parts = (
                values.transpose(2, 0, 1),
                *(m.transpose(2, 3, 0, 1) for m in (vectors, inverse)),
            )
            is_real = not values.imag.any()
            return Diagonal(*(np.ascontiguousarray(p.real if is_real else p) for p in parts))
    return Dense(matrices)


def _times(matrices: Any, y: Any) -> Any:
    return np.einsum("ijsk,jsk->isk", matrices, y)


@dataclass(frozen=True)
class Diagonal:
    """Along A's eigenvectors each function is a scalar one. Eigenvalues may be complex."""

    values: Any
    vectors: Any
    """By row, column, set and item, like `inverse`."""
    inverse: Any

    def take(self, items: Ints) -> "Diagonal":
        parts = self.values, self.vectors, self.inverse
        return Diagonal(*(np.take(part, items, axis=-1) for part in parts))

    def enter(self, amounts: Floats) -> Any:
        return _times(self.inverse, amounts)

    def leave(self, y: Any) -> Floats:
        # An empty compartment must hold exactly 0, for `if (F > 0)` and proportional errors.
        amounts = _times(self.vectors, y).real
        noise = _ROUNDING * _times(np.abs(self.vectors), np.abs(y))
        return np.where(np.abs(amounts) < noise, 0.0, amounts)

    def decay(self, time: Floats, y: Any) -> Any:
        return np.exp(self.values * time) * y

    def infuse(self, time: Floats, y: Any) -> Any:
        return _ratio(np.expm1(self.values * time), self.values, time) * y

    def repeat(self, time: Floats, count: Floats, y: Any) -> Any:
        exponent = self.values * time
        return _ratio(np.expm1(exponent * count), np.expm1(exponent), count) * y


def _ratio(above: Any, below: Any, limit: Floats) -> Any:
    return np.where(below == 0, limit, above / np.where(below == 0, 1, below))


@dataclass(frozen=True)
class Dense:
    """For any A, as with the repeated eigenvalues of transit compartments."""

    matrices: Floats

    def take(self, items: Ints) -> "Dense":
        return Dense(self.matrices[:, items])

    def enter(self, amounts: Floats) -> Floats:
        """By set, item and compartment, as columns."""
        return amounts.transpose(1, 2, 0)[..., None]

    def leave(self, y: Floats) -> Floats:
        return y[..., 0].transpose(2, 0, 1)

    def decay(self, time: Floats, y: Floats) -> Floats:
        return self._exponential(time) @ y

    def infuse(self, time: Floats, y: Floats) -> Floats:
        """With the input as one more compartment, which stays at 1 (Van Loan 1978)."""
        size = y.shape[2]
        scale = np.abs(y).max(axis=2, keepdims=True) / self._norms()[..., None, None] + 1e-300
        wider = np.zeros((*self.matrices.shape[:2], size + 1, size + 1))
        wider[..., :size, :size] = self.matrices
        wider[..., :size, size:] = y / scale
        return np.asarray(Dense(wider)._exponential(time)[..., :size, size:] * scale)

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
        return np.asarray(np.abs(self.matrices).sum(axis=-2).max(axis=-1) + 1e-12)

    def _exponential(self, time: Floats) -> Floats:
        """Scaling and squaring (Moler and Van Loan 2003). SciPy's takes one matrix at a time."""
        needed = np.log2(np.maximum(self._norms() * np.abs(time) / _TAYLOR_NORM, 1))
        halvings = np.ceil(np.nan_to_num(needed, posinf=0))
        small = self.matrices * (time / 2**halvings)[..., None, None]
        identity = np.eye(small.shape[-1])
        found = identity + small / _TAYLOR_TERMS
        for term in range(_TAYLOR_TERMS - 1, 0, -1):
            found = identity + small @ found / term
        for done in range(int(halvings.max(initial=0))):
            unfinished = halvings > done
            part = found[unfinished]
            found[unfinished] = part @ part
        return np.asarray(found)
