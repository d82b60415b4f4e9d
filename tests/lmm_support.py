"""Simulated linear mixed data, and a likelihood that shares no code with the adapter."""

import numpy as np
import pandas as pd
from scipy.optimize import minimize

import covstep


def simulate(seed=0, subjects=40, visits=5, sds=(1.0, 0.5)):
    rng = np.random.default_rng(seed)
    ids, count = np.repeat(np.arange(subjects), visits), subjects * visits
    data = pd.DataFrame({"id": ids, "site": ids % 8, "rater": rng.integers(0, 7, count)})
    data["t"] = np.tile(np.arange(visits), subjects) + rng.uniform(0, 0.5, count)
    data["x"], data["z"] = rng.normal(size=subjects)[ids], rng.uniform(1, 3, count)
    data["arm"] = rng.choice(["a", "b", "c"], subjects)[ids]
    random = rng.normal(size=(subjects, 2))[ids] * sds
    data["y"] = random[:, 0] + (0.3 + random[:, 1]) * data["t"] + data["x"] + rng.normal(size=count)
    return data


def fit(formula, data, *terms, **settings):
    """The result whose final model holds every term."""
    return covstep.search(formula, data, terms, method="forward", start=list(terms), **settings)


def dense_loglik(y, x, blocks):
    """Maximise the likelihood with V written out. `blocks` are (group labels, columns) pairs."""
    y, n = np.asarray(y), len(y)
    x = np.column_stack([np.ones(n), *x]).astype(float)
    blocks = [(np.equal.outer(*[np.asarray(g)] * 2), np.column_stack(z)) for g, z in blocks]
    counts = [z.shape[1] * (z.shape[1] + 1) // 2 for _, z in blocks]

    def deviance(theta):
        v = np.eye(n)
        for (same, z), part in zip(blocks, np.split(theta, np.cumsum(counts))):
            root = np.zeros((z.shape[1],) * 2)
            root[np.tril_indices(len(root))] = part
            v += same * (z @ root @ root.T @ z.T)
        lower = np.linalg.cholesky(v)
        white = np.linalg.solve(lower, np.column_stack([x, y]))
        residual = white[:, -1] - white[:, :-1] @ np.linalg.lstsq(white[:, :-1], white[:, -1])[0]
        return 2 * np.log(lower.diagonal()).sum() + n * np.log(residual @ residual / n)

    best = min(minimize(deviance, np.full(sum(counts), start)).fun for start in (0.2, 1.0))
    return -(best + n * (1 + np.log(2 * np.pi))) / 2


class MlEstimates(dict):
    """An observer: by each model's label, the ML estimates that the search compared."""

    @covstep.hookimpl
    def covstep_fit_finished(self, label, fit):
        self[label] = fit.estimates
