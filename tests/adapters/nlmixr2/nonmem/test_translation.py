"""Streams as equations, against values that are worked out by hand."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from covstep import InputError
from covstep.adapter import Study
from covstep_nlmixr2.nonmem.run import read_run
from nonmem_support import DATA, PARTS, PRED, run_of, translated, values, write

PK = PARTS["PK"]
WITH_CMT = {"INPUT": "ID TIME AMT DV CMT"}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("X = -2**2 + 1/2 + 2**-1*3", -2),
        ("x = 2**3**2/1.d2 ; $THETA in a comment", 5.12),
        ("X = WT - 10 &  ; more\n - 5", 45),
        ("X = 0\nIF(WT.GT.1.AND.OCC.EQ.2.OR.WT==60) X = 7", 7),
        ("X = 1\nIF (.NOT.WT.LT.70) X = 2", 1),
        ("IF (WT>70) THEN\nX=1\nELSE IF (OCC/=1) THEN\nX=2\nELSE\nX=3\nIF (X>2) X=X*2\nEND IF", 6),
        ("X = 1\nIF (X.EQ.1) THEN\nX = 2\nZ = X\nELSE\nZ = 9\nENDIF\nX = X + Z", 4),
        ("X = INT(-WT/7) + MOD(WT, 7) + MAX(1, OCC, 3) + DEXP(0) + LOG10(100)", 2),
        ("X = PHI(OCC) + GAMLN(OCC + 3) + ATAN(OCC)", norm.cdf(1) + math.log(6) + math.pi / 4),
        ("X = 3\nIF (ICALL.EQ.4) THEN\nCALL RANDOM(2,R)\nDO WHILE (R<1)\nX=R\nENDDO\nENDIF", 3),
        ("X = SIGMA(1,1)*100", 4),
    ],
)  # fmt: skip
def test_code_has_fortrans_meaning(tmp_path, code, expected):
    code = f"\n{code}\nY = X + THETA(1)*ETA(1) + EPS(1)"
    assert values(translated(tmp_path, **PRED, PRED=code), "Y")[0] == pytest.approx(expected)


# Made from K = 0.2, K12 = 0.5, K21 = 0.3, K13 = 0.1 and K31 = 0.05, with a central volume of 10.
TWO = np.array([[-0.7, 0.3], [0.5, -0.3]])
THREE = np.array([[-0.8, 0.3, 0.05], [0.5, -0.3, 0], [0.1, 0, -0.05]])
BETA, ALPHA = np.sort(-np.linalg.eigvals(TWO).real)
ROOTS = dict(zip(("GAMMA", "BETA", "ALPHA"), np.sort(-np.linalg.eigvals(THREE).real)))
MACRO = {"ALPHA": ALPHA, "BETA": BETA}
ONE = np.array([[-0.2]])


@pytest.mark.parametrize(
    ("routines", "given", "matrix"),
    [
        ("ADVAN1", {"K": 0.2}, ONE),
        ("ADVAN=ADVAN2 TRANS=TRANS2", {"CL": 2, "V": 10, "KA": 1}, ONE),
        ("ADVAN3 TRANS1", {"K": 0.2, "K12": 0.5, "K21": 0.3}, TWO),
        ("ADVAN3,TRANS3", {"CL": 2, "V": 10, "Q": 5, "VSS": 10 + 5 / 0.3}, TWO),
        ("ADVAN3 TRANS4", {"CL": 2, "V1": 10, "Q": 5, "V2": 5 / 0.3}, TWO),
        ("ADVAN3 TRANS5", {**MACRO, "AOB": (ALPHA - 0.3) / (0.3 - BETA)}, TWO),
        ("ADVAN4 TRANS6", {**MACRO, "K32": 0.3, "KA": 1}, TWO),
        ("ADVAN4 TRANS4", {"CL": 2, "V2": 10, "Q": 5, "V3": 5 / 0.3, "KA": 1}, TWO),
        ("ADVAN11 TRANS4", {"CL": 2, "V1": 10, "Q2": 5, "V2": 5 / 0.3, "Q3": 1, "V3": 20}, THREE),
        ("ADVAN11 TRANS6", {**ROOTS, "K21": 0.3, "K31": 0.05}, THREE),
        ("ADVAN12", {"K": 0.2, "K23": 0.5, "K32": 0.3, "K24": 0.1, "K42": 0.05, "KA": 1}, THREE),
        ("ADVAN12 TRANS6", {**ROOTS, "K32": 0.3, "K42": 0.05, "KA": 1}, THREE),
        ("ADVAN5\n$MODEL COMP=(CENTRAL) COMP PERI", {"K13": 0.2, "K1T2": 0.5, "K21": 0.3}, TWO),
        ("ADVAN7\n$MODEL COMP(DEPOT) COMP(CENTRAL)", {"K12": 1, "K20": 0.2}, ONE),
    ],
)
def test_each_advan_has_its_rate_matrix(tmp_path, routines, given, matrix):
    code = "".join(f"\n{name} = {value:.15g}*THETA(1)*EXP(ETA(1))" for name, value in given.items())
    model = translated(tmp_path, SUBROUTINES=routines, PK=code, THETA="1")
    states = model.states
    observed = len(states) - len(matrix)
    if observed:
        matrix = np.pad(matrix, (1, 0))
        matrix[:2, 0] = -1, 1
    amounts = [dict(zip(states, column)) for column in np.eye(len(states))]
    found = [[values(model, f"d/dt({state})", **one)[0] for one in amounts] for state in states]
    assert np.array(found) == pytest.approx(matrix)
    # With no scale, F is the amount.
    assert [values(model, "Y", **one)[1] for one in amounts] == list(np.eye(len(states))[observed])


def test_f_follows_each_rows_compartment_and_its_scale(tmp_path):
    data = "1,0,100,0,0\n1,1,0,1,1\n1,1,0,1,2\n1,2,0,1,0\n1,3,5,0,2\n"
    code = f"{PK}\nKA = 1\nS1 = 4\nSC = 5\nF2 = THETA(1)/4\nALAG3 = 1\nD1 = THETA(2)"
    model = translated(tmp_path, data, **WITH_CMT, SUBROUTINES="ADVAN2 TRANS2", PK=code)
    assert values(model, "Y", a1=8, a2=30)[1:4].tolist() == [2, 6, 6]
    assert model.columns["CMT"].values[[0, 4]].tolist() == [1, 2]
    assert set(model.outputs) == {"Y", "d/dt(a1)", "d/dt(a2)", "f(a2)"}


@pytest.mark.parametrize(
    ("code", "sigma", "variance"),
    [
        ("Y = F*EXP(EPS(1)) + EPS(2)*2", "0.04 0.25", 9 * 0.04 + 1),
        ("W = 99\nY = LOG(F) + THETA(1)*ERR(1)", "1 FIX", 4),
        ("Y = F*(1 + EPS(1)) + EPS(2)", "BLOCK(2) 0.04 0.05 0.25", 0.36 + 0.25 + 6 * 0.05),
        ("Y = F + F**0.5*EPS(1) + EPS(2)", "0.04 0 FIX", 0.12),
        ("Y = (F + EPS(1))**2", "0.04", 36 * 0.04),
        ("Y = F + EPS(1)\nIF (OCC.EQ.1) Y = F + EPS(2)/F", "0.04 0.9", 0.1),
    ],
)
def test_the_variance_is_that_of_y_made_linear_in_eps(tmp_path, code, sigma, variance):
    model = translated(tmp_path, ERROR=f"\n{code}", SIGMA=sigma)
    assert values(model, "W.nm", a1=30)[1] ** 2 == pytest.approx(variance)


def test_plain_errors_have_nlmixr2s_own_words(tmp_path):
    model = translated(tmp_path, ERROR="\nIPRED = F\nY = IPRED*EXP(EPS(1)) + EPS(2)", SIGMA=".04 9")
    assert model.residual == ["+", ["add", "sd.eps2"], ["prop", "sd.eps1"]]
    assert [model.thetas[name].value for name in ("sd.eps1", "sd.eps2")] == [0.2, 3]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("IF (AMT.GT.0) X = AMT", [100, 100, 50, 50, 80, 80]),
        ("IF (NEWIND.NE.2) X = 0\nX = X + AMT", [100, 100, 150, 150, 80, 80]),
        ("IF (AMT.GT.0) TD = TIME\nX = TIME - TD", [0, 1, 0, 2, 0, 2]),
        ("IF (NEWIND.LT.2) X = THETA(1)*WT", [120, 120, 120, 120, 180, 180]),
        ("CALLFL = 1\nX = WT", [60, 60, 60, 60, 90, 90]),
        # A random variable does not keep its value.
        ("IF (AMT.GT.0) X = THETA(1)*EXP(ETA(1))", [2, 0, 2, 0, 2, 0]),
    ],
)
def test_a_variable_keeps_its_value_as_in_nonmem(tmp_path, code, expected):
    model = translated(tmp_path, PK=f"{PK}\n{code}", ERROR="\nY = F + X + EPS(1)")
    assert values(model, "Y", a1=0).tolist() == expected


@pytest.mark.parametrize(
    ("choice", "more"),
    [
        ("IF (OCC.EQ.1) X = ETA(2)\nIF (OCC.EQ.2) X = ETA(3)", {}),
        ("O = OCC - 1\nX = (1 - O)*ETA(2) + O*ETA(3)", {}),
        ("X = ETA(OCC_V)", {"ABBR": "REPLACE ETA(OCC_V)=ETA(2,3)"}),
    ],
)
def test_same_blocks_become_one_eta_by_occasion(tmp_path, choice, more):
    omega = "0.1\n$OMEGA BLOCK(1) 0.3\n$OMEGA BLOCK SAME"
    model = translated(tmp_path, PK=f"{PK}\n{choice}\nS1 = V*EXP(X)", OMEGA=omega, **more)
    assert [(block.numbers, block.matrix[0, 0]) for block in model.etas] == [
        ((1,), 0.1),
        ((2,), 0.3),
    ]
    assert model.columns[model.etas[1].occasion].values.tolist() == [1, 1, 2, 2, 1, 1]
    assert values(model, "S1", eta2=1) == pytest.approx(10 * math.e)


def test_same_blocks_that_act_together_stay_apart(tmp_path):
    model = translated(tmp_path, PK=f"{PK}*EXP(ETA(2))", OMEGA="BLOCK(1) 0.09\n$OMEGA BLOCK SAME")
    assert [block.occasion for block in model.etas] == [None, None]
    assert values(model, "S1", eta1=5, eta2=1) == pytest.approx(10 * math.exp(0.3))


def test_amounts_start_at_a_subjects_first_row(tmp_path):
    des = {"SUBROUTINES": "ADVAN13 TOL=6\n$MODEL COMP=(TUMOUR)", "DES": "\nDADT(1) = CL*T*A(1)"}
    model = translated(tmp_path, "1,5,0,1,1,1\n1,7,0,2,1,1\n", PK=f"{PK}\nA_0(1) = V", **des)
    assert model.columns["TIME"].values.tolist() == [0, 2]
    assert values(model, "d/dt(a1)").tolist() == [10, 14]


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ("IGNORE=@ ACCEPT=(WT.GT.80,OCC.EQ.2)", [4, 5, 6, 7]),
        ("IGN=I IGNORE=(ID.EQ.1.0)", [2, 3, 4, 5, 6, 7]),
        ("IGNORE=@ IGNORE=(ID.EQN.1.0)", [6, 7]),
        ("IGNORE=@ IGNORE(AMT.LT.60)", [2, 6]),
    ],
)
def test_filters_keep_nonmems_rows(tmp_path, options, rows):
    assert translated(tmp_path, DATA=f"d.csv {options}").rows.table.row_numbers.tolist() == rows


def test_rows_have_nonmems_meaning(tmp_path):
    data = "\ufeff# a note\r\n7 1/1/20 8:00 100\r\n7,1/2/20,9:30,,4\r\n"
    data += "3\t1/1/20\t0:00\t0\t.\r\n7 1/5/20 1:00 . 2\r\n"
    run = run_of(tmp_path, data, INPUT="ID DATE=DROP TIME DOSE=AMT CP=DV", DATA="d.csv")
    columns = run.translation.columns
    assert columns["TIME"].values.tolist() == [0, 25.5, 0, 0]
    assert columns["EVID"].values.tolist() == [1, 0, 0, 0]
    assert columns["DV"].values[1:].tolist() == [4, 0, 2]
    assert run.table.cells(0).tolist() == ["7", "7", "3", "7 (2)"]


def test_a_data_frame_goes_by_names_and_the_filters_hold(tmp_path):
    path = write(tmp_path, DATA="absent.csv IGNORE=(OCC.EQ.2)")
    frame = pd.read_csv(tmp_path / "d.csv", na_values=".").iloc[:, ::-1].astype(float)
    run = read_run(Study({}, [], frame=frame), path, None, False)
    assert run.translation.columns["AMT"].values.tolist() == [100, 0, 80, 0]


@pytest.mark.parametrize(
    ("records", "line", "words"),
    [
        ({"MIX": "\nNSPOP=2"}, 15, r"\$MIX"),
        ({"PRIOR": "NWPRI"}, 15, r"\$PRIOR"),
        ({"SIML": "(1)"}, 15, r"\$SIMULATION"),
        ({"PROB": "2\n$EST METH=1"}, 15, r"second \$PROBLEM"),
        ({"ESTIMATION": "METH=1 LAPLACE -2LL"}, 14, "-2LL"),
        ({"DATA": "d.csv IGN=@ RECORDS=3"}, 3, "RECORDS"),
        ({"SUBROUTINES": "ADVAN1 TRANS2 OTHER=x.f90"}, 4, "OTHER"),
        ({"INPUT": "ID TIME AMT DV WT L2"}, 2, "L2"),
        ({"ERROR": "\nF_FLAG = 1\nY = F + EPS(1)"}, 10, "F_FLAG"),
        ({"ERROR": "\nYLO = 0\nY = F + EPS(1)"}, 10, "YLO"),
        ({"ERROR": '\n" Y = 2\nY = F + EPS(1)'}, 10, "verbatim"),
        ({"ERROR": "\nY = F*AGE + EPS(1)"}, 10, "AGE is not defined"),
        ({"ERROR": "\nY = F*(1 + EPS(1)"}, 10, "cannot read"),
        ({"PK": f"{PK}*A(1)"}, 8, r"A\(1\) in \$PK"),
        ({"PK": f"{PK}*FUNCA(WT)"}, 8, "FUNCA"),
        ({"PK": f"{PK}\nDO WHILE (S1.GT.1)\nS1 = S1/2\nENDDO"}, 9, "DO WHILE"),
        ({"PK": f"{PK}\nIF (WT.LT.70) X = THETA(1)\nS1 = X"}, 9, "X in rows 7, .* another subject"),
        ({"ERROR": "\nIF (NEWIND.NE.2) Z = 0\nY = F - Z + EPS(1)\nZ = F"}, 12, "builds on"),
        ({"THETA": "(3,2) 1"}, 11, "within its bounds"),
        ({"OMEGA": "BLOCK(2) 0.1 0.5 0.1"}, 12, "positive definite"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_line(tmp_path, records, line, words):
    with pytest.raises(InputError, match=f"run.mod, line {line}: .*{words}"):
        translated(tmp_path, **records)


def test_the_log_of_an_empty_cell_is_refused_only_where_it_matters(tmp_path):
    data = DATA.replace("1,1,.,5,60", "1,1,.,5,.")
    translated(tmp_path, data, PK=f"{PK}\nF1 = LOG(WT)")
    with pytest.raises(InputError, match="line 8 is undefined in rows 3"):
        translated(tmp_path, data, PK=f"{PK}*LOG(WT)")


@pytest.mark.parametrize(("default", "rows"), [("F1 = 1", [0, 2, 4]), ("", [])])
def test_a_bioavailability_that_changes_during_a_lag_is_seen(tmp_path, default, rows):
    code = f"{PK}\nALAG1 = 0.5\n{default}\nIF (AMT.GT.0) F1 = THETA(1)"
    assert translated(tmp_path, PK=code).changes_in_lag.tolist() == rows


def test_a_synonym_can_be_a_candidate(tmp_path):
    table = run_of(tmp_path, INPUT="ID TIME AMT DV WT=BW OCC").table
    assert table.cells(table.find("BW")).tolist() == ["60", "60", "62", "62", "90", "90"]
