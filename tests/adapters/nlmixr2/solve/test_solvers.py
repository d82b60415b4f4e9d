"""Both solvers on real R models, against predictions that share nothing with either."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.special import gamma

from covstep.adapter import InputError
from covstep_nlmixr2.engine import Method
from covstep_nlmixr2.solve import exact, program
from covstep_nlmixr2.solve.rxode2 import Rxode2
from dosing_support import Model, expected, model_code, regimen
from r_support import problem_of, write_model

pytestmark = [pytest.mark.r, pytest.mark.xdist_group("solvers"), pytest.mark.usefixtures("one_r")]
INI = "tsize <- 1; eta.size ~ 0.1; add.sd <- 1"
SEEN = "size <- tsize * exp(eta.size); seen <- size * y; seen ~ add(add.sd)"


def prepared(folder, ini, code, data, **model):
    file, data = write_model(folder, ini, code), data.assign(DV=1.0, Z=data["ID"] + 1)
    with problem_of(file, data, ["size~power(Z)"], **model) as problem:
        return problem


def typical(problem, **changes):
    spec = problem.spec
    everyone = np.arange(spec.engine.subjects[-1] + 1)
    inputs = np.tile(spec.wiring.initial_inputs()[:, None], (2, 1, len(everyone)))
    return replace(spec.engine, **changes).solve(everyone, inputs, {})["f"][1]


def records(*rows):
    """Each row is a time, for an observation, or a dose's columns."""
    rows = [{"EVID": 1, **row} if isinstance(row, dict) else {"TIME": row} for row in rows]
    return pd.DataFrame(rows).fillna(0).assign(ID=1)


@pytest.mark.parametrize("seed", [1, 3, 4, 8, 11, 18, 22])
def test_generated_models_and_regimens(seed, tmp_path):
    model, nocb = Model.drawn(seed), bool(seed // 6 % 2)
    data = regimen(seed, model.size, 30)
    data = data[data.groupby("ID")["TIME"].transform("nunique") > 3].copy()
    # For rxode2, SS = 2 is earlier doses. That is a sum only if nothing else changes meanwhile.
    changing = data.groupby("ID")["X"].transform("nunique") > 1
    data.loc[(data["SS"] == 2) & (changing | (model.initial > 0)), "SS"] = 0
    control = {"rxControl": {"covsInterpolation": "nocb" if nocb else "locf"}}
    problem = prepared(tmp_path, *model_code(model), data, control=control)
    wanted = expected(model, data, nocb)
    assert (problem.spec.engine.method, problem.notes) == (Method.EXACT, ())
    assert typical(problem) == pytest.approx(wanted, rel=1e-7, abs=1e-7)
    assert typical(problem, method=Method.RXODE2) == pytest.approx(wanted, rel=1e-4, abs=1e-4)


TIMES = np.array([0.1, 1, 4, 20])


def exponentials(coefficients, exponents):
    return 100 * np.exp(-np.outer(TIMES, exponents)) @ coefficients


def from_rates(volume, k10, k12, k21, k13=0, k31=1):
    sizes, modes = np.linalg.eig([[-k10 - k12 - k13, k21, k31], [k12, -k21, 0], [k13, 0, -k31]])
    return exponentials(modes[0] * np.linalg.inv(modes)[:, 0] / volume, -sizes)


@pytest.mark.parametrize(
    ("parameters", "wanted"),
    [
        ("cl=2; v=10; q=3; vp=30; q2=1; vp2=50", from_rates(10, 0.2, 0.3, 0.1, 0.1, 0.02)),
        ("k=0.2; v=10; k12=0.3; k21=0.1", from_rates(10, 0.2, 0.3, 0.1)),
        ("cl=2; v=10; q=3; vss=40", from_rates(10, 0.2, 0.3, 0.1)),
        ("alpha=2; beta=0.1; k21=0.575; v=10", exponentials([0.075, 0.025], [2, 0.1])),
        ("alpha=2; beta=0.1; aob=3; v=10", exponentials([0.075, 0.025], [2, 0.1])),
        ("alpha=2; beta=0.1; A=0.3; B=0.2", exponentials([0.3, 0.2], [2, 0.1])),
        ("alpha=2; beta=0.4; gamma=0.1; A=3; B=2; C=1", exponentials([3, 2, 1], [2, 0.4, 0.1])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_parameterisation_of_lincmt(parameters, wanted, tmp_path):
    code = f"{parameters.replace('=', ' <- ')}; y <- linCmt(); {SEEN}"
    problem = prepared(tmp_path, INI, code, records({"TIME": 0, "AMT": 100}, *TIMES))
    assert typical(problem) == pytest.approx(wanted, rel=1e-9)


def test_lincmts_endpoints_keep_their_numbers_beside_an_ode_and_a_peripheral(tmp_path):
    code = "k <- 0.2; v <- 10; k12 <- 0.3; k21 <- 0.1; y <- linCmt(); d/dt(clock) <- 1"
    code += f"; {SEEN}; late <- 2 * clock; late ~ add(b)"
    data = records({"TIME": 0, "AMT": 100}, *TIMES).assign(CMT=[1, 3, 4, 3, 4])
    wanted = np.where([1, 0, 1, 0], from_rates(10, 0.2, 0.3, 0.1), 2 * TIMES)
    assert typical(prepared(tmp_path, f"{INI}; b <- 1", code, data)) == pytest.approx(wanted)


SATURABLE = f"d/dt(a) <- -8 * a / (50 + a); y <- a; {SEEN}"


def saturable(amount, time):
    return solve_ivp(lambda t, a: -8 * a / (50 + a), [0, time], [amount], rtol=1e-10).y[0, -1]


def test_a_nonlinear_model_keeps_the_order_of_rows_and_reaches_its_steady_state(tmp_path):
    dose = {"AMT": 40, "TIME": 12}
    data = records(0, dose | {"TIME": 0}, 12, dose, 12, dose | {"TIME": 30, "SS": 1, "II": 12}, 33)
    trough = steady = saturable(40, 12)
    for _ in range(60):
        steady = saturable(steady + 40, 12)
    problem = prepared(tmp_path, INI, SATURABLE, data)
    assert problem.provenance["Solver"].startswith("Runge-Kutta")
    wanted = [0, trough, trough + 40, saturable(steady + 40, 3)]
    assert typical(problem) == pytest.approx(wanted, rel=1e-5)
    assert typical(problem, method=Method.RXODE2) == pytest.approx(wanted, rel=1e-5)


def test_transit_absorption_reaches_its_steady_state(tmp_path):
    code = "d/dt(depot) <- transit(3, 2, 1) - depot; f(depot) <- 0; d/dt(a) <- depot - 0.1 * a"
    data = records({"TIME": 0, "AMT": 100, "SS": 1, "II": 24}, 1, 5)
    # transit() is the gamma density that four compartments with a rate of 2 give.
    chain = Model(
        [(i, i + 1, 1) for i in range(4)],
        np.array([0.1, 2, 1]),
        np.zeros(6),
        np.ones(6),
        np.eye(6)[5],
        0,
        0,
    )
    chain.flows += [(4, 5, 2), (5, None, 0)]
    wanted = expected(chain, data.assign(CMT=1, RATE=0, DUR=0, ADDL=0, X=1, W=1), False)
    problem = prepared(tmp_path, INI, f"{code}; y <- a; {SEEN}", data)
    assert typical(problem) == pytest.approx(wanted, rel=1e-4)


def test_gamma_is_the_gamma_function(tmp_path):
    problem = prepared(tmp_path, INI, f"y <- gamma(t) + factorial(2); {SEEN}", records(*TIMES))
    assert typical(problem, method=Method.RXODE2) == pytest.approx(gamma(TIMES) + 2)


def test_a_rate_that_changes_at_a_model_time_and_a_doubled_sign(tmp_path):
    code = "mtime(meal) <- 3; k <- 0.1 - -0.2 * 1; if (t >= 3) k <- 0.1; d/dt(a) <- -k * a; y <- a"
    problem = prepared(tmp_path, INI, f"{code}; {SEEN}", records({"TIME": 0, "AMT": 100}, *TIMES))
    assert typical(problem) == pytest.approx(
        100 * np.exp(-0.1 * TIMES - 0.2 * TIMES.clip(0, 3)), 1e-4
    )


@pytest.mark.parametrize(
    ("on", "length"),
    [
        ("t > 90 && t < 90.05", 0.05),
        ("since >= START && since < START + 0.1", 0.1),
        ("HD == 1", 0.02),
        ("exp(-((t - 90) / 0.5)^2)", np.sqrt(np.pi) / 2),
    ],
)
def test_a_brief_change_in_a_rate_is_not_stepped_over(on, length, tmp_path):
    edges = ({"TIME": 90, "EVID": 2, "HD": 1}, {"TIME": 90.02, "EVID": 2})
    data = records({"TIME": 0, "AMT": 100}, *edges, 400, 800).assign(START=77)
    code = f"since <- tad0(); on <- {on}; d/dt(a) <- -(0.001 + 5 * on) * a; y <- a; {SEEN}"
    found = typical(prepared(tmp_path, INI, code, data), method=Method.RXODE2)
    assert found == pytest.approx(100 * np.exp(-np.array([0.4, 0.8]) - 5 * length), rel=1e-5)


def test_nested_infusions_that_rxode2_would_mix_up_are_refused_with_a_way_round(tmp_path):
    def solved(rate):
        doses = {"TIME": 0, "AMT": 100, "RATE": 10}, {"TIME": 0.05, "AMT": 40, "RATE": rate}
        code = f"d/dt(a) <- -0.1 * a; f(a) <- 0.5 + 0 * t; y <- a; {SEEN}"
        return typical(prepared(tmp_path, INI, code, records(*doses, *TIMES)))

    def infused(since, length):
        return 100 * (np.exp(-0.1 * np.maximum(since - length, 0)) - np.exp(-0.1 * since))

    with pytest.raises(InputError, match="Rows 2 are infusions within another"):
        solved(10)
    assert solved(10.00001) == pytest.approx(infused(TIMES, 5) + infused(TIMES - 0.05, 2), 1e-5)


def test_stiff_odes_are_left_to_rxode2(tmp_path):
    exchange = "d/dt(a) <- -16 * a / (50 + a) - 1e5 * (a - b); d/dt(b) <- 1e5 * (a - b)"
    data = records({"TIME": 0, "AMT": 80}, 12)
    problem = prepared(tmp_path, INI, f"{exchange}; y <- a; {SEEN}", data)
    assert problem.provenance["Solver"] == "rxode2, since its ODEs are stiff"
    assert typical(problem) == pytest.approx([saturable(40, 12)], rel=1e-4)


def test_an_evid_of_rxodes_own_is_a_bolus_into_that_compartment(tmp_path):
    data = records({"TIME": 0, "AMT": 100, "EVID": 201, "SS": 1, "II": 24}, *TIMES)
    code = f"d/dt(gut) <- -gut; d/dt(a) <- gut - 0.1 * a; y <- a; {SEEN}"
    problem = prepared(tmp_path, INI, code, data)
    assert problem.provenance["Solver"].startswith("exact")
    assert typical(problem) == pytest.approx(exponentials([1], [0.1]) / (1 - np.exp(-2.4)))


def test_equations_that_rxode2_reads_in_another_way_are_left_to_it(tmp_path, monkeypatch):
    monkeypatch.setitem(program.FUNCTIONS, "sqrt", np.cbrt)
    code = f"d/dt(a) <- -sqrt(0.04) * a; y <- a; {SEEN}"
    problem = prepared(tmp_path, INI, code, records({"TIME": 0, "AMT": 100}, *TIMES))
    assert problem.provenance["Solver"] == "rxode2, since rxode2 reads its equations in another way"
    assert typical(problem) == pytest.approx(exponentials([1], [0.2]), rel=1e-5)


@pytest.mark.parametrize("wrong", ["exact", "rxode2"])
def test_where_the_solvers_differ_the_doses_one_by_one_decide(wrong, tmp_path, monkeypatch):
    real = exact.amounts, Rxode2.outputs

    def scaled(*arguments):
        return {n: v if n == "endpoint" else 1.01 * v for n, v in real[1](*arguments).items()}

    if wrong == "exact":
        monkeypatch.setattr(exact, "amounts", lambda *arguments: 1.01 * real[0](*arguments))
    else:
        monkeypatch.setattr(Rxode2, "outputs", scaled)
    code = f"d/dt(a) <- -0.2 * a; y <- a; {SEEN}"
    problem = prepared(tmp_path, INI, code, records({"TIME": 0, "AMT": 100}, *TIMES))
    assert typical(problem) == pytest.approx(exponentials([1], [0.2]), rel=1e-5)
    assert any("one by one" in note for note in problem.notes) == (wrong == "rxode2")


@pytest.mark.parametrize(
    ("code", "dose", "message"),
    [
        ("d/dt(a) <- -exp(-t / 99) * a", {"SS": 1, "II": 12}, "rates change with time"),
        ("d/dt(a) <- -a", {"EVID": 10101, "SS": 1, "II": 12}, "ignores with such an EVID"),
        ("d/dt(a) <- -a", {"EVID": 301}, "CMT that the model lacks"),
        ("d/dt(a) <- -a; f(a) <- AMT / (AMT + 9)", {}, "Copy the dose"),
        ("d/dt(a) <- -a; f(a) <- exp(-t / 99)", {"SS": 2, "II": 12}, "kind of steady state"),
    ],
)
def test_doses_that_rxode2_would_get_wrong_are_refused(code, dose, message, tmp_path):
    data = records({"TIME": 0, "AMT": 100, **dose}, *TIMES)
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, INI, f"{code}; y <- a; {SEEN}", data)
