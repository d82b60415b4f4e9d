import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import covstep
from covstep.adapter import Fit
from covstep.analyses.stability import Bootstrap, stand_ins
from covstep_mixedlm.fitter import MixedFitter
from lmm_support import simulate
from support import EXAMPLES, contents, overlap, overlap_plan

OVERLAP = EXAMPLES / "overlap/search.toml"


def test_a_replicate_is_the_search_on_the_drawn_subjects_each_counted_anew(tmp_path):
    data, search = overlap(), {"enter": 0.3, "stay": 0.3}
    result = covstep.stability(overlap_plan(tmp_path, search=search), replicates=6, seed=4)
    sampler = Bootstrap(pd.factorize(data["subject"])[0], np.zeros(150, dtype=int), 4)
    names = [effect.name for effect in result.effects]
    for number, selected in enumerate(result.table("stability_replicates")["selected"], 1):
        rows, subjects = vars(sampler.draw(number)).values()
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


def test_a_stratum_of_one_subject_is_refused():
    with pytest.raises(covstep.InputError, match="hold one unit each"):
        covstep.stability(OVERLAP, stratify="weight")


def test_bad_input_in_one_replicate_fails_that_replicate_alone(monkeypatch):
    def refuse(*_):
        raise covstep.InputError("no such level here")

    real, calls = MixedFitter.resample, iter([False, True, False])
    monkeypatch.setattr(MixedFitter, "resample", lambda *a: (refuse if next(calls) else real)(*a))
    replicates = covstep.stability(OVERLAP, replicates=3).table("stability_replicates")
    assert list(replicates["reason"]) == ["", "no such level here", ""]


def test_tables_for_another_final_model_do_not_outlive_it(tmp_path, monkeypatch):
    plan, out, fit = (
        overlap_plan(tmp_path, covariates=["weight"]),
        tmp_path / "out",
        MixedFitter.fit,
    )

    def failing(self, requests):
        whole = len(set(self._spec.records.subjects.levels)) == 150
        for request, found in zip(requests, fit(self, requests)):
            yield Fit.failed("no") if request.effects and whole else found

    with monkeypatch.context() as patch:
        patch.setattr(MixedFitter, "fit", failing)
        assert covstep.stability(plan, out, replicates=3, report=False).selected == []
    later = covstep.run(plan, out, retry_failed=True, report=False)
    assert later.selected == ["weight"]
    assert not [*out.glob("stability*"), *later.table("stability_estimates")["name"]]
    assert "for another final model" in later.notes[-1]
    again = covstep.stability(plan, out, replicates=3, report=False)
    assert "weight" in again.table("stability_estimates")["name"].tolist()


def test_the_shares_of_a_pair_that_stand_in_for_each_other():
    models = [["a"]] * 4 + [["b"]] * 3 + [["a", "b"]] * 2 + [[]]
    (row,) = stand_ins(models, ["a", "b"])
    assert (row["both"], row["only_one"], row["neither"]) == (0.2, 0.7, 0.1)
    assert row["correlation"] == pytest.approx((0.2 - 0.6 * 0.5) / (0.24 * 0.25) ** 0.5)
