"""The search methods. A new one is a file here, and a line in `METHODS`."""

from collections.abc import Callable

from covstep.errors import InputError, listing
from covstep.rules.effects import Space
from covstep.rules.methods.backward import Backward
from covstep.rules.methods.best_subset import BestSubset
from covstep.rules.methods.forward import Forward
from covstep.rules.methods.method import Method
from covstep.rules.methods.scm import Scm
from covstep.rules.methods.stepwise import Stepwise
from covstep.rules.settings import Rules
from covstep.rules.source import FitSource
from covstep.rules.steps import STUCK, Step, Trace
from covstep.rules.tests import step_test
from covstep.rules.walk import Walk

METHODS: dict[str, Method] = {
    "stepwise": Stepwise(),
    "forward": Forward(),
    "backward": Backward(),
    "scm": Scm(),
    "best_subset": BestSubset(),
}


def check_rules(space: Space, rules: Rules) -> None:
    """Refuse, before any fit, rules that cannot run."""
    method = METHODS[rules.method]
    step_test(rules).check()
    if rules.shortcut and not method.takes_shortcut:
        *first, last = [name for name, other in METHODS.items() if other.takes_shortcut]
        raise InputError(f"`shortcut` serves {listing(first)} and {last}, not {rules.method}.")
    method.check(space, rules)


def run_method(
    space: Space,
    rules: Rules,
    source: FitSource,
    on_step: Callable[[Step], None] | None = lambda step: None,
) -> Trace:
    """One pass of the screen, if there is one, and then of the method."""
    walk = Walk(space, rules, source, on_step)
    if rules.screen is not None and walk.pool:
        walk.screen(rules.screen)
    stopped, subsets = METHODS[rules.method].search(walk)
    return Trace(
        base=walk.base,
        final=walk.current,
        steps=tuple(walk.steps),
        path=tuple(walk.path),
        visited=tuple(walk.visited),
        subsets=subsets,
        stopped=STUCK if walk.stuck else stopped,
    )
