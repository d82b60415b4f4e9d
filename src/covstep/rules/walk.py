"""The three moves that the methods are made of: screen, add and remove."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

from covstep.errors import SearchError
from covstep.rules.comparison import LikelihoodRatio, compare
from covstep.rules.effects import BASE, Model, Space
from covstep.rules.fit import Fit, Prediction
from covstep.rules.settings import Rules
from covstep.rules.shortcut import contenders
from covstep.rules.source import FitSource
from covstep.rules.steps import Comparison, Decision, Step, to_move
from covstep.rules.tests import level_test, step_test
from covstep.rules.tests.test import Direction, Ratios, Test


class Stepper(ABC):
    """What a method that takes steps drives: a real search, or a replay of one."""

    def __init__(self, space: Space, rules: Rules, start: Model, pool: Model) -> None:
        self.space = space
        self.rules = rules
        self.start = start
        self.pool = pool
        """The effects that may enter or leave."""
        self.stage: int | None = None
        """If set, only its effects may."""
        self.test = step_test(rules)
        self.screen_test = level_test(rules)

    @property
    @abstractmethod
    def model(self) -> Model:
        """Where it stands."""

    @abstractmethod
    def begin_at(self, model: Model) -> None:
        """Stand at the method's first model."""

    @abstractmethod
    def add(self) -> bool:
        """Add the strongest effect that qualifies. False when there is none."""

    @abstractmethod
    def remove(self) -> bool:
        """Drop the weakest effect that fails `stay`. False when all stay."""

    def entrants(self) -> list[str]:
        """The effects that a forward step tests."""
        return self._movable(self.space.eligible(self.model))

    def leavers(self) -> list[str]:
        """The effects that a backward step tests."""
        return self._movable(self.space.removable(self.model))

    def is_exempt(self, name: str) -> bool:
        """Whether it passes the screen whatever its p."""
        return self.space.effects[name].justified or name in self.space.start

    def _movable(self, names: Iterable[str]) -> list[str]:
        effects = self.space.effects
        return [n for n in names if n in self.pool and self.stage in (None, effects[n].stage)]


class Walk(Stepper):
    """Where one pass of a method stands, and how it got there."""

    def __init__(
        self, space: Space, rules: Rules, source: FitSource, on_step: Callable[[Step], None] | None
    ) -> None:
        """Without `on_step` no steps are kept, for callers that want only the final model."""
        super().__init__(space, rules, space.start, space.reachable())
        self.source = source
        self._on_step = on_step
        self.steps: list[Step] = []
        self.path: list[str] = []
        self.stuck = False
        """The current fit proved short of its maximum, so nothing can be tested against it."""
        (self.base,) = source.fits([BASE], None)
        if fault := self.base.fault:
            raise SearchError(f"The base model cannot be used: {fault}.")
        self.current = self.base
        self.visited = [self.base]

    @property
    def model(self) -> Model:
        return self.current.model

    def begin_at(self, model: Model) -> None:
        if not model:
            return
        (first,) = self.source.fits([model], self.base)
        if not (ratio := compare(self.base, first)).decided:
            label = self.space.label(model)
            raise SearchError(f"The first model, {label}, cannot be used: {ratio.reason}.")
        self.current = first
        self.visited = [first]

    def screen(self, level: float) -> None:
        """Narrow the pool to the effects that show promise alone."""
        test = self.screen_test
        ratios = test.settle(self._each_alone(), level, "screen", self.source)
        words = test.words(level)
        passed = {
            name: words.met if ratio.decided else f"{ratio.reason}; handed on to the search"
            for name, ratio in ratios.items()
            if test.passes(ratio, level) or not ratio.decided
        }
        admitted = self._admitted(passed)
        self.pool = frozenset(admitted)

        def judge(name: str) -> Comparison:
            ratio = ratios[name]
            if name in admitted:
                return _comparison(name, ratio, "qualified", admitted[name])
            return _comparison(name, ratio, "rejected", ratio.reason or words.short)

        self.record("screen", test, level, map(judge, ratios))

    def add(self) -> bool:
        names = self.entrants()
        if self.stuck or not names:
            return False
        test = self.test
        level = self.rules.enter
        predicted = self.source.predictions(self.current, names) if self.rules.shortcut else {}
        ratios = test.settle(self._additions(names, predicted), level, "forward", self.source)
        qualified = [name for name in names if name in ratios and test.passes(ratios[name], level)]
        winner = to_move("forward", qualified, lambda name: test.weakness(ratios[name]))
        words = test.words(level)

        def judge(name: str) -> Comparison:
            prediction = predicted.get(name)
            if name not in ratios:
                place = f"behind {winner}" if winner else f"short of {words.met}"
                reason = f"predicted to be well {place}"
                return Comparison(name, self.model, "skipped", reason, None, prediction)
            ratio = ratios[name]
            if name == winner:
                return _comparison(
                    name, ratio, "added", f"the strongest with {words.met}", prediction
                )
            if name in qualified:
                reason = f"{words.met}, but {winner} ranks first"
                return _comparison(name, ratio, "qualified", reason, prediction)
            return _comparison(name, ratio, "rejected", ratio.reason or words.short, prediction)

        self.record("forward", test, level, map(judge, names))
        if winner is not None:
            self._move(f"+{winner}", ratios[winner].larger)
        return winner is not None

    def remove(self) -> bool:
        names = self.leavers()
        if self.stuck or not names:
            return False
        test = self.test
        level = self.rules.stay
        ratios = test.settle(self._removals(names), level, "backward", self.source)
        failing = [n for n in names if ratios[n].decided and not test.passes(ratios[n], level)]
        self.stuck = any(ratio.inverted for ratio in ratios.values())
        if self.stuck:
            # A short fit understates every D: an effect that passes is safe, one that fails is not.
            reason = "the current model is short of its maximum, so this D is too small"
            for name in failing:
                ratios[name] = LikelihoodRatio(ratios[name].smaller, self.current, reason=reason)
            failing = []
        loser = to_move("backward", failing, lambda name: test.weakness(ratios[name]))
        words = test.words(level)

        def judge(name: str) -> Comparison:
            ratio = ratios[name]
            if name == loser:
                reason = ratio.reason or f"the weakest with {words.short}"
                return _comparison(name, ratio, "removed", reason)
            if name in failing:
                reason = f"{ratio.reason or words.short}, but {loser} leaves first"
                return _comparison(name, ratio, "qualified", reason)
            return _comparison(name, ratio, "retained", words.met)

        self.record("backward", test, level, map(judge, names))
        if loser is not None:
            self._move(f"-{loser}", ratios[loser].smaller)
        return loser is not None

    def record(
        self, direction: Direction, test: Test, level: float | None, rows: Iterable[Comparison]
    ) -> None:
        """Keep a step, and tell whoever listens."""
        if self._on_step:
            level = level if test.has_level else None
            step = Step(len(self.steps) + 1, direction, test, level, tuple(rows), self.stage)
            self.steps.append(step)
            self._on_step(step)

    def _each_alone(self) -> Ratios:
        """Each effect of the pool, given just those that it requires."""
        names = self.space.ordered(self.pool)
        larger = [self.space.closure([name]) for name in names]
        smaller = [model - {name} for model, name in zip(larger, names)]
        fits = self.source.fits(smaller + larger, self.base)
        return {
            name: self._compare(self.screen_test, without, with_it, name)
            for name, without, with_it in zip(names, fits, fits[len(names) :])
        }

    def _additions(self, names: list[str], predicted: Mapping[str, Prediction]) -> Ratios:
        """Each effect added to the current model, but for those that the shortcut skips."""
        ratios: Ratios = {}
        while batch := contenders(names, predicted, ratios, self.test, self.rules.enter):
            fits = self.source.fits([self.model | {name} for name in batch], self.current)
            for name, fit in zip(batch, fits):
                ratios[name] = self._compare(self.test, self.current, fit, name)
        return ratios

    def _removals(self, names: list[str]) -> Ratios:
        """Each effect removed from the current model."""
        fits = self.source.fits([self.model - {name} for name in names], self.current)
        return {
            name: self._compare(self.test, fit, self.current, name)
            for name, fit in zip(names, fits)
        }

    def _compare(self, test: Test, smaller: Fit, larger: Fit, name: str) -> LikelihoodRatio:
        if test.needs_strata and name not in larger.strata:
            larger = self.source.with_strata(larger)
        return test.compare(smaller, larger, self.space.effects[name], self.base)

    def _admitted(self, passed: Mapping[str, str]) -> dict[str, str]:
        """The effects that get through a screen, each with its reason."""
        reasons = {}
        for name in self.space.ordered(self.pool):
            if name in passed:
                reasons[name] = passed[name]
            elif self.is_exempt(name):
                role = "a start effect" if name in self.space.start else "justified"
                reasons[name] = f"{role}, so it passes whatever its p"
        for name in list(reasons):
            for needed in self.space.closure([name]):
                reasons.setdefault(needed, f"required by {name}")
        return reasons

    def _move(self, change: str, fit: Fit) -> None:
        self.path.append(change)
        self.visited.append(fit)
        self.current = fit


def _comparison(
    name: str,
    ratio: LikelihoodRatio,
    decision: Decision,
    reason: str,
    prediction: Prediction | None = None,
) -> Comparison:
    """With the decision and its reason, unless the ratio is undecided."""
    if not ratio.decided:
        decision = "undecided"
        reason = reason if reason.startswith(ratio.reason) else ratio.reason
    return Comparison(name, ratio.smaller.model, decision, reason, ratio, prediction)
