"""The search methods."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from covstep.errors import InputError
from covstep.rules.best_subset import best_subsets, criterion, limit_subsets
from covstep.rules.comparison import Step
from covstep.rules.effects import Space
from covstep.rules.fit import Fit
from covstep.rules.walk import Rules, Source, Stepper, Walk

CYCLE = "an addition led back to an earlier model"
STUCK = "the current model is short of its maximum, so nothing can be tested against it"


def _stages(walk: Stepper, last_first: bool = False) -> Iterator[None]:
    """Opens each stage in turn."""
    stages = sorted(walk.space.stages, reverse=last_first)
    for stage in stages or [1]:
        walk.stage = stage if len(stages) > 1 else None
        yield


def stepwise(walk: Stepper) -> str:
    walk.begin_at(walk.start)
    for _ in _stages(walk):
        _remove_all(walk)
        seen = {walk.model}
        while walk.add():
            _remove_all(walk)
            if walk.model in seen:
                return CYCLE
            seen.add(walk.model)
    return _after_stages(walk) or "no effect can enter and none can leave"


def forward(walk: Stepper) -> str:
    walk.begin_at(walk.start)
    for _ in _stages(walk):
        while walk.add():
            pass
    stage, walk.stage = walk.stage, None
    return "no effect of the last stage can enter" if stage else "no effect can enter"


def backward(walk: Stepper) -> str:
    _refuse_exclusive_start(walk.space, walk.pool)
    walk.begin_at(walk.pool)
    for _ in _stages(walk, last_first=True):
        _remove_all(walk)
    return _after_stages(walk) or "no effect can leave"


def _after_stages(walk: Stepper) -> str:
    if walk.stage is None:
        return ""
    walk.stage = None
    _remove_all(walk)
    return "each stage was settled in turn, and no effect of any stage can leave"


def scm(walk: Stepper) -> str:
    forward(walk)
    _remove_all(walk)
    return "the forward phase ended, and no effect can leave"


def _remove_all(walk: Stepper) -> None:
    while walk.remove():
        pass


STEPWISE_METHODS = {"stepwise": stepwise, "forward": forward, "backward": backward, "scm": scm}


@dataclass(frozen=True)
class Trace:
    """One finished pass of a method."""

    base: Fit
    final: Fit
    steps: tuple[Step, ...]
    path: tuple[str, ...]
    visited: tuple[Fit, ...]
    """The first model, and the model after each move of `path`."""
    subsets: tuple[Fit, ...]
    """For best subset, the best model of each size."""
    stopped: str

    @property
    def complete(self) -> bool:
        decisions = (row.decision for step in self.steps for row in step.comparisons)
        return self.stopped != CYCLE and "undecided" not in decisions


def run_method(
    space: Space,
    rules: Rules,
    source: Source,
    on_step: Callable[[Step], None] | None = lambda step: None,
) -> Trace:
    walk = Walk(space, rules, source, on_step)
    if rules.screen is not None and walk.pool:
        walk.screen(rules.screen)
    subsets: list[Fit] = []
    if rules.method == "best_subset":
        subsets = best_subsets(walk)
        walk.current = min(subsets, key=lambda fit: criterion(fit, rules.criterion, walk.base))
        stopped = f"every subset was fitted or ruled out by a bound on {rules.criterion.upper()}"
    else:
        stopped = STEPWISE_METHODS[rules.method](walk)
    steps, path, visited = tuple(walk.steps), tuple(walk.path), tuple(walk.visited)
    reason = STUCK if walk.stuck else stopped
    return Trace(walk.base, walk.current, steps, path, visited, tuple(subsets), reason)


def check_rules(space: Space, rules: Rules) -> None:
    """Refuse, before any fit, rules that cannot run."""
    if rules.steered and (rules.shortcut or rules.test == "simulated"):
        key = "`shortcut`" if rules.shortcut else 'test = "simulated"'
        raise InputError(f"{key} works on levels, and `criterion` takes their place. Remove one.")
    if rules.method == "best_subset" and rules.criterion == "bic_subjects":
        raise InputError('Best subset needs one penalty for all effects. Use "bic" or "aic".')
    if rules.method == "stepwise" and rules.stay < rules.enter:
        raise InputError(
            f"stay ({rules.stay:g}) is below enter ({rules.enter:g}), so stepwise would remove "
            'what it just added. Raise stay, or use method = "scm" (forward, then backward).'
        )
    if rules.shortcut and rules.method in ("backward", "best_subset"):
        raise InputError(f"`shortcut` serves stepwise, forward and scm, not {rules.method}.")
    if rules.method == "best_subset" and rules.screen is None:
        limit_subsets(space.reachable())
    if rules.method == "backward" and rules.screen is None:
        _refuse_exclusive_start(space, space.reachable())


def _refuse_exclusive_start(space: Space, pool: frozenset[str]) -> None:
    subject = "backward starts from every candidate, and these"
    space.refuse_conflict(pool, subject, "Keep one of them, or use another method.")
