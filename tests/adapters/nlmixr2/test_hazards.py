"""What nlmixr2 would get silently wrong is refused or defended against, with real nlmixr2."""

import os
import signal
import subprocess
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from covstep.adapter import InputError, Request
from covstep.plan import Plan
from covstep.running.checked import checked
from covstep_nlmixr2 import prepare, session
from covstep_nlmixr2.fitter import Nlmixr2Fitter
from pk_support import PHENO_MODEL
from support import COVSTEP, EXAMPLES, alive, pheno, wait_for

pytestmark = pytest.mark.r
WEIGHT = ("v~power(WT)",)


@pytest.fixture(scope="module")
def shared_session():
    with closing(session.Session()) as shared:
        yield shared


@pytest.fixture
def prepared(shared_session, tmp_path, monkeypatch):
    """Check a plan on the phenobarbital model, with `edits` to it. One R process serves all."""
    monkeypatch.setattr(prepare, "Session", lambda: shared_session)
    monkeypatch.setattr(shared_session, "close", lambda: None)

    def check(frame=None, effects=WEIGHT, edits=(), block=(), **model):
        text = PHENO_MODEL.read_text()
        for old, new in dict(edits).items():
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "model.R").write_text(text)
        with problem_of(frame, effects, block, file=tmp_path / "model.R", **model) as problem:
            return problem

    return check


@contextmanager
def problem_of(frame=None, effects=WEIGHT, block=(), **model):
    model = {"backend": "nlmixr2", "file": PHENO_MODEL, **model}
    plan = {"model": model, "candidates": [{"effects": list(effects), **dict(block)}]}
    with checked(Plan.parse(plan, ""), Path(), pheno() if frame is None else frame) as study:
        yield study.problem


def changed(column, rows, value):
    frame = pheno().astype({column: object})
    frame.loc[rows, column] = value
    return frame


def fit(problem, effects=WEIGHT):
    fitter = Nlmixr2Fitter(problem.spec, verified=True)
    (base,) = fitter.fit([Request(())])
    return (base, *fitter.fit([Request(effects, base)])) if effects else base


FIRST = pheno()["ID"] == 1
IN_BASE = {"exp(tv + eta.v)": "exp(tv + eta.v + log(WT))"}
REFUSALS = [
    ({"frame": changed("WT", FIRST, None)}, "WT in 12 records"),
    ({"frame": changed("WT", FIRST, -99)}, "WT in 12 records"),
    ({"frame": changed("WT", FIRST, 0)}, "needs WT > 0"),
    (
        {"frame": changed("WT", FIRST, 0), "effects": ["v~linear(APGR)"], "edits": IN_BASE},
        "undefined in rows 1",
    ),
    (
        {"frame": pheno().assign(WT="big"), "effects": ["v~linear(APGR)"], "edits": IN_BASE},
        "level codes",
    ),
    ({"frame": changed("DV", [1], "BLQ")}, "row 2, column DV.*CENS"),
    ({"frame": changed("TIME", [2], None)}, "TIME is missing in rows 3"),
    ({"frame": changed("ID", [743], 1)}, "ID 1 comes back"),
    ({"frame": pheno().assign(amt=1)}, "both AMT and amt"),
    ({"frame": pheno().assign(RATE=60), "effects": ["v~power(RATE)"]}, "RATE column"),
    ({"effects": ["vv~power(WT)"]}, "Did you mean 'v'"),
    ({"effects": ["v~cubic(WT)"]}, "no form 'cubic'"),
    ({"estimation": "fo"}, "another method's objective"),
    ({"estimation": "nlme"}, "linearised"),
    ({"control": {"sigdg": 5}}, "Did you mean 'sigdig'"),
    ({"edits": {"prop(prop.sd)": "prop(prop.sd) + dt(4)"}}, "normal residual error"),
    ({"edits": {"eta.v ~ 0.1": "eta.v ~ 0"}}, "eta.v starts at 0"),
    ({"edits": {"linCmt() ~": "linCmt( ~"}}, "cannot be used"),
    ({"edits": {"phenobarbital <-": "quit(); m <-"}}, "R ended unexpectedly"),
    (
        {
            "frame": pheno().assign(WT=lambda d: d["WT"] + d["TIME"] / 500),
            "control": {"rxControl": {"covsInterpolation": "linear"}},
        },
        '"locf" or "nocb"',
    ),
]


@pytest.mark.xdist_group("one process")
class TestInOneProcess:
    @pytest.mark.parametrize(("given", "message"), REFUSALS, ids=[text for _, text in REFUSALS])
    def test_refused_before_any_fit(self, prepared, given, message):
        with pytest.raises(InputError, match=message):
            prepared(**given)

    def test_columns_that_nlmixr2_would_mistake_or_mend_change_no_likelihood(self, prepared):
        expected = fit(prepared())[1]
        frame = changed("WT", pheno()["MDV"] == 0, None).assign(wt=5.0)
        assert fit(prepared(frame))[1].loglik == expected.loglik
        for name in ("t", "tcl"):
            effects = (f"v~power({name})",)
            problem = prepared(pheno().rename(columns={"WT": name}), effects)
            assert fit(problem, effects)[1].loglik == expected.loglik

    def test_the_basis_counts_the_rows_that_were_really_used(self, prepared):
        frame = changed("DV", [1], ".")
        frame.loc[[11, 13], "MDV"] = 1
        problem = prepared(frame)
        assert fit(problem, ()).basis.observations == 152
        assert "rows 2" in " ".join(problem.notes)
        assert problem.records.notes == ("Subjects with no observation are left out: 1.",)

    def test_the_likelihood_ignores_adjlik_and_initial_values_far_from_the_optimum(self, prepared):
        far = {"log(0.6)": "0.001", "eta.cl ~ 0.1": "eta.cl ~ 0.005", "eta.v ~ 0.1": "eta.v ~ 30"}
        near, found = fit(prepared(), ()), fit(prepared(edits=far, control={"adjLik": False}), ())
        assert found.loglik == pytest.approx(near.loglik, abs=0.025)
        # nlmixr2 alone would hold each omega between a hundredth and five times its start.
        assert found.estimates["eta.cl"] > 5 * 0.005
        assert found.estimates["eta.v"] < 30 / 100

    def test_initial_values_at_which_nothing_can_be_evaluated_are_left_behind(self, prepared):
        near, found = fit(prepared(), ()), fit(prepared(edits={"log(0.008)": "log(0.15)"}), ())
        assert found.loglik == pytest.approx(near.loglik, abs=0.025)
        assert "residual sd" in found.retries[0]

    def test_bounds_and_collapsed_variances_are_flagged(self, prepared):
        bounded = fit(prepared(edits={"log(0.6)": "c(-3, -1, 0)"}), ())
        assert bounded.flags == ("tv is at its upper bound",)
        frame = pheno()
        # Volume follows weight exactly, and the residuals alternate within each subject.
        for _, rows in frame.groupby("ID"):
            elapsed = rows["TIME"].to_numpy()[:, None] - rows["TIME"].to_numpy()
            amount = ((elapsed >= 0) * np.exp(-0.005 * elapsed)) @ rows["AMT"]
            frame.loc[rows.index, "DV"] = amount / rows["WT"]
        frame.loc[frame["MDV"] == 0, "DV"] *= 1 + 0.1 * (-1) ** np.arange(155)
        assert "eta.v collapsed to zero" in fit(prepared(frame))[1].flags

    def test_a_reference_far_from_the_data_changes_no_likelihood(self, prepared):
        def loglik(**block):
            base, larger = fit(prepared(effects=("cl~power(WT)",), block=block), ("cl~power(WT)",))
            assert base.retries == larger.retries == ()
            return larger.loglik

        assert loglik(reference=70) == pytest.approx(loglik(), abs=0.025)

    def test_stored_fits_are_tied_to_the_model_and_its_controls(self, prepared):
        identity = prepared().identity
        assert prepared(edits={"# One compartment": "# A comment"}).identity == identity
        assert prepared(edits={"0.15": "0.2"}).identity["base model"] != identity["base model"]
        assert prepared(control={"sigdig": 5}).identity["controls"] != identity["controls"]

    def test_a_constant_covariate_adds_no_parameter(self, prepared):
        effects = ("v~linear(zero)",)
        base, larger = fit(prepared(pheno().assign(zero=0), effects), effects)
        assert larger.parameters == base.parameters
        assert larger.loglik == pytest.approx(base.loglik, abs=0.01)

    def test_a_subject_that_cannot_be_solved_fails_the_fit(self, prepared):
        edits = {"exp(tv + eta.v)": "exp(tv + eta.v) * sqrt(APGR - 1.5)"}
        failed = fit(prepared(edits=edits), ())
        count = pheno().query("APGR == 1")["ID"].nunique()
        assert f"{count} subjects could not be solved" in failed.failure
        assert len(failed.retries) == 4

    def test_a_variance_that_nlmixr2_cannot_weigh_fails_the_fit_but_one_of_zero_does_not(
        self, prepared
    ):
        tiny = pheno().assign(DV=lambda d: d["DV"] * 1e-6, AMT=lambda d: d["AMT"] * 1e-6)
        assert "smaller unit" in fit(prepared(tiny), ()).failure
        frame = pheno().assign(TIME=lambda d: d["TIME"] + 1)
        before_dose = frame[1:2].assign(TIME=0, DV=0.5)
        found, expected = (fit(prepared(d), ()) for d in (pd.concat([before_dose, frame]), frame))
        assert found.estimates == pytest.approx(expected.estimates, rel=0.02)

    def test_a_model_that_differs_from_the_users_at_zero_is_unusable(self, prepared, monkeypatch):
        spec = prepared().spec
        shifted = {**spec.data, "DV": replace(spec.data["DV"], values=spec.data["DV"].values * 2)}
        fitter = Nlmixr2Fitter(spec)
        monkeypatch.setattr(fitter, "_spec", replace(spec, data=shifted))
        assert "untouched model" in next(fitter.fit([Request(())])).failure

    def test_a_resample_is_a_fit_to_those_subjects_with_no_new_compilation(self, prepared):
        spec = prepared().spec
        fitter = Nlmixr2Fitter(spec, verified=True)
        (once,) = fitter.fit([Request(())])
        maps = psutil.Process(spec.session.pid).memory_maps
        libraries = {m.path for m in maps() if "covstep-r-" in m.path}
        rows = np.tile(np.arange(744), 2)
        doubled = fitter.resample(rows, np.append(spec.subjects, spec.subjects + 59))
        (twice,) = doubled.fit([Request(())])
        assert twice.loglik == pytest.approx(2 * once.loglik, abs=0.025)
        assert {m.path for m in maps() if "covstep-r-" in m.path} == libraries != set()


@pytest.mark.parametrize(
    ("blow", "reason"), [(signal.SIGSEGV, "ended unexpectedly"), (signal.SIGSTOP, "time limit")]
)
def test_a_crash_or_a_hang_costs_one_attempt(blow, reason):
    with problem_of(timeout=10) as problem:
        fitter = Nlmixr2Fitter(problem.spec, verified=True)
        (base,) = fitter.fit([Request(())])
        victim, before = problem.spec.session.pid, fitter._likelihood.evaluations

        def strike():
            wait_for(lambda: fitter._likelihood.evaluations > before + 3)
            os.kill(victim, blow)

        threading.Thread(target=strike).start()
        struck, again = fitter.fit([Request(WEIGHT, base)] * 2)
    assert not psutil.pid_exists(victim)
    assert len(struck.retries) == 1
    assert reason in struck.retries[0]
    assert (struck.loglik, again.retries) == (pytest.approx(again.loglik, abs=0.025), ())


@pytest.mark.parametrize(("blow", "jobs"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_a_stopped_run_leaves_no_r_process_or_scratch_folder(blow, jobs, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    arguments = ["run", EXAMPLES / "phenobarbital/search.toml", "--out", tmp_path, f"--jobs={jobs}"]
    options = {"env": {**os.environ, "TMPDIR": str(scratch)}, "start_new_session": True}
    with subprocess.Popen([*COVSTEP, *arguments], stdout=subprocess.PIPE, **options) as run:
        next(line for line in run.stdout if line.startswith(b"fit: "))
        children = psutil.Process(run.pid).children(recursive=True)
        assert list(scratch.glob("covstep-r-*"))
        os.killpg(run.pid, blow)
    assert run.returncode == (130 if blow == signal.SIGINT else -9)
    wait_for(lambda: not alive(children))
    assert not list(scratch.glob("covstep-r-*"))


def test_memory_stays_flat_over_300_fits():
    frame = pheno().query("ID <= 8")
    noise = np.random.default_rng(0).normal(size=(13, 300))[frame["ID"]]
    frame = frame.join(type(frame)(noise, frame.index).add_prefix("x"))
    effects = [f"v~exponential(x{number})" for number in range(300)]
    with problem_of(frame, effects) as problem:
        fitter, sizes = Nlmixr2Fitter(problem.spec, verified=True), []
        (base,) = fitter.fit([Request(())])
        for found in fitter.fit([Request((name,), base) for name in effects]):
            assert not found.failure
            processes = psutil.Process(), psutil.Process(problem.spec.session.pid)
            sizes.append(sum(process.memory_info().rss for process in processes) / 2**20)
    # nlmixr2's own 2 MB a refit would add 400 MB.
    assert max(sizes[200:]) < max(sizes[:100]) + 100
