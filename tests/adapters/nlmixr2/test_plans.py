"""What analysis plans say: shared and own forms, freed coefficients, and the analyses on them."""

import pytest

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
    plan = write_plan(tmp_path, pheno(), model=model, candidates=blocks, forms={"emax": EMAX})
    result = covstep.validate(plan, tmp_path / "out", folds=2, jobs=1, report=False)
    assert result.complete, result.diagnostics
    assert sorted(result.selected) == ["free(cl~power(WT))", "v~exponential(WT)"]
    assert any("half has no meaning" in note for note in result.notes)
    assert set(result.comparisons.query("effect == 'v~emax(APGR)'")["df"]) == {2}
    # Plain nlmixr2 gives this with both coefficients estimated.
    assert result.loglik == pytest.approx(-435.1835, abs=0.05)
    row = result.estimates.set_index("effect").loc["free(cl~power(WT))"]
    assert row["null"] == 0.25 < row["low"] < row["value"]
    held_out = result.table("validation").set_index("model")
    assert held_out["drop"]["selected"] > 2 * held_out["se"]["selected"]
    full = covstep.full(plan, tmp_path / "out", jobs=1)
    assert full.table("full_model")["loglik"][0] >= result.loglik
    assert decisions(covstep.run(tmp_path / "out/replay.toml")).equals(decisions(result))
