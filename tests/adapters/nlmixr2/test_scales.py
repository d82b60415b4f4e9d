"""Covariates with two values, and the scale of an effect. The models have closed forms."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit

import covstep
from balanced_support import TIMES, VISITS, Model, study
from pk_support import PHENO_MODEL, check_final
from r_support import write_model
from support import pheno

pytestmark = pytest.mark.r
FRAME = study(24)
DRUG = (FRAME["arm"] == "drug") * 1


def records(y, **covariates):
    return FRAME.assign(ID=FRAME["id"], TIME=FRAME["t"] + 1.5, DV=y, **covariates).drop(
        columns=["id", "t", "y"]
    )


def search(file, data, block, **settings):
    result = covstep.search(
        file, data, [block], method="forward", enter=1, jobs=1, report=False, **settings
    )
    assert result.complete, result.diagnostics
    return result


def test_a_treatment_reverses_a_slope_with_no_eta_and_intervals_use_t(tmp_path):
    code = "level <- base + eta; slope <- trend; y <- level + slope * (time - 1.5); y ~ add(sd)"
    file = write_model(tmp_path, "base <- 1; trend <- 0.2; eta ~ 2; sd <- 1", code)
    y = (FRAME["y"] - 1.0 * DRUG * FRAME["t"]).to_numpy()
    block = {"parameters": ["slope", "level"], "covariates": ["ARM"], "forced": True}
    result = covstep.search(
        file,
        records(y, ARM=DRUG).drop(columns="arm"),
        [block, "level~linear(b)"],
        enter=1e-9,
        jobs=1,
    )
    assert result.forced == ["slope~factor(ARM)", "level~factor(ARM)"]
    slopes = y.reshape(-1, VISITS) @ TIMES / (TIMES @ TIMES)
    control, drug = slopes[::2].mean(), slopes[1::2].mean()
    assert drug < 0 < control
    rows = result.table("contrasts").set_index("label")
    assert rows.index.tolist() == ["slope: ARM = 1", "level: ARM = 1"]
    assert rows.iloc[0][["value", "scale"]].tolist() == [
        pytest.approx(drug - control, 1e-3),
        "difference",
    ]
    exact, estimates = Model(FRAME.assign(y=y), ["arm"]).between, result.estimates.set_index("name")
    found = estimates.loc[["base", "level_ARM_1"]]
    assert found["p_value"].tolist() == pytest.approx(exact.pvalues.tolist(), rel=0.02)
    assert found[["low", "high"]].to_numpy() == pytest.approx(exact.conf_int().to_numpy(), abs=0.01)
    assert result.residuals["time"].tolist() == (FRAME["t"] + 1.5).tolist()


@pytest.mark.parametrize(
    ("scale", "back", "kind"),
    [
        (None, logit, "ratio"),
        ("proportional", np.log, "ratio"),
        ("additive", np.positive, "difference"),
    ],
)
def test_a_fraction_stays_inside_unless_the_block_says_otherwise(tmp_path, scale, back, kind):
    code = "share <- f; y <- eta + 10 * share * (time - 1.5); y ~ add(sd)"
    file = write_model(tmp_path, "f <- c(0, 0.5, 1); eta ~ 2; sd <- 1", code)
    y = (FRAME["y"] + (4 + 4 * DRUG) * FRAME["t"]).to_numpy()
    block = {"parameters": ["share"], "covariates": ["FORM"], "scale": scale}
    result = search(file, records(y, FORM=DRUG + 1), block, out=tmp_path / "out")
    shares = y.reshape(-1, VISITS) @ TIMES / (TIMES @ TIMES) / 10
    low, high = shares[::2].mean(), shares[1::2].mean()
    values = result.estimates.set_index("effect")["value"]
    # The default form is a power of FORM, which is 1 or 2.
    assert values[result.selected[0]] * (1 if scale else np.log(2)) == pytest.approx(
        back(high) - back(low), 2e-3
    )
    (row,) = result.table("contrasts").itertuples()
    error = result.estimates.set_index("name")["value"]["sd"] / 10 / np.sqrt(12 * TIMES @ TIMES)
    if kind == "ratio":
        centre, se, shown = np.log(high / low), error * np.hypot(1 / low, 1 / high), np.exp
    else:
        centre, se, shown = high - low, error * 2**0.5, np.positive
    margin = stats.t.ppf(0.975, 22) * se * np.sqrt(24 / 22)
    expected = shown(centre + np.array([0, -margin, margin]))
    assert ([row.value, row.plain_low, row.plain_high], row.scale) == (
        pytest.approx(expected, 2e-3),
        kind,
    )
    if scale is None:
        check_final(tmp_path / "out", result)


def test_an_additive_effect_on_a_log_normal_parameter_is_on_its_typical_value(tmp_path):
    block = {"parameters": ["v"], "covariates": ["WT"], "scale": "additive"}
    code = "cl <- exp(tcl + eta.cl); lv <- tv + eta.v; v <- exp(lv); linCmt() ~ prop(sd)"
    file = write_model(tmp_path, "tcl <- -5; tv <- 0; eta.cl ~ 0.1; eta.v ~ 0.1; sd <- 0.1", code)
    result = search(file, pheno(), block)
    assert result.selected == ["v~linear(WT)"]
    assert "(exp(tv) + v_WT * (WT - 1.3)) * exp(eta.v)" in result.formula
    # That is the proportional linear form in other coordinates.
    same = search(file, pheno(), block | {"scale": None, "forms": ["linear"]})
    assert result.loglik == pytest.approx(same.loglik, abs=0.05)


def test_a_form_of_ones_own_multiplies_the_odds_inside_a_link(tmp_path):
    code = "share <- expit(odds); y <- eta + 10 * share * (time - 1.5); y ~ add(sd)"
    file = write_model(tmp_path, "odds <- 0; eta ~ 2; sd <- 1", code)
    y = FRAME["y"] + 10 * expit(np.log(FRAME["a"] / 10) * 3) * FRAME["t"]
    forms = {"own": {"factor": "(x / m)^k", "coefficients": {"k": {"start": 1, "null": 0}}}}
    result = search(file, records(y), "share~own(a)", forms=forms, out=tmp_path / "out")
    assert result.estimates.query("effect != ''")["value"].item() == pytest.approx(3, abs=0.5)
    check_final(tmp_path / "out", result)


def test_nlmixr2_keeps_a_factor_on_expit(tmp_path):
    code = "share <- expit(odds); y <- eta + expit(odds) * 4 + 8 * share * time; y ~ add(sd)"
    file = write_model(tmp_path, "odds <- 0; eta ~ 2; sd <- 1", code)
    block = {"parameters": ["share"], "covariates": ["FORM"], "scale": "proportional"}
    data = records(FRAME["y"] + (4 - 2 * DRUG) * (FRAME["t"] + 1.5) + 2, FORM=DRUG)
    result = search(file, data, block, out=tmp_path / "out")
    assert set(result.fits["confirmation"]) == {"confirmed by nlmixr2"}
    check_final(tmp_path / "out", result)


def test_a_scale_that_a_parameter_cannot_have_is_refused():
    with pytest.raises(covstep.InputError, match='For scale = "logit", cl needs to lie between'):
        search(PHENO_MODEL, pheno(), {"effects": ["cl~linear(WT)"], "scale": "logit"})


def test_a_steady_state_goes_on_and_a_quantity_with_no_value_is_named():
    regimen = {"amount": 10, "every": 12, "steady_state": True, "window": [6, 42]}
    shown = {"values": {"WT": [0.5, 2]}, "regimen": regimen}
    shown["quantities"] = ["auc(concentration)", "log(cl - 0.004)"]
    result = covstep.search(PHENO_MODEL, pheno(), "cl~power(WT)", report=shown, jobs=1)
    power = result.estimates.query("effect != ''")["value"].item()
    values = result.table("contrasts").set_index("label")["value"]
    assert values["auc(concentration): WT = 2"] == pytest.approx((2 / 1.3) ** -power, rel=1e-4)
    assert "log(cl - 0.004): WT = 2" in values
    assert "log(cl - 0.004) is not finite at WT = 0.5" in str(result.diagnostics)


def test_a_quantity_holds_a_bare_theta_whose_candidate_was_not_selected(tmp_path):
    code = "slope <- exp(size); y <- level + eta + slope * time; y ~ add(sd)"
    file = write_model(tmp_path, "level <- 3; size <- 0; eta ~ 2; sd <- 1", code)
    data = records(FRAME["y"] + (1 + 2 * DRUG) * (FRAME["t"] + 1.5), ARM=DRUG, X=FRAME["id"] % 3)
    blocks = [{"effects": ["slope~factor(ARM)", "level~linear(X)"]}]
    shown = {"quantities": ["level + slope"]}
    result = covstep.search(file, data, blocks, enter=1e-4, report=shown, jobs=1)
    assert (result.selected, result.complete) == (["slope~factor(ARM)"], True)
    b = result.estimates.set_index("name")["value"]
    ends = b["tv.level"] + np.exp(b["size"] + np.array([b["slope_ARM_1"], 0]))
    assert result.table("contrasts")["value"].item() == pytest.approx(ends[0] / ends[1], rel=1e-5)
