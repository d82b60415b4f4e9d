"""Diagnostics, method comparison, stability and the shortcut."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import covstep
from covstep.adapter import Fit
from covstep.resampling import Sampler
from covstep_mixedlm.fitter import MixedFitter
from lmm_support import fit, simulate
from support import EXAMPLES, contents, overlap, overlap_plan

OVERLAP = EXAMPLES / "overlap/search.toml"


def messages(result, kind):
    return " ".join(d.message for d in result.diagnostics if d.kind == kind)


def test_collinearity_few_subjects_and_shrinkage_are_diagnosed():
    data = simulate(sds=(0.45, 0), visits=3)
    data = data.assign(near=data["x"] + 0.1 * np.sin(data["id"]), rare=data["id"].lt(2).astype(str))
    result = fit("y ~ t + (1 | id)", data, "x", "near", "rare")
    assert "near" in messages(result, "collinearity")
    assert "True (2)" in messages(result, "few subjects")
    assert "var((Intercept) | id)" in messages(result, "shrinkage")
    clean = covstep.run(OVERLAP)
    assert [d.kind for d in clean.diagnostics] == ["scattered starts"]


def test_a_better_optimum_from_a_scattered_start_makes_the_search_incomplete(monkeypatch):
    def better(self, effects, fit, seed):
        return replace(fit, loglik=fit.loglik + 0.5)

    monkeypatch.setattr(MixedFitter, "fit_scattered", better)
    result = covstep.run(OVERLAP)
    assert not result.complete
    assert "0.5 higher" in messages(result, "better optimum")


@pytest.mark.parametrize(("se", "message"), [(None, "no standard error"), (1e-6, "implausible")])
def test_missing_and_implausible_standard_errors_are_diagnosed(monkeypatch, se, message):
    real = MixedFitter.summarise

    def summarise(*arguments):
        summary = real(*arguments)
        return replace(summary, estimates=tuple(replace(e, se=se) for e in summary.estimates))

    monkeypatch.setattr(MixedFitter, "summarise", summarise)
    assert message in messages(covstep.run(OVERLAP), "standard errors")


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


def test_a_replicate_is_the_search_on_the_drawn_subjects_each_counted_anew(tmp_path):
    data, search = overlap(), {"enter": 0.3, "stay": 0.3}
    result = covstep.stability(overlap_plan(tmp_path, search=search), replicates=6, seed=4)
    sampler = Sampler(pd.factorize(data["subject"])[0], np.zeros(150, dtype=int), 4)
    names = [effect.name for effect in result.effects]
    for number, selected in enumerate(result.table("stability_replicates")["selected"], 1):
        rows, subjects = sampler.draw(number)
        sample = data.iloc[rows]
        assert sample["subject"].nunique() < len(set(subjects)) == 150
        by_hand = covstep.search(
            result.base_model, sample.assign(subject=subjects), names, **search
        )
        assert " + ".join(by_hand.selected) == selected
    for row in result.table("stability_effects").itertuples():
        interval = binomtest(row[3], 6).proportion_ci(method="wilson")
        assert (row.low, row.high) == pytest.approx(tuple(interval), abs=1e-6)


def test_stability_is_reproducible_resumable_and_parallel(tmp_path):
    def run(name, replicates=12, **options):
        covstep.stability(OVERLAP, tmp_path / name, replicates=replicates, report=False, **options)
        return contents(tmp_path / name)

    class Counter(list):
        @covstep.hookimpl
        def covstep_work_started(self, what, count):
            self.append((what, count))

    run("resumed", 5)
    assert run("resumed", observers=[seen := Counter([None])]) == run("parallel", jobs=2)
    assert seen[-1] == ("resampling", 7)
    models = "stability_replicates.csv"
    assert run("other", seed=2)[models].replace(b"seed 2", b"seed 1") != run("resumed")[models]


def test_twins_are_found_to_stand_in_for_each_other(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 150)).repeat(5, axis=1)
    data = overlap().assign(a=lambda d: d["weight"] + noise[0], b=lambda d: d["weight"] + noise[1])
    result = covstep.stability(overlap_plan(tmp_path, data, ["a", "b", "height"]), replicates=30)
    (pair,) = result.table("stability_pairs").itertuples()
    assert (pair.first, pair.second) == ("a", "b")
    assert pair.only_one > 0.7


def test_strata_keep_their_sizes_and_nested_designs_draw_the_outermost_factor(
    tmp_path, monkeypatch
):
    data, draws, real = simulate(), [], MixedFitter.resample
    data["region"] = data["site"] < 2
    monkeypatch.setattr(MixedFitter, "resample", lambda f, *d: draws.append(d) or real(f, *d))
    plan = overlap_plan(tmp_path, data, ["x"], "y ~ t + (1 | site/id)")
    covstep.stability(plan, replicates=3, stratify="region")
    assert len(draws) == 3
    for rows, units in draws:
        assert np.bincount(units).tolist() == [25] * 8
        assert data["region"][rows].sum() == 50
    with pytest.raises(covstep.InputError, match="changes within"):
        covstep.stability(plan, stratify="arm")
    with pytest.raises(covstep.InputError, match="crossed"):
        covstep.stability(overlap_plan(tmp_path, data, ["x"], "y ~ (1 | id) + (1 | rater)"))


def test_failed_replicates_are_counted_shown_and_kept_out_of_the_shares(monkeypatch):
    class Broken:
        def fit(self, requests):
            yield Fit.failed("it would not converge")

    real, broken = MixedFitter.resample, iter([False, True, False, False])
    monkeypatch.setattr(MixedFitter, "resample", lambda *a: Broken() if next(broken) else real(*a))
    result = covstep.stability(OVERLAP, replicates=4)
    assert list(result.table("stability_replicates")["status"]).count("failed") == 1
    assert result.table("stability_models")["count"].sum() == 3
    assert result.table("stability_effects")["frequency"][0] == 1
    assert "Replicate 2, failed" in result.html()


def test_the_shortcut_reaches_the_same_model_with_fewer_fits_and_shows_what_it_skipped(tmp_path):
    plan = (
        (EXAMPLES / "pbc/search.toml").read_text().replace("[search]", "[search]\nshortcut = true")
    )
    (tmp_path / "plan.toml").write_text(plan.replace("pbc.csv", str(EXAMPLES / "pbc/pbc.csv")))
    full, short = covstep.run(EXAMPLES / "pbc/search.toml"), covstep.run(tmp_path / "plan.toml")
    assert (short.selected, short.complete) == (full.selected, True)
    assert len(short.fits) < len(full.fits)
    skipped = short.comparisons.query("decision == 'skipped'")
    assert skipped["predicted"].notna().all()
    assert skipped["statistic"].isna().all()
    last = short.comparisons.query("step == step.max()")
    assert set(last["decision"]) == {"rejected"}
    assert list(last["effect"]) == ["treatment", "age", "sex", "platelet"]
