"""The region of selection, against real searches of least-squares fits on shifted data."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import integrate, stats

from covstep.adapter import Basis, Effect, Fit, Prediction, Quadratic, Stratum
from covstep.rules.effects import Space
from covstep.rules.methods import run_method
from covstep.rules.replay import FinishedSearch
from covstep.rules.selection import Selection, reduced_df
from covstep.rules.settings import Rules

N = 150
SHIFTS = np.arange(-4.9, 5, 0.4)
EDGE = stats.t.ppf(0.975, N - 2)


@dataclass
class Regression:
    """A source of fits. Its columns and response have a mean of 0."""

    columns: dict
    y: np.ndarray
    failing: tuple = ()

    def design(self, model):
        return np.column_stack([np.zeros((N, 0)), *(self.columns[name] for name in sorted(model))])

    def fit(self, model):
        if model in map(frozenset, self.failing):
            return Fit.failed("no", model=model)
        x = self.design(model)
        rest = self.y - x @ np.linalg.lstsq(x, self.y)[0]
        strata = dict.fromkeys(model, Stratum(N, N - 1 - x.shape[1]))
        loglik, basis = -N / 2 * math.log(rest @ rest), Basis(observations=N)
        return Fit(loglik, x.shape[1] + 2, basis, 1e-6, model=model, strata=strata)

    def fits(self, models, parent):
        return list(map(self.fit, models))

    def with_strata(self, fit):
        return fit

    def predictions(self, parent, names):
        fits = {name: self.fit(parent.model | {name}) for name in names}
        return {
            name: Prediction(parent.deviance - fit.deviance, fit.parameters - parent.parameters)
            for name, fit in fits.items()
        }

    def null_drops(self, smaller, larger, seed, numbers):
        """Stricter than F, so that the two cannot be taken for each other."""
        df = larger.parameters - smaller.parameters
        return list(1.5 * stats.chi2.ppf((np.array(numbers) * 0.618 + 0.3) % 1, df))

    def finished(self, space, rules):
        trace, x = run_method(space, rules, self), self.design(self.columns)
        variance = math.exp(trace.final.deviance / N) / N
        owners = np.array([n for n in sorted(self.columns) for _ in self.columns[n].T])
        places = {name: np.flatnonzero(owners == name).tolist() for name in self.columns}
        quadratic = Quadratic(x.T @ x / variance, x.T @ self.y / variance, places, {})
        return FinishedSearch(space, rules, trace, quadratic)

    def shifted(self, model, name, change):
        """With the first coefficient of `name` changed, and nothing that is independent of it."""
        row = np.linalg.pinv(self.design(model))[
            self.design({n for n in model if n < name}).shape[1]
        ]
        return replace(self, y=self.y + change * row / (row @ row))


def centred(x):
    return (x - x.mean(axis=0)).reshape(N, -1)


def study(seed):
    """Correlated covariates, a factor of 2 df, and an interaction."""
    rng, place = np.random.default_rng(seed), np.arange(6)
    x = rng.multivariate_normal(0 * place, 0.6 ** np.abs(place - place[:, None]), N)
    columns = {**dict(zip("abcd", x.T)), "f": x[:, 4:], "g": x[:, 0] * x[:, 1]}
    sizes = rng.choice([0, 0, 2, 4], 7) * rng.choice([-1, 1], 7) / N**0.5
    y = np.column_stack(list(columns.values())) @ sizes + rng.normal(size=N)
    return Regression({name: centred(x) for name, x in columns.items()}, y - y.mean())


def space_of(start=(), **changes):
    effects = [Effect(name, name) for name in "abcdf"] + [Effect("g", "g", frozenset("ab"))]
    return Space([replace(e, **changes.get(e.name, {})) for e in effects], start=start)


def spans_of(search, name):
    """For the effect's first coefficient, and its standard error by ML."""
    quadratic, own = search.quadratic, search.quadratic.indices(search.trace.final.model)
    weights = np.eye(len(quadratic.score))[quadratic.columns[name][0]]
    se = (weights[own] @ np.linalg.inv(quadratic.information[own][:, own]) @ weights[own]) ** 0.5
    line = quadratic.line(search.trace.final.model, weights)
    return line.se * Selection(search, name, line).region(), se


@pytest.mark.parametrize(
    ("settings", "space"),
    [
        ({}, {}),
        ({"test": "chisq"}, {}),
        ({"method": "forward"}, {}),
        ({"method": "backward"}, {}),
        ({"method": "scm", "enter": 0.1, "stay": 0.005}, {}),
        ({"method": "best_subset", "criterion": "aic"}, {}),
        ({"steered": True}, {}),
        ({"screen": 0.02}, {"c": {"justified": True}}),
        ({"shortcut": True}, {}),
        ({"test": "simulated"}, {}),
        ({}, {"a": {"stage": 2}, "g": {"stage": 2}}),
        ({"method": "forward"}, {"start": ["c"]}),
    ],
    ids=str,
)
def test_the_region_is_where_real_searches_select_the_effect(settings, space):
    rules, space, agreed = Rules(**{"test": "auto", **settings}), space_of(**space), []
    for data in map(study, range(4)):
        search = data.finished(space, rules)
        for name in sorted(final := search.trace.final.model):
            spans, se = spans_of(search, name)
            for change in se * SHIFTS:
                really = run_method(space, rules, data.shifted(final, name, change)).final.model
                agreed.append((name in really) == any(a < change < b for a, b in spans))
    assert len(agreed) > 100
    # Neither best subset nor new simulations are replayed as they are.
    is_rough = rules.method == "best_subset" or rules.test == "simulated"
    assert np.mean(agreed) > (0.95 if is_rough else 0.98)


def with_statistics(correlation, **z):
    """Columns of that correlation, with a response that gives each alone about that z."""
    unit = np.linalg.qr(centred(np.random.default_rng(0).normal(size=(N, len(z) + 1))))[0]
    x = unit[:, :-1] @ np.linalg.cholesky(np.where(np.eye(len(z)), 1, correlation)).T
    y = x @ np.linalg.solve(x.T @ x, list(z.values())) + (N - 2) ** 0.5 * unit[:, -1]
    return Regression(dict(zip(z, x.T[:, :, None])), y)


def only_gap(data, effects, name, z, **rules):
    """The values of z at which the effect would not have been selected."""
    spans, _ = spans_of(data.finished(Space(effects), Rules(test="auto", **rules)), name)
    assert (len(spans), spans[0, 0], spans[1, 1]) == (2, -np.inf, np.inf)
    return z + np.array([spans[0, 1], spans[1, 0]])


A, B = Effect("a", "a"), Effect("b", "b")


def test_a_near_tie_elsewhere_does_not_truncate_an_effect():
    data = with_statistics(0.4, a=9 + 0.4 * 2.2, b=0.4 * 9 + 2.2)
    search = data.finished(Space([A, B]), Rules(test="auto"))
    assert 0.04 < math.exp(search.trace.steps[2].comparisons[0].ratio.log_p) < 0.05
    spans, se = spans_of(search, "a")
    assert spans[-1, 0] / se < -5


def test_a_rival_that_nearly_won_truncates_an_effect():
    gap = only_gap(with_statistics(0.8, a=4, b=3.9), [A, B], "a", 4)
    # At a shift of s the two have 4 + s and 3.9 + 0.8 s.
    assert gap[1] == pytest.approx(3.5, abs=0.06)


def test_a_rival_that_the_shortcut_skipped_truncates_it_too():
    data = with_statistics(0.6, a=6, b=5)
    first = run_method(Space([A, B]), Rules(test="auto", shortcut=True), data).steps[0]
    assert first.comparisons[1].decision == "skipped"
    assert only_gap(data, [A, B], "a", 6, shortcut=True)[1] == pytest.approx(3.5, abs=0.35)


def test_a_rival_that_could_not_be_fitted_does_not():
    data = replace(with_statistics(0.8, a=4, b=3.9), failing=("b", "ab"))
    assert only_gap(data, [A, B], "a", 4)[1] == pytest.approx(EDGE, abs=0.03)


def test_an_effect_that_could_not_be_tested_stays_at_any_shift():
    data = replace(with_statistics(0, a=1, b=6), failing=("b",))
    spans, _ = spans_of(data.finished(Space([A, B]), Rules("backward", test="auto")), "a")
    assert spans.tolist() == [[-np.inf, np.inf]]


def test_the_real_drop_places_the_edge_where_the_quadratic_likelihood_is_off():
    search = with_statistics(0, a=2.3, b=0).finished(Space([A, B]), Rules(test="auto"))
    weaker = replace(search.quadratic, score=0.8 * search.quadratic.score)
    spans, se = spans_of(replace(search, quadratic=weaker), "a")
    assert spans[-1, 0] / se == pytest.approx(EDGE - 2.3, abs=0.06)


@pytest.mark.parametrize(
    ("own", "other"),
    [({"justified": True}, {}), ({}, {"requires": frozenset("a")})],
    ids=["justified", "required"],
)
def test_a_screen_does_not_truncate_an_effect_that_passes_it_anyway(own, other):
    effects = [replace(A, **own), replace(B, group="g", **other), Effect("c", "c", group="g")]
    gap = only_gap(with_statistics(0, a=3.2, b=3.3, c=4), effects, "a", 3.2, screen=0.005)
    assert gap[1] == pytest.approx(EDGE, abs=0.15)


def test_another_form_that_nearly_won_does_not():
    forms = [replace(one, covariates=("WT",), target="cl", group="cl~WT") for one in (A, B)]
    assert only_gap(with_statistics(0.8, a=4, b=3.9), forms, "a", 4)[1] < EDGE + 0.02


def test_a_near_duplicate_that_nearly_won_leaves_a_strong_effect_alone():
    gap = only_gap(with_statistics(0.95, a=9, b=8.98), [A, B], "a", 9)
    assert gap[1] == pytest.approx(4, abs=0.05)


def test_near_duplicates_that_are_both_selected_need_each_other():
    """Given b, a has a z of 6.4, and b one of -2.3 that a shift of s changes by -0.9 s."""
    data = with_statistics(0.9, a=6.4 / 0.19**0.5 - 0.9 * 2.3 / 0.19**0.5, b=3.46 / 0.19**0.5)
    search = data.finished(Space([A, B]), Rules(test="auto"))
    spans, se = spans_of(search, "a")
    assert spans[-1] / se == pytest.approx([(EDGE - 2.3) / 0.9, np.inf], abs=0.03)
    # Not so for a contrast that is half made of base parameters.
    line = search.quadratic.line(frozenset("ab"), np.eye(2)[0])
    assert Selection(search, "a", line, share=0.5).region()[-1, 0] < -4


def test_an_edge_is_never_so_near_that_the_interval_leaves_its_estimate():
    data = with_statistics(0, a=EDGE + 0.001, b=0)
    assert only_gap(data, [A, B], "a", 0)[1] == pytest.approx(-0.05, abs=0.002)


def test_best_subset_is_replayed_though_the_likelihood_falls_just_short_of_the_penalty():
    search = with_statistics(0, a=1.43, b=0).finished(
        Space([A, B]), Rules("best_subset", criterion="aic")
    )
    weaker = replace(search.quadratic, score=0.9 * search.quadratic.score)
    spans, se = spans_of(replace(search, quadratic=weaker), "a")
    assert spans[-1] / se == pytest.approx([-0.05, np.inf], abs=0.002)


def test_a_form_that_is_selected_too_does_not_stand_in():
    effects = [replace(effect, covariates=("age",)) for effect in (A, B)]
    gap = only_gap(with_statistics(0, a=9, b=2.5), effects, "b", 2.5)
    assert gap == pytest.approx([-EDGE, EDGE], abs=0.06)


def test_an_effect_that_later_ones_made_idle_is_replayed_along_the_whole_path():
    """Forward takes a total first, and keeps it when its 30 parts have come in."""
    rng = np.random.default_rng(1)
    x = np.linalg.qr(centred(rng.normal(size=(N, 33))))[0]
    parts = {f"x{i}": x[:, [i]] for i in range(30)}
    total = x[:, :30].sum(axis=1, keepdims=True) + 4 * x[:, [30]]
    y = x[:, :30] @ np.linspace(40, 60, 30) + 10 * x[:, 31]
    data = Regression(parts | {"total": total}, y)
    space = Space(Effect(name, name) for name in data.columns)
    search = data.finished(space, Rules("forward", enter=0.5, test="auto"))
    assert (search.trace.path[0], len(search.trace.path)) == ("+total", 31)
    spans, se = spans_of(search, "total")
    assert any(low < -4 * se and 4 * se < high for low, high in spans)


def test_each_rejected_covariate_of_the_same_parameter_costs_its_expected_excess():
    effects = [Effect(n, n, covariates=(n,), target="v" if n == "d" else "cl") for n in "abcd"]
    effects.append(Effect("f", "f", covariates=("b",), target="cl"))
    data = study(0)
    noise = data.y - data.design("abcdf") @ np.linalg.lstsq(data.design("abcdf"), data.y)[0]
    search = replace(data, y=noise + data.columns["a"][:, 0]).finished(Space(effects), Rules())
    assert search.trace.final.model == {"a"}
    excess = 2 * integrate.quad(lambda z: (z**2 - 1) * stats.norm.pdf(z), 1.959964, 20)[0]
    assert reduced_df(search, "a", 100) == pytest.approx(100 / (1 + 2 * excess))
    widened = stats.t.ppf(0.975, reduced_df(search, "a", 5)) / stats.t.ppf(0.975, 5)
    assert 1.05 < widened < 1.1
