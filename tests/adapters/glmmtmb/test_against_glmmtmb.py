"""Whole searches, each held against plain glmmTMB or lme4."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import balanced_support
import covstep
from covstep.testing import AdapterContract, Case
from support import rscript, write_plan

pytestmark = [pytest.mark.r, pytest.mark.xdist_group("glmmtmb")]
KEYS = ["family", "link", "weights", "dispersion", "zero_inflation"]
MODELS = [
    {"formula": "count ~ offset(log(n)) + (visit | id)", "family": "poisson"},
    {"formula": "count ~ (1 | site/id)", "family": "nbinom1", "dispersion": "~ arm"},
    {"formula": "inflated ~ ns(visit, 2) + (1 | id)", "family": "nbinom2", "zero_inflation": "~1"},
    {"formula": "cbind(hits, n - hits) ~ (1 | id)", "family": "binomial", "link": "probit"},
    {"formula": "I(hits / n) ~ (visit || id)", "family": "binomial", "weights": "n"},
    {"formula": "I(2^(normal / 200)) ~ (1 | id)", "family": "Gamma", "link": "log"},
    {"formula": "share ~ (1 | id)", "family": "beta"},
    {"formula": "normal ~ us(0 + factor(visit) | id)", "family": "gaussian", "dispersion": "~0"},
    {"formula": "normal ~ cs(0 + factor(visit) | id)", "family": "gaussian", "dispersion": "~0"},
    {"formula": "I(normal / 100) ~ ar1(0 + factor(visit) | id)", "family": "gaussian"},
]


def trial(subjects=40):
    rng, ids = np.random.default_rng(1), np.arange(subjects).repeat(4)
    frame = pd.DataFrame({"id": ids, "site": ids % 8, "visit": np.tile(range(4), subjects)})
    frame["arm"], frame["x"] = np.array(list("abc"))[ids % 3], rng.normal(50, 9, subjects)[ids]
    walk = rng.normal(0, 0.35, (subjects, 4)).cumsum(axis=1).ravel()
    eta = (frame["x"] - 50) / 12 + rng.normal(0, 0.5, subjects)[ids] + walk
    n = rng.integers(3, 9, len(ids))
    count = rng.poisson(n * np.exp(eta))
    return frame.assign(
        n=n,
        count=count,
        inflated=count * (rng.random(len(ids)) > 0.25),
        hits=rng.binomial(n, expit(eta)),
        share=rng.beta(20 * expit(eta), 20 * expit(-eta)),
        normal=(500 + 100 * eta + rng.normal(0, 25, len(ids))),
    ).drop(index=[5, 18, 43])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    trial().to_csv(folder / "data.csv", index=False)
    models = pd.DataFrame(MODELS, columns=["formula", *KEYS])
    models.assign(formula=models["formula"] + " + x").to_csv(folder / "models.csv", index=False)
    lines = [
        line.split()
        for line in rscript(Path(__file__).with_name("plain_fits.R"), folder).splitlines()
    ]
    return folder, *(
        [[*map(float, x[1:])] for x in lines if x[:1] == [key]] for key in ("figures", "saved")
    )


@pytest.mark.parametrize("number", range(len(MODELS)))
def test_each_family_and_structure(plain, number):
    settings = dict(MODELS[number])
    result = covstep.search(settings.pop("formula"), trial(), ["x"], **settings)
    loglik, parameters, value, se = plain[1][number]
    assert (result.backend, result.selected) == ("glmmtmb", ["x"])
    assert result.complete, result.diagnostics
    assert result.loglik == pytest.approx(loglik, abs=0.005)
    assert result.fits["parameters"].max() == parameters
    row = result.estimates.set_index("name").loc["x"]
    assert (row["value"], row["se"]) == pytest.approx((value, se), rel=0.02)
    assert row["interval"] == "adjusted"
    assert set(result.comparisons["residual_df"]) == {38}


@pytest.mark.parametrize(("number", "name"), list(enumerate(["glmer", "lmer", "glmmtmb"])))
def test_a_saved_fit_brings_its_data_and_model(plain, number, name):
    result = covstep.search(plain[0] / f"{name}.rds", None, ["x"])
    assert result.base_loglik == pytest.approx(plain[2][number][0], abs=0.02)
    assert ("REML" in str(result.notes)) == (name == "lmer")


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figures")
    trial(80).to_csv(folder / "data.csv", index=False)
    rscript(Path(__file__).with_name("figures.R"), folder)
    return pd.read_csv(folder / "figures.csv").groupby(["name", "ind"])["values"].agg(list)


@pytest.mark.parametrize(
    ("formula", "settings"),
    [
        ("inflated ~ x + visit + (1 | id)", {"family": "nbinom2", "zero_inflation": "~1"}),
        ("cbind(hits, n - hits) ~ x + visit + (visit | id)", {"family": "binomial"}),
    ],
)
def test_every_figure_is_glmmtmbs(figures, formula, settings):
    theirs, shown = figures[settings["family"]], {"values": {"x": [60]}}
    result = covstep.search(
        formula, trial(80), "site", forced="x", enter=1e-9, report=shown, **settings
    )
    # glmmTMB has the terms in the formula's order.
    rows = result.estimates.iloc[[0, 2, 1, *range(3, len(result.estimates))]]
    ours = {"value": rows["value"], "se": rows["se"].dropna(), **result.residuals}
    ours["random_effects"] = result.random_effects["value"]
    for name, values in theirs.items():
        assert ours[name].tolist() == pytest.approx(values, rel=0.01, abs=0.004), name
    margin = stats.t.ppf(0.975, 78) * np.sqrt(80 / 78) * theirs["se"][1]
    ratios = np.exp(
        (60 - trial(80)["x"].median()) * (theirs["value"][1] + np.array([0, -margin, margin]))
    )
    assert result.table("contrasts")[["value", "low", "high"]].iloc[0].tolist() == pytest.approx(
        ratios, rel=2e-3
    )


def test_a_balanced_study_gets_the_exact_t_and_a_covariate_that_hardly_varies_its_clusters():
    frame = balanced_support.study(12)
    frame["near"] = frame["b"] + np.random.default_rng(0).normal(0, 0.02, len(frame))
    frame["within"] = np.resize([1, -1, -1, 1], len(frame))
    settings = {"backend": "glmmtmb", "forced": "arm", "enter": 1e-9}
    result = covstep.search(balanced_support.FORMULA, frame, ["near", "within"], **settings)
    exact = balanced_support.Model(frame, ["arm"]).between
    rows = result.estimates.set_index("name").loc[exact.params.index]
    assert rows["p_value"].tolist() == pytest.approx(exact.pvalues.tolist(), rel=0.01)
    assert rows[["low", "high"]].to_numpy() == pytest.approx(exact.conf_int().to_numpy(), abs=0.01)
    contrast = result.table("contrasts")[["low", "high"]].to_numpy()[0]
    assert contrast == pytest.approx(exact.conf_int().iloc[1].tolist(), abs=0.01)
    near, within = result.comparisons["residual_df"]
    assert (near, within) == (pytest.approx(12 - 3, abs=1), pytest.approx(36 - 2, abs=0.01))
    counts = frame.assign(y=np.random.default_rng(1).poisson(np.exp(1 + frame["c"] / 2)))
    result = covstep.search("y ~ (1 | id)", counts, ["near"], family="poisson")
    assert result.comparisons["residual_df"][0] == pytest.approx(12 - 2, abs=0.5)


def test_df_are_satterthwaites_however_the_formula_is_spelt():
    """The other backend is held against lmerTest, and in a balanced study the two must agree."""
    frame, found = balanced_support.study(12), {}
    for backend in ("glmmtmb", "mixedlm"):
        nested = covstep.search(
            "y ~ factor(t) + factor(t):arm + (1 | id)", frame, "a", backend=backend
        )
        shown = {"values": {"t": [0, 6]}}
        crossed = covstep.search(
            "y ~ t + (1 | id)", frame, "a", forced="arm * t", report=shown, backend=backend
        )
        found[backend] = (
            nested.comparisons["residual_df"][0],
            *nested.estimates["df"].dropna(),
            *crossed.table("contrasts")["df"],
        )
    assert found["glmmtmb"][0] == 9
    assert found["glmmtmb"] == pytest.approx(found["mixedlm"], rel=0.2)


def test_separation_is_flagged_and_users_text_stays_text(tmp_path):
    frame, odd = trial(), 'a"); stop("'
    frame["well"] = np.where((frame["hits"] > 2) | (frame["arm"] == "c"), "yes", "no")
    frame = frame.rename(columns={"arm": odd})
    result = covstep.search(
        "well ~ exp(visit / 3) + (1 | id)", frame, [odd], family="binomial", out=tmp_path
    )
    assert "separate the outcomes" in result.fits["flags"].iloc[-1]
    assert not result.fits["flags"][0]
    assert result.complete, result.diagnostics
    assert set(result.table("contrasts")["scale"]) == {"ratio"}
    assert (tmp_path / "final_fit.rds").stat().st_size


def test_a_correlation_that_runs_to_one_is_fitted_and_flagged():
    rng = np.random.default_rng(11)
    ids = np.arange(40).repeat(5)
    t = np.tile(np.arange(5), 40)
    b = rng.normal(size=(40, 2)) * [0.3, 0.1]
    x = rng.normal(size=200)
    mean = np.exp(0.8 + b[ids, 0] + (0.1 + b[ids, 1]) * t + 0.25 * x)
    frame = pd.DataFrame({"id": ids, "t": t, "x": x, "z": rng.normal(size=40)[ids]})
    frame["n"] = rng.negative_binomial(4, 4 / (4 + mean))
    result = covstep.search("n ~ t + (t | id)", frame, ["x"], family="nbinom2")
    # From plain glmmTMB 1.1, whose second fit ends at a correlation of 0.99997.
    assert (-2 * result.fits["loglik"]).tolist() == pytest.approx([854.594, 815.431], abs=0.01)
    assert ["singular" in flags for flags in result.fits["flags"]] == [False, True]


def test_every_analysis_works(tmp_path):
    model = {
        "backend": "glmmtmb",
        "formula": "count ~ ar1(0 + factor(visit) | id)",
        "family": "poisson",
    }
    plan = write_plan(tmp_path, trial(24), model=model, candidates=[{"effects": ["x", "arm"]}])
    assert covstep.stability(plan, replicates=3).table("stability_effects")["frequency"][0] == 1
    assert covstep.validate(plan, folds=2).table("validation")["drop"].iloc[-1] > 0
    assert len(covstep.full(plan).table("full_contrasts")) == 4


@pytest.mark.parametrize(
    ("formula", "settings", "words"),
    [
        ("normal ~ (1 | id)", {"family": "poisson"}, "must be a count"),
        ("count ~ (1 | id)", {"family": "binomial"}, "must be 0 or 1"),
        ("normal ~ ar1(visit | id)", {}, "needs one factor and no intercept"),
        ("count ~ (I(0 * visit) | id)", {"family": "poisson"}, "is constant, or aliased"),
        ("count ~ (1 | id) + (visit | id)", {"family": "poisson"}, "random .Intercept. twice"),
    ],
)
def test_a_model_that_does_not_suit_its_data_is_refused(formula, settings, words):
    with pytest.raises(covstep.InputError, match=words):
        covstep.search(formula, trial(), ["x"], **settings)


def case(frame, random="(1 | id)", family="poisson"):
    model = {"backend": "glmmtmb", "formula": f"count ~ visit + {random}", "family": family}
    return Case({"model": model, "candidates": [{"effects": ["x", "arm", "site"]}]}, frame)


class TestContract(AdapterContract):
    base_parameters = 3
    added_parameters = {"x": 1, "arm": 2, "site": 1}  # noqa: RUF012

    @classmethod
    def case(cls):
        return case(trial().assign(count=lambda d: d["hits"]))

    @classmethod
    def changed_cases(cls):
        frame = trial().assign(count=lambda d: d["hits"])
        return {
            "records": case(trial()),
            "likelihood": case(frame, family="nbinom2"),
            "random_effects": case(frame, "(visit | id)"),
        }

    @classmethod
    def failing_case(cls):
        return case(trial().assign(x=lambda d: d["count"]), family="gaussian"), ["x"]
