"""What every method has, and what the methods that take steps share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from covstep.rules.effects import Model, Space
from covstep.rules.fit import Fit
from covstep.rules.settings import Rules
from covstep.rules.tests import step_test
from covstep.rules.walk import Stepper, Walk


class Ending(NamedTuple):
    """What a method leaves, beside the walk's last model."""

    stopped: str
    subsets: tuple[Fit, ...] = ()


class Method(ABC):
    """A way of searching: what it needs of the plan, how it searches, and its words."""

    keys: tuple[str, ...] = ()
    """Those of "enter", "stay", "start" and "test" in `[search]` that it uses."""
    default_stay = 0.05
    takes_steps = False
    """Whether it adds and removes one effect at a time. If not, it compares whole models."""
    takes_shortcut = False

    def check(self, space: Space, rules: Rules) -> None:  # noqa: B027
        """Refuse, before any fit, rules that it cannot run."""

    @abstractmethod
    def search(self, walk: Walk) -> Ending:
        """Leave the walk at the selected model."""

    @abstractmethod
    def describe(self, rules: Rules) -> str:
        """Its sentence in the methods paragraph."""

    @abstractmethod
    def first_step(self, space: Space, rules: Rules) -> str:
        """Completes "After the base model, the first step needs ..."."""

    def last_level(self, rules: Rules) -> float:
        """The level that each selected effect had to meet at its last test."""
        return rules.stay


class StepMethod(Method):
    """A method that adds and removes one effect at a time, and so can be replayed."""

    takes_steps = True

    @abstractmethod
    def take_steps(self, walk: Stepper) -> str:
        """Move until the search ends, and say why it did."""

    def search(self, walk: Walk) -> Ending:
        return Ending(self.take_steps(walk))

    def first_step(self, space: Space, rules: Rules) -> str:
        first = space.eligible(space.start)
        count = sum(space.effects[name].stage == space.stages[0] for name in first)
        return f"{'at most ' if rules.shortcut else ''}{count} fits"


def adding(rules: Rules) -> str:
    """How effects were added, in words."""
    return step_test(rules).words(rules.enter).adding


def removing(rules: Rules) -> str:
    """How effects were removed, in words."""
    return step_test(rules).words(rules.stay).removing


def each_alone(space: Space) -> str:
    """The first step of a screen, or of a method that compares whole models, in words."""
    return f"{len(space.reachable())} fits, of each candidate alone"


def first_removals(space: Space, model: Model) -> str:
    """The first step of a method that begins by testing the effects of `model`, in words."""
    return f"the first model and {len(space.removable(model))} fits with one effect removed"


def each_stage(walk: Stepper, last_first: bool = False) -> Iterator[None]:
    """Opens each stage to the walk in turn."""
    stages = sorted(walk.space.stages, reverse=last_first)
    for stage in stages or [1]:
        walk.stage = stage if len(stages) > 1 else None
        yield


def remove_all(walk: Stepper) -> None:
    """Remove effects until all stay."""
    while walk.remove():
        pass


def remove_across_stages(walk: Stepper) -> str:
    """After a search by stages, test the effects of all of them. Empty if there were none."""
    if walk.stage is None:
        return ""
    walk.stage = None
    remove_all(walk)
    return "each stage was settled in turn, and no effect of any stage can leave"
