"""Inference on a mean, given that its estimate fell where the effect is selected.

The estimate X has a t distribution about the mean m, truncated to a region. Everything here is in
standard errors from the observed estimate, which is therefore at 0. P(X > 0) rises with m, and is
0.025 and 0.975 at the ends of the 95% interval, and 0.5 at the median-unbiased estimate (Lee, Sun,
Sun and Taylor, 2016).

An estimate at the very edge of the region would push all three away without limit. So values
outside the region keep a tiny weight, which is just enough to hold them within reach.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit, stdtr

from covstep.rules.quadratic import Floats

_TAIL = 0.025


@dataclass(frozen=True)
class Truncated:
    """The distribution of a selected estimate."""

    spans: Floats
    """The region: a row of (low, high) for each of its parts."""
    df: float
    reach: float
    """How far an end of the interval may lie from the estimate."""

    @classmethod
    def bounded(cls, spans: Floats, df: float, margin: float) -> "Truncated":
        """The distribution, with an interval at most twice the plain one of half width `margin`."""
        # A strict level needs the longer reach. It is too long only if both ends are far out.
        found = cls(spans, df, 2.5 * margin)
        low, _, high = found.quantiles
        return found if high - low <= 4 * margin else cls(spans, df, 2 * margin)

    @cached_property
    def quantiles(self) -> Floats:
        """The interval's low end, the median-unbiased estimate, and the high end."""
        means = np.linspace(-self.reach, self.reach, 161)
        # With the heavy tails of t, the odds can dip where the region has a wide gap.
        odds = np.maximum.accumulate(self._log_odds(means))
        return np.asarray(np.interp(logit([_TAIL, 0.5, 1 - _TAIL]), odds, means))

    def p_value(self, mean: float) -> float:
        return float(2 * expit(-abs(self._log_odds(mean))))

    def _log_odds(self, means: ArrayLike) -> Floats:
        """At each mean, the log odds that X lies above the observed estimate."""
        above = self._mass_above(self.spans, np.asarray(means))
        below = self._mass_above(-self.spans[:, ::-1], -np.asarray(means))
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(above) - np.log(below))

    def _mass_above(self, spans: Floats, means: Floats) -> Floats:
        # The total mass is at least the weight, so a mean beyond reach leaves less than the tail.
        weight = stdtr(self.df, -self.reach) / _TAIL
        inside = sum(
            stdtr(self.df, means - max(low, 0)) - stdtr(self.df, means - high)
            for low, high in spans
            if high > 0
        )
        return np.asarray((1 - weight) * inside + weight * stdtr(self.df, means))
