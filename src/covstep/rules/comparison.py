"""The likelihood-ratio test, and the only place that checks nesting, status and basis."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from scipy.special import chdtrc

from covstep.rules.effects import Model, join_names
from covstep.rules.fit import Fit, Prediction

Direction = Literal["screen", "forward", "backward"]
Decision = Literal["added", "qualified", "rejected", "removed", "retained", "undecided", "skipped"]

# Rounding noise must not break a tie: twin covariates go by declared order.
_DIGITS = 7


def log_p(statistic: float, df: int) -> float:
    """Log of the chi-square upper tail, also where the tail itself underflows."""
    if df <= 0 or statistic <= 0:
        return 0.0
    if (p := float(chdtrc(df, statistic))) > 1e-290:
        return math.log(p)
    # Q(a, x) = x^(a-1) e^-x / Gamma(a) * (1 + (a-1)/x + (a-1)(a-2)/x^2 + ...), and here x >> a.
    a, x = df / 2, statistic / 2
    term = total = 1.0
    for k in range(1, 500):
        term *= (a - k) / x
        total += term
        if abs(term) < 1e-17:
            break
    return (a - 1) * math.log(x) - x - math.lgamma(a) + math.log(total)


class Test(NamedTuple):
    """Two nested fits compared. Without a statistic it is undecided, and `reason` says why."""

    smaller: Fit
    larger: Fit
    statistic: float | None = None
    df: int = 0
    log_p: float = 0.0
    reason: str = ""
    inverted: bool = False
    """The larger model fits worse than the smaller, so it is short of its maximum."""

    @property
    def decided(self) -> bool:
        return self.statistic is not None

    @property
    def effect(self) -> str:
        return join_names(sorted(self.larger.model - self.smaller.model))

    @property
    def weakness(self) -> tuple[float, float]:
        """Sorts the strongest evidence first: smallest p, then larger D."""
        return self.log_p, -(self.statistic or 0.0)

    def passes(self, level: float) -> bool:
        return self.decided and self.log_p < math.log(level)


def compare(smaller: Fit, larger: Fit) -> Test:
    if not smaller.model < larger.model:
        raise ValueError(f"{set(smaller.model)} is not nested in {set(larger.model)}")
    for fit, side in ((smaller, "without"), (larger, "with")):
        if fault := fit.fault:
            return Test(smaller, larger, reason=f"the fit {side} it failed: {fault}")
    if differences := smaller.basis.differences(larger.basis):
        return Test(smaller, larger, reason="the fits differ in " + " and ".join(differences))

    assert smaller.parameters is not None and larger.parameters is not None
    statistic = round(smaller.deviance - larger.deviance, _DIGITS)
    df = larger.parameters - smaller.parameters
    slack = 2 * max(smaller.tolerance, larger.tolerance)
    if statistic < -slack:
        reason = (
            f"the larger model fits worse than its nested model, by {-statistic:.4g} in -2 loglik"
        )
        return Test(smaller, larger, reason=reason, inverted=True)
    if df < 0:
        return Test(smaller, larger, reason="the larger model reports fewer parameters")
    if df == 0 and statistic > slack:
        reason = f"it adds no parameter, yet -2 loglik drops by {statistic:.4g}"
        return Test(smaller, larger, reason=reason)
    if df == 0:
        reason = "it adds no estimable parameter (constant, or aliased with the model)"
        return Test(smaller, larger, 0.0, reason=reason)
    statistic = max(statistic, 0.0)
    return Test(smaller, larger, statistic, df, log_p(statistic, df))


@dataclass(frozen=True)
class Comparison:
    """What a step decided about one effect. A skipped one has no test."""

    effect: str
    given: Model
    decision: Decision
    reason: str
    test: Test | None
    prediction: Prediction | None = None


@dataclass(frozen=True)
class Step:
    """The comparisons that one decision rests on."""

    number: int
    direction: Direction
    level: float | None
    comparisons: tuple[Comparison, ...]
