"""Whether nlmixr2 fits depend on the initial values, or their cost on the number of candidates.

Usage: python benchmarks/nlmixr2_robustness.py starts CASE
       python benchmarks/nlmixr2_robustness.py candidates
"""

import re
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from covstep.adapter import Request
from covstep.data.plan_files import read_plan
from covstep.plan import Plan
from covstep.running.driver import Driver
from covstep.running.preparing import prepare_search
from covstep.running.workers import Host
from nlmixr2_speed import reference_logliks

PHENO = Path(__file__).parents[1] / "examples/phenobarbital"
_INITIAL = re.compile(r"(log\(|~ |sd <- )(\d+\.?\d*)")


@contextmanager
def opened(plan, folder, frame=None):
    with (
        prepare_search(plan, folder, frame) as case,
        closing(Host(case.backend, case.problem)) as host,
    ):
        yield case, host


def search(plan, folder):
    with opened(plan, folder) as (case, host):
        driver = Driver(case.space, host)
        return driver.run(case.rules), driver.used


def starts(folder):
    """Each initial value is multiplied by a factor between 1/3 and 3."""
    plan, reference = read_plan(folder / "search.toml"), reference_logliks(folder)
    reference = reference or {model: f.loglik for model, f in search(plan, folder)[1].items()}
    source = (folder / plan.model["file"]).read_text()
    for seed in range(1, 6):
        factors = iter(3 ** np.random.default_rng(seed).uniform(-1, 1, 100))
        text = _INITIAL.sub(lambda m, f=factors: f"{m[1]}{float(m[2]) * next(f):.4f}", source)
        assert text != source
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, "model.R")).write_text(text)
            moved = plan.model_copy(update={"model": {**plan.model, "file": file}})
            trace, fits = search(moved, folder)
        gaps = [abs(2 * reference[model] + fits[model].deviance) for model in reference]
        print(
            f"seed {seed}: {len(gaps)} fits, the worst {max(gaps):.3f} OFV from the reference; "
            f"complete: {trace.complete}; {' '.join(trace.path)}",
            flush=True,
        )


def candidates():
    """The same 8 fits, with 8 and with 60 effects declared."""
    data = pd.read_csv(PHENO / "pheno.csv")
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(60, 28))).add_prefix("x")
    data, names, times = data.join(noise, on="ID"), ["WT", "APGR", *noise], {8: [], 60: []}
    for count in [8, 60] * 3:
        block = {"parameters": ["cl", "v"], "covariates": names[: count // 2]}
        plan = {"model": {"backend": "nlmixr2", "file": "model.R"}, "candidates": [block]}
        with opened(Plan.parse(plan, ""), PHENO, data) as (case, host), host.fitter() as fitter:
            (base,) = fitter.fit([Request(())])
            effects = [e.name for e in case.problem.effects if e.covariates[0] in names[:4]]
            began = time.perf_counter()
            fits = list(fitter.fit([Request((name,), base) for name in effects]))
            times[count].append((time.perf_counter() - began) / len(fits))
    few, many = (np.median(seconds) for seconds in times.values())
    print(f"a fit: {few:.2f} s with 8 declared, {many:.2f} s with 60; ratio {many / few:.2f}")


if __name__ == "__main__":
    starts(Path(sys.argv[2])) if sys.argv[1] == "starts" else candidates()
