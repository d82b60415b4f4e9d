"""Simulates a pooled study with months of dosing, as a case for nlmixr2_speed.py.

Usage: python benchmarks/large_studies.py DESIGN SUBJECTS FOLDER [--seed N] [--row-each]

Creatinine clearance is measured again at each visit. The true effects are cl~power(WT),
v~power(WT), cl~power(CRCL) and cl~factor(RACE). Nothing here uses covstep.
"""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from scipy.integrate import solve_ivp
from scipy.linalg import expm

VISITS = (0, 14, 28, 56, 84, 112, 168)
WINDOWS = np.array([[0.3, 1.5], [2, 5], [6, 12], [20, 23.8]])
RACES = {"white": 0.0, "asian": -0.25, "black": 0.15, "other": 0.0}


@dataclass(frozen=True)
class Design:
    """`flows` gives each (source, target, rate) from cl, v and a third random factor."""

    flows: Callable
    parameters: tuple[str, ...]
    observed: tuple[int, ...] = (1,)
    volume: float = 60.0
    interval: float = 24.0
    infusion_hours: float = 0.0
    occasion_sd: float = 0.0
    vmax: float = 0.0
    additive_sd: float = 0.01


def oral(cl, v, factor):
    return [(0, 1, factor), (1, None, cl / v), (1, 2, 8 / v), (2, 1, 8 / 150)]


def infusion(cl, v, factor):
    q = 25 * factor**0.5
    return [(0, None, cl / v), (0, 1, q / v), (1, 0, q / 40), (0, 2, 2 / v), (2, 0, 2 / 150)]


def transit(cl, v, factor):
    return [*((i, i + 1, 2.5 * factor) for i in range(4)), (4, None, cl / v)]


def metabolite(cl, v, factor):
    return [(0, 1, factor), (1, 2, cl / v), (2, None, 3 * factor**0.5 / 40)]


DESIGNS = {
    "oral": Design(oral, ("cl", "v", "ka")),
    "saturable": Design(oral, ("cl", "v", "ka"), vmax=6.0),
    "infusion": Design(infusion, ("cl", "v", "q"), (0,), 12.0, 168.0, 1.0, additive_sd=0),
    "transit": Design(transit, ("cl", "v", "ktr"), (4,), occasion_sd=0.2),
    "metabolite": Design(metabolite, ("cl", "v", "clm"), (1, 2), additive_sd=0),
}


def covariates(rng):
    female = int(rng.random() < 0.45)
    height = rng.normal(163 if female else 176, 7)
    liver = rng.normal(size=2) @ [[0.45, 0.25], [0, 0.25]]
    return {
        "WT": round(rng.lognormal(3.28, 0.18) * (height / 100) ** 2, 1),
        "AGE": round(rng.uniform(25, 85)),
        "SEX": female,
        "RACE": rng.choice(list(RACES), p=[0.6, 0.2, 0.14, 0.06]),
        "HT": round(height),
        "ALB": round(rng.normal(41, 4), 1),
        "ALT": round(25 * np.exp(liver[0]), 1),
        "AST": round(25 * np.exp(liver[1]), 1),
        "BILI": round(rng.lognormal(2.2, 0.4), 1),
        "SMOKE": int(rng.random() < 0.2),
        "PPI": int(rng.random() < 0.25),
    }


def advanced(design, flows, v, amounts, hours):
    """The amounts so many hours on. The last entry is the rate of infusion."""
    matrix = np.zeros((len(amounts),) * 2)
    matrix[0, -1] = 1
    for source, target, rate in flows:
        matrix[source, source] -= rate
        if target is not None:
            matrix[target, source] += rate
    if not design.vmax:
        return expm(matrix * hours) @ amounts

    def slopes(_, x):
        return matrix @ x - np.eye(len(x))[1] * design.vmax * x[1] / (0.7 * v + x[1])

    return solve_ivp(slopes, [0, hours], amounts, "DOP853", rtol=1e-6, atol=1e-7).y[:, -1]


def subject_rows(design, rng, row_each):
    own = covariates(rng)
    size = own["WT"] / 75
    usual_cl = 5 * size**0.75 * rng.lognormal(RACES[own["RACE"]], 0.3)
    v = design.volume * size * rng.lognormal(0, 0.25)
    factor = rng.lognormal(0, 0.5)
    usual_crcl = (140 - own["AGE"]) * size * rng.lognormal(-0.16 * own["SEX"], 0.25)
    dose = rng.choice([50, 100, 200])
    visits = 24.0 * np.array(VISITS[: rng.choice([3, 5, 7], p=[0.2, 0.4, 0.4])])
    possible = (visits[:, None] + rng.uniform(*WINDOWS.T, (len(visits), 4))).round(2)
    samples = rng.choice(possible.ravel(), rng.integers(2, 13), replace=False)

    amounts = np.zeros(6)
    for number, (visit, end) in enumerate(pairwise([*visits, visits[-1] + design.interval])):
        if number < 3:
            cl = usual_cl * rng.lognormal(0, design.occasion_sd)
        own |= {"CRCL": round(usual_crcl * rng.lognormal(0, 0.12), 1), "OCC": min(number, 2) + 1}
        flows = design.flows(cl * (own["CRCL"] / 90) ** 0.4, v, factor)
        doses = np.arange(visit, end, design.interval)
        events = [(time, "dose") for time in doses]
        events += [
            (time + design.infusion_hours, "stop") for time in doses if design.infusion_hours
        ]
        events += [(time, "sample") for time in samples if visit < time < end]
        now = visit
        for time, kind in sorted([*events, (end, "visit")]):
            amounts = advanced(design, flows, v, amounts, time - now)
            now = time
            if kind == "stop":
                amounts[-1] = 0
            if kind == "dose":
                rate = dose / design.infusion_hours if design.infusion_hours else 0
                amounts[-1 if rate else 0] += rate or dose
                more = 0 if row_each else len(doses) - 1
                series = {"ADDL": more, "II": design.interval * bool(more), "RATE": rate}
                if row_each or time == visit:
                    yield own | series | {"TIME": time, "EVID": 1, "AMT": dose}
            for dvid, place in enumerate(design.observed if kind == "sample" else (), 1):
                mean = amounts[place] / (v if dvid == 1 else 40)
                seen = rng.normal(mean, np.hypot(0.2 * mean, design.additive_sd))
                yield own | {"TIME": time, "EVID": 0, "DV": float(f"{seen:.4g}"), "DVID": dvid}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("design", choices=DESIGNS)
    parser.add_argument("subjects", type=int)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--row-each", action="store_true", help="a row for each dose, not ADDL")
    arguments = parser.parse_args()
    design = DESIGNS[arguments.design]
    rng = np.random.default_rng(arguments.seed)
    rows = [
        {"ID": number, **row}
        for number in range(1, arguments.subjects + 1)
        for row in subject_rows(design, rng, arguments.row_each)
    ]
    data = pd.DataFrame(rows).drop(columns=[] if len(design.observed) > 1 else ["DVID"])
    plan = {
        "data": {"path": "pk.csv"},
        "model": {"backend": "nlmixr2", "file": "base.R"},
        "search": {"method": "scm", "enter": 0.01, "stay": 0.001},
        "candidates": [{"parameters": design.parameters, "covariates": [*covariates(rng), "CRCL"]}],
    }
    arguments.folder.mkdir(parents=True, exist_ok=True)
    data.to_csv(arguments.folder / "pk.csv", index=False, na_rep=".")
    (arguments.folder / "search.toml").write_text(tomli_w.dumps(plan))
    model = Path(__file__).with_name("large") / f"{arguments.design}.R"
    shutil.copy(model, arguments.folder / "base.R")


if __name__ == "__main__":
    main()
