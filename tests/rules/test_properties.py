"""What must hold on any table of likelihoods. The oracles are SciPy and brute force."""

import math
import random
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2

from covstep.adapter import Basis, Effect, Fit, Prediction
from covstep.errors import InputError, SearchError
from covstep.rules.effects import Space
from covstep.rules.reference import log_p
from covstep.rules.settings import Rules
from covstep.running.driver import Driver

seeded = settings(derandomize=True, max_examples=120, deadline=None, database=None)
seeds = st.integers(0, 2**32)
STEPPING = ["stepwise", "forward", "scm"]


@dataclass
class World:
    """Least-squares fits of correlated and aliased columns, with a hierarchy and a group."""

    requires: dict
    group: set
    fits: dict
    order: int = 0

    @classmethod
    def draw(cls, seed, failures=0.0, noise=0.0):
        rng = np.random.default_rng(seed)
        names = list("ABCDEF")[: rng.integers(2, 7)]
        shared = rng.normal(size=(40, 3))
        columns = {}
        for name in names:
            df = rng.integers(1, 4)
            columns[name] = shared @ rng.normal(size=(3, df)) + 0.6 * rng.normal(size=(40, df))
        if rng.random() < 0.3:
            columns[names[-1]][:, 0] = columns[names[0]][:, 0]
        y = shared @ rng.normal(size=3) + rng.normal(size=40)
        fits = {}
        for model in (m for size in range(len(names) + 1) for m in combinations(names, size)):
            x = np.column_stack([np.ones(40), *(columns[name] for name in model)])
            beta, _, rank, _ = np.linalg.lstsq(x, y)
            loglik = -20 * math.log(np.sum((y - x @ beta) ** 2)) + noise * rng.normal()
            fit = Fit(loglik, int(rank), Basis("r", "ML", "id", 40), 1e-6)
            fits[frozenset(model)] = Fit.failed("no") if model and rng.random() < failures else fit
        group = set(names[:2]) if rng.random() < 0.4 else set()
        requires = {name: set() for name in names}
        for index, name in enumerate(names[2:], 2):
            if rng.random() < 0.35:
                requires[name] = {names[rng.integers(1, index)]}
        return cls(requires, group, fits)

    def legal(self, model):
        return len(model & self.group) < 2 and all(self.requires[n] <= model for n in model)

    def p(self, smaller, larger):
        without, with_it = self.fits[smaller], self.fits[larger]
        df = with_it.parameters - without.parameters
        return chi2.sf(2 * (with_it.loglik - without.loglik), df) if df else 1.0

    def fit(self, requests):
        done = [(i, self.fits[frozenset(r.effects)]) for i, r in enumerate(requests)]
        random.Random(self.order).shuffle(done)
        return iter(done)

    def run(self, tasks):
        """Predictions that are as wrong as they like, and sometimes missing."""
        ((_, (_, _, names)),), rng = tasks, random.Random(self.order)
        yield 0, {n: Prediction(rng.uniform(0, 40), 1) for n in names if rng.random() < 0.8}

    def space(self):
        effects = [Effect(name, name, frozenset(needs)) for name, needs in self.requires.items()]
        return Space(effects, [sorted(self.group)])

    def search(self, method, **rules):
        return Driver(self.space(), self).run(Rules(method, **rules))


def story(trace):
    rows = [(s.number, c.effect, c.given, c.decision) for s in trace.steps for c in s.comparisons]
    return rows, trace.final.model, trace.complete, [fit.model for fit in trace.subsets]


@seeded
@given(seeds, st.sampled_from([*STEPPING, "backward", "best_subset"]), st.sampled_from([None, 0.3]))
def test_any_search_ends_keeps_the_hierarchy_and_ignores_finishing_order(seed, method, screen):
    world = World.draw(seed, failures=0.1, noise=seed % 3)
    try:
        trace = world.search(method, screen=screen)
    except (InputError, SearchError):
        assert method == "backward"
        return
    tests = [c.ratio for step in trace.steps for c in step.comparisons]
    models = [fit.model for test in tests for fit in (test.smaller, test.larger)]
    assert all(map(world.legal, [*models, trace.final.model]))
    for step in trace.steps:
        for row in step.comparisons:
            pair = row.ratio.smaller.model, row.ratio.larger.model
            if any(world.fits[model].failure for model in pair):
                assert row.decision == "undecided"
                assert not trace.complete
    world.order = 1
    assert story(world.search(method, screen=screen)) == story(trace)


@seeded
@given(seeds, st.booleans())
def test_a_complete_stepwise_search_ends_where_nothing_can_enter_or_leave(seed, shortcut):
    world = World.draw(seed)
    trace = world.search("stepwise", enter=0.05, stay=0.1, shortcut=shortcut)
    assert trace.complete or "led back" in trace.stopped
    final = trace.final.model
    for name in world.requires if trace.complete else ():
        if world.legal(final ^ {name}):
            p = world.p(final - {name}, final | {name})
            assert p < 0.1 if name in final else p >= 0.05


@seeded
@given(seeds, st.sampled_from(STEPPING))
def test_with_the_shortcut_nothing_moves_or_stops_on_a_prediction(seed, method):
    world = World.draw(seed)
    for step in world.search(method, shortcut=True).steps:
        decisions = {row.decision: row for row in step.comparisons}
        assert "skipped" not in decisions or "added" in decisions
        assert all(row.prediction for row in step.comparisons if row.decision == "skipped")
        if row := decisions.get("added"):
            assert world.p(row.given, row.given | {row.effect}) < 0.05


@seeded
@given(seeds, st.sampled_from(["aic", "bic"]), st.sampled_from([0, 0.15]))
def test_best_subset_equals_brute_force(seed, criterion, failures):
    world = World.draw(seed, failures)
    penalty = 2 if criterion == "aic" else math.log(40)
    scores = {
        model: -2 * fit.loglik + penalty * fit.parameters
        for model, fit in world.fits.items()
        if world.legal(model) and not fit.failure
    }
    best = {}
    for model, score in scores.items():
        best[len(model)] = min(score, best.get(len(model), score))
    trace = world.search("best_subset", criterion=criterion)
    assert {len(fit.model): scores[fit.model] for fit in trace.subsets} == pytest.approx(best)
    assert scores[trace.final.model] == pytest.approx(min(scores.values()))


def test_log_p_is_right_where_the_tail_underflows():
    from scipy.special import log_ndtr

    assert log_p(1700, 1) == pytest.approx(math.log(2) + log_ndtr(-math.sqrt(1700)), rel=1e-12)
    assert log_p(5000, 4) == pytest.approx(-2500 + math.log(2501), rel=1e-12)
    assert log_p(1300, 9) == pytest.approx(chi2.logsf(1300, 9), rel=1e-9)
