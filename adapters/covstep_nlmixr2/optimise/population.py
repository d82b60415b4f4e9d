"""The base model's thetas and omega, as coordinates that suit an optimiser.

A step of 1 is a large move in every coordinate. A theta that moves a parameter as an eta does is
linear or logarithmic, so that the two add. Any other quantity q (a theta, a squared sd, a pivot of
omega = L D L') has u = asinh(q / knee): a log far from zero, but linear near it, so that a variance
can reach its bound with a slope that still says which way is better.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from covstep.adapter import Floats

_FLOOR = 1e-6
"""A variance stops at this fraction of its initial value, so that omega has an inverse."""
_IMAGINARY_STEP = 1e-30j


@dataclass(frozen=True)
class Theta:
    """A row of the model's ini block."""

    name: str
    start: float
    lower: float = -math.inf
    upper: float = math.inf
    fixed: bool = False
    kind: Literal["sd", "shift", "other"] = "other"
    """"sd" is the size of a residual error. A "shift" is a summand inside exp() or a link."""
    residual: bool = False
    """Whether it belongs to a residual model."""
    in_dose_timing: bool = False
    """It moves the start or end of a dose, so predictions have kinks along it."""
    label: str | None = None
    scale: Literal["", "log", "logit"] = ""


@dataclass(frozen=True)
class Eta:
    """A random effect as the user declared it."""

    name: str
    fixed: bool = False
    shift: bool = False
    """Whether it is a summand inside exp() or a link, and so has no unit."""
    occasion: str | None = None
    """The column by whose values it varies within a subject."""
    copies: int = 1
    """How many a subject has: one for each occasion."""
    in_dose_timing: bool = False
    label: str | None = None
    scale: Literal["", "log", "logit"] = ""


@dataclass(frozen=True)
class Coordinate:
    """One estimated quantity, and its map to and from u."""

    name: str
    curve: Literal["linear", "log", "asinh", "asinh of square"]
    unit: float
    """What the quantity is divided by before the curve is applied. For asinh it is the knee."""
    lower: float = -math.inf
    upper: float = math.inf
    is_variance: bool = False

    def encode(self, value: float) -> float:
        """From the quantity to u."""
        if self.curve == "log":
            return math.log(value / self.unit) if value / self.unit > 0 else -math.inf
        ratio = (value**2 if self.curve == "asinh of square" else value) / self.unit
        return ratio if self.curve == "linear" else math.asinh(ratio)

    def decode(self, u: Any) -> Any:
        """From u to the quantity."""
        value = self.unit * {"linear": np.positive, "log": np.exp}.get(self.curve, np.sinh)(u)
        return np.sqrt(np.abs(value)) if self.curve == "asinh of square" else value

    @property
    def range(self) -> list[float]:
        """The bounds of u."""
        return sorted(map(self.encode, (self.lower, self.upper)))


def theta_coordinate(theta: Theta, curve: Any = None, unit: float = 1.0) -> Coordinate:
    """The coordinate for a theta. `curve` and `unit` are given if it shares a direction."""
    name = theta.name
    start = theta.start
    # nlmixr2 refuses an initial value that is exactly on its bound.
    margin = 1e-7 * (abs(theta.start) or 1)
    lower = theta.lower + margin
    upper = theta.upper - margin
    if curve == "log":
        ends = (
            (theta.lower if theta.lower == 0 else lower),
            (theta.upper if theta.upper == 0 else upper),
        )
        return Coordinate(name, curve, math.copysign(1, start), *ends)
    if curve or theta.kind == "shift":
        return Coordinate(name, "linear", unit, lower, upper)
    if theta.kind == "sd" and start > 0:
        lower = max(lower, start * math.sqrt(_FLOOR))
        return Coordinate(name, "asinh of square", start**2 / 200, lower, upper, theta.lower <= 0)
    knee = start / 20 if lower >= 0 < start else abs(start) / 2 or 0.1
    return Coordinate(name, "asinh", knee, lower, upper)


class Population:
    """The base model's coordinates: its free thetas, and then the free entries of omega."""

    def __init__(
        self,
        thetas: Sequence[Theta],
        etas: Sequence[Eta],
        omega: Floats,
        coordinates: Mapping[int, Coordinate],
    ) -> None:
        """`coordinates` has, by theta, those that the wiring chose. The rest get defaults."""
        self.thetas = thetas
        self.etas = etas
        self.initial_omega = omega
        self.initial_thetas = np.array([theta.start for theta in thetas])
        self.free = [index for index, theta in enumerate(thetas) if not theta.fixed]
        """The indices of the thetas that are estimated."""
        self.coordinates = [coordinates.get(i) or theta_coordinate(thetas[i]) for i in self.free]
        triangle = [(i, j) for i, eta in enumerate(etas) if not eta.fixed for j in range(i + 1)]
        self.entries = [entry for entry in triangle if omega[entry]]
        """The (row, column) of each entry of omega that is estimated."""
        self.in_block = np.linalg.matrix_power(omega != 0, len(omega))
        """By (eta, eta), whether a chain of covariances links the two."""
        self.kept_zeros = [entry for entry in triangle if self.in_block[entry] and not omega[entry]]
        """The zeros within a block. Their entries of L are whatever keeps them at zero."""
        for i, j in self.entries:
            if i == j:
                size = omega[i, i]
                entry = Coordinate(
                    etas[i].name, "asinh", size / 50, _FLOOR * size, is_variance=True
                )
            else:
                name = f"({etas[j].name},{etas[i].name})"
                entry = Coordinate(name, "asinh", math.sqrt(omega[i, i] / omega[j, j]))
            self.coordinates.append(entry)
        self.lower, self.upper = np.array([c.range for c in self.coordinates]).reshape(-1, 2).T
        self.has_jumps = any(eta.in_dose_timing for eta in etas)
        """Whether an eta can move a dose past a sampling time, where FOCEi's derivatives jump."""
        self.has_kinks = self.has_jumps or any(thetas[i].in_dose_timing for i in self.free)
        """Whether any estimated parameter can, so that the OFV is not smooth."""
        self._initial_factors = _factors(omega)
        self.declared_eta = np.repeat(np.arange(len(etas)), [eta.copies for eta in etas])
        """For each of a subject's random effects, the eta that it is a copy of."""
        copy = np.concatenate([np.arange(eta.copies) for eta in etas])
        self._same_copy = copy == copy[:, None]

    def encode(self, thetas: Floats, omega: Floats) -> Floats:
        """The coordinates u of these thetas and this omega."""
        factors = _factors(omega)
        values = [*thetas[self.free], *(factors[entry] for entry in self.entries)]
        u = [coordinate.encode(value) for coordinate, value in zip(self.coordinates, values)]
        return np.clip(u, self.lower, self.upper)

    def decode_thetas(self, u: Floats) -> Floats:
        """All the thetas, fixed ones included, at u."""
        thetas = self.initial_thetas.copy()
        thetas[self.free] = [c.decode(x) for c, x in zip(self.coordinates, u[: len(self.free)])]
        return thetas

    def omega(self, u: Floats) -> tuple[Floats, Floats]:
        """Omega at u, and its derivatives by (coordinate of omega, row, column)."""
        own = u[len(self.free) : len(self.coordinates)]
        knees = np.array([c.unit for c in self.coordinates[len(self.free) :]])
        # Omega is a rational function, so an imaginary step in each entry gives its exact slope.
        values = knees * np.sinh(own + _IMAGINARY_STEP * np.eye(len(own) + 1, len(own), -1))
        factors = np.tile(self._initial_factors.astype(complex), (len(values), 1, 1))
        for (i, j), value in zip(self.entries, values.T):
            factors[:, i, j] = value
        pivots = factors.diagonal(axis1=1, axis2=2)
        triangular = np.tril(factors, -1) + np.eye(factors.shape[1])
        for i, j in self.kept_zeros:
            earlier = (triangular[:, i, :j] * pivots[:, :j] * triangular[:, j, :j]).sum(axis=1)
            triangular[:, i, j] = -earlier / pivots[:, j]
        omega = triangular * pivots[:, None] @ triangular.transpose(0, 2, 1)
        omega = (omega + omega.transpose(0, 2, 1)) / 2 * (self.initial_omega != 0)
        return omega[0].real, omega[1:].imag / _IMAGINARY_STEP.imag

    def structure(self) -> str:
        """Which random effects there are, and which may correlate."""
        names = [eta.name + (f"|{eta.occasion}" if eta.occasion else "") for eta in self.etas]
        return " ".join([*names, *(f"({names[j]},{names[i]})" for i, j in self.entries if i != j)])

    def with_occasions(self, matrices: Floats) -> Floats:
        """Expands matrices over the declared etas to ones with a row for each occasion's copy."""
        return np.asarray(
            matrices[..., self.declared_eta[:, None], self.declared_eta] * self._same_copy
        )


def _factors(omega: Floats) -> Floats:
    """L below the diagonal and D on it, for omega = L D L'."""
    root = np.linalg.cholesky(omega)
    factors: Floats = root / np.diag(root)
    np.fill_diagonal(factors, np.diag(root) ** 2)
    return factors
