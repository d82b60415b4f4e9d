"""Formulas and candidates mean what they mean in lme4, or are refused."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import covstep
from covstep import InputError
from lmm_support import dense_loglik, fit, simulate
from support import ROOT, rscript

BASE = "y ~ t + (1 | id)"
DATA = simulate(subjects=20, visits=4).assign(one=1.0, code=lambda d: 300 + d["site"] % 3)


@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        ("y ~ I((z/2)^2) + (1 | id)", lambda d: [d.z**2]),
        ("y ~ I(x > 0):z + (1 | id)", lambda d: [d.z, d.z * (d.x > 0)]),
        ("y ~ z %in% arm + (1 | id)", lambda d: [d.z * (d.arm == a) for a in "abc"]),
        ("y ~ ns(z) + x - x + (1 | id)", lambda d: [d.z]),
    ],
)
def test_a_base_model_has_the_columns_that_r_gives_it(formula, columns):
    result = covstep.search(formula, DATA, ["t"])
    expected = dense_loglik(DATA["y"], columns(DATA), [(DATA["id"], [DATA["one"]])])
    assert result.base_loglik == pytest.approx(expected, abs=1e-4)
    assert result.fits["parameters"][0] == len(columns(DATA)) + 3


def test_a_number_that_also_groups_is_still_a_number():
    result = covstep.search("y ~ rater + (1 | id) + (1 | rater)", DATA, ["x"])
    assert result.fits["parameters"][0] == 5


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ("z^2", r"I\(z\^2\)"),
        ("z**2", r"I\(z\^2\)"),
        ("z/70", r"I\(z/70\)"),
        ("x/z^2", r"I\(x/z\^2\)"),
        ("(x - z)", "For arithmetic"),
        ("x + 1", "For arithmetic"),
        ("offset(z)", "no coefficient"),
        ({"effects": ["offset(z)"], "forced": True}, "no coefficient"),
        ("t:offset(z)", "cannot interact"),
        ("(1 | site)", "stands alone"),
        ("z %in% arm", "requires z"),
        ("factor(id)", "copies that grouping factor"),
        ("name", "copies that grouping factor"),
        ("cut(z, c(1.5, 2, 3))", "is NA in rows"),
    ],
)
def test_a_candidate_that_would_not_mean_what_it_says_is_refused(candidate, message):
    with pytest.raises(InputError, match=message):
        covstep.search(BASE, DATA.assign(name="pt " + DATA["id"].astype(str)), [candidate])


def test_one_term_in_two_spellings_is_one_effect():
    result = covstep.search(BASE, DATA, ["log(z)", "x", "t:x", "X:t"], forced=["np.log(Z)"])
    assert [(e.name, e.forced) for e in result.effects] == [
        ("log(z)", True),
        ("x", False),
        ("t:x", False),
    ]


def test_the_final_formula_is_in_rs_spelling_and_the_files():
    terms = ["CODE", "np.log(z)", "C(arm, Treatment('b'))", "x > 0"]
    result = fit("Y ~ T + (1 | ID)", DATA, *terms, categorical=["code"])
    assert result.formula == (
        'y ~ t + factor(code) + log(z) + relevel(factor(arm), ref = "b") + I(x > 0) + (1 | id)'
    )


@pytest.mark.parametrize(
    "term", ["cr(z, df=4)", "cc(z, df=4)", "cr(z, df=3, constraints='center')"]
)
def test_patsys_splines_span_what_they_do_in_patsy(term):
    columns = smf.ols(f"y ~ t + {term}", DATA).exog.T
    expected = dense_loglik(DATA["y"], columns[1:], [(DATA["id"], [DATA["one"]])])
    assert fit(BASE, DATA, term).loglik == pytest.approx(expected, abs=1e-4)


@pytest.mark.r
def test_formulas_fit_as_in_lme4_and_the_final_one_refits_there(tmp_path):
    data = simulate().assign(code=lambda d: 300 + d["site"] % 3, ok=lambda d: d["z"] > 2)
    data = data.rename(columns={"site": "the site"})
    bases = [
        *("(t + z + arm)^2", "arm/t", "t:z + t:arm", "0 + t:arm + ok", "arm:ok - 1", "t * ok:arm"),
        *("z %in% arm + offset(t / 2)", "poly(z, 2):arm", "I(ok & t > 1)", "(arm + ok)/t", "1"),
        *("cut(z, 3) * t", "code + (1 | code)", "t + (0 + ok | `the site`)", "0 + t:z + z:arm"),
    ]
    candidates = [
        [
            "code",
            "t",
            "t:code",
            "np.sqrt(z)",
            {"effects": ["x > 0"], "forced": True, "fixed": -0.5},
        ],
        ["C(arm, Treatment(reference='b'))", "cr(z, df=4)", "cc(t, df=4)", "center(x)"],
        ["np.power(z, 2)", "np.where(x > 0, t, 0)", "bs(t, df=4, lower_bound=-1)", "The Site"],
    ]
    expected = {}
    for base in bases:
        result = covstep.search(f"y ~ {base} + (1 | id)", data, ["rater"])
        expected[result.base_model] = result.base_loglik, result.fits["parameters"][0]
    for terms in candidates:
        options = {"method": "backward", "stay": 1.0, "categorical": ["code", "the site"]}
        result = covstep.search("y ~ (1 | id)", data, terms, **options)
        expected[result.formula] = result.loglik, result.fits["parameters"][1]
    data["ok"] = data["ok"].astype(str).str.upper()
    data.to_csv(tmp_path / "data.csv", index=False)
    pd.DataFrame({"file": "data.csv", "formula": list(expected)}).to_csv(tmp_path / "models.csv")
    rscript(ROOT / "tests/adapters/mixedlm/lme4_fits.R", tmp_path)
    theirs = pd.read_csv(tmp_path / "lme4.csv").drop_duplicates("formula")
    assert list(theirs["formula"]) == list(expected)
    for row in theirs.itertuples():
        assert (row.loglik, row.parameters) == pytest.approx(expected[row.formula], abs=1e-3), (
            row.formula
        )


RUNAWAYS = """
import resource
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
import numpy as np, pandas as pd, covstep
x = [f"x{n}" for n in range(60)]
data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 61)), columns=["y", *x])
data["id"] = data.index // 4
for fixed, candidates, options in [
    ("1", x, {"method": "best_subset"}),
    ("1", x, {"method": "best_subset", "screen": 0.99}),
    (f"({'+'.join(x[:26])})^5", ["x59"], {}),
    ("*".join(x[:26]), ["x59"], {}),
    ("1", ["*".join(x[:26])], {}),
    ("1", [f"({'+'.join(x)})^1000000000"], {}),
    ("+".join(f"I(x1 + {n})" for n in range(3000)), ["x2"], {}),
    ("1", ["^".join(["x1"] * 3000)], {}),
    ("1", ["np.cbrt(" * 50 + "x1" + ")" * 50], {}),
]:
    try:
        covstep.search(f"y ~ {fixed} + (1 | id)", data, candidates, **options)
    except covstep.InputError as error:
        print("limit" in str(error) and len(str(error)) < 600)
"""


def test_runaways_are_refused_with_their_limit_under_a_cap_on_time_and_memory():
    done = subprocess.run([sys.executable, "-c", RUNAWAYS], capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 9, done.stderr


@pytest.mark.parametrize(
    ("random", "subject", "settings"),
    [
        ("(1 | id/occ)", "id", {}),
        ("(1 | id) + (1 | occ:id)", "id", {}),
        ("(1 | site/id)", "site:id", {}),
        ("(1 | id) + (1 | rater)", "id", {}),
        ("(1 | site/id)", "site", {"subject": "site"}),
    ],
)
def test_who_counts_as_a_subject(random, subject, settings):
    data = DATA.assign(occ=DATA.index // 2, age=np.where(DATA.index % 4 < 2, DATA["x"], np.nan))
    result = covstep.search(f"y ~ t + {random}", data, ["age"], missing="impute", **settings)
    assert (result.subject_column, result.subjects) == (subject, 8 if settings else 20)
    if not settings:
        whole = covstep.search(f"y ~ t + {random}", data, ["x"])
        assert result.comparisons["statistic"][0] == pytest.approx(
            whole.comparisons["statistic"][0]
        )
