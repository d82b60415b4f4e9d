"""Each method on tables small enough to follow by eye. chi-square(1): 3.84 is p = 0.05."""

from itertools import combinations

import pytest

import covstep
from support import likelihoods


def table(drops, df=None, **columns):
    """From {effects: drop in -2 loglik against the base model}."""
    rows = {"": (-500.0, 3)}
    for effects, drop in drops.items():
        size = sum((df or {}).get(name, 1) for name in effects.split())
        rows[" + ".join(effects.split())] = (-500 + drop / 2, 3 + size)
    return likelihoods(rows, observations=100, **columns)


def additive(df=None, **drops):
    models = (m for size in range(1, len(drops) + 1) for m in combinations(drops, size))
    return table({" ".join(m): sum(drops[name] for name in m) for m in models}, df)


def search(frame, candidates, **settings):
    return covstep.search(frame, candidates=candidates, **settings)


def step(result, number):
    rows = result.comparisons.query("step == @number")
    return dict(zip(rows["effect"], rows["decision"]))


PROXY = table({"A": 30, "B": 20, "C": 18, "A B": 40, "A C": 36, "B C": 59, "A B C": 60})


def test_stepwise_removes_an_effect_that_lost_its_support():
    result = search(PROXY, list("ABC"))
    assert (result.path, result.selected) == (["+A", "+B", "+C", "-A"], ["B", "C"])
    assert step(result, 1) == {"A": "added", "B": "qualified", "C": "qualified"}
    assert step(result, result.comparisons["step"].max()) == {"A": "rejected"}
    assert result.complete


def test_forward_never_removes_and_backward_never_adds():
    assert search(PROXY, list("ABC"), method="forward").path == ["+A", "+B", "+C"]
    assert search(PROXY, list("ABC"), method="backward").path == ["-A"]


def test_scm_removes_at_its_stricter_level_only_after_the_forward_phase():
    result = search(additive(A=20, B=5), list("AB"), method="scm")
    assert result.path == ["+A", "+B", "-B"]
    assert list(result.comparisons["direction"]) == 3 * ["forward"] + 3 * ["backward"]


def test_a_factor_is_tested_whole_and_ranked_by_p():
    result = search(additive({"F": 9}, F=16, A=5), ["F", "A"])
    assert result.path == ["+A"]
    assert result.comparisons["p_value"][0] == pytest.approx(0.066882, rel=1e-4)


def test_ranking_holds_where_p_underflows():
    frame = additive({"F": 30}, F=1900, A=1800, B=1801)
    assert search(frame, ["F", "A", "B"]).path == ["+B", "+A", "+F"]


def test_ties_go_to_the_first_declared_forward_and_the_last_backward():
    assert search(additive(A=9, B=9), ["B", "A"]).path == ["+B", "+A"]
    assert search(additive(A=1, B=1), ["B", "A"], method="backward").path == ["-A", "-B"]


def test_start_effects_are_checked_first_and_forced_ones_never():
    result = search(additive(A=1, B=9), ["A", "B"], start=["A"])
    assert result.path == ["-A", "+B"]
    forced = search(additive(B=9), ["B"], forced=["A"])
    assert (forced.selected, forced.forced) == (["B"], ["A"])
    assert set(forced.comparisons["effect"]) == {"B"}


def test_an_interaction_waits_for_its_terms_and_keeps_them():
    frame = table({"A": 9, "B": 8, "A B": 17, "A B A:B": 60})
    result = search(frame, ["A:B", "A", "B"])
    assert result.path == ["+A", "+B", "+A:B"]
    assert step(result, result.comparisons["step"].max()) == {"A:B": "retained"}
    assert "cannot leave while A:B" in result.explain("A")


def test_one_of_an_exclusive_group_enters():
    result = search(additive(A=9, B=10, C=5), list("ABC"), exclusive=[["A", "B"]])
    assert result.selected == ["B", "C"]
    assert "B is in, and excludes it" in result.explain("A")


def test_the_screen_yields_to_clinical_knowledge_and_brings_prerequisites():
    blocks = ["A", "B", "D", {"effects": ["C"], "requires": ["B"]}]
    result = search(additive(A=1, B=0.5, C=9, D=0.1), blocks, screen=0.15, justified=["D"])
    assert step(result, 1) == {"A": "rejected"} | dict.fromkeys("BCD", "qualified")
    assert set(step(result, 2)) == {"B", "D"}


def test_an_effect_with_no_parameter_has_p_one_and_leaves():
    frame = additive({"K": 0}, K=0, A=9)
    result = search(frame, ["K", "A"], method="backward")
    first = result.comparisons.iloc[0]
    assert (first["p_value"], first["decision"]) == (1, "removed")
    assert "no estimable parameter" in first["reason"]


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("status", "failed", "failed"),
        ("records", "fewer", "records"),
        ("likelihood", "REML", "likelihood"),
        ("random_effects", "other", "random effects"),
        ("observations", 99, "observations"),
        ("loglik", -510.0, "fits worse"),
    ],
)
def test_an_unusable_fit_is_undecided_and_never_rejected(column, value, reason):
    basis = {"records": "r", "likelihood": "ML", "random_effects": "id", "status": "converged"}
    frame = table({"A": 50, "B": 1}, **basis)
    frame.loc[1, column] = value
    result = search(frame, ["A", "B"])
    assert step(result, 1) == {"A": "undecided", "B": "rejected"}
    assert reason in result.comparisons["reason"][0]
    assert (result.selected, result.complete) == ([], False)
    assert "undecided" in {diagnostic.kind for diagnostic in result.diagnostics}


def test_a_failed_base_model_stops_the_search_with_its_reason():
    frame = table({"A": 9}, status=["failed", "converged"], reason="rounding errors")
    with pytest.raises(covstep.SearchError, match="rounding errors"):
        search(frame, ["A"])


def test_a_cycle_through_changing_df_ends_incomplete():
    rows = {"": (0, 0), "A": (2, 1), "B": (0, 1), "C": (5, 2), "A + B": (3, 6)}
    rows |= {"A + C": (10.5, 7), "B + C": (7, 3), "A + B + C": (15.5, 12)}
    result = search(likelihoods(rows), list("ABC"))
    assert result.path == ["+C", "+B", "+A", "-B", "-A"]
    assert not result.complete
    assert "led back" in result.stopped


def test_best_subset_shows_each_size_and_a_failed_fit_prunes_nothing():
    frame = PROXY.assign(status=["converged"] * 7 + ["failed"])
    result = search(frame, list("ABC"), method="best_subset")
    assert result.subsets["effects"].tolist() == ["", "A", "B + C"]
    assert result.subsets["bic"][2] == pytest.approx(1000 - 59 + 5 * 4.605170)
    assert (result.selected, result.complete) == (["B", "C"], False)


def test_a_decision_within_the_tolerance_is_called_close():
    result = search(table({"A": 3.85, "B": 0, "A B": 3.85}, tolerance=0.01), ["A", "B"])
    close = [d.message for d in result.diagnostics if d.kind == "close call"]
    assert close
    assert all(", A:" in message for message in close)
