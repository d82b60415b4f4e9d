"""Information criteria: AIC (Akaike, 1974), BIC (Schwarz, 1978), and BIC by subjects."""

import math

from covstep.errors import InputError
from covstep.rules.comparison import LikelihoodRatio
from covstep.rules.effects import Effect
from covstep.rules.fit import Fit
from covstep.rules.settings import CriterionName, Rules
from covstep.rules.tests.test import Test, Weakness, Words

_SHOWN = {"aic": "AIC", "bic": "BIC", "bic_subjects": "BIC by subjects"}


def penalty(name: CriterionName, base: Fit) -> float:
    """What a criterion charges for each parameter."""
    if name == "aic":
        return 2.0
    if not base.basis.observations:
        raise InputError(
            'BIC needs the number of observations. Give `observations`, or set criterion = "aic".'
        )
    return math.log(base.basis.observations)


def criterion(fit: Fit, name: CriterionName, base: Fit) -> float:
    """The criterion's value for one fit. Lower is better."""
    return fit.deviance + penalty(name, base) * (fit.parameters or 0)


class Criterion(Test):
    """An effect passes if it lowers the criterion. Another test gives the p that is shown."""

    has_level = False

    def __init__(self, rules: Rules, shown: Test) -> None:
        super().__init__(rules)
        self._shown = shown
        self.needs_strata = shown.needs_strata

    def check(self) -> None:
        if self.rules.shortcut or self._shown.simulates:
            key = "`shortcut`" if self.rules.shortcut else f'test = "{self.rules.test}"'
            raise InputError(
                f"{key} works on levels, and `criterion` takes their place. Remove one."
            )

    def compare(self, smaller: Fit, larger: Fit, effect: Effect, base: Fit) -> LikelihoodRatio:
        ratio = self._shown.compare(smaller, larger, effect, base)
        if effect.subjects:
            return ratio._replace(penalty=math.log(effect.subjects))
        return ratio._replace(penalty=penalty(self.rules.criterion, base))

    def describe(self) -> str:
        return self._shown.describe()

    def passes(self, ratio: LikelihoodRatio, level: float) -> bool:
        """At a level of 1 any gain in likelihood will do, and the criterion only ranks."""
        if level >= 1:
            return super().passes(ratio, level)
        return ratio.decided and self.weakness(ratio)[0] < 0

    def critical_drop(self, ratio: LikelihoodRatio, level: float) -> float:
        return ratio.penalty * ratio.df if ratio.df else math.inf

    def weakness(self, ratio: LikelihoodRatio, drop: float | None = None) -> Weakness:
        """By how much the effect raises the criterion."""
        drop = ratio.drop if drop is None or not ratio.df else drop
        return ratio.penalty * ratio.df - drop, 0.0

    def words(self, level: float) -> Words:
        name = _SHOWN[self.rules.criterion]
        return Words(
            met=f"a gain in {name}",
            short=f"no gain in {name}",
            adding=f"the effect that lowered {name} most was added while one did",
            removing=f"the effect that did least for {name} was removed while it did not lower it",
        )
