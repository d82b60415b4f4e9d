import hashlib
import json

import numpy as np
import pytest

import covstep
from covstep.reporting.parameters import in_natural_units
from support import overlap, overlap_plan


def test_values_and_a_band_give_verdicts_and_no_band_gives_none(tmp_path):
    assert set(covstep.run(overlap_plan(tmp_path)).table("contrasts")["verdict"]) == {""}
    middle = overlap()["weight"].median()
    shown = {"values": {"weight": [middle + 0.01, middle + 200]}, "band": [-1, 1]}
    result = covstep.run(overlap_plan(tmp_path, report=shown))
    rows = result.table("contrasts").query("effect == 'weight'")
    slope = result.estimates.set_index("name")["value"]["weight"]
    assert rows["value"].tolist() == pytest.approx([0.01 * slope, 200 * slope])
    assert rows["verdict"].tolist() == ["not relevant", "relevant"]


@pytest.mark.parametrize(
    ("shown", "words"),
    [
        ({"band": [0.8, 1.25]}, "is for a ratio"),
        ({"quantities": ["cl"]}, "no use for `quantities`"),
        ({"values": {"wieght": [1]}}, "Did you mean"),
    ],
)
def test_what_a_backend_cannot_show_is_refused(tmp_path, shown, words):
    with pytest.raises(covstep.InputError, match=words):
        covstep.run(overlap_plan(tmp_path, report=shown))


def test_a_candidate_that_was_dropped_from_the_plan_stays_in_the_record(tmp_path):
    covstep.run(overlap_plan(tmp_path, None, ["weight", "age"]), tmp_path / "out", report=False)
    later = covstep.run(overlap_plan(tmp_path, None, ["weight"]), tmp_path / "out")
    assert covstep.load(tmp_path / "out").earlier == ["age"]
    assert "Earlier plans in this folder also tested age" in later.html()


def test_the_data_and_its_provenance_are_stated(tmp_path):
    result, frame = covstep.stability(overlap_plan(tmp_path), replicates=30), overlap()
    assert result.inputs == {
        "data.csv": hashlib.sha256((tmp_path / "data.csv").read_bytes()).hexdigest()
    }
    weights = frame.groupby("subject")["weight"].first()
    assert result.table("covariates")["sd"][0] == pytest.approx(weights.std())
    assert result.table("correlations")["r"][0] == pytest.approx(
        frame["weight"].corr(frame["height"])
    )
    own = (
        result.table("stability_estimates")
        .merge(result.estimates, on="name")
        .query("name == 'week'")
    )
    assert own["low_x"].item() < own["value"].item() < own["high_x"].item()
    assert all(
        words in result.html() for words in ("Bootstrap 95%", "[[candidates]]", "condition number")
    )


def test_natural_units():
    row = {
        "value": np.log(0.136),
        "se": 0.05,
        "low": -2.1,
        "high": -1.9,
        "scale": "log",
        "kind": "fixed",
    }
    found = in_natural_units(row, None)
    assert (found["value"], found["low"], found["relative_error"]) == pytest.approx(
        (0.136, 0.12246, 0.05), rel=1e-4
    )
    assert in_natural_units(
        row | {"value": 0.09, "low": None, "high": None, "kind": "variance"}, None
    )["value"] == pytest.approx(30.69, abs=0.01)


def test_events_are_json_lines_that_end_in_the_summary(tmp_path, covstep_command):
    status, printed, _ = covstep_command(
        "run", overlap_plan(tmp_path), "--out", tmp_path / "o", "--events", "--no-report"
    )
    events = [json.loads(line)["event"] for line in printed.splitlines()]
    assert status == 0
    assert {"work_started", "fit_finished", "step"} < set(events)
    assert set(events[events.index("finished") + 1 :]) == {"text"}
