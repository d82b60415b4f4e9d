"""A sequential Monte Carlo test, for the comparisons that decide a step. F serves the others."""

import math

from covstep.rules.comparison import CHI_SQUARE, LikelihoodRatio
from covstep.rules.reference import ROUND, Simulated, is_settled
from covstep.rules.source import FitSource
from covstep.rules.tests.f_test import FORMULA, FTest
from covstep.rules.tests.test import Direction, Ratios, Weakness

DOUBT = math.log(5)
"""Within this of the level, a log p is worth simulating though it does not lead its step."""


class SimulatedTest(FTest):
    """Refers the drop in -2 loglik to those of data that lack the effect."""

    simulates = True

    def describe(self) -> str:
        return (
            "For the tests that decided a step, its null distribution was simulated (seed "
            f"{self.rules.seed}) until the decision was clear. The others were ranked through "
            + FORMULA
        )

    def weakness(self, ratio: LikelihoodRatio, drop: float | None = None) -> Weakness:
        """By F, since a simulated p is too coarse to rank by."""
        drop = ratio.drop if drop is None else drop
        reference = ratio.larger.strata.get(ratio.effect, CHI_SQUARE)
        return reference.log_p(drop, ratio.df), -drop

    def settle(
        self, ratios: Ratios, level: float, direction: Direction, source: FitSource
    ) -> Ratios:
        if direction == "screen":
            return ratios | {
                name: self._simulate(ratio, level, source)
                for name, ratio in ratios.items()
                if abs(ratio.log_p - math.log(level)) < DOUBT
            }
        return self._settle_move(dict(ratios), level, direction == "forward", source)

    def _settle_move(self, ratios: Ratios, level: float, adding: bool, source: FitSource) -> Ratios:
        """Simulate the ratio that leads the step, and the next ones while the move is in doubt."""
        decided = (name for name, ratio in ratios.items() if ratio.decided)
        names = sorted(decided, key=lambda name: self.weakness(ratios[name]))
        for place, name in enumerate(names if adding else reversed(names)):
            from_moving = (ratios[name].log_p - math.log(level)) * (1 if adding else -1)
            if place and from_moving > DOUBT:
                break
            ratios[name] = self._simulate(ratios[name], level, source)
            if ratios[name].decided and self.passes(ratios[name], level) == adding:
                break
        return ratios

    def _simulate(self, ratio: LikelihoodRatio, level: float, source: FitSource) -> LikelihoodRatio:
        """Round after round, until it is clear on which side of the level p lies."""
        if not ratio.decided or not ratio.df or level >= 1:
            return ratio
        drops: list[float] = []
        tried = 0
        while not drops or not is_settled(drops, ratio.drop, level):
            numbers = range(tried, tried + ROUND)
            found = source.null_drops(ratio.smaller, ratio.larger, self.rules.seed, numbers)
            drops += [drop for drop in found if drop is not None]
            tried += ROUND
            if len(drops) < 0.9 * tried:
                reason = f"{tried - len(drops)} of {tried} simulated data sets could not be fitted"
                return LikelihoodRatio(ratio.smaller, ratio.larger, reason=reason)
        return ratio.against(Simulated(tuple(drops)))
