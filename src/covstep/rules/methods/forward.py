"""Forward selection."""

from covstep.rules.methods.method import StepMethod, adding, each_stage
from covstep.rules.settings import Rules
from covstep.rules.walk import Stepper


class Forward(StepMethod):
    """Adds effects until none qualifies, and removes none."""

    keys = ("enter", "start", "test")
    takes_shortcut = True

    def take_steps(self, walk: Stepper) -> str:
        walk.begin_at(walk.start)
        for _ in each_stage(walk):
            while walk.add():
                pass
        had_stages = walk.stage is not None
        walk.stage = None
        return "no effect of the last stage can enter" if had_stages else "no effect can enter"

    def describe(self, rules: Rules) -> str:
        return f"In a forward search, {adding(rules)}."

    def last_level(self, rules: Rules) -> float:
        return rules.enter
