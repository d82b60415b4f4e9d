"""Helpers that many tests share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import tomli_w

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
FIXTURES = ROOT / "fixtures"
PBC_FORMULA = "log(bili) ~ years + (years | id)"
COVSTEP = [sys.executable, "-m", "covstep"]


def pbc():
    return pd.read_csv(EXAMPLES / "pbc/pbc.csv")


def pheno():
    return pd.read_csv(EXAMPLES / "phenobarbital/pheno.csv")


def overlap():
    return pd.read_csv(EXAMPLES / "overlap/overlap.csv")


def likelihoods(rows, **columns):
    """A recorded table from {effects: (loglik, parameters)}."""
    frame = pd.DataFrame(
        [(k, *v) for k, v in rows.items()], columns=["effects", "loglik", "parameters"]
    )
    return frame.assign(**columns)


def write_plan(folder, frame=None, **tables):
    if frame is not None:
        frame.to_csv(folder / "data.csv", index=False)
        tables["data"] = {"path": "data.csv", **tables.get("data", {})}
    path = folder / "search.toml"
    path.write_text(tomli_w.dumps(tables), encoding="utf-8")
    return path


def overlap_plan(
    folder, frame=None, covariates=None, formula="response ~ week + (1 | subject)", **tables
):
    return write_plan(
        folder,
        overlap() if frame is None else frame,
        model={"backend": "mixedlm", "formula": formula},
        candidates=[{"covariates": covariates or ["weight", "height", "size_score", "age", "arm"]}],
        **tables,
    )


def command(*arguments, **options):
    return subprocess.run(
        [*COVSTEP, *map(str, arguments)], capture_output=True, text=True, **options
    )


def rscript(script, *arguments):
    done = subprocess.run(
        ["Rscript", *map(str, (script, *arguments))], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(lives, processes))


def decisions(result):
    return result.comparisons[["step", "direction", "effect", "given", "df", "decision"]]


def contents(folder):
    """A run's outputs, without what tells a resumed run from a fresh one."""
    found = {p.name: p.read_bytes() for p in folder.iterdir() if not p.name.startswith("journal")}
    if "result.json" in found:
        found["result.json"] = {**json.loads(found["result.json"]), "fits": None}
    return found
