"""What analysis plans say: shared and own forms, freed coefficients, and the analyses on them."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.stats import t

import covstep
from pk_support import PHENO_MODEL, R, check_final
from support import EXAMPLES, decisions, pheno, rscript, write_plan

pytestmark = pytest.mark.r
SATURATING = {
    "factor": "1 + rise * x^2 / (25 + x^2)",
    "coefficients": {"rise": {"start": 0.3, "lower": -0.9, "upper": 5, "null": 0}},
}
EMAX = {
    "factor": "1 + top * x / (half + x)",
    "coefficients": {
        "top": {"start": 1, "lower": -0.9, "upper": 50, "null": 0},
        "half": {"start": 2, "lower": 0.1, "upper": 50},
    },
}


def test_shared_own_and_residual_effects_agree_with_the_model_written_by_hand(tmp_path):
    candidates = [
        {"parameters": ["cl", "v"], "covariates": ["WT"], "shared": True},
        "cl~saturating(APGR)",
        "prop.sd~exponential(APGR)",
    ]
    settings = {"method": "forward", "enter": 1, "forms": {"saturating": SATURATING}, "jobs": 1}
    result = covstep.search(PHENO_MODEL, pheno(), candidates, out=tmp_path, **settings)
    assert result.complete, result.diagnostics
    assert result.selected == ["cl+v~power(WT)", *candidates[1:]]
    assert set(result.comparisons["df"]) == {1}
    assert set(result.fits["route"]) == {"expansion"}
    assert set(result.table("contrasts")["interval"]) == {"adjusted"}
    values = result.estimates["value"]
    printed = rscript(R / "by_hand.R", EXAMPLES / "phenobarbital/pheno.csv", *values)
    assert float(printed.rpartition("figures")[2]) == pytest.approx(result.loglik, abs=0.05)
    check_final(tmp_path, result)


def test_a_freed_exponent_in_stages_through_every_analysis(tmp_path):
    blocks = [
        {"effects": ["cl~power(WT)"], "forced": True, "fixed": 0.25},
        {"effects": ["cl~power(WT)"]},
        {"effects": ["v~exponential(WT)", "v~emax(APGR)"], "stage": 2},
    ]
    model = {"backend": "nlmixr2", "file": str(PHENO_MODEL)}
    shown = {
        "values": {"WT": [0.8, 2]},
        "quantities": ["auc(concentration)", "10 / cl"],
        "regimen": {"amount": 10, "every": 12, "steady_state": True, "window": [0, 12]},
        "band": [0.8, 1.25],
    }
    plan = write_plan(
        tmp_path, pheno(), model=model, candidates=blocks, forms={"emax": EMAX}, report=shown
    )
    result = covstep.validate(plan, tmp_path / "out", folds=2, jobs=1, report=False)
    assert result.complete, result.diagnostics
    assert sorted(result.selected) == ["free(cl~power(WT))", "v~exponential(WT)"]
    assert any("half has no meaning" in note for note in result.notes)
    assert set(result.comparisons.query("effect == 'v~emax(APGR)'")["df"]) == {2}
    # Plain nlmixr2 gives this with both coefficients estimated.
    assert result.loglik == pytest.approx(-435.1835, abs=0.05)
    row = result.estimates.set_index("effect").loc["free(cl~power(WT))"]
    assert row["null"] == 0.25 < row["low"] < row["value"]
    assert "standard errors" not in [diagnostic.kind for diagnostic in result.diagnostics]
    # At steady state the area over one interval is the dose over clearance.
    contrasts = result.table("contrasts").set_index("label")
    margin = t.ppf(0.975, 57) * np.sqrt(59 / 57) * row["se"]
    ends = (2 / 1.3) ** -(row["value"] + margin * np.array([0, 1, -1]))
    for quantity in shown["quantities"]:
        found = contrasts.loc[f"{quantity}: WT = 2"]
        assert found[["value", "plain_low", "plain_high"]].tolist() == pytest.approx(ends, rel=1e-4)
        assert found["low"] == pytest.approx((2 / 1.3) ** -row["high"], rel=1e-3)
        assert found["verdict"] == "relevant"
    held_out = result.table("validation").set_index("model")
    assert held_out["drop"]["selected"] > 2 * held_out["se"]["selected"]
    full = covstep.full(plan, tmp_path / "out", jobs=1)
    assert full.table("full_model")["loglik"][0] >= result.loglik
    assert decisions(covstep.run(tmp_path / "out/replay.toml")).equals(decisions(result))


def test_exposures_of_a_model_that_rxode2_solves(tmp_path):
    code = "d/dt(a) <- -cl / v * a * 50 / (50 + a); cp <- a / v; cp ~"
    (file := tmp_path / "model.R").write_text(PHENO_MODEL.read_text().replace("linCmt() ~", code))
    regimen = {"amount": 10, "duration": 1, "every": 12, "doses": 3, "window": [24, 36]}
    shown = {"values": {"WT": [2]}, "quantities": ["auc(cp)"], "regimen": regimen}
    blocks = [{"effects": ["v~power(WT)"]}]
    model = {"backend": "nlmixr2", "file": str(file)}
    plan = write_plan(tmp_path, pheno(), model=model, candidates=blocks, report=shown)
    result = covstep.run(plan, tmp_path / "out", jobs=1, report=False)
    b = result.estimates.set_index("name")["value"]

    def area(wt):
        cl, v = np.exp(b["tcl"]), np.exp(b["tv"]) * (wt / 1.3) ** b["v_WT"]

        def slopes(at, y):
            return 10 * (at % 12 < 1) - cl / v * y[0] * 50 / (50 + y[0]), y[0] / v * (at > 24)

        return solve_ivp(slopes, (0, 36), [0, 0], rtol=1e-9, max_step=0.5).y[1, -1]

    found = result.table("contrasts").set_index("label")["value"]["auc(cp): WT = 2"]
    assert found == pytest.approx(area(2) / area(1.3), rel=1e-4)


def test_a_saved_fit_brings_its_data_method_and_controls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fit.R").write_text((R / "laplace_fit.R").read_text() + 'saveRDS(fit, "base.rds")')
    rscript("fit.R", PHENO_MODEL, EXAMPLES / "phenobarbital/pheno.csv")
    result = covstep.search("base.rds", None, ["v~power(WT)"], out="run", jobs=1, report=False)
    assert (result.selected, result.records) == (["v~power(WT)"], 155)
    assert "est = laplace" in result.provenance["Controls of the likelihood"]
    assert "covsInterpolation" in (tmp_path / "run/final_model.R").read_text()
    check_final(tmp_path / "run", result)
    assert "OFV" not in str(result.notes)
    with pytest.raises(covstep.InputError, match=r"its own is .*as it is now: DV differs"):
        covstep.search("base.rds", pheno().eval("DV = DV * 1.1"), ["v~power(WT)"], jobs=1)


def test_a_fit_that_nlmixr2_got_wrong_on_the_same_data_is_searched_with_a_note(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    # With linCmt(), nlmixr2 ignores the bioavailability.
    code = PHENO_MODEL.read_text().replace("linCmt() ~", "f(central) <- 0.5; linCmt() ~")
    (tmp_path / "model.R").write_text(code)
    (tmp_path / "fit.R").write_text((R / "laplace_fit.R").read_text() + 'saveRDS(fit, "base.rds")')
    rscript("fit.R", "model.R", EXAMPLES / "phenobarbital/pheno.csv")
    result = covstep.search("base.rds", None, ["v~power(WT)"], jobs=1, report=False)
    assert "on the same data. The search uses covstep's" in str(result.notes)
    assert result.selected == ["v~power(WT)"]
