import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import multivariate_normal, norm, t

import covstep
from support import likelihoods, overlap, overlap_plan, write_plan

FORMULA = "y ~ t + (1 | id)"


def study(seed, sizes, subjects=400, visits=3):
    rng, ids = np.random.default_rng(seed), np.arange(subjects).repeat(visits)
    x = rng.normal(size=(subjects, len(sizes)))
    y = (x @ sizes + rng.normal(size=subjects))[ids] + rng.normal(size=len(ids))
    frame = pd.DataFrame(x[ids], columns=list("abcdefgh"[: len(sizes)]))
    return frame.assign(id=ids, t=np.tile(range(visits), subjects), y=y)


def marginal():
    frame = study(3, [0.0])
    return frame.assign(
        y=frame["y"] + (0.17 - np.polyfit(frame["a"], frame["y"], 1)[0]) * frame["a"]
    )


def plan(folder, frame, candidates, formula=FORMULA, **tables):
    model = {"backend": "mixedlm", "formula": formula}
    return write_plan(folder, frame, model=model, candidates=[{"effects": candidates}], **tables)


@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ({"method": "stepwise"}, 0.05),
        ({"method": "forward"}, 0.05),
        ({"shortcut": True}, 0.05),
        ({"screen": 0.02}, 0.02),
        ({"method": "backward"}, 0.05),
        ({"method": "scm", "stay": 0.02}, 0.02),
        ({"method": "best_subset", "criterion": "aic"}, 2 * norm.sf(2**0.5)),
    ],
)
def test_a_lone_effects_p_is_its_plain_p_given_that_it_passed(settings, level):
    estimates = covstep.search(FORMULA, marginal(), ["a"], **settings).estimates
    row = estimates.set_index("name").loc["a"]
    assert 1e-4 < row["plain_p_value"] < level
    assert row["p_value"] == pytest.approx(row["plain_p_value"] / level, rel=0.03)
    assert row["interval"] == "adjusted"


def test_a_strong_effect_keeps_its_interval_and_forced_ones_are_plain():
    result = covstep.search(FORMULA, study(1, [1.0, 0.5, 0]), ["a", "c"], forced=["b"])
    rows = result.estimates.set_index("name")
    assert rows["interval"][["a", "b", "t"]].tolist() == ["adjusted", "plain", "plain"]
    assert rows["low"]["a"] == pytest.approx(rows["value"]["a"] - 1.96 * rows["se"]["a"], abs=0.003)
    assert rows["high"]["b"] == pytest.approx(
        rows["value"]["b"] + t.ppf(0.975, 397) * rows["se"]["b"]
    )


def test_rejected_candidates_cost_a_selected_effect_degrees_of_freedom():
    result = covstep.search(FORMULA, study(3, [2.0] + [0.0] * 7, subjects=60), list("abcdefgh"))
    assert result.selected == ["a"]
    row = result.estimates.set_index("name").loc["a"]
    margin = t.ppf(0.975, 58 / (1 + 7 * 0.229)) * row["se"]
    assert row["high"] - row["value"] == pytest.approx(margin, rel=1e-3)


def test_the_set_that_is_conditioned_on_is_where_real_searches_agree():
    frame = study(11, [0.25, 0.1, 0], subjects=150)
    frame["b"] = 0.8 * frame["a"] + 0.6 * frame["b"]
    result = covstep.search(FORMULA, frame, list("abc"))
    (name,) = result.selected
    row, shifts = result.estimates.set_index("name").loc[name], np.arange(-9, 6, 0.1) + 0.05
    moved = (frame.assign(y=frame["y"] + s * row["se"] * frame[name]) for s in shifts)
    same = np.array([name in covstep.search(FORMULA, f, list("abc")).selected for f in moved])
    for end, share in zip(row[["low", "median_unbiased", "high"]], (0.975, 0.5, 0.025)):
        density = norm.pdf(shifts, (end - row["value"]) / row["se"]) * same
        assert density[shifts < 0].sum() / density.sum() == pytest.approx(share, abs=0.012)


def test_a_contrast_is_its_coefficient_scaled():
    result = covstep.search(FORMULA, marginal(), ["a"])
    own = result.estimates.set_index("name").loc["a"]
    for row in result.table("contrasts").to_dict("records"):
        ends = sorted(row["value"] / own["value"] * own[["low", "high"]])
        assert [row["low"], row["high"]] == pytest.approx(ends, rel=1e-4)


def test_a_contrast_far_out_allows_for_the_selection_of_the_square():
    frame = study(3, [1.0])
    square = frame["a"] ** 2
    known = np.linalg.lstsq(np.column_stack([frame["a"] ** 0, frame["a"], square]), frame["y"])[0]
    frame["y"] += (0.1 - known[2]) * square
    settings = {"values": {"a": [60]}}
    result = covstep.search(FORMULA, frame, ["a", "I(a^2)"], report=settings)
    own = result.estimates.set_index("name").loc["I(a^2)"]
    (row,) = result.table("contrasts").to_dict("records")
    # So far out, the square is nearly all of the contrast's error.
    expected = (own["low"] - own["value"]) / (own["plain_low"] - own["value"])
    assert expected > 1.3
    found = (row["low"] - row["value"]) / (row["plain_low"] - row["value"])
    assert found == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("forced", [[], ["a"]])
def test_an_interaction_that_barely_passed_leaves_a_strong_effects_contrasts_alone(forced):
    frame = study(4, [1.0, 0.5]).eval("b = b + 3")
    design = frame[["a", "b"]].assign(one=1, both=frame["a"] * frame["b"])
    frame["y"] += (0.15 - np.linalg.lstsq(design, frame["y"])[0][-1]) * design["both"]
    settings = {"candidates": ["a", "b", "a:b"], "forced": forced, "report": {"values": {"b": [3]}}}
    level = (
        1.01
        * covstep.search(FORMULA, frame, **settings).estimates["plain_p_value"].dropna().iloc[-1]
    )
    result = covstep.search(FORMULA, frame, enter=level, stay=level, **settings)
    assert "a:b" in result.selected
    rows = result.table("contrasts")
    own = rows[rows["label"].str.startswith("a = ")]
    assert len(own) == 4
    plain = own[["plain_low", "plain_high"]].to_numpy()
    assert own[["low", "high"]].to_numpy() == pytest.approx(plain, abs=0.005)
    row = result.estimates.set_index("name").loc["a:b"]
    assert row["low"] < 0 < row["median_unbiased"] < 0.6 * row["value"] < row["value"] < row["high"]


def test_plain_intervals_come_first_when_the_plan_asks_and_both_are_kept(tmp_path):
    band = {"band": [-0.05, 0.05]}
    usual = covstep.search(FORMULA, marginal(), ["a"], report=band)
    covstep.search(FORMULA, marginal(), ["a"], report=band | {"intervals": "plain"}, out=tmp_path)
    plain = covstep.load(tmp_path)
    for name in ("estimates", "contrasts"):
        rows, others = plain.table(name), usual.table(name)
        assert set(rows["interval"]) <= {"plain", ""}
        np.testing.assert_array_equal(rows[["low", "high"]], rows[["plain_low", "plain_high"]])
        both = list(rows.filter(regex="^(plain|adjusted|median)_"))
        pd.testing.assert_frame_equal(rows[both], others[both])
    assert set(usual.table("contrasts")["verdict"]) == {"inconclusive"}
    assert set(plain.table("contrasts")["verdict"]) == {"relevant"}
    row = usual.estimates.set_index("name").loc["a"]
    adjusted, unadjusted = (
        f"{row[f'{k}low']:.3g} to {row[f'{k}high']:.3g}" for k in ("", "plain_")
    )
    for result, order in ((usual, [adjusted, unadjusted]), (plain, [unadjusted, adjusted])):
        html = result.html()
        assert sorted(order, key=html.index) == order
        assert f">{row['median_unbiased']:.4g}<" in html
        assert ("Plain 95% intervals come first" in html) == (result is plain)
    drawn = {x for line in plain.figures()["forest"].axes[0].lines for x in line.get_xdata()}
    assert set(plain.table("contrasts")[["adjusted_low", "plain_low"]].to_numpy().flat) <= drawn


def test_recorded_likelihoods_have_no_intervals_to_put_first():
    table = likelihoods({"": (0.0, 1), "a": (9.0, 2)})
    with pytest.raises(covstep.InputError, match="needs estimates"):
        covstep.search(table, candidates=["a"], report={"intervals": "plain"})


def test_a_long_search_is_adjusted_too():
    frame = study(2, [0.5, 0.3], subjects=100)
    noise = np.random.default_rng(0).normal(size=(len(frame), 110))
    frame = frame.join(pd.DataFrame(noise).add_prefix("x"))
    result = covstep.search(FORMULA, frame, [name for name in frame if name[0] in "abx"])
    assert len(result.fits) > 600
    assert set(result.estimates.query("effect != ''")["interval"]) == {"adjusted"}


def test_the_full_model_is_the_balanced_designs_least_squares(tmp_path):
    frame = study(1, [1.0, 0.0, 0.1, 0.0])
    path = plan(
        tmp_path,
        frame,
        list("abcd"),
        search={"exclusive": [["b", "d"]]},
        report={"band": [-0.4, 0.4]},
    )
    result = covstep.full(path, tmp_path / "out")
    design = frame[list("tabc")].assign(one=1)
    expected = np.linalg.lstsq(design, frame["y"])[0][:4]
    values = result.table("full_estimates").set_index("name")["value"]
    assert values[list("tabc")].tolist() == pytest.approx(expected, abs=1e-6)
    assert result.table("full_model")["left_out"][0] == "d"
    verdicts = result.table("full_contrasts").groupby("effect")["verdict"].first()
    assert (verdicts["a"], verdicts["b"]) == ("relevant", "not relevant")
    assert "The full model" in (tmp_path / "out/report.html").read_text()


def test_a_full_model_that_cannot_be_estimated_names_its_causes(tmp_path):
    frame = study(1, [1.0, 0, 0], subjects=50).eval("d = a - 2 * c")
    with pytest.raises(covstep.InputError, match="cannot tell a, c, d apart"):
        covstep.full(plan(tmp_path, frame, list("abcd")))
    with pytest.raises(covstep.SearchError, match=r"these fail: e \(it leaves no residual df"):
        covstep.full(plan(tmp_path, study(1, [0.0] * 5, subjects=6), list("abcde")))


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")
def test_held_out_likelihoods_use_nothing_of_the_held_out_subjects(tmp_path):
    frame = study(5, [1.0], subjects=30, visits=4).assign(occ=lambda f: f["t"] // 2)
    frame["y"] += np.random.default_rng(0).normal(size=60).repeat(2)
    frame.loc[frame["id"] % 4 == 0, "a"] = np.nan
    formula, term = "y ~ t + (1 | id/occ)", "pmax(a, mean(a))"
    path = plan(tmp_path, frame, [term], formula, data={"missing": "impute"})
    result = covstep.validate(path, folds=3)
    inside = (
        frame["id"].astype(str).isin(result.table("validation_folds")["held_out"][0].split(", "))
    )
    frame["a"] = frame["a"].fillna(frame["a"][~inside].median())
    frame["x"] = np.maximum(frame["a"], frame["a"][~inside].mean())
    model = smf.mixedlm(
        "y ~ t + x", frame[~inside], groups="id", re_formula="1", vc_formula={"occ": "0 + C(occ)"}
    )
    fit = model.fit(reml=False, method="powell", ftol=1e-12)
    v = (
        fit.cov_re.iloc[0, 0]
        + fit.vcomp[0] * np.kron(np.eye(2), np.ones((2, 2)))
        + fit.scale * np.eye(4)
    )
    rest = frame["y"][inside] - fit.predict(frame[inside])
    expected = multivariate_normal(cov=v).logpdf(rest.to_numpy().reshape(-1, 4)).sum()
    found = result.table("validation_models").query("fold == 1 and model == '1'")["loglik"]
    assert found.item() == pytest.approx(expected, abs=2e-3)


def test_validation_shows_overfitting_and_shares_its_folder(tmp_path):
    path = plan(tmp_path, study(1, [1.0] + [0.0] * 7, subjects=40), list("abcdefgh"))
    first = covstep.validate(path, tmp_path / "out", seed=2)
    table = first.table("validation").set_index("model")
    assert table["drop"]["size 4"] < table["drop"]["size 1"] > table["se"]["size 1"]
    assert table["training_drop"]["size 4"] > table["training_drop"]["size 1"]
    later = covstep.run(path, tmp_path / "out")
    pd.testing.assert_frame_equal(later.table("validation"), first.table("validation"))
    assert "Does it predict other subjects?" in later.html()


def test_more_folds_than_subjects_are_refused(tmp_path):
    with pytest.raises(covstep.InputError, match="too few for 9999 folds"):
        covstep.validate(overlap_plan(tmp_path, overlap()), folds=9999)


def test_validation_under_a_criterion_goes_past_the_selected_size(tmp_path):
    path = plan(
        tmp_path, study(1, [1.0, 0, 0, 0], subjects=40), list("abcd"), search={"criterion": "bic"}
    )
    assert covstep.validate(path).table("validation")["size"].tolist()[:5] == [0, 1, 2, 3, 4]
