"""nlmixr2's residual models, and the likelihood of one record."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri

from covstep.adapter import Floats, Ints

LOG_2PI = math.log(math.tau)
_EPSILON = float(np.finfo(float).eps)
LOG_OF_ZERO = math.log(_EPSILON)
SMALLEST_VARIANCE = math.sqrt(_EPSILON)
"""Below it nlmixr2 divides a squared residual by 1, but keeps the variance's log."""


class Loss(NamedTuple):
    """Each record's share of the OFV, with its derivatives by the mean m and the log variance s."""

    value: Floats
    by_m: Floats
    by_s: Floats
    by_mm: Floats
    by_ms: Floats
    by_ss: Floats


@dataclass(frozen=True)
class Endpoint:
    """One line such as cp ~ add(a) + prop(b)."""

    name: str
    roles: Mapping[str, str]
    """For "add", "prop", "power", "lambda" and "of", the theta or variable that it is."""
    transform: str = "untransformed"
    low: float = 0.0
    high: float = 1.0
    of_transformed: bool = False
    """Whether a proportional error follows the transformed prediction."""
    adds_sds: bool = False
    in_variances: bool = False

    def follows_model(self, thetas: Collection[str]) -> bool:
        """Whether its variance depends on the prediction, or on another variable of the model."""
        return "prop" in self.roles or any(name not in thetas for name in self.roles.values())

    def transformed(self, x: Floats, power: Any) -> tuple[Floats, Floats]:
        """On the scale where the error is normal, and the log of the slope there."""
        log_slope: Any = np.zeros_like(x)
        for step in self.transform.split(" + "):
            if step in ("logit", "probit"):
                share = (x - self.low) / (self.high - self.low)
                x = np.log(share / (1 - share)) if step == "logit" else ndtri(share)
                slope = -np.log(share * (1 - share)) if step == "logit" else (x**2 + LOG_2PI) / 2
                log_slope = log_slope + slope - math.log(self.high - self.low)
            elif step in ("boxCox", "lnorm"):
                exponent = power if step == "boxCox" else 0.0
                log = np.log(np.maximum(x, _EPSILON))
                x = _box_cox(log, exponent)
                log_slope = log_slope + (exponent - 1) * log
            elif step == "yeoJohnson":
                exponent = np.where(x < 0, 2 - power, power)
                log = np.log1p(np.abs(x))
                x = np.sign(x) * _box_cox(log, exponent)
                log_slope = log_slope + (exponent - 1) * log
        return x, log_slope

    def variance(self, f: Floats, power: Any, value: Callable[[str], Any]) -> Floats:
        def sd(role: str) -> Any:
            size = value(role) if role in self.roles else 0.0
            return np.sqrt(size) if self.in_variances else size

        of = self.transformed(f, power)[0] if self.of_transformed else f
        of = value("of") if "of" in self.roles else of
        growing = sd("prop") * (of ** value("power") if "power" in self.roles else of)
        return np.asarray(
            (sd("add") + growing) ** 2 if self.adds_sds else sd("add") ** 2 + growing**2
        )


def _box_cox(log: Floats, exponent: Any) -> Floats:
    return np.where(exponent == 0, log, np.expm1(exponent * log) / np.where(exponent, exponent, 1))


@dataclass(frozen=True)
class Observations:
    """The records that enter the likelihood, subject by subject."""

    subjects: Ints
    """Numbered from 0, with none skipped."""
    endpoints: Ints
    y: Floats
    censored: Floats
    """1 where the value is below y, -1 where it is above, and else 0."""
    limit: Floats
    """The other end of a censored value's range, or where an observed one's is cut off. Or NaN."""
    starts: Ints = field(init=False)
    special: Ints = field(init=False)

    def __post_init__(self) -> None:
        special = np.flatnonzero((self.censored != 0) | np.isfinite(self.limit))
        object.__setattr__(self, "special", special)
        object.__setattr__(self, "starts", np.flatnonzero(np.diff(self.subjects, prepend=-1)))

    def total(self, by_record: Floats) -> Floats:
        return np.add.reduceat(by_record, self.starts, axis=-1)

    def of(self, subjects: Ints) -> tuple["Observations", Ints]:
        """Those of some subjects, in ascending order, and where they stand here."""
        rows = np.flatnonzero(np.isin(self.subjects, subjects))
        parts = self.endpoints[rows], self.y[rows], self.censored[rows], self.limit[rows]
        return Observations(np.searchsorted(subjects, self.subjects[rows]), *parts), rows

    def on_scale(self, y: Floats, limit: Floats) -> "Observations":
        return replace(self, y=y, limit=limit)

    def loss(self, m: Floats, s: Floats) -> Loss:
        """At mean m and log variance s. What censoring adds is differentiated on a 3 by 3 grid."""
        precision = np.exp(-s)
        weighted_residual = (self.y - m) * precision
        square = (self.y - m) * weighted_residual
        parts = np.array(
            [
                square + s,
                -2 * weighted_residual,
                1 - square,
                2 * precision,
                2 * weighted_residual,
                square,
            ]
        )
        if len(at := self.special):
            step = np.array([-1.0, 0.0, 1.0])
            h = 1e-3
            k = h * np.exp(s[at] / 2)
            v = self._censoring(m[at] + step[:, None, None] * k, s[at] + step[:, None] * h)
            parts[:, at] = parts[:, at] * (self.censored[at] == 0) + [
                v[1, 1],
                (v[2, 1] - v[0, 1]) / (2 * k),
                (v[1, 2] - v[1, 0]) / (2 * h),
                (v[2, 1] + v[0, 1] - 2 * v[1, 1]) / k**2,
                (v[2, 2] + v[0, 0] - v[2, 0] - v[0, 2]) / (4 * k * h),
                (v[1, 2] + v[1, 0] - 2 * v[1, 1]) / h**2,
            ]
        return Loss(*parts)

    def _censoring(self, m: Floats, s: Floats) -> Floats:
        """Beal's M2, M3 and M4, with the constant that nlmixr2 gives them."""
        y, side, limit = (part[self.special] for part in (self.y, self.censored, self.limit))
        scale = np.exp(-s / 2)
        beyond = np.where(np.isfinite(limit), side * (limit - m) * scale, -np.inf)
        inside = log_ndtr(side * (y - m) * scale)
        between = inside + np.log1p(-np.exp(log_ndtr(beyond) - inside)) - log_ndtr(-beyond)
        cut_off = -log_ndtr(np.abs(limit - m) * scale)
        return np.asarray(LOG_2PI - 2 * np.where(side == 0, cut_off, between))
