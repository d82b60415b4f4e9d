"""Pharmacokinetic data from closed forms, and checks against plain nlmixr2."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr

from support import EXAMPLES, ROOT, rscript

R = ROOT / "tests/adapters/nlmixr2/R"
PHENO_MODEL = EXAMPLES / "phenobarbital/model.R"


def check_final(out, result, optimise=False):
    printed = rscript(R / "check_final.R", out, *(["optimise"] if optimise else []))
    plain, saved, errors, rows, *best = map(float, printed.rpartition("figures")[2].split())
    assert plain == pytest.approx(result.loglik, abs=0.05)
    assert saved == pytest.approx(result.loglik, abs=0.05)
    thetas = result.estimates.query("kind in ('fixed', 'residual')")
    assert errors == pytest.approx(thetas["se"].sum()), (errors, thetas)
    assert errors > 0
    assert rows >= result.records
    assert all(loglik < result.loglik + 0.05 for loglik in best)


def oral_data(subjects=24):
    """Clearance rises with `dose` (a covariate here), and the fraction absorbed with food."""
    rng, rows = np.random.default_rng(1), []
    for number in range(subjects):
        wt, marker = rng.uniform(50, 100), rng.uniform(1, 3)
        food = ['=fed"); stop("', "fasted"][number // 3 % 2]
        eta = rng.multivariate_normal([0, 0], [[0.06, 0.02], [0.02, 0.05]])
        cl = 4 * (wt / 70) ** 0.75 * np.exp(eta[0]) * (marker / 2) ** 1.2
        v, ka, share = 40 * wt / 70 * np.exp(eta[1]), 1.2, expit(1.5 if food != "fasted" else -1)
        k, t = cl / v, np.array([0.5, 1, 2, 4, 7, 11.5])
        scale = 100 * share * ka / (v * (ka - k))
        if number % 3 == 0:
            dose = {"CMT": 2, "RATE": 400}
            cp = 400 / cl * (1 - np.exp(-k * 0.25)) * np.exp(-k * (t - 0.25))
        elif number % 3 == 1:
            dose = {"CMT": 1, "SS": 1, "II": 12}
            cp = scale * (
                np.exp(-k * t) / (1 - np.exp(-12 * k)) - np.exp(-ka * t) / (1 - np.exp(-12 * ka))
            )
        else:
            dose = {"CMT": 1, "ADDL": 1, "II": 12}
            cp = scale * sum(np.exp(-k * u) - np.exp(-ka * u) for u in (t, t + 12))
            t = t + 12
        dv = cp + rng.normal(size=len(t)) * np.hypot(0.03, 0.1 * cp)
        same = {"ID": f"pt {subjects - number}", "WT": wt, "dose": marker, "with food?": food}
        rows.append({**same, "TIME": 0, "AMT": 100, "EVID": 1, "pi": rng.normal(), **dose})
        rows += [{**same, "TIME": x, "DV": y, "CMT": 2, "pi": rng.normal()} for x, y in zip(t, dv)]
    frame = pd.DataFrame(rows)
    return frame.fillna(dict.fromkeys(["AMT", "EVID", "RATE", "SS", "II", "ADDL"], 0))


def two_endpoint_data(subjects=24):
    """The baseline rises by 1.5 a year of age; low concentrations are censored."""
    rng, rows = np.random.default_rng(2), []
    for number in range(1, subjects + 1):
        age, t = rng.uniform(20, 60), np.array([0.5, 3, 8, 16, 30])
        cp = 2.5 * np.exp(-0.1 * np.exp(rng.normal(0, 0.3)) * t)
        e0, emax = 100 + 1.5 * (age - 40) + rng.normal(0, 7), ndtr(rng.normal(0, 0.3))
        effects = e0 * (1 - emax * cp / (1 + cp)) + rng.normal(0, 3, len(t))
        same = {"ID": number, "AGE": age, "AMT": 0, "EVID": 0, "CENS": 0}
        rows.append({**same, "TIME": 0, "AMT": 100, "EVID": 1, "CMT": "central"})
        for time, seen, effect in zip(t, cp * (1 + rng.normal(0, 0.15, len(t))), effects):
            rows.append(
                {**same, "TIME": time, "CMT": "cp", "DV": max(seen, 0.1), "CENS": int(seen < 0.1)}
            )
            rows.append({**same, "TIME": time, "CMT": "effect", "DV": effect})
    return pd.DataFrame(rows)


def occasion_data(subjects=20):
    """Clearance follows a marker that changes between the two occasions."""
    rng, rows = np.random.default_rng(3), []
    for number in range(1, subjects + 1):
        eta, sex = rng.normal(0, [0.3, 0.25]), ["female", "male"][number % 2]
        v, age = 40 * np.exp(eta[1]) * (0.9 if sex == "female" else 1), rng.uniform(20, 60)
        for occasion in (1, 2):
            marker, start = rng.uniform(30, 130), 500 * (occasion - 1)
            cl = 4 * np.exp(eta[0] + rng.normal(0, 0.2)) * marker / 80
            same = {"ID": number, "occ": occasion, "SEX": sex, "CRCL": marker, "AGE": age}
            rows.append({**same, "TIME": start, "AMT": 1e4, "EVID": 1})
            for t in (0.5, 4, 10, 20):
                dv = 1e4 / v * np.exp(-cl / v * t) * (1 + rng.normal(0, 0.1))
                rows.append({**same, "TIME": start + t, "AMT": 0, "EVID": 0, "DV": dv})
    return pd.DataFrame(rows)


def residual_data(subjects=16):
    """For residuals.R. Low values of the first endpoint are censored, and of the sixth cut off."""
    rng, rows = np.random.default_rng(4), []
    for number, x in enumerate(rng.normal(size=subjects), 1):
        a, k = np.exp(rng.normal([1.5 + 0.4 * x, -1.6], 0.25))
        for t in (0.5, 3, 7):
            y = a * np.exp(-k * t) * np.exp(rng.normal(0, 0.15, 9)) + [0, 0, 0, 0, 0, 0, 0, 0, 3]
            rows += [
                {"ID": number, "TIME": t, "X": x, "DVID": i, "DV": v} for i, v in enumerate(y, 1)
            ]
    data = pd.DataFrame(rows)
    low = data["DVID"].isin([1, 7]) & (data["DV"] < 1)
    limit = np.select([low & (data["DVID"] == 7), data["DVID"] == 6], [0, 0.01], np.nan)
    return data.assign(CENS=low.astype(int), DV=data["DV"].mask(low, 1), LIMIT=limit)


def lag_data(subjects=24):
    """Clearance and the rate of absorption rise with weight."""
    rng, rows = np.random.default_rng(5), []
    for number, wt in enumerate(rng.uniform(40, 110, subjects), 1):
        cl, v = 4 * (wt / 70) ** 1.5 * (1 + rng.normal(0, 0.2)), 40 * np.exp(rng.normal(0, 0.25))
        ka, t = 1.2 * wt / 70, np.array([0.25, 0.5, 1, 2, 4, 8, 12])
        since = np.maximum(t - 0.35 * np.exp(rng.normal(0, 0.25)), 0)
        cp = 100 * ka / (v * ka - cl) * (np.exp(-cl / v * since) - np.exp(-ka * since))
        dv = cp + rng.normal(size=len(t)) * np.hypot(0.03, 0.1 * cp)
        rows.append({"ID": number, "WT": wt, "TIME": 0, "AMT": 100})
        rows += [{"ID": number, "WT": wt, "TIME": x, "DV": y} for x, y in zip(t, dv)]
    return pd.DataFrame(rows)
