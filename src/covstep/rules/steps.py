"""The record of a search: each step, with what it decided about each effect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from covstep.rules.comparison import LikelihoodRatio
from covstep.rules.effects import Model
from covstep.rules.fit import Fit, Prediction
from covstep.rules.tests.test import Direction, Test, Weakness

T = TypeVar("T")
Decision = Literal["added", "qualified", "rejected", "removed", "retained", "undecided", "skipped"]
CYCLE = "an addition led back to an earlier model"
STUCK = "the current model is short of its maximum, so nothing can be tested against it"


def to_move(
    direction: Direction, qualified: Sequence[T], weakness: Callable[[T], Weakness]
) -> T | None:
    """Of the effects that qualify to enter, the strongest; or to leave, the weakest.

    They come in declared order. In a tie the first enters, and the last leaves.
    """
    if direction == "forward":
        return min(qualified, key=weakness, default=None)
    return max(reversed(qualified), key=weakness, default=None)


@dataclass(frozen=True)
class Comparison:
    """What a step decided about one effect. A skipped one has no likelihood ratio."""

    effect: str
    given: Model
    decision: Decision
    reason: str
    ratio: LikelihoodRatio | None
    prediction: Prediction | None = None

    @property
    def drop(self) -> float:
        """In -2 loglik: as found, or else as predicted."""
        known = self.ratio or self.prediction
        return (known and known.statistic) or 0.0


@dataclass(frozen=True)
class Step:
    """The comparisons that one decision rests on."""

    number: int
    direction: Direction
    test: Test
    level: float | None
    """None where the test needs none."""
    comparisons: tuple[Comparison, ...]
    stage: int | None = None


@dataclass(frozen=True)
class Trace:
    """One finished pass of a method."""

    base: Fit
    final: Fit
    steps: tuple[Step, ...]
    path: tuple[str, ...]
    """Its moves, such as "+WT" and "-AGE"."""
    visited: tuple[Fit, ...]
    """The first model, and the model after each move of `path`."""
    subsets: tuple[Fit, ...]
    """For best subset, the best model of each size."""
    stopped: str
    """Why it ended."""

    @property
    def complete(self) -> bool:
        decisions = (row.decision for step in self.steps for row in step.comparisons)
        return self.stopped != CYCLE and "undecided" not in decisions
