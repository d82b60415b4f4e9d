"""The exact solver, without R, against dose-by-dose matrix exponentials and NONMEM."""

from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
import pytest

from covstep_nlmixr2.solve.by_dose import amounts_by_dose
from covstep_nlmixr2.solve.exact import amounts
from dosing_support import Model, expected, regimen
from program_support import program_of, tree, values_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def solved(lines, data, nocb=False, inputs=None):
    program = program_of(lines)
    return values_of(program, data, nocb, inputs).predictions(program, partial(amounts, program))[
        "f"
    ]


@pytest.mark.parametrize("seed", range(24))
def test_generated_models_and_regimens(seed):
    model, nocb = Model.drawn(seed), bool(seed // 6 % 2)
    data = regimen(seed, model.size, 8)
    wanted = expected(model, data, nocb)
    assert solved(model.lines(), data, nocb)[0] == pytest.approx(wanted, rel=1e-7, abs=1e-7)

    program, plain = program_of(model.lines()), []
    for _, rows in data.groupby("ID"):
        each = amounts_by_dose(program, values_of(program, rows, nocb))
        weights = [model.weights[program.states.index(state)] for state in program.needed_states]
        plain += list(weights @ each / rows.query("EVID == 0")["X"])
    assert plain == pytest.approx(wanted, rel=1e-6, abs=1e-6)


def test_the_generated_cycle_has_complex_eigenvalues():
    assert np.iscomplex(np.linalg.eigvals(Model.drawn(4).matrix(1))).any()


ORAL = [
    ("d/dt(depot)", "-1.5 * depot"),
    ("d/dt(central)", "1.5 * depot - 1.1 / 20 * central"),
    ("y", "central / 20"),
]


def one_subject(dose, times):
    rows = [{"TIME": 0, "EVID": 1, "AMT": 100, **dose}, *({"TIME": time} for time in times)]
    return pd.DataFrame(rows).fillna(0).assign(ID=1)


def test_a_lagged_steady_state_is_nonmems():
    # NONMEM's predictions, from Metrum Research Group's mrgsolve/nmtests.
    lines = [*ORAL, ("alag(central)", "4"), ("f(central)", "0.412")]
    data = one_subject({"CMT": 2, "SS": 1, "II": 24, "ADDL": 3}, [0, 4, 28])
    assert solved(lines, data)[0] == pytest.approx([0.93566, 2.8109, 2.8109], rel=1e-4)


@pytest.mark.parametrize("gap", [0, 1e-12, 1e-9, 1e-6, 1e-4, 1e-2])
def test_rates_that_are_all_but_equal_lose_no_digits(gap):
    lines = [
        ("d/dt(a)", f"-{0.3 + gap} * a"),
        ("d/dt(b)", f"{0.3 + gap} * a - 0.3 * b"),
        ("y", "b"),
    ]
    t = np.array([0.1, 2, 30])
    share = -np.expm1(-gap * t) / gap if gap else t
    wanted = 100 * (0.3 + gap) * np.exp(-0.3 * t) * share
    assert solved(lines, one_subject({}, t))[0] == pytest.approx(wanted, rel=1e-10)


def test_an_empty_compartment_holds_exactly_zero():
    guard = ["if", tree("central > 0"), ["<-", "y", tree("log(central)")]]
    lines = [*ORAL[:2], ("alag(depot)", "1"), ("y", "-3"), guard]
    assert solved(lines, one_subject({}, [0, 0.5, 1]))[0].tolist() == [-3, -3, -3]


def test_a_compartment_that_only_fills_has_no_say_in_a_steady_state():
    lines = [*ORAL[:2], ("d/dt(urine)", "0.02 * central"), ("y", "central + 0 * urine")]
    found = solved(lines, one_subject({"CMT": 2, "SS": 1, "II": 12}, [5]))
    assert found[0] == pytest.approx(100 * np.exp(-0.055 * 5) / -np.expm1(-0.055 * 12), rel=1e-7)


def test_a_subject_that_cannot_be_solved_costs_no_other_its_predictions():
    data = pd.concat([one_subject({}, [1]), one_subject({}, [1]).assign(ID=2)])
    lines = [("d/dt(a)", "-sqrt(covstepIn1) * a"), ("y", "a")]
    found = solved(lines, data, inputs=np.array([[[-1.0, 4]], [[1, 9]]]))
    wanted = [np.nan, *(100 * np.exp([-2, -1, -3]))]
    assert found.ravel() == pytest.approx(wanted, nan_ok=True)


@pytest.mark.parametrize(
    ("lines", "obstacle"),
    [
        (ORAL, None),
        ([*ORAL, ("d/dt(auc)", "y * y")], None),
        ([*ORAL[:2], ("y", "central / (1 + central) + 0.1 * time")], None),
        ([("d/dt(a)", "-ifelse(WT > 70, 2 * a, a)"), ("y", "a")], None),
        ([("d/dt(a)", "-a / (1 + a)"), ("y", "a")], "not linear"),
        ([("c", "a / 3"), ("d/dt(a)", "-c * a"), ("y", "a")], "not linear"),
        ([("d/dt(a)", "-ifelse(a > 1, 2, 1) * a"), ("y", "a")], "not linear"),
        ([("d/dt(a)", "-exp(-t) * a"), ("y", "a")], "not linear"),
        ([("d/dt(a)", "transit(3, 1) - a"), ("y", "a")], "it uses transit()"),
        ([("d/dt(a)", "-k * a"), ("k", "1"), ("y", "a")], "it uses k"),
        ([*ORAL, ("mtime(meal)", "4")], "it uses mtime(meal)"),
        ([*ORAL, ("past(depot)", "1"), ("f(depot)", "exp(-t)")], "it uses past(depot)"),
        ([*ORAL, ("f(depot)", "exp(-t)")], "its doses depend on time or on an amount"),
    ],
)
def test_linear_models_are_known_by_their_equations(lines, obstacle):
    program = program_of(lines)
    otherwise = None if program.is_linear else "not linear"
    found = chain(program.dosing_obstacles(["WT"]), program.obstacles(["WT"]))
    assert next(found, otherwise) == obstacle
