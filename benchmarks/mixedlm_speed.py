"""The linear adapter through Python and the command, beside its peers. CPU seconds on one core.

Usage: python benchmarks/mixedlm_speed.py [CASE ...] [--before PYTHON]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from threadpoolctl import threadpool_limits

import covstep
import linear_cases
from covstep.data.plan_files import read_plan
from linear_cases import PBC

HERE = Path(__file__).parent
ROUNDS, SECONDS = 7, 120
"""A case has so many rounds, or as many as begin within this time."""
# The first run loads the code, which counts as an import.
IN_PYTHON = """
import sys, time, covstep
command, plan, warm_up = sys.argv[1:]
covstep.run(warm_up, jobs=1)
times = []
while sum(times) < 0.5:
    began = time.process_time()
    getattr(covstep, command)(plan, jobs=1)
    times.append(time.process_time() - began)
print(sorted(times)[len(times) // 2])
"""
# The peak that the system gives a parent would include the parent's own.
AS_COMMAND = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
runpy.run_module("covstep", run_name="__main__")
"""


def process(*arguments):
    """The number that it printed last, and its CPU seconds. None if it failed."""
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        printed = child.stdout.read()
        _, status, used = os.wait4(child.pid, 0)
    if status == 0:
        return float(printed.splitlines()[-1]), used.ru_utime + used.ru_stime
    return None


def in_python(python, command, plan):
    found = process(python, "-c", IN_PYTHON, command, plan, PBC)
    return found and (found[0], "")


def as_command(python, command, plan, report):
    with tempfile.TemporaryDirectory() as out:
        options = "--out", out, "--jobs", "1", "--report" if report else "--no-report"
        if not (found := process(python, "-c", AS_COMMAND, command, plan, *options)):
            return None
        size = Path(out, "report.html").stat().st_size / 1e6 if report else 0
        return found[1], f"{size:.1f} MB" if report else f"{found[0] * 1024 / 1e9:.2f} GB"


def analysis_set(path, result):
    plan = read_plan(path)
    data = pd.read_csv(path.parent / plan.data.path)
    return data.iloc[result.residuals["row"] - 2], plan.data.categorical


def agreement(logliks, result):
    gaps = np.array(logliks) - result.fits["loglik"]
    return f"loglik less ours {gaps.min():.0e} to {gaps.max():.0e}"


def lme4(path, result):
    data, categorical = analysis_set(path, result)
    formulas = [" + ".join(filter(None, [result.base_model, e])) for e in result.fits["effects"]]
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "data.csv"), Path(scratch, "formulas.txt")
        data.to_csv(files[0], index=False)
        files[1].write_text("\n".join(formulas) + "\n")
        printed = subprocess.check_output(["Rscript", HERE / "lme4_loop.R", *files, *categorical])
    seconds, *logliks = map(float, printed.split())
    return seconds, agreement(logliks, result)


def mixedlm_rs(path, result):
    from mixedlm_rs import mixedlm

    # Its BLAS started a thread for each core, and on our one core they would wait for each other.
    threadpool_limits(1)
    data, categorical = analysis_set(path, result)
    data, began = data.astype(dict.fromkeys(categorical, "category")), time.process_time()
    formulas = (f"np.log(bili) ~ years + {effects or 1}" for effects in result.fits["effects"])
    logliks = [
        mixedlm(f, data, groups="id", re_formula="~years").fit(reml=False).llf for f in formulas
    ]
    return time.process_time() - began, agreement(logliks, result)


CASES = {
    "pbc": (PBC, "run", lme4, mixedlm_rs),
    "small": (linear_cases.small, "run", lme4),
    "schools": (HERE / "cases/schools/search.toml", "run", lme4),
    "crossed": (HERE / "cases/insteval/search.toml", "run", lme4),
    "crossed-all": (HERE / "cases/insteval-all/search.toml", "run", lme4),
    **{
        name: (getattr(linear_cases, name), "run")
        for name in ("wide", "factor", "subset", "million")
    },
    "small-stability": (linear_cases.small, "stability"),
    "simulated": (linear_cases.simulated, "run"),
    **{name: (PBC, name) for name in ("stability", "validate", "compare", "full")},
}


def written(case, folder):
    data, plan = case()
    data.to_csv(folder / "data.csv", index=False)
    plan["data"]["path"] = "data.csv"
    (folder / "search.toml").write_text(tomli_w.dumps(plan))
    return folder / "search.toml"


def race(plan, command, peers, before):
    """The sides take turns, so that a slow spell of the machine falls on all."""
    ways = {
        "Python": in_python,
        "command": partial(as_command, report=False),
        "with report": partial(as_command, report=True),
    }
    sides = {}
    for way, function in ways.items():
        sides[way, ""] = partial(function, sys.executable, command, plan)
        if before:
            sides[way, "before"] = partial(function, before, command, plan)
    result = covstep.run(plan, jobs=1) if peers else None
    sides |= {("Python", peer.__name__): partial(peer, plan, result) for peer in peers}
    times, remarks, began = defaultdict(list), {}, time.monotonic()
    for _ in range(ROUNDS):
        for key, side in sides.items():
            seconds, remarks[key] = side() or (np.nan, "cannot run it")
            times[key].append(seconds)
        if time.monotonic() - began > SECONDS:
            break
    for (way, who), own in times.items():
        ratio = f"{np.median(np.divide(own, times[way, ''])):.1f} times ours" if who else ""
        shown = "" if np.isnan(own).any() else f"{np.median(own):8.3f} s  {ratio:17}"
        print(f"  {way:12}{who:11}{shown}{remarks[way, who]}")
    print(f"  median of {len(own)} rounds", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--before", help="a Python that has another version of covstep")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for name in arguments.cases or CASES:
        print(name, flush=True)
        case, command, *peers = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            plan = case if isinstance(case, Path) else written(case, Path(scratch))
            race(plan, command, peers, arguments.before)
