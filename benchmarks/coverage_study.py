"""How often an interval holds the truth, given that its effect was selected.

Usage: python benchmarks/coverage_study.py linear | nlmixr2 [--studies N] [--method M]

Covariates belong to subjects, and neighbours are correlated by 0.5. The truth is the coefficient
in the selected model: the regression of the subjects' true shifts on its covariates.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

import covstep
from covstep.plan import Plan
from covstep.results.intervals import Adjuster
from covstep.rules.selection import Selection
from covstep.running.checked import checked
from covstep.running.driver import Driver
from covstep.running.samples import Sample
from covstep.running.workers import Borrowed, Host
from covstep_nlmixr2.export.summary import own_summary
from level_study import pharmacokinetics

SUBJECTS = 60
SIZES = {"strong": 7.0, "null1": 0.0, "weak": 2.0, "null2": 0.0, "null3": 0.0, "null4": 0.0}
"""In standard errors of a lone covariate."""


def covariates(rng, count):
    place = np.arange(len(SIZES))
    x = rng.multivariate_normal(0 * place, 0.5 ** np.abs(place - place[:, None]), count)
    frame = pd.DataFrame(x, columns=list(SIZES))
    frame["factor"] = np.array(list("abc"))[np.arange(count) % 3]
    shifts = x @ list(SIZES.values()) + 4.0 * (frame["factor"] == "c").to_numpy()
    return frame, shifts / np.sqrt(SUBJECTS)


def judged(estimates, frame, shifts):
    rows = estimates[estimates["interval"].isin(["adjusted", "unadjusted"])]
    names = [next(name for name in frame if name in effect) for effect in rows["effect"]]
    columns = [
        frame[name] == estimate.rstrip("]")[-1] if name == "factor" else frame[name]
        for name, estimate in zip(names, rows["name"])
    ]
    design = np.column_stack([np.ones(len(frame)), *columns])
    truth = np.linalg.lstsq(design, shifts)[0][1:]
    return pd.DataFrame(
        {
            "kind": [name.rstrip("1234") for name in names],
            "adjusted": (rows["low"] < truth) & (truth < rows["high"]),
            "plain": (rows["plain_low"] < truth) & (truth < rows["plain_high"]),
            "width": (rows["high"] - rows["low"]) / (rows["plain_high"] - rows["plain_low"]),
            "unadjusted": rows["interval"] == "unadjusted",
        }
    )


def linear(studies, method):
    rng, ids = np.random.default_rng(1), np.arange(SUBJECTS).repeat(4)
    for _ in range(studies or 1000):
        frame, shifts = covariates(rng, SUBJECTS)
        y = (shifts + 0.87 * rng.normal(size=SUBJECTS))[ids] + rng.normal(size=len(ids))
        data = frame.iloc[ids].assign(id=ids, y=y)
        result = covstep.search("y ~ 1 + (1 | id)", data, list(frame), method=method)
        yield judged(result.estimates, frame, shifts)


def nlmixr2(studies, method):
    """One long data set is checked and compiled once. Each study is a sample of its subjects."""
    rng, count = np.random.default_rng(2), studies or 200
    frame, shifts = covariates(rng, count * SUBJECTS)
    data = pharmacokinetics(rng, len(frame), False, shifts := 0.25 * shifts).join(frame, on="ID")
    plan = {
        "model": {"backend": "nlmixr2", "file": "one_compartment.R"},
        "candidates": [{"parameters": ["cl"], "covariates": list(frame), "forms": ["exponential"]}],
        "search": {"method": method},
    }
    with (
        checked(Plan.parse(plan, ""), Path(__file__).parent, data) as case,
        closing(Host(case.backend, case.problem)) as host,
        host.fitter() as whole,
    ):
        for chosen in np.arange(len(frame)).reshape(count, -1):
            fitter = Sample.of(case.problem.units, chosen).fitter(whole)
            driver = Driver(case.space, Borrowed(fitter))
            final = (trace := driver.run(case.rules)).final
            # Without the plain nlmixr2 fit of the exported model, which would be compiled anew.
            surface = fitter._surface(case.space.whole(final.model))
            summary = own_summary(fitter._spec, surface, final, True)[0]
            selection = Selection(case.space, case.rules, trace, driver.used, summary.quadratic)
            estimates = pd.DataFrame(Adjuster(summary, final, selection).estimates())
            yield judged(estimates, frame.iloc[chosen], shifts[chosen])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["linear", "nlmixr2"])
    parser.add_argument("--studies", type=int)
    parser.add_argument("--method", default="stepwise")
    arguments = parser.parse_args()
    part = {"linear": linear, "nlmixr2": nlmixr2}[arguments.part]
    found = pd.concat(part(arguments.studies, arguments.method)).groupby("kind")
    summary = {"adjusted": "mean", "plain": "mean", "width": "median", "unadjusted": "sum"}
    print(found.agg(summary).assign(intervals=found.size()).round(3).to_string())
