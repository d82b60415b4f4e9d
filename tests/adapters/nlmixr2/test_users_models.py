"""Whole searches on models as users write them, each held against plain nlmixr2."""

import subprocess
import sys

import pandas as pd
import pytest

import covstep
from pk_support import (
    PHENO_MODEL,
    R,
    check_final,
    lag_data,
    occasion_data,
    oral_data,
    two_endpoint_data,
)
from support import EXAMPLES, contents, decisions, overlap, pheno

pytestmark = pytest.mark.r


def search(model, data, candidates, out=None, **settings):
    result = covstep.search(model, data, candidates, out=out, jobs=1, report=False, **settings)
    assert result.complete, result.diagnostics
    return result


def estimate(result, effect):
    return result.estimates.query("effect == @effect")["value"].tolist()


def test_an_ode_model_with_every_kind_of_parameter_dose_and_column_name(tmp_path):
    wanted = ["cl~power(dose)", "fraction~factor(with food?)"]
    others = ["ka~exponential(pi)", "cl~power(WT)"]
    result = search(
        R / "oral.R", oral_data(), wanted + others, tmp_path, method="forward", enter=0.001
    )
    assert result.selected == wanted
    assert estimate(result, wanted[0]) == pytest.approx([1.2], abs=0.4)
    assert abs(estimate(result, wanted[1])[0]) == pytest.approx(2.5, abs=1)
    # 5 free thetas, 2 residual terms, and a 2 x 2 block.
    assert result.fits["parameters"][0] == 10
    in_base = result.comparisons.query("effect == 'cl~power(WT)'")
    assert set(zip(in_base["df"], in_base["p_value"])) == {(0, 1.0)}
    assert "stop(" not in (tmp_path / "final_model.R").read_text().partition("final_model <-")[2]
    check_final(tmp_path, result)


def test_two_endpoints_with_censoring_and_untransformed_and_probit_parameters(tmp_path):
    data = two_endpoint_data()
    assert data["CENS"].sum() > 5
    candidates = ["e0~linear(AGE)", "emax~power(AGE)"]
    result = search(R / "two_endpoints.R", data, candidates, tmp_path, enter=0.01)
    assert result.selected == ["e0~linear(AGE)"]
    assert estimate(result, "e0~linear(AGE)") == pytest.approx([1.5], abs=0.3)
    assert result.records == 240
    check_final(tmp_path, result)


def test_inter_occasion_variability_and_a_time_varying_covariate(tmp_path):
    candidates = ["cl~power(CRCL)", "v~power(AGE)"]
    result = search(R / "occasions.R", occasion_data(), candidates, tmp_path, enter=0.01)
    assert result.selected == ["cl~power(CRCL)"]
    assert estimate(result, "cl~power(CRCL)") == pytest.approx([1], abs=0.3)
    assert result.fits["parameters"].tolist()[:2] == [6, 7]
    variances = result.variance_components.set_index("name")["value"]
    assert variances["iov.cl"] == pytest.approx(0.04, abs=0.03)
    # Plain nlmixr2 would take SEX == "female" for false.
    first = result.residuals.groupby("subject")["population"].first()
    assert first[["2", "4"]].min() > 1.05 * first[["1", "3"]].max()
    check_final(tmp_path, result)


def test_hinge_factor_and_fixed_allometry_reach_nlmixr2s_own_optimum(tmp_path):
    data = pheno().assign(band=lambda d: pd.cut(d["APGR"], [0, 4, 7, 10], labels=False))
    blocks = [
        {"effects": ["v~power(WT)"], "forced": True, "fixed": 1.0, "reference": 70},
        {"effects": ["cl~hinge(WT)", "v~factor(band)"]},
    ]
    result = search(PHENO_MODEL, data, blocks, tmp_path, method="backward", stay=1.0)
    assert result.selected == ["cl~linear(WT)", "cl~hinge(WT)", "v~factor(band)"]
    assert result.fits["parameters"].tolist()[:2] == [5, 9]
    assert "(WT/70)" in result.formula
    check_final(tmp_path, result, optimise=True)


def test_a_lag_time_and_parameters_that_are_not_log_normal():
    result = search(
        R / "lag.R", lag_data(), [{"effects": ["CL~power(WT)", "KA~linear(WT)"], "reference": 70}]
    )
    assert "CL <- TVCL * (1 + eta.cl) * (WT/70)^CL_WT" in result.formula
    assert "KA <- TVKA * (1 + KA_WT * (WT - 70))" in result.formula
    assert estimate(result, "CL~power(WT)") == pytest.approx([1.5], abs=0.4)
    assert estimate(result, "KA~linear(WT)") == pytest.approx([1 / 70], abs=0.004)
    # The jumps that the lag's eta makes are no curvature. A variance from 24 values has this error.
    row = result.estimates.set_index("name").loc["eta.v"]
    assert row["se"] == pytest.approx(row["value"] * (2 / 24) ** 0.5, rel=0.2)


def test_phenobarbital_matches_nonmem(tmp_path):
    model = tmp_path / "additive.R"
    text = PHENO_MODEL.read_text().replace("prop.sd <- 0.15", "add.sd <- 1")
    model.write_text("\ufeff" + text.replace("prop(prop.sd)", "add(add.sd)"), newline="\r\n")
    result = search(model, pheno(), ["cl~linear(WT)", "v~linear(WT)"])
    # NONMEM's objective function values in a PsN run, from Pharmpy's test data.
    ofv = -2 * result.fits.set_index("effects")["loglik"] - 155 * 1.8378770664
    assert ofv[["", "v~linear(WT)", "cl~linear(WT) + v~linear(WT)"]].tolist() == pytest.approx(
        [725.602, 629.272, 590.060], abs=0.05
    )


@pytest.mark.parametrize("estimation", ["foce", "saem"])
def test_other_estimation_methods(estimation, tmp_path):
    result = search(PHENO_MODEL, pheno(), ["v~power(WT)"], tmp_path, estimation=estimation)
    assert result.selected == ["v~power(WT)"]
    assert result.fits["likelihood"][0].startswith(estimation.replace("saem", "focei") + " ")
    assert ("maximised FOCEi" in " ".join(result.notes)) == (estimation == "saem")
    assert set(result.fits["retries"]) == {""}
    if estimation == "saem":
        check_final(tmp_path, result)


def test_a_live_rpy2_object_is_a_model():
    script = """if True:
        import sys, covstep, rpy2.robjects as ro
        model = ro.r["source"](sys.argv[1])[0]
        print(covstep.search(model, sys.argv[2], ["v~power(WT)"], jobs=1).selected)
    """
    arguments = [sys.executable, "-c", script, PHENO_MODEL, EXAMPLES / "phenobarbital/pheno.csv"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.stdout.strip() == "['v~power(WT)']", done.stderr


def test_a_linear_model_gives_the_same_search_in_mixedlm_and_nlmixr2_and_replays(tmp_path):
    names = ["weight", "height", "size_score", "arm"]
    linear = search("response ~ week + (1 | subject)", overlap(), names, tmp_path / "a")
    data = overlap().rename(columns={"subject": "ID", "week": "TIME", "response": "DV"})
    block = {"parameters": ["level"], "covariates": names, "forms": ["linear"]}
    nonlinear = search(R / "line.R", data, [block], tmp_path / "b")
    assert [move[0] + move.partition("(")[2][:-1] for move in nonlinear.path] == linear.path
    assert nonlinear.fits["loglik"].tolist() == pytest.approx(
        linear.fits["loglik"].tolist(), abs=0.05
    )
    assert nonlinear.fits["parameters"].tolist() == linear.fits["parameters"].tolist()
    ours, theirs = (r.estimates.query("kind == 'fixed'")["se"][1:] for r in (nonlinear, linear))
    assert ours.tolist() == pytest.approx(theirs.tolist(), rel=0.02)
    for result, folder in ((linear, "a"), (nonlinear, "b")):
        replayed = covstep.run(tmp_path / folder / "replay.toml")
        pd.testing.assert_frame_equal(replayed.comparisons, result.comparisons)
        assert len(decisions(replayed)) > 10


def test_init_stability_and_the_shortcut_on_two_workers(covstep_command, tmp_path):
    plan, out = tmp_path / "search.toml", tmp_path / "out"
    pheno().query("ID <= 30").to_csv(tmp_path / "data.csv", index=False)
    assert (
        covstep_command("init", tmp_path / "data.csv", "--model", PHENO_MODEL, "--out", plan)[0]
        == 0
    )
    plan.write_text(plan.read_text().replace("[search]", "[search]\nshortcut = true"))
    result = covstep.stability(plan, out, replicates=2, jobs=2)
    names = {effect.name for effect in result.effects}
    assert names == {f"{p}~power({x})" for p in ("cl", "v") for x in ("WT", "APGR")}
    assert "skipped" in set(result.comparisons["decision"])
    assert set(result.table("stability_replicates")["status"]) == {"complete"}
    assert result.table("stability_effects").set_index("effect")["count"]["v~power(WT)"] == 2
    pd.testing.assert_frame_equal(covstep.run(out / "replay.toml").comparisons, result.comparisons)

    # The forest plot's ratio for a power effect is (x / m)^t.
    (exponent,) = estimate(result, "v~power(WT)")
    weights = pheno().query("ID <= 30").groupby("ID")["WT"].first()
    ratios = result.table("contrasts").query("effect == 'v~power(WT)'")["value"]
    expected = (weights.quantile([0.05, 0.95]) / weights.median()) ** exponent
    assert list(ratios) == pytest.approx(list(expected))

    before = contents(out)
    assert covstep.stability(plan, out, replicates=2, jobs=1).new_fits == 0
    assert contents(out) == before
