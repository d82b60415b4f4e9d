"""Every figure in every table, against the closed forms of a balanced study."""

import re
from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import covstep
from balanced_support import FORMULA, TIMES, VISITS, Model, design, forward, study
from covstep.analyses.result import schemas
from covstep.reporting.parameters import in_natural_units
from support import write_plan

FRAME, CANDIDATES, REPLICATES, FOLDS = study(), ["a", "b", "c"], 40, 4
SUBJECTS = FRAME.iloc[::VISITS]
BAND = [-0.6, 0.6]
PINNED = {}


def pins(table, *columns):
    """Marks the test that holds these columns against outside values."""
    PINNED.setdefault(table, set()).update(" ".join(columns).split())
    return lambda test: test


def close(values, rel=2e-3, abs=1e-9):
    return pytest.approx(np.asarray(values, dtype=float), rel=rel, abs=abs)


def names(label):
    return label.split(" + ") if label else []


def model(*effects, frame=FRAME):
    return Model(frame, ["arm", *effects])


def plan(folder, **search):
    blocks = [{"effects": ["arm"], "forced": True}, {"effects": CANDIDATES}]
    base = {"backend": "mixedlm", "formula": FORMULA}
    search = {"method": "forward", **search}
    return write_plan(
        folder, FRAME, model=base, candidates=blocks, search=search, report={"band": BAND}
    )


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Read back from its folder, with every analysis in it."""
    folder = tmp_path_factory.mktemp("figures")
    path, out = plan(folder), folder / "out"
    covstep.stability(path, out, replicates=REPLICATES, seed=5, report=False)
    covstep.validate(path, out, folds=FOLDS, seed=2, report=False)
    covstep.full(path, out, report=False)
    covstep.compare(path, out, report=False)
    return covstep.load(out)


SELECTED = forward(FRAME, CANDIDATES, ["arm"], 0.05)[-1][1:]
FINAL = model(*SELECTED)


def test_the_answer(result):
    assert result.selected == SELECTED == ["a", "b"]
    assert (result.records, result.subjects) == (80, 20)
    assert [result.base_loglik, result.loglik] == close([model().loglik, FINAL.loglik], 1e-6)
    assert result.path_logliks == close([model(*SELECTED[:k]).loglik for k in range(3)], 1e-6)


@pins("comparisons", "step loglik_without loglik_with statistic df p_value level log10_p units")
@pins("comparisons", "residual_df critical_drop")
def test_comparisons(result):
    assert len(result.comparisons) == 6
    for row in result.comparisons.itertuples():
        smaller, larger = model(*names(row.given)), model(*names(row.given), row.effect)
        df, p = larger.between.df_resid, larger.p_value(row.effect)
        assert (row.step, row.df, row.level) == (len(names(row.given)) + 1, 1, 0.05)
        assert [row.loglik_without, row.loglik_with] == close([smaller.loglik, larger.loglik], 1e-6)
        assert row.statistic == close(2 * (larger.loglik - smaller.loglik), abs=1e-4)
        assert [row.units, row.residual_df, row.p_value, 10**row.log10_p] == close([20, df, p, p])
        assert row.critical_drop == close(20 * np.log1p(stats.f.isf(0.05, 1, df) / df))


@pins("fits", "loglik parameters observations tolerance")
@pins("methods", "loglik")
@pins("full_model", "loglik parameters")
def test_likelihoods(result):
    for table, label in (("fits", "effects"), ("methods", "selected"), ("full_model", "effects")):
        for row in result.table(table).to_dict("records"):
            expected = model(*names(row[label]))
            assert row["loglik"] == pytest.approx(expected.loglik, abs=row.get("tolerance", 1e-4))
            assert row.get("parameters", expected.parameters) == expected.parameters
    assert set(result.fits["observations"]) == {80}


def check_estimates(rows, expected):
    fit, (intercepts, residual) = expected.between, expected.variances(reml=True)
    between = rows.loc[fit.params.index]
    assert between["value"].tolist() == close(fit.params)
    assert between["se"].tolist() == close(fit.bse)
    assert between["df"].tolist() == close([fit.df_resid] * len(between))
    assert between[["plain_low", "plain_high"]].to_numpy() == close(fit.conf_int(), abs=1e-3)
    assert between["plain_p_value"].tolist() == close(fit.pvalues, 0.01)
    se = np.sqrt(residual / (expected.n * TIMES @ TIMES))
    ends = stats.t.interval(0.95, expected.within_df, expected.slope, se)
    figures = rows.loc["t", ["value", "se", "df", "inflation", "plain_low", "plain_high"]].tolist()
    assert figures == close([expected.slope, se, expected.within_df, 1, *ends])
    components = rows["value"][["var((Intercept) | id)", "var(residual)"]].tolist()
    assert components == close([intercepts, residual])


@pins("estimates", "value se df inflation plain_low plain_high plain_p_value null")
def test_estimates_are_by_reml_with_t(result):
    table = result.table("estimates").set_index("name")
    for label, expected in (("base", model()), ("final", FINAL)):
        check_estimates(table[table["model"] == label], expected)
    assert set(table.query("kind == 'fixed'")["null"]) == {0}
    plain = table.query("interval == 'plain'")
    assert "arm[drug]" in plain.index
    for key in ("low", "high", "p_value"):
        assert plain[key].tolist() == plain[f"plain_{key}"].tolist()


@pins("estimates", "low high p_value median_unbiased adjusted_low adjusted_high adjusted_p_value")
def test_an_adjusted_interval_is_that_of_a_truncated_t():
    frame = study(60, seed=8)
    row = covstep.search(FORMULA, frame, ["b"], forced=["a", "arm"]).estimates.iloc[2]
    fit = Model(frame, ["a", "arm", "b"]).between
    assert 1e-3 < fit.pvalues["b"] < 0.03
    # It is selected if it lies this far from 0.
    edge = stats.t.ppf(0.975, fit.df_resid) * fit.bse["b"]

    def above(mean):
        estimate = stats.t(fit.df_resid, mean, fit.bse["b"])
        return estimate.sf(fit.params["b"]) / (estimate.cdf(-edge) + estimate.sf(edge))

    low, median, high = (
        optimize.brentq(lambda mean, q=q: above(mean) - q, -2, 2) for q in (0.025, 0.5, 0.975)
    )
    assert (row["name"], row["interval"]) == ("b", "adjusted")
    assert row["median_unbiased"] == close(median, abs=0.002)
    for prefix in ("", "adjusted_"):
        assert [row[f"{prefix}low"], row[f"{prefix}high"]] == close([low, high], abs=0.002)
        assert row[f"{prefix}p_value"] == close(fit.pvalues["b"] / 0.05, 0.03)


def expected_contrasts(expected):
    """By label: the value, and its plain interval."""
    fit, found = expected.between, {}
    figures = np.column_stack([fit.params, fit.conf_int()])
    for name, (value, *ends) in zip(fit.params.index[1:], figures[1:]):
        if name == "arm[drug]":
            found["arm[drug] against control"] = [value, *ends]
            continue
        middle = FRAME[name].median()
        for x in FRAME[name].quantile([0.05, 0.95], interpolation="lower"):
            moved = (x - middle) * np.array(ends)
            found[f"{name} = {x:.4g} against {middle:.4g}"] = [(x - middle) * value, *sorted(moved)]
    return pd.DataFrame(found, ["value", "low", "high"]).T


@pins("contrasts", "value low high plain_low plain_high df inflation")
@pins("contrasts", "median_unbiased adjusted_low adjusted_high")
def test_contrasts(result):
    rows, expected = result.table("contrasts").set_index("label"), expected_contrasts(FINAL)
    assert rows.index.tolist() == expected.index.tolist()
    assert rows[["value", "plain_low", "plain_high"]].to_numpy() == close(expected, abs=1e-3)
    assert rows[["df", "inflation"]].to_numpy() == close([[16, 1]] * 5)
    coefficients = result.estimates.set_index("effect")
    for row in rows.itertuples():
        own = coefficients.loc[row.effect]
        assert [row.low, row.high] == close(sorted(row.value / own["value"] * own[["low", "high"]]))
        assert row.interval == ("plain" if row.effect == "arm" else "adjusted")
        if row.interval == "adjusted":
            assert [row.adjusted_low, row.adjusted_high] == [row.low, row.high]
            assert row.median_unbiased == close(row.value / own["value"] * own["median_unbiased"])


@pins("full_estimates", "value se low high p_value selected_value df inflation")
@pins("full_contrasts", "value low high selected_value selected_low selected_high")
def test_the_full_model(result):
    whole, estimates = model(*CANDIDATES), result.table("full_estimates").set_index("name")
    plain = {key: f"plain_{key}" for key in ("low", "high", "p_value")}
    check_estimates(estimates.rename(columns=plain), whole)
    assert estimates["selected_value"][FINAL.between.params.index].tolist() == close(
        FINAL.between.params
    )
    rows = result.table("full_contrasts").set_index("label")
    assert rows[["value", "low", "high"]].to_numpy() == close(expected_contrasts(whole), abs=1e-3)
    chosen = result.table("contrasts").set_index("label")[["value", "low", "high"]]
    beside = rows.loc[chosen.index, ["selected_value", "selected_low", "selected_high"]]
    assert beside.to_numpy() == close(chosen)


@pytest.mark.parametrize(
    ("band", "verdict"),
    [((-9, 9), "not relevant"), ((-9, 1.2), "inconclusive"), ((-9, 0.001), "relevant")],
)
def test_a_verdict_rests_on_the_whole_interval(band, verdict):
    low, high = Model(FRAME, ["arm", "a", "b"]).between.conf_int().loc["arm[drug]"]
    assert 0.001 < low < 1.2 < high < 9
    for sign in (1, -1):
        shown = {"band": sorted(sign * np.array(band))}
        data = FRAME.assign(y=sign * FRAME["y"])
        found = covstep.search(FORMULA, data, ["a", "b"], forced="arm", report=shown)
        assert found.table("contrasts").set_index("effect")["verdict"]["arm"] == verdict


@pins("random_effects", "value")
@pins("estimates", "shrinkage")
@pins("residuals", "row observed population individual residual standardised")
def test_predictions(result):
    (intercepts, residual), marginal = FINAL.variances(reml=True), FINAL.marginal_residuals(FRAME)
    effects = marginal.mean(axis=1) * intercepts / (intercepts + residual / VISITS)
    assert result.random_effects["value"].tolist() == close(effects, abs=1e-3)
    shrinkage = 1 - effects.std(ddof=1) / np.sqrt(intercepts)
    assert result.estimates["shrinkage"].dropna().tolist() == close([shrinkage])
    left, y = (marginal - effects[:, None]).ravel(), FRAME["y"]
    expected = [FRAME.index + 2, y, y - marginal.ravel(), y - left, left, left / np.sqrt(residual)]
    columns = ["row", "observed", "population", "individual", "residual", "standardised"]
    assert close(expected, abs=1e-3) == result.residuals[columns].to_numpy().T
    base = model()
    intercepts, residual = base.variances(reml=True)
    effects = base.between.resid * intercepts / (intercepts + residual / VISITS)
    assert result.table("random_effects").query("model == 'base'")["value"].tolist() == close(
        effects
    )


def test_the_covariance_and_the_reports_own_figures(result):
    own = FINAL.between.cov_params()
    table = result.table("covariance").set_index("of estimate")
    assert table.loc[own.index, own.index].to_numpy() == close(own, abs=1e-6)
    text = " ".join(re.sub(r"<[^>]*>", " ", result.html()).split())
    sizes = np.linalg.eigvalsh(own / np.outer(FINAL.between.bse, FINAL.between.bse))
    assert f"The condition number is {sizes[-1] / sizes[0]:,.0f}." in text
    before, after = (one.variances(reml=True)[0] for one in (model(), FINAL))
    shown = re.search(
        r"var\(\(Intercept\) \| id\) (\S+) (\S+) (\S+) to (\S+) \d+% (\d+)%", text
    ).groups()
    ends = (
        result.table("stability_estimates")
        .set_index("name")
        .loc["var((Intercept) | id)"][["low", "high"]]
    )
    assert list(map(float, shown)) == close(
        [before, after, *ends, 100 * (1 - after / before)], 0.006
    )
    assert f"{FINAL.between.bse['a'] / FINAL.between.params['a']:.1%}" in text
    assert f"is {-2 * FINAL.loglik:.2f}, against {-2 * model().loglik:.2f}" in text


@pins("subjects", "value")
@pins("endpoints", "subjects observations")
@pins("covariates", "subjects mean sd median min max")
@pins("correlations", "r")
def test_the_data(result):
    assert result.table("endpoints")[["subjects", "observations"]].to_numpy().tolist() == [[20, 80]]
    assert result.table("subjects")["value"].dropna().tolist() == close(
        SUBJECTS[CANDIDATES].T.to_numpy().ravel()
    )
    table = result.table("covariates").set_index("covariate")
    expected = SUBJECTS[CANDIDATES].agg(["count", "mean", "std", "median", "min", "max"]).T
    assert table.loc[CANDIDATES, "subjects":"max"].to_numpy() == close(expected)
    assert table.loc["arm", "subjects"].tolist() == [10, 10]
    r = design(FRAME, ["arm", *CANDIDATES]).iloc[:, 1:].corr().to_numpy()[np.triu_indices(4, 1)]
    assert result.table("correlations")["r"].tolist() == close([*np.abs(r[:3]), *r[3:]])


def of_subjects(chosen):
    return FRAME.iloc[(np.sort(chosen)[:, None] * VISITS + np.arange(VISITS)).ravel()]


@pytest.fixture(scope="module")
def samples():
    draws = (np.random.default_rng([5, n]).choice(20, 20) for n in range(1, REPLICATES + 1))
    frames = list(map(of_subjects, draws))
    return frames, [forward(frame, CANDIDATES, ["arm"], 0.05)[-1][1:] for frame in frames]


@pins("stability_replicates", "replicate fits")
@pins("stability_effects", "count frequency low high")
@pins("stability_models", "count frequency")
@pins("stability_pairs", "both only_one neither correlation")
def test_how_often_each_effect_is_selected(result, samples):
    labels = [" + ".join(sorted(chosen)) for chosen in samples[1]]
    replicates = result.table("stability_replicates")
    assert replicates["selected"].tolist() == labels
    assert replicates["replicate"].tolist() == list(range(1, REPLICATES + 1))
    for count, chosen in zip(replicates["fits"], samples[1]):
        tested = {frozenset([*chosen[:k], x]) for k in range(len(chosen) + 1) for x in CANDIDATES}
        assert count == len(tested | {frozenset(), frozenset(SELECTED)})
    inside = pd.DataFrame({x: [x in chosen for chosen in samples[1]] for x in CANDIDATES})
    for row in result.table("stability_effects").to_dict("records"):
        count = int(inside[row["effect"]].sum())
        ends = stats.binomtest(count, REPLICATES).proportion_ci(method="wilson")
        figures = [row[key] for key in ("count", "frequency", "low", "high")]
        assert figures == close([count, count / REPLICATES, *ends])
    for row in result.table("stability_models").to_dict("records"):
        count = Counter(labels)[row["effects"]]
        assert (row["count"], row["frequency"]) == (count, count / REPLICATES)
    pairs = [(inside[x], inside[y]) for x, y in combinations(CANDIDATES, 2)]
    expected = [
        [(x & y).mean(), (x ^ y).mean(), (~x & ~y).mean(), x.corr(y)]
        for x, y in pairs
        if x.nunique() == y.nunique() == 2 and x.corr(y) <= -0.3
    ]
    assert expected
    assert result.table("stability_pairs").iloc[:, 2:].to_numpy() == close(expected)


@pins("stability_estimates", "replicates low median high")
def test_bootstrap_percentiles(result, samples):
    refits = [model(*SELECTED, frame=frame) for frame in samples[0]]
    values = {name: [one.between.params[name] for one in refits] for name in SELECTED}
    values["var(residual)"] = [one.variances(reml=False)[1] for one in refits]
    table = result.table("stability_estimates").set_index("name")
    for name, own in values.items():
        assert table.loc[name].tolist() == close(
            [REPLICATES, *np.percentile(own, [2.5, 50, 97.5])], 0.01
        )


@pins("validation", "size loglik drop se training_drop")
@pins("validation_folds", "fold seed")
@pins("validation_models", "fold loglik")
def test_cross_validation(result):
    held_out, trained, sizes = {}, Counter(), Counter()
    folds, by_fold = result.table("validation_folds"), result.table("validation_models")
    assert folds[["fold", "seed"]].to_numpy().tolist() == [[n, 2] for n in range(1, FOLDS + 1)]
    for fold, listed in zip(folds["fold"], folds["held_out"]):
        inside = np.array(listed.split(", "), dtype=int)
        training = of_subjects(np.setdiff1d(range(20), inside))
        path = forward(training, CANDIDATES, ["arm"], 1)
        chosen = forward(training, CANDIDATES, ["arm"], 0.05)[-1]
        for name, effects in {**dict(zip("0123", path)), "selected": chosen}.items():
            fit = Model(training, effects)
            held_out.setdefault(name, []).extend(each := fit.logliks(of_subjects(inside)))
            trained[name] += 2 * (fit.loglik - Model(training, ["arm"]).loglik) / (FOLDS - 1)
            sizes[name] += (len(effects) - 1) / FOLDS
            own = by_fold[(by_fold["fold"] == fold) & (by_fold["model"] == name)]
            assert own["loglik"].item() == close(each.sum())
    assert len(held_out["0"]) == 20
    for (name, each), row in zip(
        held_out.items(), result.table("validation").to_numpy(), strict=True
    ):
        drops = 2 * (np.array(each) - held_out["0"])
        expected = [sizes[name], sum(each), drops.sum(), 20 * stats.sem(drops), trained[name]]
        assert row[1:].tolist() == close(expected, abs=0.02)


@pins("subsets", "size loglik aic bic")
def test_best_subsets(tmp_path):
    for row in covstep.run(plan(tmp_path, method="best_subset")).subsets.to_dict("records"):
        best = max(
            (model(*own) for own in combinations(CANDIDATES, row["size"])), key=lambda m: m.loglik
        )
        charges = np.array([2, np.log(80)]) * best.parameters
        assert [row["loglik"], row["aic"], row["bic"]] == close(
            [best.loglik, *(charges - 2 * best.loglik)], 1e-6
        )


@pins("predictions", "statistic df")
@pins("comparisons", "predicted stage")
def test_the_shortcuts_predictions_hold_the_variances_ratio_still(tmp_path):
    found = covstep.run(plan(tmp_path, shortcut=True))
    for row in found.table("predictions").itertuples():
        smaller, larger = model(*names(row.given)), model(*names(row.given), row.effect)
        explained = 20 * (1 - larger.between.ssr / smaller.between.ssr)
        assert [row.statistic, row.df] == close([-80 * np.log1p(-explained / 80), 1], 0.005)
    assert (
        found.comparisons["predicted"].tolist() == found.table("predictions")["statistic"].tolist()
    )
    blocks = [{"effects": ["b"], "stage": 2}, "a"]
    staged = covstep.search(FORMULA, FRAME, blocks, method="forward").comparisons
    assert staged[["effect", "stage"]].to_numpy().tolist() == [["a", 1], ["b", 2]]


@pins("simulations", "replicate statistic")
@pins("comparisons", "replicates")
def test_simulated_drops_follow_the_exact_distribution():
    found = covstep.search(
        FORMULA, FRAME, ["b"], forced=["arm", "a"], test="simulated", method="forward"
    )
    table, (row,) = found.table("simulations"), found.comparisons.itertuples()
    assert table["replicate"].tolist() == list(range(row.replicates))
    f = 16 * np.expm1(table["statistic"] / 20)
    assert stats.kstest(f, stats.f(1, 16).cdf).pvalue > 0.01
    assert row.p_value == close(
        (1 + (table["statistic"] >= row.statistic).sum()) / (1 + len(table))
    )


def test_no_column_of_figures_is_left_out():
    """Only nlmixr2 has the last two, and its own tests hold them."""
    figures = {
        (table, column)
        for table, schema in schemas().items()
        for column, kind in schema.items()
        if kind not in ("str", "bool") and column not in PINNED.get(table, ())
    }
    assert figures == {("predictions", "error"), ("residuals", "time")}


def test_a_covariate_that_changes_has_its_subjects_medians_and_its_whole_range():
    data = FRAME.assign(z=FRAME["b"] + np.sin(np.arange(80)))
    row, medians = (
        covstep.search(FORMULA, data, "z").table("covariates").iloc[0],
        data.groupby("id")["z"].median(),
    )
    expected = [medians.mean(), medians.std(), medians.median(), data["z"].min(), data["z"].max()]
    assert row["mean":"max"].tolist() == close(expected)


def test_a_logit_is_shown_as_a_share_with_the_delta_methods_error():
    row = {
        "value": np.log(3),
        "se": 0.2,
        "low": 0,
        "high": np.log(9),
        "scale": "logit",
        "kind": "fixed",
    }
    found = in_natural_units(row, None)
    figures = [found[key] for key in ("value", "low", "high", "relative_error")]
    assert figures == close([0.75, 0.5, 0.9, 0.2 * 0.75 * 0.25 / 0.75])


def test_the_methods_paragraph_and_the_diagnostics_have_the_right_figures(result):
    drops = [20 * np.log1p(stats.f.isf(0.05, 1, df) / df) for df in (17, 15)]
    assert f"The critical drop was {drops[0]:.2f} to {drops[1]:.2f}." in result.html()
    assert "The residual df were 15 to 17." in result.html()
    data = FRAME.assign(c=FRAME["c"] + FRAME["a"])
    (found,) = (
        d
        for d in covstep.search(FORMULA, data, "b", forced=["a", "c"], enter=1e-9).diagnostics
        if d.kind == "collinearity"
    )
    assert f"a {1 / (1 - data['a'].corr(data['c']) ** 2):.3g}" in found.message


def test_variances_and_a_correlation_of_random_slopes():
    data = FRAME.assign(y=FRAME["y"] + (FRAME["a"] / 2 + FRAME["b"]) * FRAME["t"])
    z, y = np.column_stack([np.ones(VISITS), TIMES]), data["y"].to_numpy().reshape(-1, VISITS)
    lines = y @ np.linalg.pinv(z).T
    residual = ((y - lines @ z.T) ** 2).sum() / 40
    omega = np.cov(lines.T) - residual * np.linalg.inv(z.T @ z)
    found = covstep.search("y ~ t + (t | id)", data, "arm", enter=1e-9).variance_components["value"]
    assert found.tolist() == close(
        [*omega.diagonal(), omega[0, 1] / np.sqrt(omega.diagonal().prod()), residual]
    )
