"""Candidates that the base formula already holds."""

import pytest

import covstep
from balanced_support import Model, study

FRAME = study(30, seed=1)


@pytest.mark.parametrize("method", ["stepwise", "backward", "scm", "best_subset"])
@pytest.mark.parametrize("spelling", ["c", "scale(c)", "I(c - 60)"])
def test_one_starts_in_the_model_and_leaves_the_fit(method, spelling):
    result = covstep.search(f"y ~ t + a + {spelling} + (1 | id)", FRAME, ["a", "c"], method=method)
    assert (result.selected, result.formula) == (["a"], "y ~ t + a + (1 | id)")
    assert result.loglik == pytest.approx(Model(FRAME, ["a"]).loglik)
    assert result.base_loglik == pytest.approx(Model(FRAME, []).loglik)
    if method != "best_subset":
        row = result.comparisons.query("decision == 'removed'").iloc[0]
        assert row["p_value"] == pytest.approx(Model(FRAME, ["a", "c"]).p_value("c"), 1e-3)


def test_an_interaction_leaves_before_its_parts_and_offsets_stay():
    formula = "y ~ a * c + offset(0.3 * t) + (1 | id)"
    result = covstep.search(formula, FRAME, ["a", "c", "c:a"], stay=0.01, enter=0.01)
    assert result.path == ["-c:a", "-c"]
    assert result.formula == "y ~ offset(0.3 * t) + a + (1 | id)"


def test_part_of_an_interaction_that_stays_cannot_leave():
    result = covstep.search("y ~ c * t + (1 | id)", FRAME, ["c", "a"])
    assert (result.forced, result.selected) == (["c"], ["a"])
    assert result.formula == "y ~ c * t + a + (1 | id)"
    assert "c is part of c:t in the formula" in result.notes[0]


def test_a_forced_one_gets_its_contrast_and_a_fixed_one_its_value():
    fixed = {"effects": ["a"], "forced": True, "fixed": 1}
    result = covstep.search(
        "y ~ t + arm + a + (1 | id)", FRAME, ["c", fixed], forced="arm", enter=1e-9
    )
    expected = Model(FRAME.assign(y=FRAME["y"] - FRAME["a"]), ["arm"])
    assert result.loglik == pytest.approx(expected.loglik)
    assert result.table("contrasts")["value"].item() == pytest.approx(
        expected.between.params.iloc[1]
    )


def test_lme4s_own_spelling_of_double_bars():
    fits = [
        covstep.search(f"y ~ t + {bars}", FRAME, "a")
        for bars in ("(t || id)", "((1 | id) + (0 + t | id))")
    ]
    assert fits[0].loglik == fits[1].loglik


def test_a_candidate_within_one_of_the_formulas_terms_gets_a_note():
    result = covstep.search("y ~ poly(a, 2) + (1 | id)", FRAME, ["a", "b"])
    assert "already span a, and they stay" in result.notes[0]
