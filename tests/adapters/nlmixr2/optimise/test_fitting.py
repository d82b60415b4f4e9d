"""The optimiser, without R, against FOCEi written out subject by subject."""

from dataclasses import replace

import numpy as np
import pytest

from analytic_support import THETAS, Study, fitted
from covstep_nlmixr2.optimise.covariance import covariance
from covstep_nlmixr2.optimise.direct import DirectLikelihood
from covstep_nlmixr2.optimise.fitting import step_from_parent
from covstep_nlmixr2.optimise.population import Eta, Population
from covstep_nlmixr2.optimise.starts import scattered, surveyed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
WEIGHT = ("cl", "power", "WT", 70)
BLOCK = ((0.1, 0.02), (0.02, 0.1))


def test_inputs_that_only_add_up_share_a_direction():
    wiring = Study().surface().layout.wiring
    members = [
        ([THETAS[i].name for i in d.thetas], [s.parameter for s in d.slots])
        for d in wiring.directions
    ]
    assert members == [
        (["tcl"], ["cl"]),
        (["tv"], ["v"]),
        (["ka"], ["ka"]),
        (["add"], []),
        (["prop"], []),
    ]


@pytest.mark.parametrize(("below", "interaction"), [(0, True), (0, False), (0.5, True)])
def test_the_value_and_gradient_are_foceis_with_every_kind_of_effect(below, interaction):
    study = Study(subjects=6, below=below)
    effects = [WEIGHT, ("v", "linear", "WT", 60), ("v", "hinge", "WT", 60)]
    effects += [("ka", "exponential", "WT", 70), ("cl", "linear", "MARK", 1.5)]
    surface = study.surface(*effects, omega=BLOCK, interaction=interaction)
    layout, (wt, mark) = surface.layout, study.columns.values()
    assert study.seen.censored.any() == bool(below)

    def factor(b, rows):
        w = wt[rows]
        v = 1 + b["v~linear"] * (w - 60) + b["v~hinge"] * np.maximum(w - 60, 0)
        cl = (w / 70) ** b["cl~power"] * (1 + b["cl~linear"] * (mark[rows] - 1.5))
        return cl, v, np.exp(b["ka~exponential"] * (w - 70))

    def ofv(x):
        return study.focei(layout.estimates(x), factor, "focei" if interaction else "foce")

    rng = np.random.default_rng(1)
    x = layout.encode(layout.initial, {}) + rng.normal(0, 0.1, len(layout.names))
    value = surface.at(x, None, 1e-4).value
    assert value.total == pytest.approx(ofv(x), abs=2e-3)
    for move in rng.normal(0, 1e-3, (3, len(x))):
        assert value.gradient @ move == pytest.approx((ofv(x + move) - ofv(x - move)) / 2, abs=2e-4)


def test_no_nearby_point_is_better_and_every_start_finds_the_optimum():
    study = Study()
    surface = study.surface(WEIGHT)
    best, layout = fitted(surface), surface.layout

    def ofv(x):
        wt = study.columns["WT"]
        return study.focei(
            layout.estimates(x), lambda b, rows: ((wt[rows] / 70) ** b["cl~power"], 1, 1)
        )

    assert best.value.total == pytest.approx(least := ofv(best.x), abs=0.005)
    assert all(ofv(best.x + move) > least - 0.005 for move in 0.03 * np.r_[np.eye(8), -np.eye(8)])
    for seed in range(4):
        again = fitted(surface, scattered(layout, best.x, seed))
        assert again.value.total == pytest.approx(best.value.total, abs=0.01)
    far = study.surface(
        WEIGHT, thetas=[replace(THETAS[0], start=4), replace(THETAS[1], start=900), *THETAS[2:]]
    )
    start = surveyed(far, far.layout.encode(far.layout.initial, {}))
    assert fitted(far, start).value.total == pytest.approx(best.value.total, abs=0.01)


@pytest.mark.parametrize("times", [(0.3, 1, 3, 8, 20), (1, 10)])
def test_a_parents_expansion_predicts_small_drops_and_one_more_confirms_them(times):
    study = Study(2, 40, times)
    parent = fitted(study.surface(WEIGHT))
    for effect in [
        ("v", "power", "WT", 0.1),
        ("ka", "linear", "WT", 70),
        ("v", "power", "MARK", 1),
    ]:
        surface = study.surface(WEIGHT, effect)
        x = np.append(parent.x, 0)
        before, guess = step_from_parent(surface, x, parent.value.modes)
        drop = parent.value.total - fitted(surface, x, parent.value.modes).value.total
        assert before == pytest.approx(parent.value.total, abs=0.01)
        assert before - guess.value.total == pytest.approx(drop, abs=0.1 + drop / 10)


def test_a_variance_of_zero_and_a_theta_end_on_their_bounds():
    thetas = [*THETAS[:2], replace(THETAS[2], start=0.5, upper=0.9), *THETAS[3:]]
    surface = Study(3, sds=(0.3, 0)).surface(WEIGHT, thetas=thetas)
    found = surface.layout.estimates(fitted(surface).x)
    assert found["ka"] == pytest.approx(0.9, rel=1e-5)
    assert found["eta.v"] < 1e-6


def test_standard_errors_match_the_spread_over_simulated_studies():
    estimates, errors = [], []
    for seed in range(60):
        surface = Study(seed, 40).surface(WEIGHT)

        def natural(x, layout=surface.layout):
            return np.array(list(layout.estimates(x).values()))

        point = fitted(surface)
        estimates.append(natural(point.x))
        errors.append(covariance(surface, point, "r", natural).diagonal())
    # With 60 studies, a standard deviation is itself known to about 9%.
    ratios = np.sqrt(np.median(errors, axis=0)) / np.std(estimates, axis=0, ddof=1)
    # These data say so little about the additive error that its estimates are far from normal.
    assert np.delete(ratios, 3) == pytest.approx(np.ones(7), abs=0.27)


@pytest.mark.parametrize(
    ("method", "settings"), [("laplace", {"observed_hessian": True}), ("integral", {"nodes": 9})]
)
def test_the_general_route_maximises_laplaces_likelihood_and_the_integral(method, settings):
    study = Study(subjects=8, below=0.5)
    surface = study.surface(**settings)
    best, layout = fitted(surface), surface.layout

    def ofv(x):
        return study.focei(layout.estimates(x), method=method)

    assert best.value.total == pytest.approx(least := ofv(best.x), abs=0.01)
    assert abs(least - study.focei(layout.estimates(best.x))) > 0.5
    nearby = (best.x + 0.05 * np.r_[np.eye(7), -np.eye(7)]).clip(layout.lower, layout.upper)
    assert min(map(ofv, nearby)) > least - 0.01


@pytest.mark.parametrize("method", ["focei", "foce"])
def test_a_direct_evaluation_is_the_likelihood_and_sees_etas_that_are_not_the_best(method):
    study = Study(subjects=6, below=0.5)
    surface = study.surface(omega=BLOCK, interaction=method == "focei")
    layout, point = surface.layout, fitted(surface)
    direct = DirectLikelihood(layout, surface.predictor, surface.method, point.x)
    etas = layout.etas(point.value.modes, point.value.prior)
    found, moved = direct.evaluate(etas), direct.evaluate(etas + 0.05)
    wanted = study.focei(layout.estimates(point.x), method=method)
    assert found.each.sum() == pytest.approx(wanted, abs=2e-3)
    assert found.gain_left.sum() < 1e-3 < 0.5 < moved.gain_left.sum()


def test_a_zero_within_a_block_stays_zero_and_omega_stays_positive_definite():
    omega = np.array([[0.1, 0.03, 0.02], [0.03, 0.2, 0], [0.02, 0, 0.3]])
    population = Population([], [Eta(name) for name in "abc"], omega, {})
    assert len(population.coordinates) == 5
    assert population.omega(population.encode(np.empty(0), omega))[0] == pytest.approx(omega)
    for u in np.random.default_rng(0).uniform(0.1, 3, (5, 5)):
        found, slopes = population.omega(u)
        assert (found[1, 2], np.linalg.eigvalsh(found)[0] > 0) == (0, True)
        moved = [population.omega(u + step)[0] - found for step in 1e-7 * np.eye(5)]
        assert slopes == pytest.approx(np.array(moved) / 1e-7, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(("add", "variance"), [(1e-6, 0.1), (0.1, 1e-11)])
def test_a_size_that_starts_next_to_zero_still_grows(add, variance):
    study = Study()
    thetas = [replace(theta, start=add) if theta.name == "add" else theta for theta in THETAS]
    surface = study.surface(WEIGHT, thetas=thetas, omega=((0.1, 0), (0, variance)))
    usual = fitted(study.surface(WEIGHT)).value.total
    assert fitted(surface).value.total == pytest.approx(usual, abs=0.02)
