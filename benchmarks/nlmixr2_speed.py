"""covstep beside an expert's hand-written nlmixr2 loop. Whole processes, start-up included.

Usage: python benchmarks/nlmixr2_speed.py CASE [--every 5] [--jobs 2] [--shortcut] [--rounds 3]

CASE is a folder with search.toml and, optionally, expected.json with reference log likelihoods.
The loop fits the same models, each started from covstep's optimum of its parent, with 0.001 for
the new coefficient. It computes no standard errors, tables or report; covstep's time has all three.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

import covstep
from covstep.plan import read_plan
from covstep.rules.effects import split_names
from covstep.running.checked import checked
from covstep.running.driver import Driver
from covstep.running.journal import Journal
from covstep_nlmixr2.export import Export
from covstep_nlmixr2.likelihood import Likelihood

SHORT = 0.1


def timed(command, cores):
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    began = time.perf_counter()
    subprocess.run(
        list(map(str, command)),
        check=True,
        capture_output=True,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    return time.perf_counter() - began


def run_covstep(plan, out, jobs):
    return timed([sys.executable, "-m", "covstep", "run", plan, "--out", out, "--jobs", jobs], jobs)


def with_shortcut(plan, scratch):
    tables = tomllib.loads(plan.read_text())
    tables.setdefault("search", {})["shortcut"] = True
    for table, key in (("data", "path"), ("model", "file")):
        tables[table][key] = str((plan.parent / tables[table][key]).resolve())
    (scratch / "shortcut.toml").write_text(tomli_w.dumps(tables))
    return scratch / "shortcut.toml"


def time_covstep(plan, scratch, arguments):
    """Leaves the one-core run in scratch/one, and returns its median time."""
    ways = {"one": (plan, 1)}
    if arguments.jobs > 1:
        ways["jobs"] = plan, arguments.jobs
    if arguments.shortcut:
        ways["shortcut"] = with_shortcut(plan, scratch), 1
    times = {way: [] for way in ways}
    for _, (way, (path, jobs)) in product(range(arguments.rounds), ways.items()):
        shutil.rmtree(scratch / way, ignore_errors=True)
        times[way].append(run_covstep(path, scratch / way, jobs))
    one, full = np.median(times["one"]), covstep.load(scratch / "one")
    for way, seconds in times.items():
        result = covstep.load(scratch / way)
        identical = all(
            (scratch / "one" / name).read_bytes() == (scratch / way / name).read_bytes()
            for name in ("comparisons.csv", "fits.csv", "estimates.csv", "final_model.R")
        )
        print(
            f"covstep ({way}): median {np.median(seconds):.1f} s of {np.round(seconds, 1)}, "
            f"{one / np.median(seconds):.2f} times one core's speed; {len(result.fits)} fits; "
            f"same model: {result.selected == full.selected}; identical files: {identical}",
            flush=True,
        )
    return one


def as_model(label):
    return frozenset(split_names(label))


def reference_logliks(case):
    path = case / "expected.json"
    fits = json.loads(path.read_text())["fits"] if path.exists() else {}
    return {as_model(label): loglik for label, loglik in fits.items()}


def write_models(plan, out, scratch):
    """One R file per model of the run, and covstep's own fit of each."""
    result = covstep.load(out)
    parents = {}
    for row in result.comparisons.itertuples():
        smaller = as_model(row.given)
        pair = (smaller | {row.effect}, smaller)
        parents.setdefault(*(pair[::-1] if row.direction == "backward" else pair))
    with checked(read_plan(plan), plan.parent) as study:
        spec, journal = study.problem.spec, Journal(out / "journal.sqlite")
        models = [as_model(label) for label in result.fits["effects"]]
        fits = dict(zip(models, Driver(study.space, None, journal).fits(models, None)))
        population = Likelihood(spec).population
        every_term = [term for terms in spec.terms.values() for term in terms]
        export = Export(spec, every_term, {term.key: 0.001 for term in every_term})
        (scratch / "data.csv").write_bytes(export.csv())
        for number, model in enumerate(models):
            source = spec.source
            if model:
                warm = fits[parents[model]].warm
                terms = [
                    {**for_r, "value": warm["coefficients"].get(term.key, 0.001)}
                    for term, for_r in zip(every_term, export.terms)
                    if term.effect in model
                ]
                source = spec.session.call(
                    "plain_source",
                    source=source,
                    estimates=population.for_r(np.array(warm["u"])),
                    terms=terms,
                    slots=spec.r_slots(),
                )
            (scratch / f"{number}.R").write_text(source)
        journal.close()
    return fits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path)
    parser.add_argument("--every", type=int, default=1, help="time the loop on every n-th model")
    parser.add_argument("--jobs", type=int, default=1, help="also time covstep on this many cores")
    parser.add_argument("--shortcut", action="store_true", help="also time the shortcut")
    parser.add_argument("--rounds", type=int, default=1, help="how often to time covstep")
    arguments = parser.parse_args()
    plan = arguments.case / "search.toml"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ours = time_covstep(plan, scratch, arguments)
        fits = write_models(plan, scratch / "one", scratch)
        numbers = range(0, len(fits), arguments.every)
        files = [scratch / "data.csv", scratch / "loop.csv", *(scratch / f"{n}.R" for n in numbers)]
        whole = timed(["Rscript", Path(__file__).with_name("expert_loop.R"), *files], 1)
        loop = pd.read_csv(scratch / "loop.csv")

    theirs = whole + (len(fits) - len(loop)) * loop["seconds"][1:].mean()
    looped = dict(zip((list(fits)[number] for number in numbers), loop["loglik"]))
    mine = {model: fit.loglik for model, fit in fits.items()}
    known = reference_logliks(arguments.case)
    best = {m: max(mine[m], looped.get(m, -np.inf), known.get(m, -np.inf)) for m in fits}
    scaled = f" (timed on {len(loop)} models and scaled up)" if arguments.every > 1 else ""
    print(f"{len(fits)} models; expert's loop: {theirs:.1f} s{scaled}; ratio {theirs / ours:.1f}")
    sides = {
        "covstep": (mine, np.mean([fit.evaluations for fit in fits.values()])),
        "loop": (looped, loop["evaluations"].mean()),
    }
    for side, (logliks, evaluations) in sides.items():
        gaps = np.array([2 * (best[model] - loglik) for model, loglik in logliks.items()])
        print(
            f"{side}: {evaluations:.0f} evaluations a fit; {(gaps > SHORT).sum()} of {len(gaps)} "
            f"fits short by over {SHORT} OFV (worst {gaps.max():.3f})"
        )


if __name__ == "__main__":
    main()
