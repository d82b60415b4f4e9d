"""Each notation and hard case, against a dense likelihood, least squares or statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import covstep
from covstep import InputError
from covstep.results.search_result import LEADING
from lmm_support import dense_loglik, fit, simulate
from support import EXAMPLES, overlap

SLOPES = "y ~ t + (t | id)"
pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")


def values(result, column="value"):
    return result.estimates.set_index("name")[column]


def is_flagged(result):
    return any("singular" in diagnostic.message for diagnostic in result.diagnostics)


def test_the_pbc_search_matches_lme4():
    result = covstep.run(EXAMPLES / "pbc/search.toml")
    path = "+ast +edema +spiders +alk_phos +ascites +protime +stage +hepato +years:stage +albumin"
    assert (result.path, result.records) == (path.split(), 1863)
    assert [result.base_loglik, result.loglik] == pytest.approx([-1403.9365, -1265.8928], abs=1e-3)


@pytest.mark.parametrize(
    ("random", "blocks", "variances"),
    [
        ("(1 | id)", {"id": ["one"]}, 1),
        ("(t | id)", {"id": ["one t"]}, 3),
        ("(0 + t | id)", {"id": ["t"]}, 1),
        ("(t || id)", {"id": ["one", "t"]}, 2),
        ("(1 | site/inner)", {"site": ["one"], "id": ["one"]}, 2),
        ("(1 | id) + (1 | rater)", {"id": ["one"], "rater": ["one"]}, 2),
        ("(t | id) + (z | rater)", {"id": ["one t"], "rater": ["one z"]}, 6),
    ],
)
def test_random_effects_in_lme4s_notation(random, blocks, variances):
    data = simulate(subjects=24, visits=4).assign(one=1.0, inner=lambda d: d["id"] // 8)
    data["y"] += np.sin(data["site"]) * 2 + np.cos(data["rater"]) * data["z"]
    result = fit(f"y ~ t + {random}", data, "x")
    parts = [(data[g], [data[n] for n in z.split()]) for g, zs in blocks.items() for z in zs]
    expected = dense_loglik(data["y"], [data["t"], data["x"]], parts)
    assert result.loglik == pytest.approx(expected, abs=1e-4)
    assert result.fits["parameters"][0] == 3 + variances


def test_a_reml_result_from_statsmodels_is_searched_by_ml_and_reported_by_reml():
    data = simulate(subjects=25)
    given = smf.mixedlm("y ~ t", data, groups="id", re_formula="~t").fit()
    result = covstep.search(given, candidates=["x"])
    peer = smf.mixedlm("y ~ t + x", data, groups="id", re_formula="~t").fit(reml=False)
    loglik, peer = peer.llf, peer.model.fit(reml=True)
    assert "REML" in result.notes[0]
    assert (result.selected, result.formula) == (["x"], "y ~ t + x + (1 + t | id)")
    assert result.loglik == pytest.approx(loglik, abs=1e-4)
    assert list(values(result)[:3]) == pytest.approx(list(peer.fe_params), abs=1e-3)
    components = result.variance_components.query("kind != 'correlation'")["value"]
    assert list(components) == pytest.approx([*np.diag(peer.cov_re), peer.scale], rel=0.01)
    slopes = result.random_effects.query("term == 't'")["value"]
    assert list(slopes) == pytest.approx([b["t"] for b in peer.random_effects.values()], abs=0.01)
    assert list(result.residuals["residual"]) == pytest.approx(list(peer.resid), abs=0.01)


def test_a_statsmodels_model_with_a_variance_component():
    data = simulate(subjects=24, visits=3)
    options = {"groups": "site", "re_formula": "1", "vc_formula": {"id": "0 + C(id)"}}
    result = covstep.search(smf.mixedlm("y ~ t", data, **options), candidates=["x"])
    nested = covstep.search("y ~ t + (1 | site/id)", data, ["x"])
    assert result.loglik == pytest.approx(nested.loglik, abs=1e-6)


def test_transforms_factors_interactions_and_splines_are_whole_effects():
    data = simulate(subjects=20, visits=4).rename(columns={"x": "taille (é)"})
    terms = {"log(z)": 1, "arm": 2, "t:arm": 2, "taille (é)": 1, "poly(rater, 2)": 2}
    result = fit("y ~ t + (1 | id)", data, *terms)
    arms = [data["arm"] == level for level in "bc"]
    x = [data["t"], np.log(data["z"]), *arms, *(a * data["t"] for a in arms), data["taille (é)"]]
    x += [data["rater"], data["rater"] ** 2]
    expected = dense_loglik(data["y"], x, [(data["id"], [np.ones(len(data))])])
    assert result.loglik == pytest.approx(expected, abs=1e-4)
    assert {effect.name: effect.df for effect in result.effects} == terms
    splines = covstep.search(SLOPES, data, ["bs(z, df=5)", "ns(z, 3)", "I(z^2)", "factor(site)"])
    assert splines.comparisons["df"].tolist()[:4] == [5, 3, 1, 7]
    assert fit(result.formula, data, "site").base_loglik == pytest.approx(result.loglik)


def test_a_fixed_coefficient_is_an_offset():
    data = simulate()
    fixed = covstep.search(SLOPES, data, [{"effects": ["x"], "forced": True, "fixed": 0.8}, "z"])
    moved = covstep.search(SLOPES, data.assign(y=data["y"] - 0.8 * data["x"]), ["z"])
    pd.testing.assert_series_equal(fixed.fits["loglik"], moved.fits["loglik"])
    assert fixed.fits["parameters"][0] == 6


def test_a_variance_at_zero_gives_least_squares_and_is_flagged_but_usable():
    data = simulate(sds=(0, 0))
    data["y"] += data["x"] - data.groupby("id")["y"].transform("mean") * 0.9
    result, peer = fit("y ~ t + (1 | id)", data, "x"), smf.ols("y ~ t + x", data).fit()
    assert (result.complete, is_flagged(result)) == (True, True)
    assert result.loglik == pytest.approx(peer.llf, abs=1e-8)
    assert list(values(result)[:4]) == pytest.approx([*peer.params, 0], abs=1e-8)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_correlation_at_one(sign):
    data = simulate(subjects=20, visits=4, sds=(0, 0))
    noise = smf.ols("y ~ C(id) * t", data).fit().resid
    data["y"] = noise + data["x"] + np.sin(data["id"]) * (2 + sign * data["t"])
    result = fit(SLOPES, data, "x")
    expected = dense_loglik(data["y"], [data["t"], data["x"]], [(data["id"], [data.t**0, data.t])])
    assert result.loglik == pytest.approx(expected, abs=1e-4)
    assert values(result)["cor((Intercept), t | id)"] == pytest.approx(sign)
    assert is_flagged(result)


def test_a_child_leaves_the_boundary_that_its_parent_is_on():
    data = simulate(subjects=32, visits=3, sds=(0.8, 0))
    # z is large within subjects and has no mean in any, which hides the variance between them.
    data["z"] -= data.groupby("id")["z"].transform("mean")
    data["y"] += 12 * data["z"] - data["x"]
    result = covstep.search("y ~ t + (1 | id)", data, ["z"])
    assert ["singular" in flags for flags in result.fits["flags"]] == [True, False]
    expected = dense_loglik(data["y"], [data["t"], data["z"]], [(data["id"], [data.t**0])])
    assert result.loglik == pytest.approx(expected, abs=1e-4)


def test_aliased_columns_and_empty_cells_count_by_rank():
    data = simulate().assign(twice=lambda d: 2 * d["x"] + 1, sex=lambda d: d["id"] % 2)
    data.loc[data["arm"] == "c", "sex"] = 0
    names = ["x", "twice", "arm", "sex", "arm:sex"]
    result = covstep.search(SLOPES, data, names, method="backward", categorical=["sex"])
    first = result.comparisons.query("step == 1").set_index("effect")
    assert first["df"].to_dict() == {"x": 0, "twice": 0, "arm:sex": 1}
    assert (result.path[0], result.complete) == ("-twice", True)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e9, 0), (1, 1e9)])
def test_the_scale_and_offset_of_covariates_change_nothing(scale, offset):
    data = simulate()
    data[["x", "t"]] = (data[["x", "t"]] * 1024).round() / 1024
    moved = data.assign(x=data["x"] * scale + offset, t=data["t"] * scale + offset)
    plain, odd = (covstep.search(SLOPES, d, ["x", "z", "arm", "t:arm"]) for d in (data, moved))
    assert list(odd.fits["loglik"]) == pytest.approx(list(plain.fits["loglik"]), abs=1e-5)
    assert values(odd, "se")["x"] * scale == pytest.approx(values(plain, "se")["x"], rel=1e-3)


def test_groups_of_one_record():
    data = simulate(subjects=30, visits=4).query("id < 12 or t < 1")
    expected = dense_loglik(data["y"], [data["t"], data["x"]], [(data["id"], [data.t**0, data.t])])
    assert fit(SLOPES, data, "x").loglik == pytest.approx(expected, abs=1e-4)


def test_a_transform_that_is_undefined_names_the_rows_whatever_missing_says():
    data = simulate()
    data.loc[[4, 9], "z"] = [0, -1]
    with pytest.raises(InputError, match=r"log\(z\) is NaN or infinite in rows 5, 10"):
        covstep.search(SLOPES, data, ["log(z)"], missing="drop")


def test_a_perfect_fit_is_undecided():
    result = covstep.search(SLOPES, simulate().assign(leak=lambda d: d["y"] / 3), ["leak"])
    assert (result.selected, result.complete) == ([], False)
    assert "perfectly" in result.comparisons["reason"][0]


def sparse(seed):
    """Eight subjects, of whom three came twice. No covariate has an effect."""
    rng, ids = np.random.default_rng(seed), np.array([*range(8), 0, 1, 2])
    t, x, z, noise = rng.normal(size=(4, len(ids)))
    y = 3 * rng.normal(size=8)[ids] + noise
    return pd.DataFrame({"id": ids, "t": t, "x": x, "z": z, "y": y})


@pytest.mark.parametrize("seed", range(8))
def test_a_likelihood_that_rises_without_limit_lends_a_null_effect_no_huge_drop(seed):
    """t, one more coefficient and the correlation can fit all three differences, whatever y is."""
    result = covstep.search(SLOPES, sparse(seed), ["x", "z"], test="chisq")
    assert not (result.comparisons["p_value"] < 1e-3).any()
    assert result.comparisons["reason"].str.contains("has no maximum").any()
    assert not result.complete


@pytest.mark.parametrize(
    ("formula", "rows"), [("y ~ t + (1 | id)", 9), ("y ~ x + t + (t | id)", 11)]
)
def test_a_base_model_without_a_maximum_is_refused_with_the_cause(formula, rows):
    with pytest.raises(covstep.SearchError, match=r"no maximum.*random effects, simplify"):
        covstep.search(formula, sparse(0).iloc[:rows], ["z"])


def test_a_tiny_residual_variance_with_df_of_its_own_is_a_maximum():
    ids, noise = np.repeat(np.arange(3), 2), np.array([1, -1, 2, -2, 3, -3]) * 1e-5
    data = pd.DataFrame({"id": ids, "y": ids**2 + noise, "x": [0, 0, 1, 1, 0, 0]})
    result = covstep.search("y ~ 1 + (1 | id)", data, ["x"])
    assert values(result)["var(residual)"] == pytest.approx((noise**2).sum() / 3, rel=1e-3)


def test_designs_past_a_limit_are_refused_with_it():
    rows = np.arange(7000)
    data = pd.DataFrame({"y": np.sin(rows), "x": rows, "a": rows // 2, "b": rows % 3100})
    with pytest.raises(InputError, match="3,100 random effects; the limit is 3,000"):
        covstep.search("y ~ (1 | a) + (1 | b)", data, ["x"])
    with pytest.raises(InputError, match="the limit is 2,000"):
        covstep.search("y ~ (1 | a)", data, [f"I(x + {n})" for n in range(2001)])


def test_a_statsmodels_fit_that_dropped_rows_is_searched_on_the_rest():
    data = simulate(subjects=20)
    data.loc[[3, 7], "y"] = None
    given = smf.mixedlm("y ~ t", data, groups="id", missing="drop")
    expected = covstep.search("y ~ t + (1 | id)", data.dropna(), ["x"])
    assert covstep.search(given, data, ["x"]).loglik == pytest.approx(expected.loglik)
    with pytest.raises(InputError, match=r'missing="drop".*data='):
        covstep.search(given, candidates=["x"])


def test_a_statsmodels_formula_that_r_would_read_otherwise_is_refused():
    given = smf.mixedlm("y ~ I((x > 0) + (z > 2))", simulate(subjects=20), groups="id")
    with pytest.raises(InputError, match="statsmodels ran the formula as Python"):
        covstep.search(given, candidates=["t"])


@pytest.mark.parametrize(
    ("random", "tangled"),
    [
        ("(1 | id) + (1 | twin)", "id, twin"),
        ("(arm | id)", "id"),
        ("(0 + factor(visit) | id)", "the residual, id"),
        ("(t | id) + (1 | site)", None),
    ],
)
def test_variances_that_the_design_cannot_separate_are_diagnosed(random, tangled):
    data = simulate(visits=3).assign(twin=lambda d: 100 - d["id"], visit=lambda d: d.index % 3)
    result = covstep.search(f"y ~ t + {random}", data, ["x"])
    found = [d.message for d in result.diagnostics if "cannot separate" in d.message]
    assert [f"variances of {tangled}:" in text for text in found] == [True] * bool(tangled)


@pytest.mark.parametrize("values", [[0, 1], [False, True], ["no", "yes"]])
def test_a_yes_no_outcome_needs_a_family(values):
    frame = overlap().assign(
        well=lambda d: np.array(values)[1 * (d["response"] > d["response"].mean())]
    )
    with pytest.raises(covstep.InputError, match=r"well is a yes/no outcome.*family"):
        covstep.search("well ~ week + (1 | subject)", frame, ["age"])
    if values[0] != "no":
        meant = covstep.search("well ~ week + (1 | subject)", frame, ["age"], family="gaussian")
        assert meant.backend == "mixedlm"


def test_skewed_counts_are_named_at_the_top():
    frame = overlap().assign(n=lambda d: np.random.default_rng(0).negative_binomial(1, 0.2, len(d)))
    result = covstep.search("n ~ week + (1 | subject)", frame, ["age"])
    assert "skewed counts" in next(d for d in result.diagnostics if d.kind in LEADING).message
