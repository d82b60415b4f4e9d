"""Stepwise covariate modelling as pharmacometricians know it (Jonsson and Karlsson, 1998)."""

from covstep.rules.methods.forward import Forward
from covstep.rules.methods.method import StepMethod, adding, remove_all, removing
from covstep.rules.settings import Rules
from covstep.rules.walk import Stepper


class Scm(StepMethod):
    """All of forward selection, and then all of backward elimination."""

    keys = ("enter", "stay", "start", "test")
    default_stay = 0.01
    takes_shortcut = True

    def take_steps(self, walk: Stepper) -> str:
        Forward().take_steps(walk)
        remove_all(walk)
        return "the forward phase ended, and no effect can leave"

    def describe(self, rules: Rules) -> str:
        return f"In a forward phase, {adding(rules)}; then, in a backward phase, {removing(rules)}."
