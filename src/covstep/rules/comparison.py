"""The likelihood-ratio test, and the only place that checks nesting, status and basis."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from covstep.rules.effects import Model, join_names
from covstep.rules.fit import Fit, Prediction
from covstep.rules.reference import ChiSquare, Reference

Direction = Literal["screen", "forward", "backward"]
Decision = Literal["added", "qualified", "rejected", "removed", "retained", "undecided", "skipped"]

# Rounding noise must not break a tie: twin covariates go by declared order.
DIGITS = 7
CHI_SQUARE = ChiSquare()
FEWEST_DF = 0.5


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
    reference: Reference = CHI_SQUARE
    rank: float | None = None
    """The log p that orders it, where `log_p` is simulated and so too coarse for that."""
    penalty: float | None = None
    """For each parameter, where a criterion decides in place of a level."""

    @property
    def decided(self) -> bool:
        return self.statistic is not None

    @property
    def effect(self) -> str:
        return join_names(sorted(self.larger.model - self.smaller.model))

    @property
    def weakness(self) -> tuple[float, float]:
        """Sorts the strongest evidence first: smallest p, then larger D."""
        if self.penalty is not None:
            return self.penalty * self.df - (self.statistic or 0.0), 0.0
        return self.log_p if self.rank is None else self.rank, -(self.statistic or 0.0)

    def against(self, reference: Reference) -> "Test":
        log_p = reference.log_p(self.statistic or 0.0, self.df)
        return self._replace(log_p=log_p, reference=reference, rank=self.weakness[0])

    def passes(self, level: float) -> bool:
        """At a level of 1 any gain will do, also where a criterion ranks the tests."""
        if self.penalty is not None and level < 1:
            return self.decided and self.weakness[0] < 0
        return self.decided and self.log_p < math.log(level)

    def needs(self, level: float) -> float:
        """The statistic above which it passes."""
        if not self.df:
            return math.inf
        return (
            self.reference.critical(level, self.df)
            if self.penalty is None
            else self.penalty * self.df
        )

    def weakness_at(self, statistic: float) -> float:
        """The first part of `weakness`, had the statistic been another."""
        if self.penalty is not None:
            return self.penalty * self.df - statistic * bool(self.df)
        if self.rank is not None:
            return self.larger.strata.get(self.effect, CHI_SQUARE).log_p(statistic, self.df)
        return self.reference.log_p(statistic, self.df)


def compare(smaller: Fit, larger: Fit, effect: str | None = None) -> Test:
    """Against chi-square, or by what the larger fit knows of the `effect` that it adds."""
    if not smaller.model < larger.model:
        raise ValueError(f"{set(smaller.model)} is not nested in {set(larger.model)}")
    for fit, side in ((smaller, "without"), (larger, "with")):
        if fault := fit.fault:
            return Test(smaller, larger, reason=f"the fit {side} it failed: {fault}")
    if differences := smaller.basis.differences(larger.basis):
        return Test(smaller, larger, reason="the fits differ in " + " and ".join(differences))

    assert smaller.parameters is not None and larger.parameters is not None
    statistic = round(smaller.deviance - larger.deviance, DIGITS)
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
    statistic, stratum = max(statistic, 0.0), larger.strata.get(effect or "")
    if stratum and stratum.residual_df < FEWEST_DF:
        reason = (
            "it leaves no residual df: where it varies, the model has as many coefficients as "
            f"there are units (about {stratum.units:.0f})"
        )
        return Test(smaller, larger, reason=reason)
    reference = stratum or CHI_SQUARE
    return Test(smaller, larger, statistic, df, reference.log_p(statistic, df), reference=reference)


@dataclass(frozen=True)
class Comparison:
    """What a step decided about one effect. A skipped one has no test."""

    effect: str
    given: Model
    decision: Decision
    reason: str
    test: Test | None
    prediction: Prediction | None = None

    @property
    def drop(self) -> float:
        """In -2 loglik: as found, or else as predicted."""
        known = self.test or self.prediction
        return (known and known.statistic) or 0.0


@dataclass(frozen=True)
class Step:
    """The comparisons that one decision rests on."""

    number: int
    direction: Direction
    level: float | None
    comparisons: tuple[Comparison, ...]
    stage: int | None = None
