"""The commands, as a user meets them."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import pandas as pd
import pytest

from support import COVSTEP, EXAMPLES, FIXTURES, PBC_FORMULA, overlap, overlap_plan, write_plan

OVERLAP = EXAMPLES / "overlap/search.toml"


def test_run_prints_plain_lines_and_writes_the_documented_files(covstep_command, tmp_path):
    status, out, err = covstep_command("run", OVERLAP, "--out", tmp_path, "--no-report")
    assert (status, err) == (0, "")
    assert "\x1b" not in out
    assert "drop in -2 loglik" in out
    assert "Selected: weight, height" in out
    assert "var(residual)" in out
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["format"], result["complete"], result["records"]) == (2, True, 750)
    assert (result["path"][0], result["path"].count("-size_score")) == ("+size_score", 1)
    assert result["fits"] == {"new": len(pd.read_csv(tmp_path / "fits.csv")), "reused": 0}
    assert not (tmp_path / "report.html").exists()

    status, out, _ = covstep_command("explain", tmp_path, "size_score")
    assert out.startswith("size_score is out of the final model")
    tests = pd.read_csv(tmp_path / "comparisons.csv").query("effect == 'size_score'")
    assert out.count("drop in -2 loglik") == len(tests)
    assert "Did you mean 'height'" in covstep_command("explain", tmp_path, "hieght")[2]
    assert covstep_command("report", tmp_path)[0] == 0
    assert "size_score" in (tmp_path / "report.html").read_text()


def test_a_terminal_gets_a_progress_display(tmp_path):
    ours, theirs = pty.openpty()
    arguments = [*COVSTEP, "run", OVERLAP, "--out", tmp_path, "--no-report"]
    run = subprocess.Popen(arguments, stdout=theirs, env={**os.environ, "TERM": "xterm"})
    os.close(theirs)
    shown = b""
    # Linux ends a terminal's output with an error, not an empty read.
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert run.wait() == 0
    assert b"fitting" in shown
    assert b"Selected: weight, height" in shown


def test_undecided_comparisons_exit_with_3_and_still_write(covstep_command, tmp_path):
    plan = FIXTURES / "typed/failed-fit/search.toml"
    status, out, _ = covstep_command("run", plan, "--out", tmp_path, "--no-report")
    assert status == 3
    assert "NOT complete" in out
    assert json.loads((tmp_path / "result.json").read_text())["complete"] is False


def test_an_unusable_base_model_exits_with_1(covstep_command, tmp_path):
    plan = overlap_plan(tmp_path, overlap().assign(response=lambda d: 2 * d["week"]))
    status, _, err = covstep_command("run", plan, "--out", tmp_path / "out")
    assert status == 1
    assert "base model" in err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[model]", "[search]\nentr = 0.1\n[model]", "Did you mean 'enter'"),
        ("[model]", "[search]\nenter = 5\n[model]", "between 0 and 1"),
        ("[model]", "[search]\nstay = 0\n[model]", "between 0 and 1"),
        ("[model]", "[search]\nstay = 0.01\n[model]", '"scm"'),
        ("[model]", '[search]\nmethod = "lasso"\n[model]', "'lasso'"),
        ("[model]", '[search]\nstart = ["wieght"]\n[model]', "Did you mean 'weight'"),
        ("[model]", '[search]\nmethod = "backward"\nshortcut = true\n[model]', "not backward"),
        (
            "[model]",
            '[search]\nmethod = "backward"\nexclusive = [["age", "arm"]]\n[model]',
            "exclusive age and arm",
        ),
        ('"mixedlm"', '"mixedml"', "Did you mean 'mixedlm'"),
        ("formula", "formla", "Did you mean 'formula'"),
        ('"age"', '"agee"', "Did you mean 'age'"),
        ('"age"', '"age:weight"', "neither a candidate nor"),
        ('"age"', '"response"', "is the response"),
        ('"age"', '"exec(age)"', "no function exec"),
        (" + (1 | subject)", "", "no random effects"),
        ("data.csv", "lost.csv", "no file"),
        ("[[candidates]]", "[[candidates]]\nfixed = 1", "only a forced effect"),
        ("[[candidates]]", '[[candidates]]\nrequires = ["age"]', "circular"),
        ("[[candidates]]", "[[candidates]", "not valid TOML"),
    ],
)
def test_bad_input_gets_one_message_before_any_fit(covstep_command, tmp_path, old, new, message):
    plan = overlap_plan(tmp_path)
    plan.write_text(plan.read_text().replace(old, new))
    status, out, err = covstep_command("run", plan, "--out", tmp_path / "out")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "out").exists()


def test_backends_lists_all_three(covstep_command):
    lines = covstep_command("backends")[1].splitlines()
    states = {name.split()[0]: state.strip() for name, state in zip(lines[::2], lines[1::2])}
    assert (states["mixedlm"], states["recorded"]) == ("ready", "ready")
    assert states["nlmixr2"] == "ready" or "environment.yml" in states["nlmixr2"]


def test_without_r_asking_for_nlmixr2_says_how_to_get_it(covstep_command, monkeypatch, tmp_path):
    monkeypatch.setattr("covstep_shared.r.session.find_spec", lambda name: None)
    plan = EXAMPLES / "phenobarbital/search.toml"
    status, _, err = covstep_command("run", plan, "--out", tmp_path)
    assert status == 2
    assert "environment.yml" in err


def test_init_writes_a_plan_that_runs_and_never_overwrites(covstep_command, tmp_path):
    plan = tmp_path / "plan.toml"
    arguments = "init", EXAMPLES / "pbc/pbc.csv", "--formula", PBC_FORMULA, "--out", plan
    assert covstep_command(*arguments)[0] == 0
    assert "# Left out: chol: 821 values are missing" in plan.read_text()
    status, out, _ = covstep_command("run", plan, "--out", tmp_path / "out", "--no-report")
    assert status == 0
    assert "1,945 observations" in out
    assert "exists already" in covstep_command(*arguments)[2]


def test_check_shows_the_findings_and_run_repeats_those_that_matter(covstep_command, tmp_path):
    data = overlap()
    number = data["subject"].str[1:].astype(int)
    data = data.assign(one=1, site=number % 4, kg=data["weight"] * 2 + number % 2)
    data = data.assign(blood=number.lt(2).map({True: "AB", False: "O"}), noise=data.index % 7 / 9)
    data.loc[:2, "age"] = None
    plan = write_plan(
        tmp_path,
        data,
        data={"missing": "drop"},
        model={"backend": "mixedlm", "formula": "response ~ week + (1 | subject)"},
        candidates=[
            {"covariates": ["weight", "kg", "one", "site", "blood", "noise", "age", "arm"]}
        ],
    )
    status, checked, _ = covstep_command("check", plan)
    ran = covstep_command("run", plan, "--out", tmp_path / "out", "--no-report")[1]
    assert status == 0
    assert "747 records of 150 subjects" in checked
    assert ["arm", "2", "high"] in [line.split() for line in checked.splitlines()]
    assert "Time-varying: noise" in checked
    assert "first step needs 8 fits" in checked
    for finding in (
        "3 of 750 records",
        "one is constant",
        "site takes only the values 0, 1, 2, 3",
        "fewer than 5 subjects: AB (2)",
        "weight and kg are strongly correlated",
    ):
        assert finding in checked
        assert finding in ran
