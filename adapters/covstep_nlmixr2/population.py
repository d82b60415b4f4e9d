"""The base model's thetas and omega, as coordinates that suit an optimiser.

A step of 1 is a large move in every coordinate. A theta that shifts a log or logit is its own
coordinate. Any other quantity q (a theta, a squared sd, a pivot of omega = L D L') has
u = asinh(q / knee): a log far from zero, but linear near it, so that a variance can reach its
bound with a slope that still says which way is better.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from covstep.adapter import Floats

_FLOOR = 1e-6
"""A variance stops at this fraction of its initial value, as nlmixr2 cannot invert a zero."""


@dataclass(frozen=True)
class Coordinate:
    name: str
    lower: float = -math.inf
    upper: float = math.inf
    knee: float | None = None
    power: int = 1
    is_variance: bool = False

    def encode(self, value: float) -> float:
        return value if self.knee is None else math.asinh(value**self.power / self.knee)

    def decode(self, u: float) -> float:
        if self.knee is None:
            return u
        q = self.knee * math.sinh(u)
        return math.sqrt(q) if self.power == 2 else q

    def slope(self, u: float) -> float:
        """d value / du, for a coordinate of power 1."""
        return 1.0 if self.knee is None else self.knee * math.cosh(u)


def _theta(theta: Mapping[str, Any]) -> Coordinate:
    name, start = theta["name"], theta["start"]
    # nlmixr2 refuses an initial value that is exactly on its bound.
    margin = 1e-7 * (abs(start) or 1)
    lower, upper = theta["lower"] + margin, theta["upper"] - margin
    if theta["kind"] == "sd" and start > 0:
        lower = max(lower, start * math.sqrt(_FLOOR))
        return Coordinate(name, lower, upper, start**2 / 200, 2, is_variance=theta["lower"] <= 0)
    if theta["kind"] == "shift":
        return Coordinate(name, lower, upper)
    knee = start / 20 if lower >= 0 < start else abs(start) / 2 or 0.1
    return Coordinate(name, lower, upper, knee)


class Population:
    def __init__(self, loaded: Mapping[str, Any]) -> None:
        thetas = loaded["thetas"]
        self.theta_names: list[str] = [theta["name"] for theta in thetas]
        self.eta_names: list[str] = loaded["etas"]
        self.etas_fixed: list[bool] = loaded["etas_fixed"]
        self.initial_thetas = np.array([theta["start"] for theta in thetas])
        self.initial_omega: Floats = loaded["omega"]
        self.free = [index for index, theta in enumerate(thetas) if not theta["fixed"]]
        self.coordinates = [_theta(thetas[index]) for index in self.free]

        _, block = connected_components(self.initial_omega != 0)
        estimated = [i for i, fixed in enumerate(self.etas_fixed) if not fixed]
        self._entries = [(i, j) for i in estimated for j in estimated[: estimated.index(i) + 1]]
        self._entries = [(i, j) for i, j in self._entries if block[i] == block[j]]
        variances = np.diag(self.initial_omega)
        for i, j in self._entries:
            if i == j:
                name, lower = self.eta_names[i], _FLOOR * variances[i]
                entry = Coordinate(name, lower, knee=variances[i] / 50, is_variance=True)
            else:
                name = f"({self.eta_names[j]},{self.eta_names[i]})"
                entry = Coordinate(name, knee=math.sqrt(variances[i] / variances[j]))
            self.coordinates.append(entry)
        self.lower = np.array([c.encode(c.lower) for c in self.coordinates])
        self.upper = np.array([c.encode(c.upper) for c in self.coordinates])
        self._initial_factors = _factors(self.initial_omega)

    def encode(self, thetas: Floats, omega: Floats) -> Floats:
        factors = _factors(omega)
        values = [*thetas[self.free], *(factors[entry] for entry in self._entries)]
        u = [coordinate.encode(value) for coordinate, value in zip(self.coordinates, values)]
        return np.clip(u, self.lower, self.upper)

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        values = [coordinate.decode(value) for coordinate, value in zip(self.coordinates, u)]
        thetas, factors = self.initial_thetas.copy(), self._initial_factors.copy()
        thetas[self.free] = values[: len(self.free)]
        for entry, value in zip(self._entries, values[len(self.free) :]):
            # nlmixr2 reads omega's structure from its zeros.
            factors[entry] = value or 1e-9
        unit = np.tril(factors, -1) + np.eye(len(factors))
        omega = unit * np.diag(factors) @ unit.T
        return thetas, (omega + omega.T) / 2

    def for_r(self, u: Floats) -> dict[str, Any]:
        thetas, omega = self.decode(u)
        named = dict(zip(self.theta_names, thetas.tolist()))
        return {"thetas": named, "omega": omega, "etas": self.eta_names}

    def covariances(self) -> list[tuple[int, int]]:
        return [(i, j) for i, j in self._entries if i != j]


def _factors(omega: Floats) -> Floats:
    """L below the diagonal and D on it, for omega = L D L'."""
    root = np.linalg.cholesky(omega)
    factors: Floats = root / np.diag(root)
    np.fill_diagonal(factors, np.diag(root) ** 2)
    return factors
