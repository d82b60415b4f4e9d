"""The three moves that the stepwise methods are made of: screen, add and remove."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Literal, Protocol

from covstep.errors import InputError, SearchError
from covstep.rules.comparison import Comparison, Decision, Direction, Step, Test, compare
from covstep.rules.effects import BASE, Effect, Model, Space
from covstep.rules.fit import Fit, Prediction
from covstep.rules.reference import ROUND, Simulated, TestName, is_settled
from covstep.rules.shortcut import contenders

Method = Literal["stepwise", "forward", "backward", "scm", "best_subset"]
Criterion = Literal["bic", "aic", "bic_subjects"]
CRITERIA = {"aic": "AIC", "bic": "BIC", "bic_subjects": "BIC by subjects"}
_FORMAT_1_FIELDS = 6
DOUBT = math.log(5)
"""Within this of the level, a log p is worth simulating though it does not lead its step."""


@dataclass(frozen=True)
class Rules:
    """How a search decides. A new field's default must be what stored runs did."""

    method: Method = "stepwise"
    enter: float = 0.05
    stay: float = 0.05
    screen: float | None = None
    criterion: Criterion = "bic"
    shortcut: bool = False
    test: TestName = "chisq"
    seed: int = 1
    steered: bool = False
    """Whether `criterion` takes the place of `enter` and `stay`."""

    def signature(self) -> str:
        """Stored runs are known by it, so a later field appears only where it is in use."""
        shown = (
            f"{f.name}={getattr(self, f.name)!r}"
            for place, f in enumerate(fields(self))
            if place < _FORMAT_1_FIELDS or getattr(self, f.name) != f.default
        )
        return f"Rules({', '.join(shown)})"


def penalty(name: Criterion, base: Fit) -> float:
    """For each parameter."""
    if name == "aic":
        return 2.0
    if not base.basis.observations:
        raise InputError(
            'BIC needs the number of observations. Give `observations`, or set criterion = "aic".'
        )
    return math.log(base.basis.observations)


def cost(effect: Effect, rules: Rules, base: Fit) -> float | None:
    """The penalty for each of an effect's parameters, if a criterion steers the search."""
    if not rules.steered:
        return None
    return math.log(effect.subjects) if effect.subjects else penalty(rules.criterion, base)


class Source(Protocol):
    """Where a method gets its fits. One model always has the same one."""

    def fits(self, models: Sequence[Model], parent: Fit | None) -> list[Fit]: ...

    def with_strata(self, fit: Fit) -> Fit:
        """The same fit, with every stratum that its fitter can give."""

    def predictions(self, parent: Fit, names: Sequence[str]) -> Mapping[str, Prediction]: ...

    def null_drops(
        self, smaller: Fit, larger: Fit, seed: int, numbers: range
    ) -> list[float | None]:
        """The drops on data without the effect, one for each number. None where a fit failed."""


class Stepper(ABC):
    """What a stepwise method drives: a real search, or a replay of one."""

    def __init__(self, space: Space, rules: Rules, start: Model, pool: Model) -> None:
        self.space, self.rules, self.start = space, rules, start
        self.pool = pool
        """The effects that may enter or leave."""
        self.stage: int | None = None
        """If set, only its effects may."""

    @property
    @abstractmethod
    def model(self) -> Model: ...

    @abstractmethod
    def begin_at(self, model: Model) -> None: ...

    @abstractmethod
    def add(self) -> bool:
        """Add the strongest effect that qualifies. False when there is none."""

    @abstractmethod
    def remove(self) -> bool:
        """Drop the weakest effect that fails `stay`. False when all stay."""

    def entrants(self) -> list[str]:
        return self._open(self.space.eligible(self.model))

    def leavers(self) -> list[str]:
        return self._open(self.space.removable(self.model))

    def is_exempt(self, name: str) -> bool:
        """Whether it passes the screen whatever its p."""
        return self.space.effects[name].justified or name in self.space.start

    def _open(self, names: Iterable[str]) -> list[str]:
        stage, effects = self.stage, self.space.effects
        return [n for n in names if n in self.pool and stage in (None, effects[n].stage)]


class Walk(Stepper):
    """Where one pass of a method stands, and how it got there."""

    def __init__(
        self, space: Space, rules: Rules, source: Source, on_step: Callable[[Step], None] | None
    ) -> None:
        """Without `on_step` no steps are kept, for callers that want only the final model."""
        super().__init__(space, rules, space.start, space.reachable())
        self.source, self._on_step = source, on_step
        self.steps: list[Step] = []
        self.path: list[str] = []
        self.stuck = False
        """The current fit proved short of its maximum, so nothing can be tested against it."""
        self.base = self.current = source.fits([BASE], None)[0]
        if fault := self.base.fault:
            raise SearchError(f"The base model cannot be used: {fault}.")
        self.visited = [self.base]

    @property
    def model(self) -> Model:
        return self.current.model

    def begin_at(self, model: Model) -> None:
        if not model:
            return
        first = self.source.fits([model], self.base)[0]
        if not (test := compare(self.base, first)).decided:
            label = self.space.label(model)
            raise SearchError(f"The first model, {label}, cannot be used: {test.reason}.")
        self.current = first
        self.visited = [first]

    def _alone(self) -> dict[str, Test]:
        """Each effect of the pool, given just those that it requires."""
        names = self.space.ordered(self.pool)
        models = [self.space.closure([name]) for name in names]
        givens = [model - {name} for model, name in zip(models, names)]
        fits = self.source.fits(givens + models, self.base)
        return dict(zip(names, map(self._test, fits, fits[len(names) :], names)))

    def _admitted(self, passed: Mapping[str, str]) -> dict[str, str]:
        """The effects that get through a screen, each with its reason."""
        why = {}
        for name in self.space.ordered(self.pool):
            if name in passed:
                why[name] = passed[name]
            elif self.is_exempt(name):
                role = "a start effect" if name in self.space.start else "justified"
                why[name] = f"{role}, so it passes whatever its p"
        for name in list(why):
            for needed in self.space.closure([name]):
                why.setdefault(needed, f"required by {name}")
        return why

    def screen(self, level: float) -> None:
        """Narrow the pool to the effects that show promise alone."""
        tests = self._alone()
        for name in tests if self.rules.test == "simulated" else ():
            if abs(tests[name].log_p - math.log(level)) < DOUBT:
                tests[name] = self._simulated(tests[name], level)
        why = self._admitted(
            {
                name: f"p < {level:g}"
                if test.decided
                else f"{test.reason}; handed on to the search"
                for name, test in tests.items()
                if test.passes(level) or not test.decided
            }
        )
        self.pool = frozenset(why)

        def judge(name: str, test: Test) -> Comparison:
            decision: Decision = "qualified" if name in why else "rejected"
            return _comparison(
                name, test, decision, why.get(name, test.reason or f"p >= {level:g}")
            )

        self.record("screen", level, (judge(name, test) for name, test in tests.items()))

    def add(self) -> bool:
        model, level = self.current.model, self.rules.enter
        names = self.entrants()
        if self.stuck or not names:
            return False
        predicted = self.source.predictions(self.current, names) if self.rules.shortcut else {}
        tests: dict[str, Test] = {}
        while batch := contenders(names, predicted, tests, level):
            fits = self.source.fits([model | {name} for name in batch], self.current)
            tests |= {
                name: self._step_test(self.current, fit, name) for name, fit in zip(batch, fits)
            }
        self._confirm(tests, level, adding=True)
        qualified = [name for name in names if name in tests and tests[name].passes(level)]
        winner = min(qualified, key=lambda name: tests[name].weakness, default=None)

        met, short = self._words(level)

        def judge(name: str) -> Comparison:
            guess = predicted.get(name)
            if name not in tests:
                place = f"behind {winner}" if winner else f"short of p < {level:g}"
                return Comparison(
                    name, model, "skipped", f"predicted to be well {place}", None, guess
                )
            test = tests[name]
            if name == winner:
                return _comparison(name, test, "added", f"the strongest with {met}", guess)
            if name in qualified:
                reason = f"{met}, but {winner} ranks first"
                return _comparison(name, test, "qualified", reason, guess)
            return _comparison(name, test, "rejected", test.reason or short, guess)

        self.record("forward", level, map(judge, names))
        if winner is not None:
            self._move(f"+{winner}", tests[winner].larger)
        return winner is not None

    def remove(self) -> bool:
        model, level = self.current.model, self.rules.stay
        names = self.leavers()
        if self.stuck or not names:
            return False
        fits = self.source.fits([model - {name} for name in names], self.current)
        tests = {name: self._step_test(fit, self.current, name) for name, fit in zip(names, fits)}
        self._confirm(tests, level, adding=False)
        failing = [name for name, test in tests.items() if test.decided and not test.passes(level)]
        self.stuck = any(test.inverted for test in tests.values())
        if self.stuck:
            # A short fit understates every D: an effect that passes is safe, one that fails is not.
            reason = "the current model is short of its maximum, so this D is too small"
            tests |= {
                name: Test(tests[name].smaller, self.current, reason=reason) for name in failing
            }
            failing = []
        loser = max(reversed(failing), key=lambda name: tests[name].weakness, default=None)

        met, short = self._words(level)

        def judge(name: str, test: Test) -> Comparison:
            if name == loser:
                reason = test.reason or f"the weakest with {short}"
                return _comparison(name, test, "removed", reason)
            if name in failing:
                reason = f"{test.reason or short}, but {loser} leaves first"
                return _comparison(name, test, "qualified", reason)
            return _comparison(name, test, "retained", met)

        self.record("backward", level, (judge(name, test) for name, test in tests.items()))
        if loser is not None:
            self._move(f"-{loser}", tests[loser].smaller)
        return loser is not None

    def _test(self, smaller: Fit, larger: Fit, name: str) -> Test:
        if self.rules.test == "chisq":
            return compare(smaller, larger)
        known = larger if name in larger.strata else self.source.with_strata(larger)
        return compare(smaller, known, name)

    def _step_test(self, smaller: Fit, larger: Fit, name: str) -> Test:
        test = self._test(smaller, larger, name)
        each = cost(self.space.effects[name], self.rules, self.base)
        return test if each is None else test._replace(penalty=each)

    def _words(self, level: float) -> tuple[str, str]:
        """For an effect that passes, and for one that does not."""
        if self.rules.steered:
            name = CRITERIA[self.rules.criterion]
            return f"a gain in {name}", f"no gain in {name}"
        return f"p < {level:g}", f"p >= {level:g}"

    def _confirm(self, tests: dict[str, Test], level: float, adding: bool) -> None:
        """Simulate the test that leads the step, and the next ones while the move is in doubt."""
        if self.rules.test != "simulated":
            return
        names = sorted((n for n in tests if tests[n].decided), key=lambda n: tests[n].weakness)
        for place, name in enumerate(names if adding else reversed(names)):
            beyond = (tests[name].log_p - math.log(level)) * (1 if adding else -1)
            if place and beyond > DOUBT:
                return
            test = tests[name] = self._simulated(tests[name], level)
            if test.decided and test.passes(level) == adding:
                return

    def _simulated(self, test: Test, level: float) -> Test:
        if test.statistic is None or not test.df or level >= 1:
            return test
        drops, tried = list[float](), 0
        while not drops or not is_settled(drops, test.statistic, level):
            numbers, tried = range(tried, tried + ROUND), tried + ROUND
            found = self.source.null_drops(test.smaller, test.larger, self.rules.seed, numbers)
            drops += [drop for drop in found if drop is not None]
            if len(drops) < 0.9 * tried:
                reason = f"{tried - len(drops)} of {tried} simulated data sets could not be fitted"
                return Test(test.smaller, test.larger, reason=reason)
        return test.against(Simulated(tuple(drops)))

    def record(self, direction: Direction, level: float | None, rows: Iterable[Comparison]) -> None:
        if self._on_step:
            level = None if self.rules.steered and direction != "screen" else level
            self.steps.append(Step(len(self.steps) + 1, direction, level, tuple(rows), self.stage))
            self._on_step(self.steps[-1])

    def _move(self, change: str, fit: Fit) -> None:
        self.path.append(change)
        self.visited.append(fit)
        self.current = fit


def _comparison(
    name: str, test: Test, decision: Decision, reason: str, prediction: Prediction | None = None
) -> Comparison:
    if not test.decided:
        decision, reason = "undecided", reason if reason.startswith(test.reason) else test.reason
    return Comparison(name, test.smaller.model, decision, reason, test, prediction)
