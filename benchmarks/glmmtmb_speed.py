"""The whole command against a plain glmmTMB loop and a glmer loop over the same models.

Usage: python benchmarks/glmmtmb_speed.py [SUBJECTS...]

Each is a new process on one core, so start-up counts. The studies are seeded Poisson counts with
five visits, a random slope and twelve candidates.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

FORMULA = "y ~ t + (t | id)"


def study(subjects):
    rng, ids = np.random.default_rng(subjects), np.arange(subjects).repeat(5)
    x, t = rng.normal(size=(subjects, 12))[ids], np.tile(np.linspace(0, 1, 5), subjects)
    random = rng.normal(0, 0.5, (2, subjects))[:, ids]
    eta = 1 + x[:, :4] @ [0.5, 0.4, 0.3, 0.3] + random[0] + random[1] * t
    return pd.DataFrame(x).add_prefix("x").assign(id=ids, t=t, y=rng.poisson(np.exp(eta)))


def timed(*command):
    began, limits = time.perf_counter(), {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, check=True, env=os.environ | limits
    )
    return time.perf_counter() - began, done.stdout


for subjects in map(int, sys.argv[1:] or [60, 600]):
    with tempfile.TemporaryDirectory() as scratch:
        folder, data = Path(scratch), study(subjects)
        data.to_csv(folder / "data.csv", index=False)
        plan = {
            "data": {"path": "data.csv"},
            "model": {"backend": "glmmtmb", "formula": FORMULA, "family": "poisson"},
            "candidates": [{"covariates": list(data)[:12]}],
        }
        (folder / "search.toml").write_text(tomli_w.dumps(plan))
        run = ["run", folder / "search.toml", "--out", folder / "out", "--jobs", 1, "--no-report"]
        ours, _ = timed(sys.executable, "-m", "covstep", *run)
        fits = pd.read_csv(folder / "out/fits.csv")
        print(f"{len(data)} records, {len(fits)} fits: covstep {ours:.1f} s")
        for peer in ("glmmTMB", "glmer"):
            loop = Path(__file__).with_name("glmm_loop.R")
            theirs, printed = timed("Rscript", loop, folder, FORMULA, peer)
            gaps = np.array(printed.split(), dtype=float) - fits["loglik"]
            print(
                f"  {peer} {theirs:.1f} s, ratio {theirs / ours:.1f};",
                f"its loglik is {gaps.min():+.4f} to {gaps.max():+.4f} from ours",
                flush=True,
            )
