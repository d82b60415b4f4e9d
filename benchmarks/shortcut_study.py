"""The shortcut against the full search, on the same simulated data sets.

Usage: python benchmarks/shortcut_study.py linear | nlmixr2 [--studies N] [--jobs N] [--out DIR]

Each finished study is kept under --out, so the same command resumes. Odd seeds sample sparsely.
"""

import argparse
import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from loky import ProcessPoolExecutor

from covstep.plan import Plan
from covstep.running.driver import Driver
from covstep.running.preparing import prepare_search
from covstep.running.workers import Host


def covariates(rng, subjects, count):
    """Standard normal, with correlation 0.6 between neighbours, 0.36 at one remove, and so on."""
    correlation = 0.6 ** np.abs(np.subtract.outer(range(count), range(count)))
    values = rng.standard_normal((subjects, count)) @ np.linalg.cholesky(correlation).T
    return pd.DataFrame(values).add_prefix("x")


def linear(rng, sparse):
    subjects, visits, noise = (200, 2, 1.8) if sparse else (100, 8, 1.0)
    x = covariates(rng, subjects, 24)
    true = dict(zip(rng.choice(x.columns, 4, replace=False), (0.7, -0.6, 0.5, 0.4)))
    level = sum(size * x[name] for name, size in true.items()) + rng.standard_normal(subjects)
    data = x.assign(id=x.index, level=level).merge(pd.DataFrame({"t": range(visits)}), how="cross")
    data["y"] = data["level"] + 0.3 * data["t"] + noise * rng.standard_normal(len(data))
    model = {"backend": "mixedlm", "formula": "y ~ t + (1 | id)"}
    return data, {"model": model, "candidates": [{"covariates": list(x)}]}, set(true)


def nlmixr2(rng, sparse):
    subjects, noise = (80, 0.25) if sparse else (50, 0.15)
    x, true, values = covariates(rng, subjects, 12), set(), {}
    for parameter, typical in (("cl", 4), ("v", 40)):
        shift = 0.25 * rng.standard_normal(subjects)
        for name, size in zip(rng.choice(x.columns, 2, replace=False), (0.3, -0.2)):
            shift = shift + size * x[name]
            true.add(f"{parameter}~exponential({name})")
        values[parameter] = typical * np.exp(shift)
    rows = []
    for i, (cl, v) in enumerate(zip(values["cl"], values["v"])):
        times = rng.uniform([1, 6], [6, 16]) if sparse else np.array([0.5, 2, 4, 8, 12, 20])
        seen = 1e5 / v * np.exp(-cl / v * times) * (1 + noise * rng.standard_normal(len(times)))
        rows.append({"ID": i, "TIME": 0, "AMT": 1e5, "EVID": 1})
        rows += [{"ID": i, "TIME": t, "AMT": 0, "EVID": 0, "DV": y} for t, y in zip(times, seen)]
    plan = {
        "model": {"backend": "nlmixr2", "file": "one_compartment.R"},
        "search": {"enter": 0.01, "stay": 0.01},
        "candidates": [{"parameters": ["cl", "v"], "covariates": list(x)}],
    }
    return pd.DataFrame(rows).join(x, on="ID"), plan, true


def shrinkage(fitter, space, fit):
    """Of the final model's most shrunken random effect."""
    estimates = fitter.summarise(space.whole(fit.model), fit, False).estimates
    return max(e.shrinkage or 1.0 for e in estimates if e.kind == "variance")


def parting(full, short):
    """The first step at which the two searches decided differently, and why."""
    for whole, quick in zip(full.steps, short.steps):
        winners = [[r for r in s.comparisons if r.decision == "added"] for s in (whole, quick)]
        if [r.effect for r in winners[0]] == [r.effect for r in winners[1]]:
            continue
        text = [f"{r.effect} (drop {r.ratio.statistic:.2f})" for rows in winners for r in rows]
        missed = [r for r in quick.comparisons if r.effect in [w.effect for w in winners[0]]]
        cause = "both were fitted"
        if missed and missed[0].decision == "skipped":
            cause = f"the first was skipped at a predicted {missed[0].prediction.statistic:.2f}"
        return f"step {whole.number}: {' against '.join(text)}; {cause}"
    return "the same additions"


def study(design, seed, path):
    data, plan, true = design(np.random.default_rng(seed), sparse=seed % 2)
    row, traces = {"seed": seed, "sampling": "sparse" if seed % 2 else "rich"}, []
    with (
        prepare_search(Plan.parse(plan, ""), Path(__file__).parent, data) as case,
        closing(Host(case.backend, case.problem)) as host,
    ):
        # A model that both searches need is fitted once, and counted for each.
        driver = Driver(case.space, host)
        for name in ("full", "shortcut"):
            traces.append(trace := driver.run(replace(case.rules, shortcut=name == "shortcut")))
            row[f"{name} fits"], row[f"{name} complete"] = len(driver.used), trace.complete
            row[f"{name} true"] = len(trace.final.model & true)
            row[f"{name} false"] = len(trace.final.model - true)
        with host.fitter() as fitter:
            row["shrinkage"] = shrinkage(fitter, case.space, trace.final)
    row["same"] = traces[0].final.model == traces[1].final.model
    row["why"] = "" if row["same"] else parting(*traces)
    path.with_suffix(".partial").write_text(json.dumps(row))
    path.with_suffix(".partial").replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("design", choices=["linear", "nlmixr2"])
    parser.add_argument("--studies", type=int)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/shortcut"))
    arguments = parser.parse_args()
    design, count = {"linear": (linear, 200), "nlmixr2": (nlmixr2, 100)}[arguments.design]
    arguments.out.mkdir(parents=True, exist_ok=True)
    paths = [
        arguments.out / f"{design.__name__}-{n}.json" for n in range(arguments.studies or count)
    ]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        waiting = [(seed, path) for seed, path in enumerate(paths) if not path.exists()]
        for future in [pool.submit(study, design, *task) for task in waiting]:
            future.result()

    table = pd.DataFrame([json.loads(path.read_text()) for path in paths])
    both = pd.concat([table, table.assign(sampling="all")]).drop(columns=["seed", "why"])
    means = both.groupby("sampling").mean()
    means["share of fits"] = means["shortcut fits"] / means["full fits"]
    print(f"Means over {len(table)} studies:\n{means.T.round(3)}")
    for row in table[~table["same"]].itertuples():
        print(f"Seed {row.seed} differs at {row.why}")


if __name__ == "__main__":
    main()
