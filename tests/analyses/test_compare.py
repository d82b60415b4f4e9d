import pandas as pd

import covstep
from support import EXAMPLES, overlap_plan

OVERLAP = EXAMPLES / "overlap/search.toml"


def test_compare_marks_where_methods_disagree_and_fits_each_model_once(covstep_command, tmp_path):
    status, out, _ = covstep_command("compare", OVERLAP, "--out", tmp_path, "--no-report")
    wide = pd.read_csv(tmp_path / "method_effects.csv", index_col="effect")
    assert status == 0
    assert wide.loc["size_score"].to_dict() == {
        "forward": "in",
        **dict.fromkeys(("backward", "stepwise", "best_subset"), "out"),
        "disagree": True,
    }
    assert not wide.loc["weight", "disagree"]
    assert "<- disagree" in out
    fitted = [line for line in out.splitlines() if line.startswith("fit: ")]
    assert len(fitted) == len(set(fitted)) <= 32


def test_compare_lists_a_method_that_the_plan_rules_out(tmp_path):
    search = {"method": "scm", "exclusive": [["age", "arm"]]}
    methods = covstep.compare(overlap_plan(tmp_path, search=search)).table("methods")
    reasons = dict(zip(methods["method"], methods["not_run"]))
    assert "exclusive" in reasons.pop("backward")
    assert "below enter" in reasons.pop("stepwise")
    assert reasons == dict.fromkeys(("forward", "best_subset", "scm"), "")
