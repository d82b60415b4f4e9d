"""How often a null effect enters at 0.05, by each test, in small studies.

Usage: python benchmarks/level_study.py linear | power | glmmtmb | nlmixr2 [--studies N]

Each seeded study offers several independent null candidates, and each first-step test counts once.
`power` gives one true effect, and has lmerTest judge the same data.
"""

import argparse
import subprocess
import tempfile
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from covstep.plan import Plan
from covstep.rules.comparison import compare
from covstep.rules.effects import BASE
from covstep.running.driver import Driver
from covstep.running.preparing import prepare_search
from covstep.running.samples import Sample
from covstep.running.workers import Host, InlineWorker

HERE = Path(__file__).parent
DESIGNS = {
    "balanced": "y ~ t + (1 | id)",
    "unbalanced": "y ~ t + (1 | id)",
    "random slopes": "y ~ t + (t | id)",
    "nested, by subject": "y ~ t + (1 | id/occ)",
    "nested, by occasion": "y ~ t + (1 | id/occ)",
    "within subjects": "y ~ t + (1 | id)",
}


def linear(rng, design, subjects, df, candidates, size=0.0):
    visits = np.full(subjects, 6) if design == "balanced" else rng.integers(2, 9, subjects)
    ids = np.repeat(np.arange(subjects), visits)
    t = np.concatenate(list(map(np.arange, visits)))
    data = pd.DataFrame({"id": ids, "t": t, "occ": t // 2})
    occasions = data.groupby(["id", "occ"]).ngroup().to_numpy()
    y = 0.3 * t + rng.normal(size=subjects)[ids] + rng.normal(size=len(t))
    y += ("slopes" in design) * 0.4 * rng.normal(size=subjects)[ids] * t
    y += ("nested" in design) * 0.8 * rng.normal(size=len(t))[occasions]
    units = {"within subjects": np.arange(len(t)), "nested, by occasion": occasions}.get(
        design, ids
    )
    for number in range(candidates):
        levels = rng.permutation(np.arange(units.max() + 1) % 5)[units]
        x = rng.normal(size=units.max() + 1)[units] if df == 1 else (levels - 2) / 2**0.5
        data[f"x{number}"] = x if df == 1 else np.array(list("abcde"))[levels]
        y += size * x / np.sqrt(units.max() + 1)
    return data.assign(y=y)


def first_step(space, workers):
    """Each candidate's p by chi-square and by the default test. NaN where it is undecided."""
    driver = Driver(space, workers)
    (base,) = driver.fits([BASE], None)
    for name, fit in zip(
        space.candidates, driver.fits([BASE | {n} for n in space.candidates], base)
    ):
        tests = compare(base, fit), compare(base, driver.with_strata(fit), name)
        yield [np.exp(test.log_p) if test.decided else np.nan for test in tests]


def p_values(data, formula):
    names = [name for name in data if name[0] == "x"]
    plan = {"model": {"backend": "mixedlm", "formula": formula}, "candidates": [{"effects": names}]}
    with prepare_search(Plan.parse(plan, ""), HERE, data) as case:
        return list(first_step(case.space, Host(case.backend, case.problem)))


def shares(found):
    found = np.array(found)
    return " | ".join(f"{share:.1%}" for share in np.mean(found < 0.05, axis=0)), np.isnan(
        found
    ).any(axis=1).sum()


def level(studies):
    print("design | subjects | df | chi-square | auto | undecided")
    for number, (design, subjects, df) in enumerate(product(DESIGNS, (10, 20, 40), (1, 4))):
        rng = np.random.default_rng([1, number])
        count = studies or (30 if "nested" in design else 100)
        samples = (linear(rng, design, subjects, df, 20) for _ in range(count))
        found = [p for data in samples for p in p_values(data, DESIGNS[design])]
        print(design, subjects, df, *shares(found), sep=" | ", flush=True)


def power(studies):
    print("design | subjects | df | auto | lmerTest")
    cases = [*product(["unbalanced"], (10, 20, 40), (1, 4))]
    cases += product(["random slopes", "nested, by occasion", "within subjects"], [10], [1])
    for number, (design, subjects, df) in enumerate(cases):
        rng = np.random.default_rng([2, number])
        samples = [linear(rng, design, subjects, df, 1, 3.0) for _ in range(studies or 150)]
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            pd.concat(samples, keys=range(len(samples)), names=["study"]).to_csv(file.name)
            command = ["Rscript", HERE / "lmertest_p_values.R", file.name, DESIGNS[design]]
            theirs = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        ours = (p_values(data, DESIGNS[design])[0][1] for data in samples)
        found = list(zip(ours, map(float, theirs.split())))
        print(design, subjects, df, shares(found)[0], sep=" | ", flush=True)


def glmmtmb(studies):
    """Each study is a sample of one long data set. `within` is a candidate's sd within clusters."""
    print("family | within | chi-square | auto | undecided")
    count, clusters, names = studies or 100, 12, [f"x{number}" for number in range(12)]
    cases = product(("poisson", "binomial", "gaussian"), (0, 0.05, 0.3, 1))
    for number, (family, within) in enumerate(cases):
        rng = np.random.default_rng([4, number])
        ids = np.arange(count * clusters).repeat(rng.integers(10, 30, count * clusters))
        x = rng.normal(size=(count * clusters, 12))[ids] + within * rng.normal(size=(len(ids), 12))
        eta = rng.normal(size=count * clusters)[ids]
        y = {
            "poisson": rng.poisson(np.exp(0.5 + 0.6 * eta)),
            "binomial": rng.binomial(1, 1 / (1 + np.exp(-1.2 * eta))),
            "gaussian": rng.normal(eta),
        }[family]
        data = pd.DataFrame(x, columns=names).assign(id=ids, y=y)
        model = {"backend": "glmmtmb", "formula": "y ~ (1 | id)", "family": family}
        plan = Plan.parse({"model": model, "candidates": [{"effects": names}]}, "")
        print(family, within, *shares(by_sample(plan, data, count)), sep=" | ", flush=True)


def by_sample(plan, data, count):
    """The first step's tests in each of `count` parts of the data's units."""
    found = []
    with (
        prepare_search(plan, HERE, data) as case,
        closing(Host(case.backend, case.problem)) as host,
        host.fitter() as whole,
    ):
        for chosen in np.arange(case.problem.units.max() + 1).reshape(count, -1):
            fitter = Sample.of(case.problem.units, chosen).fitter(whole)
            found += first_step(case.space, InlineWorker(fitter))
    return found


def nlmixr2(studies):
    """One long data set is checked and compiled once. Each study is a sample of its subjects."""
    print("sampling | subjects | chi-square | auto | undecided")
    count, names = studies or 40, [f"x{number}" for number in range(12)]
    for number, (sampling, subjects) in enumerate(product(("rich", "sparse"), (12, 30))):
        rng = np.random.default_rng([3, number])
        data = pharmacokinetics(rng, count * subjects, sampling == "sparse")
        data = data.join(
            pd.DataFrame(rng.normal(size=(count * subjects, 12)), columns=names), on="ID"
        )
        plan = {
            "model": {"backend": "nlmixr2", "file": "one_compartment.R"},
            "candidates": [{"parameters": ["cl", "v"], "covariates": names}],
        }
        found = by_sample(Plan.parse(plan, ""), data, count)
        print(sampling, subjects, *shares(found), sep=" | ", flush=True)


def pharmacokinetics(rng, subjects, sparse, shifts=0.0):
    """For one_compartment.R. `shifts` are added to each subject's log clearance."""
    t = (
        rng.uniform([1, 6], [6, 16], (subjects, 2))
        if sparse
        else np.tile([0.5, 2, 4, 8, 12, 20], (subjects, 1))
    )
    cl, v = np.array([[4], [40]]) * np.exp(0.25 * rng.standard_normal((2, subjects)))
    f = 1e5 / v[:, None] * np.exp(-(cl * np.exp(shifts) / v)[:, None] * t)
    seen = {"ID": np.arange(subjects).repeat(t.shape[1]), "TIME": t.ravel(), "AMT": 0}
    seen["DV"] = (f * (1 + 0.15 * rng.standard_normal(f.shape))).ravel()
    doses = pd.DataFrame({"ID": range(subjects), "TIME": 0, "AMT": 1e5})
    return pd.concat([doses, pd.DataFrame(seen)]).sort_values(["ID", "TIME"], ignore_index=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"linear": level, "power": power, "glmmtmb": glmmtmb, "nlmixr2": nlmixr2}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--studies", type=int)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.studies)
