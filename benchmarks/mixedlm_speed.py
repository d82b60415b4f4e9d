"""The linear adapter beside its peers, and at size. One core; set-up is timed, imports are not.

Usage: python benchmarks/mixedlm_speed.py pbc | crossed | stability | subset | scale
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits

import covstep
from covstep.data.plan_files import read_plan

HERE = Path(__file__).parent
PBC, CROSSED = HERE.parent / "examples/pbc/search.toml", HERE / "cases/insteval/search.toml"


def timed(function, *arguments, **options):
    began = time.perf_counter()
    found = function(*arguments, **options)
    return time.perf_counter() - began, found


def analysis_set(path, result):
    plan = read_plan(path)
    data = pd.read_csv(path.parent / plan.data.path)
    return data.iloc[result.residuals["row"] - 2], plan.data.categorical


def ours(path, result):
    seconds, again = timed(covstep.run, path, jobs=1)
    return seconds, again.fits["loglik"]


def lme4(path, result):
    data, categorical = analysis_set(path, result)
    formulas = [" + ".join(filter(None, [result.base_model, e])) for e in result.fits["effects"]]
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "data.csv"), Path(scratch, "formulas.txt")
        data.to_csv(files[0], index=False)
        files[1].write_text("\n".join(formulas) + "\n")
        printed = subprocess.check_output(["Rscript", HERE / "lme4_loop.R", *files, *categorical])
    seconds, *logliks = map(float, printed.split())
    return seconds, logliks


def mixedlm_rs(path, result):
    from mixedlm_rs import mixedlm

    data, categorical = analysis_set(path, result)
    data = data.astype(dict.fromkeys(categorical, "category"))

    def fit(effects):
        formula = f"np.log(bili) ~ years + {effects or 1}"
        return mixedlm(formula, data, groups="id", re_formula="~years").fit(reml=False).llf

    return timed(list, map(fit, result.fits["effects"]))


def race(path, peers, rounds):
    """The sides take turns, so that a slow spell of the machine falls on all."""
    result = covstep.run(path, jobs=1)
    sides = {"covstep": ours, **{peer.__name__: peer for peer in peers}}
    runs = [{name: side(path, result) for name, side in sides.items()} for _ in range(rounds)]
    times = {name: np.median([run[name][0] for run in runs]) for name in sides}
    print(f"{len(result.fits)} models, median of {rounds} rounds")
    for name, seconds in times.items():
        gaps = np.array(runs[0][name][1]) - result.fits["loglik"]
        print(
            f"{name}: {seconds:.3f} s, {seconds / times['covstep']:.1f} times covstep's; "
            f"loglik less covstep's from {gaps.min():.1e} to {gaps.max():.1e}"
        )


def stability():
    first = covstep.run(PBC)
    seconds, result = timed(covstep.stability, PBC, replicates=200, jobs=1)
    complete = (result.table("stability_replicates")["status"] == "complete").sum()
    search = np.median([lme4(PBC, first)[0] for _ in range(3)])
    print(f"200 replicates ({complete} complete): {seconds:.1f} s")
    print(f"lme4: {search:.1f} s a search, so the replicates cost {seconds / search:.1f} searches")


def subset():
    """PBC's 13 covariates, and 7 more that are noisy copies of its continuous ones."""
    plan, rng = read_plan(PBC), np.random.default_rng(1)
    names = [name for name in plan.candidates[0].covariates if ":" not in name]
    data = pd.read_csv(PBC.with_name("pbc.csv")).dropna(subset=names)
    for name in ("years", "age", "albumin", "alk_phos", "ast", "platelet", "protime"):
        data[f"{name}_copy"] = data[name] + data[name].std() * rng.normal(size=len(data))
        names.append(f"{name}_copy")
    settings = {"method": "best_subset", "categorical": plan.data.categorical, "jobs": 1}
    seconds, result = timed(covstep.search, plan.model["formula"], data, names, **settings)
    share = len(result.fits) / 2 ** len(names)
    print(f"{len(names)} candidates: {len(result.fits):,} fits ({share:.2%}) in {seconds:.1f} s")


def large_search(groups):
    rng, records = np.random.default_rng(1), 100 * groups
    ids, t = np.repeat(np.arange(groups), 100), rng.uniform(0, 5, records)
    x = {
        f"x{k}": rng.normal(size=records) if k % 2 else rng.normal(size=groups)[ids]
        for k in range(50)
    }
    random = rng.normal(size=(groups, 2))[ids]
    y = random[:, 0] + 0.3 * random[:, 1] * t + rng.normal(size=records)
    y += 0.3 * sum(x[f"x{k}"] for k in range(5))
    data = pd.DataFrame({"id": ids, "t": t, "y": y, **x}, copy=False)
    covstep.run(PBC)
    # So strict that both sizes take the same steps.
    seconds, result = timed(covstep.search, "y ~ t + (t | id)", data, list(x), enter=1e-4, jobs=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{records:,} records: {len(result.fits)} fits, {seconds:.1f} s, peak {peak:.2f} GB")
    return seconds


def scale():
    times = []
    for groups in (1_000, 10_000):
        with ProcessPoolExecutor(1) as fresh:
            times.append(fresh.submit(large_search, groups).result())
    print(f"ten times the data takes {times[1] / times[0]:.1f} times as long")


BENCHMARKS = {
    "pbc": lambda: race(PBC, [lme4, mixedlm_rs], 5),
    "crossed": lambda: race(CROSSED, [lme4], 3),
    "stability": stability,
    "subset": subset,
    "scale": scale,
}

if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    with threadpool_limits(1):
        for name in sys.argv[1:] or BENCHMARKS:
            print(f"== {name}", flush=True)
            BENCHMARKS[name]()
