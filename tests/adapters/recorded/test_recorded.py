import pandas as pd
import pytest

import covstep
from covstep.testing import AdapterContract, Case
from support import EXAMPLES, FIXTURES, decisions, likelihoods, overlap, write_plan

ROWS = {"": (-50, 3), "A": (-40, 4), "B": (-48, 5), "A + B": (-38, 6)}
BASIS = {"records": "all", "likelihood": "ML", "random_effects": "id"}


def case(**columns):
    model = {"backend": "recorded", "table": likelihoods(ROWS, **BASIS | columns)}
    return Case({"model": model, "candidates": [{"effects": ["A", "B"]}]})


class TestContract(AdapterContract):
    base_parameters = 3
    added_parameters = {"A": 1, "B": 2}  # noqa: RUF012

    @classmethod
    def case(cls):
        return case()

    @classmethod
    def changed_cases(cls):
        return {part: case(**{part: "other"}) for part in BASIS}

    @classmethod
    def failing_case(cls):
        return case(status=["converged", "failed", "converged", "converged"]), ["A"]


def test_a_typed_table_needs_three_columns_and_is_reported_as_unverified():
    result = covstep.run(FIXTURES / "typed/lost-support/search.toml")
    assert (result.path, result.loglik) == (["+BMI", "+WT", "+HT", "-BMI"], -570.5)
    assert [diagnostic.kind for diagnostic in result.diagnostics] == ["unverified basis"]


def test_it_lists_every_model_that_the_step_lacks():
    with pytest.raises(covstep.InputError, match=r"again:\n  C\n  log\(D \+ 1\)$"):
        covstep.search(likelihoods(ROWS), candidates=["A", "C", "log(D + 1)"])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (likelihoods(ROWS | {"B + A": (-30, 6)}), "second, different fit"),
        (likelihoods(ROWS, staus="failed"), "Did you mean 'status'"),
        (likelihoods(ROWS, status="ok"), "converged or failed"),
        (likelihoods(ROWS | {"A": (None, 4)}), "row 2 lacks its likelihood"),
        (likelihoods(ROWS).drop(columns="loglik"), "`ofv`"),
    ],
)
def test_a_doubtful_table_is_refused(frame, message):
    with pytest.raises(covstep.InputError, match=message):
        covstep.search(frame, candidates=["A", "B"])


@pytest.mark.parametrize(
    "name", ["overlap", "pbc", pytest.param("phenobarbital", marks=pytest.mark.r)]
)
def test_the_recorded_fixtures_are_what_the_adapters_give_today(name):
    live = covstep.run(EXAMPLES / name / "search.toml")
    replayed = covstep.run(FIXTURES / "recorded" / name / "replay.toml")
    pd.testing.assert_frame_equal(decisions(replayed), decisions(live))
    tolerance = live.fits["tolerance"].max()
    assert list(replayed.fits["loglik"]) == pytest.approx(list(live.fits["loglik"]), abs=tolerance)


def test_the_nlmixr2_fixture_replays_without_r():
    result = covstep.run(FIXTURES / "recorded/phenobarbital/replay.toml")
    assert result.selected == ["cl~linear(WT)", "v~exponential(WT)"]


@pytest.mark.parametrize(
    "settings",
    [
        {"shortcut": True},
        {"method": "scm", "screen": 0.2, "justified": ["age"], "forced": ["arm"]},
        {"method": "best_subset", "exclusive": [["age", "height"]]},
        {"start": ["week:arm"]},
    ],
)
def test_any_run_replays_and_no_text_in_it_is_a_spreadsheet_formula(settings, tmp_path):
    names = {"weight": "=cmd|' /C calc'!A0", "size_score": "@size + score"}
    data = overlap().rename(columns=names).replace({"arm": {"mid": "-2+3"}})
    data["subject"] = "+" + data["subject"]
    candidates = [*names.values(), "height", "age", "arm", "week:arm"]
    formula = "response ~ week + (1 | subject)"
    live = covstep.search(formula, data, candidates, out=tmp_path, report=False, **settings)
    assert names["weight"] in live.selected
    replayed = covstep.run(tmp_path / "replay.toml")
    pd.testing.assert_frame_equal(replayed.comparisons, live.comparisons)
    pd.testing.assert_frame_equal(replayed.subsets, live.subsets)
    for path in tmp_path.glob("*.csv"):
        text = pd.read_csv(path).select_dtypes(exclude=["number", "bool"]).to_numpy().ravel()
        assert not [cell for cell in text if str(cell)[0] in "=+-@"], path.name


def test_a_new_plan_is_not_taken_for_format_1_by_its_tables_name(tmp_path):
    likelihoods({"": (-100, 3), "x": (-98.5, 4)}).to_csv(tmp_path / "fits.csv", index=False)
    search = {"method": "stepwise", "enter": 0.05, "stay": 0.05, "criterion": "aic"}
    model = {"backend": "recorded", "file": "fits.csv"}
    plan = write_plan(tmp_path, model=model, search=search, candidates=[{"effects": ["x"]}])
    assert covstep.run(plan).selected == ["x"]


def test_a_shortcut_that_skipped_nothing_is_not_claimed(tmp_path):
    table = likelihoods({"": (-100, 3), "x": (-90, 4)})
    with pytest.raises(covstep.InputError, match="`shortcut = true` needs predicted drops"):
        covstep.search(table, None, "x", shortcut=True)
    (file := tmp_path / "predictions.csv").write_text("given,effect,statistic,df\n,x,19,1\n")
    result = covstep.search(table, None, "x", shortcut=True, predictions=file)
    assert "skipped no candidate" in result.html()
    assert "predicted to be near the best" not in result.html()
