"""The default test, which allows for a small study. `rules/reference.py` has its distribution."""

from covstep.rules.comparison import LikelihoodRatio, compare
from covstep.rules.effects import Effect
from covstep.rules.fit import Fit
from covstep.rules.tests.test import Test

FORMULA = (
    "D = n log(1 + df F / v), with n the independent units at the level where the effect varies, v "
    "the residual degrees of freedom there, and F on (df, v)."
)


class FTest(Test):
    """Refers the drop in -2 loglik to F, on the degrees of freedom where the effect varies."""

    needs_strata = True

    def compare(self, smaller: Fit, larger: Fit, effect: Effect, base: Fit) -> LikelihoodRatio:
        return compare(smaller, larger, effect.name)

    def describe(self) -> str:
        return f"It was referred to an F distribution through {FORMULA}"
