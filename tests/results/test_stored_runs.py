"""A run folder of each released format opens whole. Never write fixtures/stored/ again."""

import json
import shutil

import pandas as pd
import pytest

import covstep
from covstep_mixedlm.fitter import VERSIONS
from support import FIXTURES


@pytest.fixture(params=["format-1", "format-2"])
def stored(request, tmp_path):
    return shutil.copytree(FIXTURES / "stored" / request.param, tmp_path / "copy")


def test_it_loads_explains_reports_and_replays(stored):
    result = covstep.load(stored / "run")
    assert result.path == json.loads((stored / "run/result.json").read_text())["path"] != []
    for path in (stored / "run").glob("*.csv"):
        theirs = pd.read_csv(path)
        assert result.table(path.stem)[theirs.columns].shape == theirs.shape
    assert "Step 1" in result.explain("weight")
    assert "another sample" in covstep.report(stored / "run").read_text()
    replayed = covstep.run(stored / "run/replay.toml")
    columns = pd.read_csv(stored / "run/comparisons.csv").columns
    pd.testing.assert_frame_equal(replayed.comparisons[columns], result.comparisons[columns])


def test_stored_intervals_are_shown_with_what_they_allow_for():
    result = covstep.load(FIXTURES / "stored/format-2/run")
    row = result.estimates.query("interval == 'adjusted'").iloc[0]
    html = result.html()
    assert "conditional on its choosing this whole model" in html
    assert "unadjusted" not in html
    for prefix in ("", "plain_"):
        assert f">{row[f'{prefix}low']:.3g} to {row[f'{prefix}high']:.3g}<" in html


def test_with_the_same_fitter_it_resumes_without_a_fit(stored, monkeypatch):
    before = covstep.load(stored / "run")
    for name in VERSIONS:
        monkeypatch.setitem(VERSIONS, name, before.versions[name])
    if before.format == 1:
        plan = (stored / "search.toml").read_text()
        (stored / "search.toml").write_text(plan.replace("[search]", '[search]\ntest = "chisq"'))
    result = covstep.run(stored / "search.toml", stored / "run", report=False)
    assert (result.new_fits, result.reused_fits) == (0, len(result.fits))
    assert (
        len(result.table("stability_replicates")) == len(before.table("stability_replicates")) > 0
    )
    assert (stored / "run/method_effects.csv").exists()


def test_a_best_subset_table_that_was_pruned_by_bounds_alone_replays():
    folder = FIXTURES / "stored/best-subset-1"
    result = covstep.run(folder / "replay.toml")
    assert result.complete
    stored = pd.read_csv(folder / "subsets.csv", keep_default_na=False)
    assert result.subsets["effects"].tolist() == stored["effects"].tolist()


def test_a_misspelt_test_in_a_format_1_replay_gets_a_message(tmp_path):
    folder = shutil.copytree(FIXTURES / "stored/best-subset-1", tmp_path / "copy")
    plan = folder / "replay.toml"
    edited = '[search]\ntest = "simulate"\nseed = 2\nscreen = 0.5'
    plan.write_text(plan.read_text().replace("[search]", edited))
    with pytest.raises(covstep.InputError, match="not 'simulate'"):
        covstep.run(plan)
