"""The search again, on data that are shifted so as to change one estimate, and with no new fit.

At a shift of s, and with n independent units, a test has

    W = a + b s + c s^2       its Wald statistic, from the likelihood about the final model
    D = n log(1 + W / n)      its drop in -2 loglik

Where the search really made the test, 1 + D is scaled to its real value at s = 0, so that unshifted
data repeat the search. The 1 is there because the ratio of two drops near 0 would be noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from covstep.errors import InputError
from covstep.rules.comparison import DIGITS, LikelihoodRatio
from covstep.rules.effects import BASE, Model, Space
from covstep.rules.fit import Fit
from covstep.rules.methods import METHODS
from covstep.rules.methods.method import StepMethod
from covstep.rules.quadratic import Line, Quadratic
from covstep.rules.reference import LARGE, Stratum
from covstep.rules.settings import Rules
from covstep.rules.steps import Comparison, Trace, to_move
from covstep.rules.tests.test import Direction, Test, Weakness
from covstep.rules.walk import Stepper


@dataclass(frozen=True)
class FinishedSearch:
    """A finished search, with the likelihood about its final model."""

    space: Space
    rules: Rules
    trace: Trace
    quadratic: Quadratic

    @cached_property
    def made(self) -> dict[tuple[Direction, Model, str], Comparison]:
        """Its comparisons, by the direction, the smaller model and the effect."""
        steps = self.trace.steps
        return {(s.direction, row.given, row.effect): row for s in steps for row in s.comparisons}


@dataclass(frozen=True, slots=True)
class ShiftedTest:
    """The test of one effect, at any shift."""

    effect: str
    test: Test
    ratio: LikelihoodRatio
    """For its df, reference distribution and penalty."""
    critical: float
    """The drop above which it passes."""
    parabola: Sequence[float]
    """a, b and c."""
    units: float
    scale: float = 1.0

    def drop(self, shift: float) -> float:
        a, b, c = self.parabola
        wald = max(a + b * shift + c * shift**2, 0.0)
        return self.scale * (1 + self.units * math.log1p(wald / self.units)) - 1

    def passes(self, shift: float) -> bool:
        return self.drop(shift) > self.critical

    def weakness(self, shift: float) -> Weakness:
        return self.test.weakness(self.ratio, round(self.drop(shift), DIGITS))


class Replay(Stepper):
    """The method moves the `free` effects. The others stay as they are in the final model."""

    def __init__(
        self, search: FinishedSearch, line: Line, stratum: Stratum | None, free: Model, start: Model
    ) -> None:
        """`stratum` is that of the shifted estimate, and judges the tests that were never made."""
        self._search = search
        self._line = line
        self._stratum = stratum
        self._held = search.space.without(search.trace.final.model, free)
        self._free = (search.space.closure(free) | search.trace.final.model) - self._held
        self._screen_tests = cache(self._find_tests)
        self._steps: dict[tuple[Direction, Model, int | None, Model], list[ShiftedTest]] = {}
        self._shift = 0.0
        self._model = BASE
        super().__init__(search.space, search.rules, start, self._free)

    def final_model(self, shift: float) -> Model:
        """The model that the search would select at this shift."""
        method = METHODS[self.rules.method]
        assert isinstance(method, StepMethod)
        self._shift = shift
        self.stage = None
        self.pool = self._free if self.rules.screen is None else self._screened()
        try:
            method.take_steps(self)
        except InputError:
            # Two exclusive effects have passed the screen, so backward would not have run.
            return BASE
        return self._model

    @property
    def model(self) -> Model:
        return self._model

    def begin_at(self, model: Model) -> None:
        self._model = self._held | (model & self._free)

    def add(self) -> bool:
        qualified = [test for test in self._step("forward") if test.passes(self._shift)]
        if winner := to_move("forward", qualified, self._weakness):
            self._model |= {winner.effect}
        return winner is not None

    def remove(self) -> bool:
        failing = [test for test in self._step("backward") if not test.passes(self._shift)]
        if loser := to_move("backward", failing, self._weakness):
            self._model -= {loser.effect}
        return loser is not None

    def _weakness(self, test: ShiftedTest) -> Weakness:
        return test.weakness(self._shift)

    def _step(self, direction: Direction) -> list[ShiftedTest]:
        """The tests of the next step. Most shifts come to the same steps."""
        key = direction, self._model, self.stage, self.pool
        if key not in self._steps:
            names = self.entrants() if direction == "forward" else self.leavers()
            self._steps[key] = self._find_tests(direction, self._model, tuple(names))
        return self._steps[key]

    def _screened(self) -> Model:
        """The free effects that get through the screen. The others pass it as they really did."""
        passed = set()
        for row in self._search.trace.steps[0].comparisons:
            name = row.effect
            if name in self._free:
                tests = self._screen_tests("screen", row.given, (name,))
                passes = all(test.passes(self._shift) for test in tests)
            else:
                passes = row.decision != "rejected"
            if passes or self.is_exempt(name):
                passed.add(name)
        return self._free & self.space.closure(passed)

    def _find_tests(
        self, direction: Direction, model: Model, names: tuple[str, ...]
    ) -> list[ShiftedTest]:
        """The tests of one step, without those that were undecided."""
        rules = self.rules
        test = self.screen_test if direction == "screen" else self.test
        level = {"screen": rules.screen, "forward": rules.enter, "backward": rules.stay}[direction]
        units = min(self._stratum.units, LARGE) if self._stratum else LARGE
        tests = []
        for name, parabola in zip(names, self._search.quadratic.wald(model, names, self._line)):
            real = self._search.made.get((direction, model - {name}, name))
            ratio = real.ratio if real and real.ratio else self._never_made(test, name)
            if not ratio.decided:
                continue
            critical = test.critical_drop(ratio, level or 1.0)
            shifted = ShiftedTest(name, test, ratio, critical, parabola, units)
            if real:
                shifted = replace(shifted, scale=(1 + real.drop) / (1 + shifted.drop(0.0)))
            tests.append(shifted)
        return tests

    def _never_made(self, test: Test, name: str) -> LikelihoodRatio:
        """A ratio with the effect's df and no drop."""
        effect = self.space.effects[name]
        base = self._search.trace.base
        df = len(self._search.quadratic.columns[name]) if effect.df is None else effect.df
        strata = {name: self._stratum} if self._stratum else {}
        parameters = (base.parameters or 0) + df
        larger = Fit(base.loglik, parameters, model=frozenset([name]), strata=strata)
        return test.compare(base, larger, effect, base)
