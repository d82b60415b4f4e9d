"""What nlmixr2 would get silently wrong is refused or defended against, with real nlmixr2."""

import os
import signal
import subprocess

import numpy as np
import pandas as pd
import psutil
import pytest

import r_support
from covstep.adapter import InputError, Request
from covstep_nlmixr2.fitter import Nlmixr2Fitter
from pk_support import PHENO_MODEL, R, residual_data
from support import COVSTEP, EXAMPLES, alive, pheno, wait_for

pytestmark = pytest.mark.r
WEIGHT = ("v~power(WT)",)


@pytest.fixture
def prepared(one_r, tmp_path):
    """Check a plan on the phenobarbital model, with `edits` to it."""

    def check(frame=None, effects=WEIGHT, edits=(), block=(), **model):
        text = PHENO_MODEL.read_text()
        for old, new in dict(edits).items():
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "model.R").write_text(text)
        with problem_of(frame, effects, block, file=tmp_path / "model.R", **model) as problem:
            return problem

    return check


def problem_of(frame=None, effects=WEIGHT, block=(), file=PHENO_MODEL, **model):
    return r_support.problem_of(file, pheno() if frame is None else frame, effects, block, **model)


def changed(column, rows, value):
    frame = pheno().astype({column: object})
    frame.loc[rows, column] = value
    return frame


def fit(problem, effects=WEIGHT):
    fitter = Nlmixr2Fitter(problem.spec)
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
    ({"frame": pheno().assign(CMT=2)}, "CMT that the model lacks"),
    ({"frame": pheno().assign(RATE=-1.0 * (pheno()["AMT"] > 0))}, "asks for the model.s rate"),
    ({"frame": pheno().assign(AMT=0.0)}, "No prediction depends on any random effect"),
    (
        {"edits": {"linCmt() ~": "half <- cl / 2; linCmt() ~"}, "effects": ["half~power(WT)"]},
        "depends on half",
    ),
    ({"effects": ["v~power(WT)", "tv~exponential(WT)"]}, "one effect twice"),
    ({"estimation": "agq", "control": {"nAGQ": 40}}, "more than 1,000 nodes"),
    ({"edits": {"prop(prop.sd)": "prop(prop.sd) + dv()"}}, r"dv\(\) is not supported"),
    ({"edits": {"linCmt() ~": "w <- WT; cp <- v + lag(WT); cp ~"}}, r"gets lag\(WT\) wrong"),
    ({"edits": {"prop(prop.sd)": "prop(prop.sd) + add(2)"}}, r"the number in add\(2\)"),
    ({"edits": {"prop(prop.sd)": "pow(prop.sd, 0.5)"}}, r"the number in pow\(prop.sd, 0.5\)"),
    ({"edits": {"prop(prop.sd)": "prop(prop.sd) + propT(v)"}}, "same kind of residual error"),
    ({"control": {"maxOuterIterations": 10}}, "no use for maxOuterIterations"),
    ({"frame": pheno().assign(RATE=60), "effects": ["v~power(RATE)"]}, "RATE column"),
    ({"effects": ["vv~power(WT)"]}, "Did you mean 'v'"),
    ({"effects": ["v~cubic(WT)"]}, "no form 'cubic'"),
    ({"estimation": "fo"}, "another method's objective"),
    ({"estimation": "nlme"}, "linearised"),
    ({"control": {"sigdg": 5}}, "Did you mean 'sigdig'"),
    ({"edits": {"prop(prop.sd)": "prop(prop.sd) + dt(4)"}}, "normal residual error"),
    ({"edits": {"eta.v ~ 0.1": "eta.v ~ 0"}}, "eta.v starts at 0"),
    ({"edits": {"linCmt() ~": "linCmt( ~"}}, "cannot be used"),
    ({"edits": {"linCmt() ~": "on <- tad0() + 1 > WT + 1; linCmt() ~"}}, "mu-ref err"),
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
        assert fit(prepared(changed("DV", [1], ".")), ()).basis.observations == 154

    def test_the_likelihood_ignores_initial_values_far_from_the_optimum(self, prepared):
        far = {"log(0.6)": "0.001", "eta.cl ~ 0.1": "eta.cl ~ 0.005", "eta.v ~ 0.1": "eta.v ~ 30"}
        near, found = fit(prepared(), ()), fit(prepared(edits=far), ())
        assert found.loglik == pytest.approx(near.loglik, abs=0.025)
        # nlmixr2 alone would hold each omega between a hundredth and five times its start.
        assert found.estimates["eta.cl"] > 5 * 0.005
        assert found.estimates["eta.v"] < 30 / 100

    def test_initial_values_that_predict_almost_nothing_are_left_behind(self, prepared):
        near, found = fit(prepared(), ()), fit(prepared(edits={"log(0.008)": "log(0.15)"}), ())
        assert found.loglik == pytest.approx(near.loglik, abs=0.025)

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
        assert "leaves a parameter undefined" in failed.failure
        assert len(failed.retries) == 4

    def test_a_variance_of_zero_before_any_dose_changes_no_estimate(self, prepared):
        frame = pheno().assign(TIME=lambda d: d["TIME"] + 1)
        before_dose = frame[1:2].assign(TIME=0, DV=0.5)
        found, expected = (fit(prepared(d), ()) for d in (pd.concat([before_dose, frame]), frame))
        assert found.estimates == pytest.approx(expected.estimates, rel=0.02)

    def test_columns_of_doses_mean_nothing_on_other_rows(self, prepared):
        problem = prepared(pheno().assign(II=12.0, ADDL=lambda d: 1.0 * (d["AMT"] == 0)))
        assert "ADDL is ignored on rows that are no dose." in problem.records.notes
        assert fit(problem, ()).loglik == fit(prepared(), ()).loglik


def test_every_residual_model_and_kind_of_censoring_has_nlmixr2s_likelihood():
    effects = ("a~exponential(X)",)
    with problem_of(residual_data(), effects, file=R / "residuals.R") as problem:
        base, larger = fit(problem, effects)
        found = Nlmixr2Fitter(problem.spec).confirm([((), base), (effects, larger)])
    assert [one.text for one in found] == ["confirmed by nlmixr2"] * 2
    assert larger.estimates[effects[0]] == pytest.approx(0.4, abs=0.15)


@pytest.mark.parametrize(
    ("blow", "reason"), [(signal.SIGSEGV, "ended unexpectedly"), (signal.SIGSTOP, "time limit")]
)
def test_a_crash_or_a_hang_costs_one_attempt(blow, reason):
    # With this setting rxode2 solves it, so that every fit needs R.
    with problem_of(timeout=3, control={"rxControl": {"addlKeepsCov": True}}) as problem:
        fitter, session = Nlmixr2Fitter(problem.spec), problem.spec.engine.session
        (base,) = fitter.fit([Request(())])
        os.kill(victim := session.pid, blow)
        struck, again = fitter.fit([Request(WEIGHT, base)] * 2)
        assert not psutil.pid_exists(victim)
        assert len(struck.retries) == 1
        assert reason in struck.retries[0]
        assert (struck.loglik, again.retries) == (pytest.approx(again.loglik, abs=0.025), ())
        if blow == signal.SIGSEGV:
            os.kill(session.pid, blow)
            summary = fitter.summarise(WEIGHT, again, True)
            assert (summary.failure, "final_fit.rds" in summary.files) == ("", True)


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


def test_an_r_that_has_grown_is_replaced_and_changes_no_fit(monkeypatch):
    with problem_of() as problem:
        fitter, session = Nlmixr2Fitter(problem.spec), problem.spec.engine.session
        (first,), old = fitter.fit([Request(())]), session.pid
        session.call("assign", x="leak", value=np.ones(2**26), pos=1)
        (again,) = fitter.fit([Request(())])
        assert (session.pid != old, again.loglik) == (True, first.loglik)
