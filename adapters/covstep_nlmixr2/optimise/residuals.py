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
    """rxode2's name for what makes the error normal, such as "lnorm" or "logit + yeoJohnson"."""
    low: float = 0.0
    high: float = 1.0
    """With `low`, the range of a logit or probit transform."""
    of_transformed: bool = False
    """Whether a proportional error follows the transformed prediction."""
    adds_sds: bool = False
    """Whether the additive and proportional sds are summed (combined1), or their variances."""
    in_variances: bool = False
    """Whether its parameters are variances and not sds."""

    def follows_model(self, thetas: Collection[str]) -> bool:
        """Whether its variance depends on the prediction, or on another variable of the model."""
        return "prop" in self.roles or any(name not in thetas for name in self.roles.values())

    def transformed(self, x: Floats, power: Any) -> tuple[Floats, Floats]:
        """`x` on the scale where the error is normal, and the log of the transform's slope.

        `power` is the lambda of Box-Cox or Yeo-Johnson.
        """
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
        """The residual variance at predictions `f`. `value` gives a role's parameter."""

        def sd(role: str) -> Any:
            size = value(role) if role in self.roles else 0.0
            return np.sqrt(size) if self.in_variances else size

        base = self.transformed(f, power)[0] if self.of_transformed else f
        base = value("of") if "of" in self.roles else base
        proportional = sd("prop") * (base ** value("power") if "power" in self.roles else base)
        if self.adds_sds:
            return np.asarray((sd("add") + proportional) ** 2)
        return np.asarray(sd("add") ** 2 + proportional**2)


def _box_cox(log: Floats, exponent: Any) -> Floats:
    """The Box-Cox transform of the x whose `log` is given."""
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
    """Each subject's first record."""
    limited: Ints = field(init=False)
    """The records that are censored or have a limit."""

    def __post_init__(self) -> None:
        limited = np.flatnonzero((self.censored != 0) | np.isfinite(self.limit))
        object.__setattr__(self, "limited", limited)
        object.__setattr__(self, "starts", np.flatnonzero(np.diff(self.subjects, prepend=-1)))

    def total(self, by_record: Floats) -> Floats:
        """Sums the last axis over each subject's records."""
        return np.add.reduceat(by_record, self.starts, axis=-1)

    def of(self, subjects: Ints) -> tuple["Observations", Ints]:
        """The observations of some subjects, in ascending order, and their indices here."""
        rows = np.flatnonzero(np.isin(self.subjects, subjects))
        parts = self.endpoints[rows], self.y[rows], self.censored[rows], self.limit[rows]
        return Observations(np.searchsorted(subjects, self.subjects[rows]), *parts), rows

    def on_scale(self, y: Floats, limit: Floats) -> "Observations":
        """With y and the limit replaced by their transformed values."""
        return replace(self, y=y, limit=limit)

    def loss(self, m: Floats, s: Floats) -> Loss:
        """Each record's -2 loglik, less a constant, at mean m and log variance s.

        What censoring adds is differentiated numerically, on a 3 by 3 grid.
        """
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
        if len(limited := self.limited):
            step = np.array([-1.0, 0.0, 1.0])
            ds = 1e-3
            dm = ds * np.exp(s[limited] / 2)
            grid = self._censoring(
                m[limited] + step[:, None, None] * dm, s[limited] + step[:, None] * ds
            )
            parts[:, limited] = parts[:, limited] * (self.censored[limited] == 0) + [
                grid[1, 1],
                (grid[2, 1] - grid[0, 1]) / (2 * dm),
                (grid[1, 2] - grid[1, 0]) / (2 * ds),
                (grid[2, 1] + grid[0, 1] - 2 * grid[1, 1]) / dm**2,
                (grid[2, 2] + grid[0, 0] - grid[2, 0] - grid[0, 2]) / (4 * dm * ds),
                (grid[1, 2] + grid[1, 0] - 2 * grid[1, 1]) / ds**2,
            ]
        return Loss(*parts)

    def _censoring(self, m: Floats, s: Floats) -> Floats:
        """The loss from censoring: M2, M3 and M4 of Beal (2001), with nlmixr2's constant."""
        y, side, limit = (part[self.limited] for part in (self.y, self.censored, self.limit))
        scale = np.exp(-s / 2)
        beyond = np.where(np.isfinite(limit), side * (limit - m) * scale, -np.inf)
        inside = log_ndtr(side * (y - m) * scale)
        between = inside + np.log1p(-np.exp(log_ndtr(beyond) - inside)) - log_ndtr(-beyond)
        cut_off = -log_ndtr(np.abs(limit - m) * scale)
        return np.asarray(LOG_2PI - 2 * np.where(side == 0, cut_off, between))
