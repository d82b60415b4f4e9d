"""The journal and the run folder: nothing is repeated, mixed in or overwritten."""

import json
import sqlite3
from contextlib import closing

import pytest

import covstep
from covstep import InputError
from covstep.adapter import Fit
from covstep_mixedlm.fitter import VERSIONS, MixedFitter
from support import contents, overlap, overlap_plan


@pytest.fixture
def run(tmp_path):
    def run(frame=None, options=None, **plan):
        path = overlap_plan(tmp_path, frame, **plan)
        return covstep.run(path, tmp_path / "out", **{"report": False, **(options or {})})

    return run


def test_the_same_command_repeats_no_fit_and_gives_the_same_files(run, tmp_path):
    first, before = run(), contents(tmp_path / "out")
    again = run()
    assert (again.new_fits, again.reused_fits) == (0, first.new_fits)
    assert contents(tmp_path / "out") == before


def test_other_rules_and_candidates_reuse_every_fit_that_applies(run):
    known = set(run(covariates=["weight", "height", "age"]).fits["effects"])
    for search in ({"method": "backward"}, {"enter": 0.9, "stay": 0.9}):
        result = run(covariates=["weight", "height", "age", "arm"], search=search)
        assert result.reused_fits == len(known & set(result.fits["effects"])) > 0
        known |= set(result.fits["effects"])


def test_an_effect_that_keeps_its_name_but_changes_its_meaning_is_refitted(run):
    data = overlap().assign(age=lambda d: d["age"] // 20)
    run(data, covariates=["age"])
    result = run(data, covariates=["age"], data={"categorical": ["age"]})
    assert (result.new_fits, result.reused_fits) == (1, 1)
    assert result.comparisons["df"][0] == data["age"].nunique() - 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"frame": overlap()[1:]}, "set of records"),
        ({"frame": overlap().assign(response=lambda d: d["response"] + 0.001)}, "column response"),
        ({"frame": overlap().assign(age=lambda d: d["age"] + 1)}, "column age"),
        ({"formula": "response ~ week + (week | subject)"}, "base model"),
        (
            {
                "frame": overlap().assign(new=lambda d: d["age"].where(d.index > 0)),
                "covariates": ["weight", "new"],
                "data": {"missing": "drop"},
            },
            "set of records",
        ),
        ({}, "fitter version"),
    ],
)
def test_changed_inputs_are_named_and_the_earlier_run_is_left_alone(
    run, tmp_path, monkeypatch, change, named
):
    run()
    before = contents(tmp_path / "out")
    if not change:
        monkeypatch.setitem(VERSIONS, "covstep mixedlm fitter", "next")
    with pytest.raises(InputError, match=f"{named}.*another --out"):
        run(**change)
    monkeypatch.undo()
    assert contents(tmp_path / "out") == before
    assert run().new_fits == 0


def test_files_that_are_not_ours_are_never_overwritten(run, tmp_path):
    (tmp_path / "out").mkdir()
    (mine := tmp_path / "out/fits.csv").write_text("mine")
    with pytest.raises(InputError, match=r"fits\.csv"):
        run()
    assert [(path.name, path.read_text()) for path in mine.parent.iterdir()] == [
        ("fits.csv", "mine")
    ]
    mine.rename(mine.with_name("notes.txt"))
    run()
    mine.write_text("edited")
    with pytest.raises(InputError, match="edited since"):
        run()
    assert (mine.read_text(), mine.with_name("notes.txt").read_text()) == ("edited", "mine")


def test_a_replay_into_its_own_folder_is_refused(run, tmp_path):
    run()
    with pytest.raises(InputError, match="would replace"):
        covstep.run(tmp_path / "out/replay.toml", tmp_path / "out")


def test_outputs_of_an_earlier_plan_do_not_linger(run, tmp_path):
    run(search={"method": "best_subset"})
    assert (tmp_path / "out/subsets.csv").exists()
    run()
    assert not (tmp_path / "out/subsets.csv").exists()


@pytest.mark.parametrize("transient", [False, True])
def test_failed_fits_are_tried_again_on_request_and_timeouts_always(run, monkeypatch, transient):
    real = MixedFitter.fit

    def failing(self, requests):
        for request, fit in zip(requests, real(self, requests)):
            yield Fit.failed("no", transient=transient) if "age" in request.effects else fit

    monkeypatch.setattr(MixedFitter, "fit", failing)
    failures = (run().fits["status"] == "failed").sum()
    monkeypatch.undo()
    assert run().complete == transient
    retried = run(options={"retry_failed": True})
    assert (retried.complete, retried.new_fits) == (True, 0 if transient else failures)


def test_the_journal_is_versioned_json_and_a_newer_one_is_refused(run, tmp_path):
    count = run().new_fits
    with closing(sqlite3.connect(tmp_path / "out/journal.sqlite")) as db:
        rows = db.execute("SELECT value FROM entries WHERE kind = 'fit'").fetchall()
        assert len([json.loads(value)["loglik"] for (value,) in rows]) == count
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="newer covstep"):
        run()
