"""The default test holds its level, and every output says which test was used."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import covstep
from covstep.rules.reference import Simulated, Stratum, is_settled
from lmm_support import MlEstimates, fit, simulate
from support import contents, likelihoods, overlap_plan

BASE = "y ~ t + (1 | id)"


def balanced(subjects=10, seed=3):
    data = simulate(seed, subjects, 4, (1.5, 0)).assign(t=lambda d: d.index % 4)
    return data.assign(y=data["y"] - 0.3 * data["x"], arm=np.array(list("abc"))[data["id"] % 3])


@pytest.mark.parametrize(
    ("n", "v", "df", "f"),
    [
        (10, 8, 1, 5.3),
        (24.5, 19.2, 4, 0.7),
        (1e7, 1e7, 2, 3),
        (40, 38, 1, 1e15),
        (3000, 2990, 3, 900),
    ],
)
def test_the_tail_and_the_critical_drop_are_those_of_f(n, v, df, f):
    stratum, drop = Stratum(n, v), n * np.log1p(df * f / v)
    assert stratum.log_p(drop, df) == pytest.approx(
        stats.f.logsf(f, df, v) if f != 900 else -958.53, rel=1e-3
    )
    assert stratum.critical(0.05, df) == pytest.approx(
        n * np.log1p(df * stats.f.isf(0.05, df, v) / v)
    )


def test_in_a_balanced_design_it_is_the_exact_f_test_at_each_level():
    data = balanced().assign(z=lambda d: d["z"] - d.groupby("id")["z"].transform("mean"))
    tests = (
        covstep.search(BASE, data, ["x", "arm", "z"])
        .comparisons.query("step == 1")
        .set_index("effect")
    )
    means = data.groupby("id").agg({"y": "mean", "x": "first", "arm": "first"})
    exact = {name: smf.ols(f"y ~ {name}", means).fit().f_pvalue for name in ("x", "arm")}
    exact["z"] = smf.ols("y ~ C(id) + t + z", data).fit().pvalues["z"]
    assert tests["p_value"].to_dict() == pytest.approx(exact, rel=1e-3)
    assert tests["residual_df"].to_dict() == {"x": 8, "arm": 7, "z": 28}


@pytest.mark.parametrize(
    ("random", "blocks"),
    [
        ("(t | id)", [("id", "one t")]),
        ("(1 | site/id)", [("site", "one"), ("id", "one")]),
        (
            "(t | id) + (z || rater) + (1 | site)",
            [("id", "one t"), ("rater", "one"), ("rater", "z"), ("site", "one")],
        ),
    ],
)
def test_the_df_are_satterthwaites_with_the_matrices_written_out(random, blocks):
    data = simulate(subjects=16).assign(one=1.0).sample(frac=0.8, random_state=0)
    data["y"] += 2 * np.sin(data["site"]) + np.cos(3 * data["rater"]) * (1 + data["z"])
    seen, rules = MlEstimates(), {"method": "backward", "stay": 1.0}
    result = covstep.search(f"y ~ t + {random}", data, ["x", "z"], **rules, observers=[seen])
    found = seen["x + z"]
    v, parts = found["var(residual)"] * np.eye(len(data)), [np.eye(len(data))]
    for group, columns in blocks:
        same = np.equal.outer(*[data[group].to_numpy()] * 2)
        label = "site:id" if group == "id" and "/" in random else group
        names = columns.replace("one", "(Intercept)").split()
        sds, z = (
            [found[f"var({n} | {label})"] ** 0.5 for n in names],
            data[columns.split()].to_numpy(),
        )
        for i, j in zip(*np.triu_indices(len(names))):
            parts.append(same * (np.outer(z[:, i], z[:, j]) + np.outer(z[:, j], z[:, i])))
            r = 0.5 if i == j else found.get(f"cor({names[i]}, {names[j]} | {label})", 0)
            v = v + r * sds[i] * sds[j] * parts[-1]
    x, weights = data[["one", "t", "x", "z"]].to_numpy(), np.linalg.inv(v)
    covariance = np.linalg.inv(x.T @ weights @ x)
    for column, row in zip((2, 3), result.comparisons.itertuples()):
        w = weights @ x @ covariance[column]
        slopes = np.array([w @ part @ w for part in parts])
        for p, df in (
            (weights, row.units),
            (weights - weights @ x @ covariance @ x.T @ weights, row.residual_df),
        ):
            information = [[np.trace(p @ a @ p @ b) for a in parts] for b in parts]
            expected = covariance[column, column] ** 2 / (
                slopes @ np.linalg.solve(information, slopes)
            )
            assert df == pytest.approx(min(expected, row.units), rel=2e-3)


def test_the_outputs_name_the_test_and_what_chi_square_would_have_done(tmp_path):
    data = balanced(seed=3)
    auto, chisq = (
        covstep.search(BASE, data, ["x"], test=test, out=tmp_path / test)
        for test in ("auto", "chisq")
    )
    assert (auto.selected, chisq.selected) == ([], ["x"])
    assert chisq.comparisons.loc[0, ["test", "critical_drop"]].tolist() == [
        "chisq",
        pytest.approx(3.8415, abs=1e-4),
    ]
    assert "by F(1, 8), which needs 5.10" in auto.explain("x")
    assert "chi-square would have added x" in " ".join(d.message for d in auto.diagnostics)
    assert "F distribution" in auto.html()
    for result, test in ((auto, "auto"), (chisq, "chisq")):
        pd.testing.assert_frame_equal(
            covstep.run(tmp_path / test / "replay.toml").comparisons, result.comparisons
        )


def test_an_effect_with_no_residual_df_is_undecided():
    data = balanced(3).assign(other=lambda d: d["x"] ** 2)
    result = covstep.search(BASE, data, ["other"], forced=["x"])
    assert (result.complete, "no residual df" in result.comparisons["reason"][0]) == (False, True)


def test_a_recorded_table_is_tested_by_what_it_knows():
    table = likelihoods({"": (0, 3), "A": (2.2, 4)})
    plain = covstep.search(table, candidates=["A"])
    assert (plain.selected, plain.rules.test, "chi-square" in plain.notes[0]) == (
        ["A"],
        "chisq",
        True,
    )
    assert (
        covstep.search(
            table.assign(units=[None, 10], residual_df=[None, 8]), candidates=["A"]
        ).selected
        == []
    )


def test_simulation_agrees_with_the_exact_test_and_is_resumed_replayed_and_parallel(tmp_path):
    plan = overlap_plan(
        tmp_path,
        balanced(seed=0),
        ["x", "z"],
        BASE,
        search={"test": "simulated", "enter": 0.3, "stay": 0.3},
    )
    result = covstep.run(plan, tmp_path / "one", report=False)
    exact = covstep.search(BASE, balanced(seed=0), ["x", "z"], enter=0.3, stay=0.3)
    simulated = result.comparisons["test"] == "simulated"
    assert (result.path, simulated[result.comparisons["decision"] == "added"].all()) == (
        exact.path,
        True,
    )
    assert list(result.comparisons["p_value"]) == pytest.approx(
        list(exact.comparisons["p_value"]), abs=0.1
    )
    assert result.comparisons["replicates"].min() == 100
    pd.testing.assert_frame_equal(
        covstep.run(tmp_path / "one/replay.toml").comparisons, result.comparisons
    )

    class Idle:
        @covstep.hookimpl
        def covstep_work_started(self, what):
            assert "simulating" not in what

    covstep.run(plan, tmp_path / "one", report=False, observers=[Idle()])
    covstep.run(plan, tmp_path / "two", report=False, jobs=2)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_a_simulated_drop_passes_just_when_it_is_past_the_critical_one():
    reference = Simulated(tuple(map(float, range(200))))
    critical = reference.critical(0.05, 1)
    assert reference.log_p(critical + 0.5, 1) < np.log(0.05) <= reference.log_p(critical, 1)
    assert [is_settled(reference.drops, drop, 0.05) for drop in (100, 190, 300)] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("fault", "term"), [("none", None), ("slope", "(t | id)"), ("serial", "ar1(")]
)
def test_a_wrong_variance_structure_leads_the_summary(fault, term):
    data = simulate(subjects=30, visits=8, sds=(1, 0.5 * (fault == "slope")))
    if fault == "serial":
        data["y"] += 3 * np.convolve(np.random.default_rng(0).normal(size=242), [1, 1, 1], "valid")
    result = covstep.search(BASE, data, ["x"])
    found = [d.message for d in result.diagnostics if d.kind == "variance structure"]
    assert bool(found) == bool(term)
    if term:
        page = result._repr_html_()
        assert page.index(term) < page.index("lead")


def test_an_effect_that_rests_on_one_subject_is_flagged_by_the_robust_test():
    data = simulate(subjects=30, sds=(1, 0))
    data["y"] += 8 * (data["z"] - 2) * (data["id"] < 2)
    flagged = [d.message for d in fit(BASE, data, "x", "z").diagnostics if d.kind == "robust test"]
    assert ["support z" in message for message in flagged] == [True]
