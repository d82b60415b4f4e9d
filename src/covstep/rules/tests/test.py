"""What every test has. The defaults are those of a likelihood-ratio test at a level."""

import math
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from covstep.rules.comparison import LikelihoodRatio
from covstep.rules.effects import Effect
from covstep.rules.fit import Fit
from covstep.rules.settings import Rules
from covstep.rules.source import FitSource

Direction = Literal["screen", "forward", "backward"]
Ratios = dict[str, LikelihoodRatio]
"""Those of one step, by effect."""
Weakness = tuple[float, float]
"""Sorts effects from the strongest evidence to the weakest. The second number breaks ties."""


class Words(NamedTuple):
    """How a test's decisions are put."""

    met: str
    """What an effect that passes has, such as "p < 0.05"."""
    short: str
    """What one that fails has."""
    adding: str
    """For the methods paragraph: how effects were added."""
    removing: str


class Test(ABC):
    """Judges the likelihood ratios of a step, ranks them, and says how."""

    has_level = True
    needs_strata = False
    """Whether it needs the degrees of freedom of the larger fit."""
    simulates = False
    """Whether its p-values come from simulations, and so are seeded and coarse."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    @abstractmethod
    def compare(self, smaller: Fit, larger: Fit, effect: Effect, base: Fit) -> LikelihoodRatio:
        """Two fits that differ by `effect`, in a search that began with `base`."""

    @abstractmethod
    def describe(self) -> str:
        """For the methods paragraph: what the likelihood-ratio statistic was referred to."""

    def check(self) -> None:  # noqa: B027
        """Refuse, before any fit, rules that it cannot work with."""

    def settle(
        self, ratios: Ratios, level: float, direction: Direction, source: FitSource
    ) -> Ratios:
        """A step's ratios, after any further work that its decision needs."""
        return ratios

    def passes(self, ratio: LikelihoodRatio, level: float) -> bool:
        return ratio.decided and ratio.log_p < math.log(level)

    def critical_drop(self, ratio: LikelihoodRatio, level: float) -> float:
        """The drop in -2 loglik above which it passes."""
        return ratio.reference.critical(level, ratio.df) if ratio.df else math.inf

    def weakness(self, ratio: LikelihoodRatio, drop: float | None = None) -> Weakness:
        """Sorts the strongest evidence first. With a `drop`, as if the ratio had that one."""
        if drop is None:
            return ratio.log_p, -ratio.drop
        return ratio.reference.log_p(drop, ratio.df), -drop

    def words(self, level: float) -> Words:
        return Words(
            met=f"p < {level:g}",
            short=f"p >= {level:g}",
            adding=f"the effect with the smallest p was added while p < {level:g}",
            removing=f"the effect with the largest p was removed while p ≥ {level:g}",
        )
