from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lmm_support import fit, simulate
from support import rscript

RANDOM = [
    "(1 | id)",
    "(t | id)",
    "(0 + t | id)",
    "(t || id)",
    "(t + z | id)",
    "(1 | site/id)",
    "(1 | id) + (1 | rater)",
    "(t | id) + (1 | rater)",
    "(t | site) + (1 | id)",
    "(t | id) + (z | rater)",
]


def design(seed):
    rng = np.random.default_rng([seed, 1])
    sds = rng.choice([0, 0.1, 1, 5], 2)
    data = simulate(seed, rng.integers(16, 60), rng.integers(6, 9), sds)
    for group in ("site", "rater"):
        data["y"] += rng.choice([0, 0.5, 2]) * rng.normal(size=8)[data[group]]
    return data.sample(frac=rng.uniform(0.7, 1), random_state=seed)


@pytest.mark.r
def test_60_random_designs_are_never_below_lme4_and_are_reported_as_by_lmertest(tmp_path):
    ours, models = {}, []
    for seed in range(60):
        data, random, file = design(seed), RANDOM[seed % len(RANDOM)], f"{seed}.csv"
        data.to_csv(tmp_path / file, index=False)
        ours[file] = fit(f"y ~ t + {random}", data, "x", "z", "arm")
        models.append({"file": file, "formula": f"y ~ t + x + z + arm + {random}"})
    pd.DataFrame(models).to_csv(tmp_path / "models.csv")
    rscript(Path(__file__).with_name("lme4_fits.R"), tmp_path)

    compared = 0
    for file, theirs in pd.read_csv(tmp_path / "lme4.csv").groupby("file"):
        result, first = ours.pop(file), theirs.iloc[0]
        assert result.complete, file
        assert result.loglik >= first["loglik"] - 1e-4, file
        assert result.fits["parameters"][1] == first["parameters"], file
        rows = result.estimates.query("kind == 'fixed'")
        agrees = np.allclose(rows["se"], theirs["se"], rtol=1e-3)
        # At a boundary lme4 can stop a little short.
        assert agrees or first["singular"], file
        if agrees:
            compared += 1
            assert rows["df"].tolist() == pytest.approx(theirs["df"].tolist(), rel=0.02), file
            assert rows["value"].tolist() == pytest.approx(theirs["value"].tolist(), abs=2e-3), file
            assert rows["plain_p_value"].tolist() == pytest.approx(theirs["p"].tolist(), abs=2e-3)
    assert not ours
    assert compared > 50
