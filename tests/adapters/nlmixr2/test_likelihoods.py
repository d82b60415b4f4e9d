"""Ordinary models that nlmixr2 gets wrong or cannot take, against their own definitions."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag, fractional_matrix_power

import covstep
from covstep.adapter import SearchError
from covstep_nlmixr2 import confirming
from covstep_nlmixr2.optimise import direct
from covstep_shared.r.session import RError
from likelihood_support import Subject
from pk_support import check_final
from r_support import write_model

pytestmark = [pytest.mark.r, pytest.mark.usefixtures("one_r")]
TIMES = np.array([0.25, 1, 2, 4, 8, 16, 30])
THETAS = "tcl <- log(4); tv <- log(40); tka <- log(1.2); add.sd <- 0.05; prop.sd <- 0.1"
ODES = (
    "d/dt(depot) <- -ka * depot; d/dt(central) <- ka * depot - cl / v * central; cp <- central / v"
)
PLAIN = "cl <- exp(tcl + eta.cl); v <- exp(tv + eta.v); ka <- exp(tka)"
ERROR = "cp ~ add(add.sd) + prop(prop.sd)"


def curve(t, cl, v, ka, lag=0.0):
    t = np.maximum(t - lag, 0)
    return 100 * ka / (v * ka - cl) * (np.exp(-cl / v * t) - np.exp(-ka * t))


def study(subjects=14, occasions=1, lag=0.0, unit=1.0):
    """Clearance rises with weight. Every parameter varies between subjects and occasions."""
    rng, rows = np.random.default_rng(7), []
    for number, wt in enumerate(rng.uniform(40, 120, subjects), 1):
        own = np.array([4 * (wt / 70) ** 1.2, 40, 1.2]) * np.exp(rng.normal(0, 0.25, 3))
        for occasion in range(1, occasions + 1):
            f = curve(TIMES, *own * np.exp(rng.normal(0, 0.15, 3) + rng.normal(0, 0.1)), lag)
            y = f + np.hypot(0.02, 0.1 * f) * rng.normal(size=len(f))
            same = {"ID": number, "WT": wt, "OCC": occasion}
            rows.append({**same, "TIME": 0, "EVID": 4, "AMT": 100 * unit})
            rows += [{**same, "TIME": t, "EVID": 0, "DV": dv * unit} for t, dv in zip(TIMES, y)]
    return pd.DataFrame(rows)


def search(folder, ini, code, data, **settings):
    model = write_model(folder, ini, code)
    candidates = [{"effects": ["cl~power(WT)"], "reference": 70}]
    result = covstep.search(
        model, data, candidates, out=folder / "run", jobs=1, report=False, **settings
    )
    assert (result.complete, result.selected) == (True, ["cl~power(WT)"]), result.diagnostics
    return result


def subjects_of(result, data, etas, predict=None, variance=None):
    """`predict` takes the estimates, the typical cl, v and ka, a subject's etas and its rows."""
    b = dict(zip(result.estimates["name"], result.estimates["value"]))

    def covariance(i, j):
        share = 1 if i == j else b.get(f"cor({i}, {j})", b.get(f"cor({j}, {i})", 0))
        return share * np.sqrt(b[i] * b[j])

    omega = block_diag(*([[covariance(i, j) for i in block] for j in block] for block in etas))
    predict = predict or (lambda b, p, eta, rows: curve(TIMES, *p * np.exp([*eta, 0, 0][:3])))
    variance = variance or (lambda b, f: b["add.sd"] ** 2 + (b["prop.sd"] * f) ** 2)
    for _, rows in data.query("EVID == 0").groupby("ID"):
        typical = np.exp(
            [b["tcl"] + b["cl_WT"] * np.log(rows["WT"].iloc[0] / 70), b["tv"], b["tka"]]
        )

        def moments(eta, typical=typical, rows=rows):
            f = predict(b, typical, eta, rows)
            return f, variance(b, f) + 0 * f

        yield Subject(moments, rows["DV"].to_numpy(), omega, rows.get("CENS", 0))


def assert_likelihood(result, subjects, method="focei"):
    ofv = sum(subject.ofv(method) for subject in subjects)
    assert -2 * result.loglik == pytest.approx(ofv + result.records * np.log(2 * np.pi), abs=0.02)


def confirmation(result):
    return result.fits.set_index("effects")["confirmation"]["cl~power(WT)"]


def header(folder):
    return (folder / "run/final_model.R").read_text().partition("final_model <-")[0]


def test_a_lag_in_lincmt_with_its_residuals_and_its_files(tmp_path):
    data = study(lag=0.6)
    code = f"{PLAIN}; alag(depot) <- exp(tlag); cp <- linCmt(); {ERROR}"
    result = search(tmp_path, f"{THETAS}; tlag <- -0.7; eta.cl ~ 0.1; eta.v ~ 0.1", code, data)

    def predict(b, p, eta, rows):
        return curve(TIMES, *p * np.exp([*eta, 0]), np.exp(b["tlag"]))

    subjects = list(subjects_of(result, data, [["eta.cl", "eta.v"]], predict))
    assert_likelihood(result, subjects)
    assert confirmation(result) == "confirmed by nlmixr2"
    assert "written out as ODEs" in header(tmp_path)
    check_final(tmp_path / "run", result)

    for subject, (_, rows) in zip(subjects, result.residuals.groupby("subject", sort=False)):
        (f, r), slopes = subject.moments(mode := subject.mode()), subject.slopes(mode)[0]
        root = fractional_matrix_power(slopes.T @ subject.omega @ slopes + np.diag(r), -0.5)
        wanted = [
            subject.moments(0 * mode)[0],
            f,
            subject.y - f,
            root @ (subject.y - f + mode @ slopes),
        ]
        found = rows[["population", "individual", "residual", "standardised"]].to_numpy().T
        assert found == pytest.approx(np.array(wanted), abs=1e-3)


def test_an_eta_on_bioavailability(tmp_path):
    code = f"cl <- exp(tcl + eta.cl); v <- exp(tv); ka <- exp(tka); {ODES}; f(depot) <- exp(eta.f)"
    result = search(
        tmp_path, f"{THETAS}; eta.cl ~ 0.1; eta.f ~ 0.1", f"{code}; {ERROR}", data := study()
    )

    def predict(b, p, eta, rows):
        return np.exp(eta[1]) * curve(TIMES, *p * np.exp([eta[0], 0, 0]))

    assert_likelihood(result, subjects_of(result, data, [["eta.cl", "eta.f"]], predict))
    assert confirmation(result) == "confirmed by nlmixr2"
    check_final(tmp_path / "run", result)


def test_time_after_dose_and_a_steady_infusion_that_is_added_to(tmp_path):
    data = study()
    added = data.query("EVID == 4").assign(EVID=1, AMT=10, RATE=5, SS=2, II=48, CMT=2)
    data = pd.concat([data.assign(CMT=1 + (data["EVID"] == 0)), added]).sort_index(kind="stable")
    code = f"{PLAIN}; {ODES}; f(central) <- 0.5; y <- cp * exp(-tad(depot) / 99)"
    data = data.fillna({"RATE": 0, "SS": 0, "II": 0})
    result = search(tmp_path, TWO_ETAS[0], f"{code}; {ERROR.replace('cp', 'y')}", data)

    def predict(b, p, eta, rows):
        cl, v, ka = p * np.exp([*eta, 0])
        since = TIMES + 48 * np.arange(200)[:, None]
        infused = 5 / cl * (np.exp(-cl / v * np.maximum(since - 1, 0)) - np.exp(-cl / v * since))
        return (curve(TIMES, cl, v, ka) + infused.sum(axis=0)) * np.exp(-TIMES / 99)

    assert_likelihood(result, subjects_of(result, data, [["eta.cl", "eta.v"]], predict))
    assert confirmation(result) == "confirmed by nlmixr2"
    check_final(tmp_path / "run", result)


def test_correlated_etas_between_occasions(tmp_path):
    ini = f"{THETAS}; eta.cl ~ 0.1; iov.cl + iov.v ~ c(0.05, 0.01, 0.05) | OCC"
    code = "cl <- exp(tcl + eta.cl + iov.cl); v <- exp(tv + iov.v); ka <- exp(tka); cp <- linCmt()"
    result = search(tmp_path, ini, f"{code}; {ERROR}", data := study(occasions=2))

    def predict(b, p, eta, rows):
        return np.ravel(
            [curve(TIMES, *p * np.exp([eta[0] + eta[k], eta[k + 1], 0])) for k in (1, 3)]
        )

    etas = [["eta.cl"], *[["iov.cl", "iov.v"]] * 2]
    assert_likelihood(result, subjects_of(result, data, etas, predict))
    assert result.fits["parameters"][0] == 9
    check_final(tmp_path / "run", result)


def test_occasions_under_foce_with_a_guard_around_a_log(tmp_path):
    data = study(occasions=2, lag=0.5).assign(DV=lambda d: np.log(d["DV"].clip(0.02)))
    ini = "tcl <- log(4); tv <- log(40); tka <- 0; add.sd <- 0.2; eta.v ~ 0.1; iov.cl ~ 0.05 | OCC"
    code = (
        f"cl <- exp(tcl + iov.cl); v <- exp(tv + eta.v); ka <- exp(tka); {ODES}; alag(depot) <- 0.5"
    )
    code += "; y <- log(0.02); if (cp > 0) y <- log(cp); y ~ add(add.sd)"
    result = search(tmp_path, ini, code, data, estimation="foce")

    def predict(b, p, eta, rows):
        f = np.ravel([curve(TIMES, *p * np.exp([eta[k], eta[0], 0]), 0.5) for k in (1, 2)])
        return np.log(np.where(f > 0, f, 0.02))

    etas = [["eta.v"], ["iov.cl"], ["iov.cl"]]
    assert_likelihood(
        result, subjects_of(result, data, etas, predict, lambda b, f: b["add.sd"] ** 2)
    )
    assert confirmation(result) == "confirmed by nlmixr2"
    check_final(tmp_path / "run", result)


def test_a_zero_is_kept_within_a_block(tmp_path):
    ini = f"{THETAS}; eta.cl + eta.v + eta.ka ~ c(0.1, 0.02, 0.1, 0.02, 0, 0.1)"
    code = f"{PLAIN.replace('tka', 'tka + eta.ka')}; cp <- linCmt(); {ERROR}"
    result = search(tmp_path, ini, code, data := study())
    assert result.fits["parameters"][0] == 10
    assert_likelihood(result, subjects_of(result, data, [["eta.cl", "eta.v", "eta.ka"]]))
    check_final(tmp_path / "run", result)


TWO_ETAS = f"{THETAS}; eta.cl ~ 0.1; eta.v ~ 0.1", f"{PLAIN}; {ODES}; {ERROR}"


def censored():
    data = study()
    return data.assign(CENS=1 * (data["DV"] < 0.2), DV=data["DV"].clip(0.2))


@pytest.mark.xdist_group("two etas")
class TestWhereNlmixr2Differs:
    @pytest.mark.parametrize(
        ("settings", "data", "method", "reason"),
        [
            ({"estimation": "foce"}, study(), "foce", "variance at etas of 0"),
            ({"estimation": "laplace"}, censored(), "laplace", "censored record"),
            ({"estimation": "agq", "control": {"nAGQ": 7}}, study(), "integral", "nodes"),
        ],
        ids=["foce", "m3", "agq"],
    )
    def test_the_search_goes_on_and_says_why(self, settings, data, method, reason, tmp_path):
        result = search(tmp_path, *TWO_ETAS, data, **settings)
        assert_likelihood(result, subjects_of(result, data, [["eta.cl", "eta.v"]]), method)
        assert reason in confirmation(result)
        assert any(reason in d.message for d in result.diagnostics if d.severity == "attention")
        assert reason in header(tmp_path)

    def test_a_tiny_unit_changes_the_likelihood_only_by_a_constant(self, tmp_path):
        usual = search(tmp_path, *TWO_ETAS, study())
        (folder := tmp_path / "tiny").mkdir()
        tiny = search(folder, TWO_ETAS[0].replace("0.05", "5e-8"), TWO_ETAS[1], study(unit=1e-6))
        assert tiny.loglik == pytest.approx(usual.loglik - usual.records * np.log(1e-6), abs=0.01)
        assert "smaller unit" in confirmation(tiny)

    def test_the_estimates_and_the_model_file_need_no_fit_by_nlmixr2(
        self, one_r, tmp_path, monkeypatch
    ):
        real = one_r.call

        def call(function, **arguments):
            if function in ("score", "plain_fit"):
                raise RError("not today")
            return real(function, **arguments)

        monkeypatch.setattr(one_r, "call", call)
        result = search(tmp_path, *TWO_ETAS, study())
        assert confirmation(result) == "nlmixr2 could not evaluate it: not today"
        assert result.estimates["se"].notna().all()
        assert "there is no final_fit.rds: not today" in header(tmp_path)
        assert (tmp_path / "run/analysis_data.csv").exists()

    def test_a_likelihood_that_a_direct_evaluation_does_not_bear_out_fails(
        self, tmp_path, monkeypatch
    ):
        scores, evaluate = confirming.scores, direct.DirectLikelihood.evaluate

        def higher(found):
            return type(found)(**{**vars(found), "each": found.each + 1})

        monkeypatch.setattr(confirming, "scores", lambda *a: list(map(higher, scores(*a))))
        monkeypatch.setattr(direct.DirectLikelihood, "evaluate", lambda *a: higher(evaluate(*a)))
        with pytest.raises(SearchError, match=r"14 higher, and a direct evaluation is \+14"):
            search(tmp_path, *TWO_ETAS, study())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ('ui$iniDf$prior <- c("dnorm(0, 1)", NA, NA)', "a has a prior"),
        ('ui$iniDf$etaDist <- c(NA, NA, "dt(4)")', "e has a declared distribution"),
        ('ui$iniDf$condition[3] <- "id:same:e"', r"same\(\) is not supported"),
        ("ui$lstExpr[[2]] <- quote(y ~ add(s) + ar(r))", r"ar\(r\) is not supported"),
    ],
)
def test_what_version_7_adds_is_refused(change, message, one_r, tmp_path):
    # Version 5 cannot parse these, so its reading of a model is changed into that of version 7.
    model = write_model(tmp_path, "a <- 1; s <- 1; e ~ 1", "y <- a + e; y ~ add(s)")
    (script := tmp_path / "change.R").write_text(
        f'ui <- as_ui(read_model("{model}"))\n'
        'ui <- sapply(c("iniDf", "lstExpr", "predDf"), get, ui, simplify = FALSE)\n'
        f"{change}\nrefuse_endpoints(ui)\nrefuse_population(ui)"
    )
    with pytest.raises(RError, match=message):
        one_r.call("source", file=str(script), local=True)
