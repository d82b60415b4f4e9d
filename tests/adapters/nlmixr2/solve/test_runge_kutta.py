"""The Runge-Kutta solver, without R, against closed forms and dose-by-dose matrix exponentials."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import erf, lambertw

from covstep_nlmixr2.solve import runge_kutta
from dosing_support import Model, expected, regimen
from program_support import program_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def solved(lines, data, nocb=False, inputs=None, **settings):
    program = program_of(lines)
    values = values_of(program, data, nocb, inputs)
    return values.predictions(program, partial(runge_kutta.amounts, program, **settings))["f"]


def records(*rows):
    rows = [{"EVID": 1, **row} if isinstance(row, dict) else {"TIME": row} for row in rows]
    return pd.DataFrame(rows).fillna(0).assign(ID=1)


def saturable(amount, vmax, time):
    """What is left under dx/dt = -vmax x / (50 + x), by Schnell and Mendoza's closed form."""
    return 50 * lambertw(amount / 50 * np.exp((amount - vmax * time) / 50)).real


@pytest.mark.parametrize("seed", range(12))
def test_generated_models_and_regimens(seed):
    model = Model.drawn(seed)
    nocb = bool(seed // 6 % 2)
    data = regimen(seed, model.size, 8).replace({"SS": {2: 0}}).query("SS == 0 or AMT > 0")
    wanted = expected(model, data, nocb)
    assert solved(model.lines(), data, nocb)[0] == pytest.approx(wanted, rel=2e-5, abs=1e-6)


def test_saturable_elimination_with_a_covariate_that_changes_and_lags_on_both_sides_of_a_sample():
    lines = [("d/dt(a)", "-8 * X * a / (50 + a)"), ("alag(a)", "covstepIn1"), ("y", "a")]
    data = records({"TIME": 0, "AMT": 100, "ADDL": 1, "II": 12}, 1, 6, 20).assign(X=[1, 1, 2, 2])
    lags = np.array([0.5, 1, 1.5])
    at_change = saturable(100, 8, 6 - lags)
    last = saturable(saturable(at_change, 16, 6 + lags) + 100, 16, 8 - lags)
    wanted = np.transpose([saturable(100, 8, 1 - lags) * (lags <= 1), at_change, last])
    assert solved(lines, data, inputs=lags[:, None, None]) == pytest.approx(wanted, rel=1e-6)


def test_the_second_differences_of_a_narrow_stencil_are_smooth():
    lines = [("d/dt(a)", "-covstepIn1 * a / (50 + a)"), ("y", "a")]
    vmax = 8 + np.array([-1e-3, 0, 1e-3])
    found = solved(lines, records({"TIME": 0, "AMT": 100}, 30), inputs=vmax[:, None, None])[:, 0]
    assert np.diff(found, 2) == pytest.approx(np.diff(saturable(100, vmax, 30), 2), rel=1e-4)


def test_a_name_may_be_set_twice_and_a_rate_may_be_constant_or_read_the_time():
    lines = [
        ("k", "2"),
        ("d/dt(clock)", "k"),
        ("k", "k * exp(-(t - 90) * (t - 90) * 4)"),
        ("d/dt(a)", "-k * a"),
        ("k", "1"),
        ("y", "k * a + clock / 1000"),
    ]
    times = np.array([90.2, 400])
    wanted = 100 * np.exp(-np.sqrt(np.pi) / 2 * (1 + erf(2 * (times - 90)))) + times / 500
    found = solved(lines, records({"TIME": 0, "AMT": 100, "CMT": 2}, *times), longest_step=1)
    assert found[0] == pytest.approx(wanted, rel=1e-5)


def test_a_slow_gut_still_feeds_the_last_traces():
    lines = [("d/dt(gut)", "-0.1 * gut"), ("d/dt(a)", "0.1 * gut - 0.5 * a"), ("y", "a")]
    times = np.array([1, 50, 130])
    wanted = 25 * (np.exp(-0.1 * times) - np.exp(-0.5 * times))
    assert solved(lines, records({"TIME": 0, "AMT": 100}, *times))[0] == pytest.approx(wanted, 1e-4)


def test_traces_of_a_potent_drug_count_though_only_its_effect_is_observed():
    lines = [("d/dt(a)", "-0.5 * a"), ("c", "a / 2"), ("d/dt(r)", "c / (5e-5 + c)"), ("y", "r")]
    times = np.array([20, 40, 60])
    wanted = 2 * np.log((1e-4 + 100) / (1e-4 + 100 * np.exp(-0.5 * times)))
    assert solved(lines, records({"TIME": 0, "AMT": 100}, *times))[0] == pytest.approx(wanted, 2e-6)


def test_it_gives_up_on_a_stiff_subject_and_on_one_with_no_steady_state_and_on_no_other():
    lines = [("d/dt(a)", "-8 * a / (50 + a) - K * (a - b)"), ("d/dt(b)", "K * (a - b)"), ("y", "a")]
    doses = [{"K": 0}, {"K": 1e4}, {"K": 0, "SS": 1, "II": 6}]
    data = pd.concat(
        records({"TIME": 0, "AMT": 100, **dose}, 9).assign(ID=number, K=dose["K"])
        for number, dose in enumerate(doses)
    ).fillna(0)
    wanted = [saturable(100, 8, 9), np.nan, np.nan]
    assert solved(lines, data)[0] == pytest.approx(wanted, rel=1e-6, nan_ok=True)


@pytest.mark.parametrize(
    ("rate", "steady", "words"),
    [
        ("ifelse(WT > 70, 2, 1) * a * a", 1, ""),
        ("ifelse(a > 70, 2, 1) * a", 0, "its rates jump"),
        ("(t > 2) * a", 0, "its rates jump"),
        ("a * a", 2, "SS = 2"),
    ],
)
def test_what_is_left_to_rxode2(rate, steady, words):
    program = program_of([("d/dt(a)", f"-{rate}"), ("y", "a")])
    data = records({"TIME": 0, "AMT": 100, "SS": steady, "II": 12}, 1)
    found = list(runge_kutta.obstacles(program, values_of(program, data, False).regimen))
    assert [words in text for text in found] == [True] * bool(words)
