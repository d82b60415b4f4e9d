"""Seeded studies for mixedlm_speed.py. Each gives its data and its plan."""

from pathlib import Path

import numpy as np
import pandas as pd

PBC = Path(__file__).parent.parent / "examples/pbc/search.toml"
SLOPES = "y ~ t + (t | id)"


def plan(formula, names, categorical=(), **search):
    return {
        "data": {"categorical": list(categorical)},
        "model": {"backend": "mixedlm", "formula": formula},
        "search": search,
        "candidates": [{"covariates": list(names)}],
    }


def study(subjects, visits, candidates, true, size=0.3):
    """Random slopes. Every other covariate is constant within subjects."""
    rng, ids = np.random.default_rng(1), np.repeat(np.arange(subjects), visits)
    t = rng.uniform(0, 5, len(ids))
    x = {
        f"x{k}": rng.normal(size=len(ids)) if k % 2 else rng.normal(size=subjects)[ids]
        for k in range(candidates)
    }
    random = rng.normal(size=(subjects, 2))[ids]
    y = random[:, 0] + 0.3 * random[:, 1] * t + rng.normal(size=len(ids))
    y += size * sum(x[f"x{k}"] for k in range(true))
    return pd.DataFrame({"id": ids, "t": t, "y": y, **x}).round(4), list(x)


def small():
    data, names = study(16, 6, 3, 1, size=1.5)
    return data, plan(SLOPES, names)


def simulated():
    data, names = study(16, 6, 3, 1, size=1.5)
    return data, plan(SLOPES, names, test="simulated")


def wide():
    data, names = study(300, 6, 200, 20)
    return data, plan(SLOPES, names)


def factor():
    data, names = study(1800, 5, 6, 3)
    centre = data["id"] % 450
    data["y"] += np.random.default_rng(2).normal(size=450)[centre]
    data["centre"] = centre.map("C{:03}".format)
    return data, plan("y ~ t + (1 | id)", [*names, "centre"])


def subset():
    """PBC's 13 covariates, and 17 noisy copies of its continuous ones."""
    continuous = ["age", "albumin", "alk_phos", "ast", "platelet", "protime"]
    names = ["treatment", "sex", "ascites", "hepato", "spiders", "edema", "stage", *continuous]
    data, rng = pd.read_csv(PBC.with_name("pbc.csv")).dropna(subset=names), np.random.default_rng(1)
    for number, name in enumerate((continuous * 3)[:17]):
        names.append(f"{name}_{number}")
        data[names[-1]] = data[name] + data[name].std() * rng.normal(size=len(data))
    formula = "log(bili) ~ years + (years | id)"
    return data, plan(formula, names, ["edema", "stage"], method="best_subset")


def million():
    data, names = study(10_000, 100, 50, 5)
    return data, plan(SLOPES, names, enter=1e-4)
