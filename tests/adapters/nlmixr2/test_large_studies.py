"""What is done otherwise for a large study, tried on small ones by lowering the thresholds."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import lambertw

import covstep
from covstep_nlmixr2 import confirming
from covstep_nlmixr2.export import files
from covstep_nlmixr2.model import repeats
from covstep_nlmixr2.solve import runge_kutta
from pk_support import R, check_final, occasion_data, two_endpoint_data
from support import EXAMPLES, rscript

pytestmark = [pytest.mark.r, pytest.mark.xdist_group("large"), pytest.mark.usefixtures("one_r")]


def search(model, data, candidates, out=None, **settings):
    result = covstep.search(model, data, candidates, out=out, jobs=1, report=False, **settings)
    assert result.complete, result.diagnostics
    return result


def sparse_two_endpoints():
    """The first block of subjects lacks an endpoint, and has nothing censored."""
    return two_endpoint_data().query("ID > 2 or (CMT != 'effect' and CENS == 0)")


@pytest.mark.parametrize(
    ("model", "data", "effect", "method"),
    [
        ("occasions.R", occasion_data, "cl~power(CRCL)", "focei"),
        ("occasions.R", occasion_data, "cl~power(CRCL)", "foce"),
        ("two_endpoints.R", sparse_two_endpoints, "e0~linear(AGE)", "focei"),
    ],
)
def test_a_fit_that_is_joined_from_blocks_is_nlmixr2s_whole_one(
    model, data, effect, method, tmp_path, monkeypatch
):
    whole = search(R / model, data(), [effect], tmp_path / "whole", estimation=method)
    monkeypatch.setattr(files, "FEW_EVENTS", 50)
    monkeypatch.setattr(confirming, "FEW_EVENTS", 50)
    joined = search(R / model, data(), [effect], tmp_path / "joined", estimation=method)
    assert joined.loglik == whole.loglik
    assert joined.fits["confirmation"].str.contains(r"on \d+ of 2\d subjects").all()
    assert "etaMat" in (tmp_path / "joined/final_model.R").read_text()
    printed = rscript(R / "same_fit.R", tmp_path / "whole", tmp_path / "joined")
    assert printed.rpartition("compared")[2].split() == ["11"]
    # nlmixr2 5 has another FOCE where the error is proportional.
    if method == "focei":
        check_final(tmp_path / "joined", joined)


def test_the_fits_table_has_the_rule_for_covariates_and_none_of_the_rows_for_censoring(tmp_path):
    data = saturable_data().assign(CENS=lambda d: 1 * (d["DV"] < 5), DV=lambda d: d["DV"].clip(5))
    assert data["CENS"].any()
    forced = [{"effects": ["vmax~power(CRCL)"], "forced": True, "fixed": 1.0}, "v~power(AGE)"]
    control = {"rxControl": {"covsInterpolation": "nocb"}}
    result = search(R / "saturable.R", data, forced, tmp_path, control=control)
    printed = rscript(R / "table.R", tmp_path).rpartition("figures")[2]
    count, simulated, *predictions = map(float, printed.split())
    assert (count, simulated) == (120, 240)
    assert predictions == pytest.approx(result.residuals["individual"].tolist(), rel=2e-3)


def test_a_wrong_likelihood_is_caught_on_a_sample(monkeypatch):
    monkeypatch.setattr(confirming, "FEW_EVENTS", 50)
    monkeypatch.setattr("covstep_nlmixr2.optimise.residuals.Endpoint.variance", lambda *_: 90.0)
    result = covstep.search(R / "occasions.R", occasion_data(), ["cl~power(CRCL)"], jobs=1)
    assert "nlmixr2's -2 loglik is" in result.fits["confirmation"][0]


def test_folded_doses_change_no_result(tmp_path, monkeypatch):
    plan = EXAMPLES / "phenobarbital/search.toml"
    results = []
    for worthwhile in (10**6, 0):
        monkeypatch.setattr(repeats, "WORTHWHILE", worthwhile)
        out = tmp_path / str(worthwhile)
        covstep.validate(plan, out, folds=2, jobs=1, report=False)
        results.append(covstep.stability(plan, out, replicates=2, jobs=1, report=False))
    assert "written as one row" in (out / "final_model.R").read_text()

    for name in ("comparisons", "residuals", "validation", "stability_replicates"):
        plain, folded = (result.table(name) for result in results)
        pd.testing.assert_frame_equal(plain, folded, rtol=1e-3, atol=0.01)
    check_final(out, results[1])


def saturable_data(subjects=20):
    """Vmax follows a marker that is measured again at the second dose."""
    rng = np.random.default_rng(6)
    rows = []
    times = np.array([0.5, 4, 9, 12])
    for number in range(subjects):
        usual = 8 * rng.lognormal(0, 0.2)
        amount = 0
        for start in (0, 12):
            same = {"ID": number, "CRCL": rng.uniform(40, 130), "AGE": 20 + 2 * number}
            amount += 100
            exponent = (amount - usual * same["CRCL"] / 80 * times) / 50
            amounts = 50 * lambertw(amount / 50 * np.exp(exponent)).real
            seen = amounts / 10 * rng.normal(1, 0.08, len(times))
            rows.append(same | {"TIME": start, "AMT": 100})
            rows += [same | {"TIME": start + t, "DV": y} for t, y in zip(times[:-1], seen)]
            amount = amounts[-1]
    return pd.DataFrame(rows)


def test_a_nonlinear_search_is_the_same_on_either_solver_or_on_both(tmp_path, monkeypatch):
    arguments = R / "saturable.R", saturable_data(), ["vmax~power(CRCL)", "v~power(AGE)"]
    ours = search(*arguments, tmp_path, enter=0.01)
    assert ours.provenance["Solver"].startswith("Runge-Kutta")
    assert ours.estimates.query("effect == 'vmax~power(CRCL)'")["value"].tolist() == (
        pytest.approx([1], abs=0.15)
    )
    check_final(tmp_path, ours, optimise=True)
    theirs = search(*arguments, enter=0.01, control={"rxControl": {"method": "liblsoda"}})
    assert theirs.provenance["Solver"] == "rxode2, since rxControl names a method"

    real = runge_kutta.amounts

    def giving_up(program, values, *more):
        subjects = values.regimen.subjects[values.regimen.evid == 0]
        return np.where(subjects == 1, np.nan, real(program, values, *more))

    monkeypatch.setattr(runge_kutta, "amounts", giving_up)
    mixed = search(*arguments, enter=0.01)
    assert mixed.provenance["Solver"].startswith("Runge-Kutta")
    for other in (theirs, mixed):
        assert other.fits["loglik"].tolist() == pytest.approx(
            ours.fits["loglik"].tolist(), abs=0.02
        )
