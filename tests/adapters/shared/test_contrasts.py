"""Contrasts, against patsy's predictions for two subjects by least squares on subjects' means."""

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf

import covstep
from balanced_support import FORMULA, study

FRAME = study(40).assign(
    dose=lambda f: np.where(f["id"] % 5 < 3, 100, 50), stage=lambda f: f["id"] % 3 * 2 + 1
)
MEANS = FRAME.groupby("id").first().assign(y=FRAME.groupby("id")["y"].mean())
REFERENCE = {
    "a": FRAME["a"].median(),
    "b": FRAME["b"].median(),
    "arm": "control",
    "dose": 50,
    "stage": 1,
}


def contrasts(terms, base="", **values):
    formula = FORMULA.replace("t +", f"t + {base} +") if base else FORMULA
    result = covstep.search(
        formula, FRAME, "c", forced=terms, enter=1e-12, report={"values": values}
    )
    return result, result.table("contrasts").set_index("label")[
        ["value", "plain_low", "plain_high"]
    ]


def expected(terms, *signed):
    """The sum of the predictions for some subjects, each with its sign and how it differs."""
    fit = smf.ols(f"y ~ {terms}", MEANS).fit()
    design = patsy.dmatrix(terms, MEANS).design_info
    subjects = pd.DataFrame([REFERENCE | own for _, own in signed])
    (x,) = patsy.build_design_matrices([design], subjects)
    test = fit.t_test(np.array([sign for sign, _ in signed]) @ np.asarray(x))
    return pytest.approx([*test.effect, *test.conf_int()[0]], rel=2e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("terms", "base", "theirs"),
    [
        (["arm", "a", "arm:a"], "", "arm * a"),
        (["arm"], "arm * log(a)", "arm * np.log(a)"),
        (["arm * a * dose"], "", "arm * a * dose"),
        (["arm * poly(a, 2)"], "", "arm * (a + I(a**2))"),
        (["arm * factor(stage)"], "", "arm * C(stage)"),
    ],
)
def test_a_treatment_is_shown_for_the_reference_subject(terms, base, theirs):
    result, rows = contrasts(terms, base)
    found = rows.loc["arm[drug] against control"].tolist()
    assert found == expected(theirs, (1, {"arm": "drug"}), (-1, {}))
    assert result.labels["reference"].startswith("The reference subject has arm = control, ")


@pytest.mark.parametrize(
    ("terms", "theirs"),
    [
        (["poly(a, 2)"], "a + I(a**2)"),
        (["a", "I(a^2)"], "a + I(a**2)"),
        (["scale(a)"], "a"),
        (["cr(a, df=4, constraints='center')"], "cr(a, df=4, constraints='center')"),
        (["cr(a, df=4)"], "cr(a, df=3, constraints='center')"),
        (["bs(a, df=4)"], "bs(a, df=4)"),
        (["a * b"], "a * b"),
    ],
)
def test_a_covariate_moves_through_all_its_terms_with_the_datas_knots(terms, theirs):
    _, rows = contrasts(terms, a=[8, 13])
    for value in (8, 13):
        found = rows.loc[f"a = {value} against {REFERENCE['a']:.4g}"].tolist()
        assert found == expected(theirs, (1, {"a": value}), (-1, {}))


def test_two_values_have_one_contrast_against_the_lower():
    _, rows = contrasts(["dose"])
    assert rows.index.tolist() == ["dose = 100 against 50"]
    assert rows.iloc[0].tolist() == expected("dose", (1, {"dose": 100}), (-1, {}))


def test_an_interaction_is_shown_at_the_plans_values_and_under_a_higher_one():
    _, rows = contrasts(["arm * a * b"], a=[13])
    drug, old = {"arm": "drug"}, {"a": 13}
    found = rows.loc["arm[drug] against control, at a = 13"].tolist()
    assert found == expected("arm * a * b", (1, drug | old), (-1, old))
    low, high = ({"a": x} for x in np.percentile(FRAME["a"], [5, 95]))
    found = rows.loc[f"arm[drug]:a, over a range of {high['a'] - low['a']:.3g}"].tolist()
    assert found == expected(
        "arm * a * b", (1, drug | high), (-1, drug | low), (-1, high), (1, low)
    )
