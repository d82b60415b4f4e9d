"""Stepwise selection (Efroymson, 1960)."""

from covstep.errors import InputError
from covstep.rules.effects import Space
from covstep.rules.methods.method import (
    StepMethod,
    adding,
    each_stage,
    first_removals,
    remove_across_stages,
    remove_all,
    removing,
)
from covstep.rules.settings import Rules
from covstep.rules.steps import CYCLE
from covstep.rules.walk import Stepper


class Stepwise(StepMethod):
    """After each addition, removes whatever no longer stays."""

    keys = ("enter", "stay", "start", "test")
    takes_shortcut = True

    def check(self, space: Space, rules: Rules) -> None:
        if rules.stay < rules.enter:
            raise InputError(
                f"stay ({rules.stay:g}) is below enter ({rules.enter:g}), so stepwise would remove "
                'what it just added. Raise stay, or use method = "scm" (forward, then backward).'
            )

    def take_steps(self, walk: Stepper) -> str:
        walk.begin_at(walk.start)
        for _ in each_stage(walk):
            remove_all(walk)
            seen = {walk.model}
            while walk.add():
                remove_all(walk)
                if walk.model in seen:
                    return CYCLE
                seen.add(walk.model)
        return remove_across_stages(walk) or "no effect can enter and none can leave"

    def describe(self, rules: Rules) -> str:
        return f"In a stepwise search, {adding(rules)}; after each addition, {removing(rules)}."

    def first_step(self, space: Space, rules: Rules) -> str:
        if space.start:
            return first_removals(space, space.start)
        return super().first_step(space, rules)
