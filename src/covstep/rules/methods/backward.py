"""Backward elimination."""

from covstep.rules.effects import Model, Space
from covstep.rules.methods.method import (
    StepMethod,
    each_stage,
    first_removals,
    remove_across_stages,
    remove_all,
    removing,
)
from covstep.rules.settings import Rules
from covstep.rules.walk import Stepper


class Backward(StepMethod):
    """Starts from every candidate, and removes effects until all stay."""

    keys = ("stay", "test")

    def check(self, space: Space, rules: Rules) -> None:
        if rules.screen is None:
            _refuse_exclusive(space, space.reachable())

    def take_steps(self, walk: Stepper) -> str:
        _refuse_exclusive(walk.space, walk.pool)
        walk.begin_at(walk.pool)
        for _ in each_stage(walk, last_first=True):
            remove_all(walk)
        return remove_across_stages(walk) or "no effect can leave"

    def describe(self, rules: Rules) -> str:
        return f"Starting from the model with every candidate, {removing(rules)}."

    def first_step(self, space: Space, rules: Rules) -> str:
        if first := space.reachable():
            return first_removals(space, first)
        return super().first_step(space, rules)


def _refuse_exclusive(space: Space, pool: Model) -> None:
    subject = "backward starts from every candidate, and these"
    space.refuse_conflict(pool, subject, "Keep one of them, or use another method.")
