"""A result is one run's, whole, wherever it goes."""

import pickle
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass, replace

import pandas as pd
import pytest

import covstep
from covstep import InputError
from covstep.results.tables import SCHEMAS
from covstep.rules.settings import Rules
from covstep_mixedlm.fitter import MixedFitter
from support import FIXTURES, overlap_plan


@pytest.fixture
def out(tmp_path):
    covstep.compare(overlap_plan(tmp_path), tmp_path / "out", report=False)
    return tmp_path / "out"


def test_table_opens_every_table_in_the_folder_and_names_a_typo(out):
    result = covstep.load(out)
    for path in out.glob("*.csv"):
        assert result.table(path.stem).shape == pd.read_csv(path).shape
    assert result.table("method_effects")["disagree"].dtype == bool
    assert result.table("stability_effects").empty
    with pytest.raises(InputError, match="Did you mean 'comparisons'"):
        result.table("comparison")


def test_a_loaded_result_is_not_mixed_with_a_later_run(out, tmp_path):
    loaded, expected = covstep.load(out), pd.read_csv(out / "comparisons.csv")
    covstep.run(overlap_plan(tmp_path, search={"method": "backward"}), out, report=False)
    assert list(loaded.comparisons["direction"]) == list(expected["direction"])


@pytest.mark.parametrize("stored", [False, True])
def test_a_cut_table_is_refused_and_other_line_ends_are_not(out, tmp_path, stored):
    if stored:
        out = shutil.copytree(FIXTURES / "stored/format-1/run", tmp_path / "old")
    lines = (out / "comparisons.csv").read_bytes().splitlines()
    (out / "comparisons.csv").write_bytes(b"\r\n".join([*lines, b""]))
    assert len(covstep.load(out).comparisons) == len(lines) - 1
    (out / "comparisons.csv").write_bytes(b"\n".join([*lines[:3], b""]))
    with pytest.raises(InputError, match=r"comparisons\.csv is not as this run wrote it"):
        covstep.load(out).explain("arm")


def test_a_result_pickles(out, tmp_path):
    for result in (covstep.run(overlap_plan(tmp_path)), covstep.load(out)):
        copy = pickle.loads(pickle.dumps(result))
        assert (copy, copy.explain("age")) == (result, result.explain("age"))
        pd.testing.assert_frame_equal(copy.residuals, result.residuals)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE entries SET value = '{' WHERE kind = 'fit'",
        "UPDATE entries SET value = '[1]' WHERE kind = 'fit'",
        "UPDATE entries SET value = '7' WHERE kind = 'file'",
        "ALTER TABLE entries RENAME TO other",
    ],
)
def test_a_damaged_journal_gets_a_message(out, tmp_path, damage):
    with closing(sqlite3.connect(out / "journal.sqlite")) as db, db:
        db.execute(damage)
    with pytest.raises(InputError, match="not a readable covstep journal"):
        covstep.run(tmp_path / "search.toml", out)


def test_a_replay_never_replaces_the_table_that_it_reads(out, tmp_path):
    covstep.run(out / "replay.toml", again := tmp_path / "again", report=False)
    with pytest.raises(InputError, match=r"reads .*fits\.csv"):
        covstep.run(again / "replay.toml", again)


def test_an_unfinished_final_model_is_not_complete(tmp_path, monkeypatch):
    real = MixedFitter.summarise
    monkeypatch.setattr(MixedFitter, "summarise", lambda *a: replace(real(*a), failure="R died"))
    result = covstep.run(overlap_plan(tmp_path))
    assert not result.complete
    assert "R died" in result.diagnostics[0].message


def test_a_new_column_or_rule_leaves_a_stored_run_whole(monkeypatch):
    monkeypatch.setitem(SCHEMAS["comparisons"], "later", "float64")
    stored = covstep.load(FIXTURES / "stored/format-1/run")
    assert stored.comparisons["later"].isna().tolist() == [True] * len(stored.comparisons)

    @dataclass(frozen=True)
    class Later(Rules):
        more: int = 0

    assert Later().signature() == Rules().signature() != Later(more=1).signature()
