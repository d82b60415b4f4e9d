"""The likelihood ratio of two fits, and the only place that checks nesting, status and basis."""

from typing import NamedTuple

from covstep.rules.effects import join_names
from covstep.rules.fit import Fit
from covstep.rules.reference import ChiSquare, Reference

# Rounding noise must not break a tie: twin covariates go by declared order.
DIGITS = 7
CHI_SQUARE = ChiSquare()
FEWEST_DF = 0.5


class LikelihoodRatio(NamedTuple):
    """Two nested fits compared. Without a statistic it is undecided, and `reason` says why."""

    smaller: Fit
    larger: Fit
    statistic: float | None = None
    """The drop in -2 loglik."""
    df: int = 0
    log_p: float = 0.0
    reason: str = ""
    inverted: bool = False
    """The larger model fits worse than the smaller, so it is short of its maximum."""
    reference: Reference = CHI_SQUARE
    """The distribution that gave `log_p`."""
    penalty: float = 0.0
    """What a criterion charges for each of its parameters."""

    @property
    def decided(self) -> bool:
        return self.statistic is not None

    @property
    def drop(self) -> float:
        """The statistic, or 0 if it is undecided."""
        return self.statistic or 0.0

    @property
    def effect(self) -> str:
        return join_names(sorted(self.larger.model - self.smaller.model))

    def against(self, reference: Reference) -> "LikelihoodRatio":
        """The same ratio, with its p from another distribution."""
        return self._replace(log_p=reference.log_p(self.drop, self.df), reference=reference)


def compare(smaller: Fit, larger: Fit, effect: str | None = None) -> LikelihoodRatio:
    """Against chi-square, or by what the larger fit knows of the `effect` that it adds."""
    if not smaller.model < larger.model:
        raise ValueError(f"{set(smaller.model)} is not nested in {set(larger.model)}")
    for fit, side in ((smaller, "without"), (larger, "with")):
        if fault := fit.fault:
            return LikelihoodRatio(smaller, larger, reason=f"the fit {side} it failed: {fault}")
    if differences := smaller.basis.differences(larger.basis):
        reason = "the fits differ in " + " and ".join(differences)
        return LikelihoodRatio(smaller, larger, reason=reason)

    assert smaller.parameters is not None and larger.parameters is not None
    statistic = round(smaller.deviance - larger.deviance, DIGITS)
    df = larger.parameters - smaller.parameters
    slack = 2 * max(smaller.tolerance, larger.tolerance)
    if statistic < -slack:
        reason = (
            f"the larger model fits worse than its nested model, by {-statistic:.4g} in -2 loglik"
        )
        return LikelihoodRatio(smaller, larger, reason=reason, inverted=True)
    if df < 0:
        return LikelihoodRatio(smaller, larger, reason="the larger model reports fewer parameters")
    if df == 0 and statistic > slack:
        reason = f"it adds no parameter, yet -2 loglik drops by {statistic:.4g}"
        return LikelihoodRatio(smaller, larger, reason=reason)
    if df == 0:
        reason = "it adds no estimable parameter (constant, or aliased with the model)"
        return LikelihoodRatio(smaller, larger, 0.0, reason=reason)
    statistic = max(statistic, 0.0)
    stratum = larger.strata.get(effect or "")
    if stratum and stratum.residual_df < FEWEST_DF:
        reason = (
            "it leaves no residual df: where it varies, the model has as many coefficients as "
            f"there are units (about {stratum.units:.0f})"
        )
        return LikelihoodRatio(smaller, larger, reason=reason)
    reference = stratum or CHI_SQUARE
    log_p = reference.log_p(statistic, df)
    return LikelihoodRatio(smaller, larger, statistic, df, log_p, reference=reference)
