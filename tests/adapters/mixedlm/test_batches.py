"""Models that are fitted together, against the same models alone and against dense algebra."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import covstep
from covstep.adapter import Request
from covstep.plan import Plan
from covstep.running.preparing import prepare_search
from covstep_mixedlm.fitter import MixedFitter
from lmm_support import MlEstimates, dense_loglik, simulate

NOISE = [f"n{k}" for k in range(24)]


def study(subjects, visits=4):
    data = simulate(1, subjects, visits)
    rng = np.random.default_rng(2)
    data["rater"] = rng.integers(0, max(subjects // 3, 5), len(data))
    data["y"] += np.sin(data["rater"]) + np.cos(data["site"])
    noise = rng.normal(size=(len(data), len(NOISE)))
    noise[:, ::2] = noise[data["id"], ::2]
    return data.join(pd.DataFrame(noise, columns=NOISE)).assign(twice=2 * data["x"])


@contextmanager
def fitter(random, data, names):
    model = {"backend": "mixedlm", "formula": f"y ~ t + {random}"}
    plan = Plan.parse({"model": model, "candidates": [{"effects": names}]}, "")
    with prepare_search(plan, Path(), data) as found:
        yield MixedFitter(found.problem.spec)


@pytest.mark.parametrize(
    ("random", "subjects"),
    [
        ("(1 | id)", 12),
        ("(1 | id)", 60),
        ("(t | id)", 12),
        ("(t | id)", 400),
        ("(t + z || id)", 40),
        ("(t | id) + (1 | site)", 24),
        ("(1 | id) + (z | rater)", 300),
    ],
)
def test_a_fit_is_the_same_to_the_last_bit_in_any_company(random, subjects):
    inside, outside = ("x", "arm", *NOISE[: min(subjects // 12, 18)]), ["z", "twice", *NOISE[-3:]]
    with fitter(random, study(subjects), [*inside, *outside]) as opened:
        (parent,) = opened.fit([Request(inside)])
        parent = type(parent)(**vars(parent) | {"model": frozenset(inside)})
        requests = [Request((*inside, name), parent) for name in outside]
        requests += [Request(tuple(n for n in inside if n != gone), parent) for gone in inside[:3]]
        together = list(opened.fit(requests))
        assert [fit.fault for fit in together] == [""] * len(requests)
        assert together == [next(opened.fit([request])) for request in requests]
        assert together[::-2] == list(opened.fit(requests[::-2]))


def test_every_model_of_a_step_has_the_dense_likelihood_and_estimates():
    data = study(32, visits=3)
    result = covstep.search("y ~ t + (1 | id)", data, ["x", "arm", "z"], enter=1, stay=1)
    columns = {"x": [data["x"]], "z": [data["z"]], "arm": [data["arm"] == a for a in "bc"]}
    for effects, loglik in result.fits[["effects", "loglik"]].to_numpy():
        x = [data["t"], *(c for name in effects.split(" + ") if name for c in columns[name])]
        assert loglik == pytest.approx(
            dense_loglik(data["y"], x, [(data["id"], [data.t**0])]), abs=1e-5
        )


def satterthwaite(data, x, groups, variances):
    """The last column's df, from V written out. By ML's information, and by REML's."""
    parts = [np.equal.outer(*[data[g].to_numpy()] * 2) * 1.0 for g in groups] + [np.eye(len(x))]
    inverse = np.linalg.inv(sum(size * part for size, part in zip(variances, parts)))
    covariance = np.linalg.inv(x.T @ inverse @ x)
    weights = (inverse @ x @ covariance)[:, -1]
    slopes = np.array([weights @ part @ weights for part in parts])
    for p in (inverse, inverse - inverse @ x @ covariance @ x.T @ inverse):
        turned = [p @ part for part in parts]
        twice = np.array([[np.sum(a * b.T) for a in turned] for b in turned])
        yield covariance[-1, -1] ** 2 / (slopes @ np.linalg.solve(twice, slopes))


@pytest.mark.parametrize(
    ("groups", "subjects", "error"),
    [
        (["id"], 40, 1e-3),
        (["id"], 420, 0.02),
        (["id", "site"], 40, 1e-3),
        (["id", "rater"], 240, 0.02),
    ],
)
def test_units_and_df_are_satterthwaites(groups, subjects, error):
    data = study(subjects, 3).sample(frac=0.8, random_state=0)
    data["w"] = data["n0"] + 0.4 * data["n1"]
    names, random = ["x", *NOISE[2 : subjects // 18], "w"], " + ".join(f"(1 | {g})" for g in groups)
    seen = MlEstimates()
    rules = {"method": "forward", "start": names[:-1], "enter": 1}
    result = covstep.search(f"y ~ t + {random}", data, names, **rules, observers=[seen])
    sizes = seen[" + ".join(names)]
    variances = [*(sizes[f"var((Intercept) | {g})"] for g in groups), sizes["var(residual)"]]
    x = np.column_stack([data.t**0, data[["t", *names]]])
    found = result.comparisons[["units", "residual_df"]].iloc[0].tolist()
    assert found == pytest.approx(list(satterthwaite(data, x, groups, variances)), rel=error)


def test_a_crossed_variance_at_zero_leaves_the_other_factors_fit():
    data = study(90).assign(rater=lambda d: d.index % 4 + 4 * (d["id"] % 10))
    data["y"] -= data.groupby("rater")["y"].transform("mean")
    crossed, alone = (
        covstep.search(f"y ~ (1 | id){more}", data, ["n1"]) for more in (" + (1 | rater)", "")
    )
    assert list(crossed.fits["loglik"]) == pytest.approx(list(alone.fits["loglik"]), abs=1e-5)
    assert "by rater is singular" in crossed.fits["flags"][0]
    assert crossed.comparisons["units"][0] == pytest.approx(alone.comparisons["units"][0], rel=0.05)


def test_a_factor_of_many_levels_is_least_squares_in_a_balanced_design():
    data = study(280, 2).assign(t=lambda d: d.index % 2, centre=lambda d: d["id"] % 70)
    data["y"] += 3 * np.sin(data["centre"])
    result = covstep.search("y ~ t + (1 | id)", data, ["centre"], categorical=["centre"])
    means = data.groupby("centre")["y"].mean()
    found = result.estimates.query("effect == 'centre'")["value"]
    assert list(found) == pytest.approx(list(means[1:] - means[0]), abs=1e-8)
    assert result.comparisons[["df", "units", "residual_df"]].iloc[0].tolist() == [69, 280, 210]
    html = result.html()
    assert "Of 69 rows for centre" in html
    assert f"centre[{means[1:].idxmax()}]" in html
    assert f"centre[{means[1:].sort_values().index[30]}]" not in html


def test_a_step_that_follows_best_subset_in_its_folder_still_gets_its_df(tmp_path):
    arguments = "y ~ t + (1 | id)", study(40), ["x", "arm", "z", "n0", "n1"]
    covstep.search(*arguments, method="best_subset", out=tmp_path, report=False)
    later = covstep.search(*arguments, method="backward", out=tmp_path, report=False)
    fresh = covstep.search(*arguments, method="backward")
    assert later.reused_fits > 5
    assert set(later.comparisons["test"]) == {"F"}
    assert list(later.comparisons["p_value"]) == pytest.approx(
        list(fresh.comparisons["p_value"]), abs=1e-4
    )
    replayed = covstep.run(tmp_path / "replay.toml")
    assert list(replayed.comparisons["p_value"]) == list(later.comparisons["p_value"])


def test_crossed_effects_with_no_fixed_effect_at_all():
    data = study(12).assign(k=lambda d: np.sin(d.index))
    result = covstep.search("y ~ 0 + (1 | id) + (1 | rater)", data, ["k"], enter=1e-9)
    parts = [np.equal.outer(*[data[g].to_numpy()] * 2) for g in ("id", "rater")]
    sizes = result.estimates.set_index("name")["value"]
    v = sum(sizes[f"var((Intercept) | {g})"] * part for g, part in zip(("id", "rater"), parts))
    density = multivariate_normal(cov=v + sizes["var(residual)"] * np.eye(len(data)))
    assert result.loglik == pytest.approx(density.logpdf(data["y"]), abs=1e-5)
