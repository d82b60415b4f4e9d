"""The large-sample likelihood-ratio test (Wilks, 1938)."""

from covstep.rules.comparison import LikelihoodRatio, compare
from covstep.rules.effects import Effect
from covstep.rules.fit import Fit
from covstep.rules.tests.test import Test


class ChiSquareTest(Test):
    """Refers the drop in -2 loglik to chi-square."""

    def compare(self, smaller: Fit, larger: Fit, effect: Effect, base: Fit) -> LikelihoodRatio:
        return compare(smaller, larger)

    def describe(self) -> str:
        return "It was referred to chi-square."
