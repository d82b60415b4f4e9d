"""covstep beside an expert's hand-written nlmixr2 loop. Whole processes, start-up included.

Usage: python benchmarks/nlmixr2_speed.py CASE [options]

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
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import tomli_w

import covstep
from covstep.data.plan_files import read_plan
from covstep.rules.effects import split_names
from covstep.running.driver import Driver
from covstep.running.journal import Journal
from covstep.running.preparing import prepare_search
from covstep_nlmixr2.export.names import Export

SHORT = 0.1


def timed(command, cores, first=0, **environment):
    """Seconds, and the peak memory of all its processes together, in GB."""
    allowed = sorted(os.sched_getaffinity(0))[first : first + cores]
    began = time.perf_counter()
    peak = 0
    with psutil.Popen(
        list(map(str, command)),
        stdout=subprocess.DEVNULL,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    ) as process:
        while True:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(psutil.TimeoutExpired):
                assert process.wait(0.25) == 0, command
                return time.perf_counter() - began, peak / 1e9


def run_covstep(plan, out, cache, jobs=1, command=("run",), **environment):
    arguments = [sys.executable, "-m", "covstep", *command, plan, "--out", out, "--jobs", jobs]
    return timed(arguments, jobs, XDG_CACHE_HOME=cache, **environment)


def side_by_side(plan, scratch, count):
    """The mean seconds of one-job searches that run at once. Workers can share no better."""

    def run(core):
        return run_covstep(plan, scratch / f"side{core}", scratch / f"cache{core}", first=core)[0]

    with ThreadPoolExecutor(count) as threads:
        return np.mean(list(threads.map(run, range(count))))


def with_shortcut(plan, scratch):
    tables = tomllib.loads(plan.read_text())
    tables.setdefault("search", {})["shortcut"] = True
    for table, key in (("data", "path"), ("model", "file")):
        tables[table][key] = str((plan.parent / tables[table][key]).resolve())
    (scratch / "shortcut.toml").write_text(tomli_w.dumps(tables))
    return scratch / "shortcut.toml"


def time_covstep(plan, scratch, arguments):
    """Leaves the one-core run in scratch/one, and returns its median time."""
    ways = {"one": (plan, 1)} | ({} if arguments.cold else {"warm cache": (plan, 1)})
    if arguments.jobs > 1:
        ways["jobs"] = plan, arguments.jobs
    if arguments.shortcut:
        ways["shortcut"] = with_shortcut(plan, scratch), 1
    times, memory = {way: [] for way in ways}, {}
    for _, (way, (path, jobs)) in product(range(arguments.rounds), ways.items()):
        for folder in [way] if way == "warm cache" else [way, "cache"]:
            shutil.rmtree(scratch / folder, ignore_errors=True)
        seconds, memory[way] = run_covstep(path, scratch / way, scratch / "cache", jobs)
        times[way].append(seconds)
    one, full = np.median(times["one"]), covstep.load(scratch / "one")
    unit = arguments.unit and subprocess.check_output(["Rscript", arguments.unit, plan.parent])
    for way, seconds in times.items():
        solves = f"{np.median(seconds) / float(unit):.0f} solves; " if unit else ""
        result = covstep.load(scratch / way)
        identical = all(
            (scratch / "one" / name).read_bytes() == (scratch / way / name).read_bytes()
            for name in ("comparisons.csv", "fits.csv", "estimates.csv", "final_model.R")
        )
        print(
            f"covstep ({way}): median {np.median(seconds):.1f} s of {np.round(seconds, 1)}, "
            f"{one / np.median(seconds):.2f} times one core's speed; {solves}{memory[way]:.2f} GB; "
            f"{len(result.fits)} fits, by {' and '.join(set(result.fits['route']))}; "
            f"same model: {result.selected == full.selected}; identical files: {identical}",
            flush=True,
        )
    print(f"Selected: {', '.join(full.selected)}", flush=True)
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
    with prepare_search(read_plan(plan), plan.parent) as study:
        spec, journal = study.problem.spec, Journal(out / "journal.sqlite")
        models = [as_model(label) for label in result.fits["effects"]]
        fits = dict(zip(models, Driver(study.space, None, journal).fits(models, None)))
        every_term = [term for terms in spec.terms.values() for term in terms]
        export = Export(spec, every_term, {term.key: 0.001 for term in every_term})
        cells = {
            name: c.values if c.levels is None else c.labels() for name, c in export.columns.items()
        }
        pd.DataFrame(cells).to_csv(scratch / "data.csv", index=False)
        all_terms = export.terms
        for number, model in enumerate(models):
            source = spec.lincmt.source if export.keeps_lincmt else spec.source
            if model:
                warm, layout = (
                    fits[parents[model]].warm,
                    spec.layout(study.space.whole(parents[model])),
                )
                export.terms = [
                    {**for_r, "value": warm["coefficients"].get(term.key, 0.001)}
                    for term, for_r in zip(every_term, all_terms)
                    if term.effect in study.space.whole(model)
                ]
                given = export.arguments(layout, layout.warm_start(warm)[0], as_given=True)
                source = spec.engine.session.call("plain_source", **given, occasions={})["source"]
            (scratch / f"{number}.R").write_text(source)
        journal.close()
    return fits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path)
    parser.add_argument("--every", type=int, default=1, help="loop over every n-th model; 0: none")
    parser.add_argument("--replicates", type=int, help="also time a stability analysis")
    parser.add_argument("--before", type=Path, help="also time this other checkout of covstep")
    parser.add_argument("--jobs", type=int, default=1, help="also time covstep on this many cores")
    parser.add_argument("--ceiling", action="store_true", help="also run JOBS searches at once")
    parser.add_argument("--shortcut", action="store_true", help="also time the shortcut")
    parser.add_argument("--cold", action="store_true", help="leave out the run with a warm cache")
    parser.add_argument("--unit", type=Path, help="an R script that prints one solve's seconds")
    parser.add_argument("--rounds", type=int, default=1, help="how often to time covstep")
    arguments = parser.parse_args()
    plan = arguments.case / "search.toml"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ours = time_covstep(plan, scratch, arguments)
        if arguments.ceiling:
            ceiling = arguments.jobs * ours / side_by_side(plan, scratch, arguments.jobs)
            print(f"Separate searches at once: {ceiling:.2f} times one core's speed", flush=True)
        if before := arguments.before:
            path = f"{before / 'src'}{os.pathsep}{before / 'adapters'}"
            seconds, _ = run_covstep(plan, scratch / "before", scratch, PYTHONPATH=path)
            print(f"{before}: {seconds:.1f} s, {seconds / ours:.1f} times as long", flush=True)
        if count := arguments.replicates:
            command = "stability", "--replicates", count
            seconds, _ = run_covstep(plan, scratch / "stable", scratch / "cold", command=command)
            statuses = covstep.load(scratch / "stable").table("stability_replicates")["status"]
            print(
                f"{count} replicates: {seconds:.0f} s; {dict(statuses.value_counts())}", flush=True
            )
        if not arguments.every:
            return
        fits = write_models(plan, scratch / "one", scratch)
        numbers = range(0, len(fits), arguments.every)
        files = [scratch / "data.csv", scratch / "loop.csv", *(scratch / f"{n}.R" for n in numbers)]
        whole, _ = timed(["Rscript", Path(__file__).with_name("expert_loop.R"), *files], 1)
        loop = pd.read_csv(scratch / "loop.csv")

    theirs = whole + (len(fits) - len(loop)) * loop["seconds"][1:].mean()
    looped = dict(zip((list(fits)[number] for number in numbers), loop["loglik"]))
    mine = {model: fit.loglik for model, fit in fits.items()}
    known = reference_logliks(arguments.case)
    best = {m: max(mine[m], looped.get(m, -np.inf), known.get(m, -np.inf)) for m in fits}
    scaled = f" (timed on {len(loop)} models and scaled up)" if arguments.every > 1 else ""
    print(f"{len(fits)} models; expert's loop: {theirs:.1f} s{scaled}; ratio {theirs / ours:.1f}")
    for side, logliks in (("covstep", mine), ("loop", looped)):
        gaps = np.array([2 * (best[model] - loglik) for model, loglik in logliks.items()])
        print(
            f"{side}: {(gaps > SHORT).sum()} of {len(gaps)} "
            f"fits short by over {SHORT} OFV (worst {gaps.max():.3f})"
        )


if __name__ == "__main__":
    main()
