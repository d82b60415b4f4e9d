"""What a drop in -2 loglik is referred to.

With n independent units at the level where an effect varies, and a residual df of v there,

    D = n log(1 + df F / v),    with F on (df, v).

That is exact in a balanced design, and becomes chi-square as n grows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from scipy.special import betainc, betainccinv, betaln, chdtrc, chdtri

_TINY = 1e-290
LARGE = 1e12
"""Stands for infinitely many units or degrees of freedom."""
ROUND = 100
"""So many data sets are simulated at a time."""
SURE = 0.005
"""Simulation stops after a round that puts p on one side of the level, but for this chance."""


def log_p(statistic: float, df: int) -> float:
    """Log of the chi-square upper tail, also where the tail itself underflows."""
    if df <= 0 or statistic <= 0:
        return 0.0
    if (p := float(chdtrc(df, statistic))) > _TINY:
        return math.log(p)
    # Q(a, x) = x^(a-1) e^-x / Gamma(a) * (1 + (a-1)/x + (a-1)(a-2)/x^2 + ...), and here x >> a.
    a = df / 2
    x = statistic / 2
    term = total = 1.0
    for k in range(1, 500):
        term *= (a - k) / x
        total += term
        if abs(term) < 1e-17:
            break
    return (a - 1) * math.log(x) - x - math.lgamma(a) + math.log(total)


class Reference(Protocol):
    """The distribution of a drop, where its effect is null."""

    @property
    def name(self) -> str:
        """As in the `test` column of comparisons.csv."""

    def log_p(self, statistic: float, df: int) -> float:
        """The log of the chance of a drop this large."""

    def critical(self, level: float, df: int) -> float:
        """The drop in -2 loglik at which p is `level`."""


@dataclass(frozen=True)
class ChiSquare:
    """The large-sample distribution."""

    name = "chisq"

    def log_p(self, statistic: float, df: int) -> float:
        return log_p(statistic, df)

    def critical(self, level: float, df: int) -> float:
        return float(chdtri(df, level))


@dataclass(frozen=True)
class Stratum:
    """An effect's degrees of freedom: those of the error stratum in which it varies.

    For a covariate of subjects, the units are the subjects. Neither number need be whole.
    """

    units: float
    """Independent units at the level where the effect varies."""
    residual_df: float
    """Those less the coefficients at that level."""

    name = "F"

    def log_p(self, statistic: float, df: int) -> float:
        if df <= 0 or statistic <= 0:
            return 0.0
        a = self.residual_df / 2
        b = df / 2
        explained = -math.expm1(-statistic / self.units)
        if (p := float(betainc(a, b, math.exp(-statistic / self.units)))) > _TINY:
            return math.log(p)
        # The first term of the tail's series in 1 - explained.
        first = (b - 1) * math.log(explained) - a * statistic / self.units
        return first - math.log(a) - float(betaln(a, b))

    def critical(self, level: float, df: int) -> float:
        explained = float(betainccinv(df / 2, self.residual_df / 2, level))
        return -self.units * math.log1p(-explained) if explained < 1 else math.inf


@dataclass(frozen=True)
class Simulated:
    """The drops that data without the effect gave."""

    drops: tuple[float, ...]

    name = "simulated"

    def log_p(self, statistic: float, df: int) -> float:
        return math.log((1 + _reaching(self.drops, statistic)) / (1 + len(self.drops)))

    def critical(self, level: float, df: int) -> float:
        allowed = math.ceil(level * (1 + len(self.drops)) - 1e-9) - 2
        return sorted(self.drops, reverse=True)[allowed] if allowed >= 0 else math.inf


def _reaching(drops: Sequence[float], statistic: float) -> int:
    """How many simulated drops are at least the observed one."""
    return sum(drop >= statistic for drop in drops)


def is_settled(drops: Sequence[float], statistic: float, level: float) -> bool:
    """Whether more simulation is unlikely to change the decision, or the most has been done."""
    count = len(drops)
    reaching = _reaching(drops, statistic)
    too_few = 1 - betainc(reaching + 1, count - reaching, level) if reaching < count else 1
    too_many = betainc(reaching, count - reaching + 1, level) if reaching else 1
    return bool(min(too_few, too_many) < SURE or count >= 50 / level)
