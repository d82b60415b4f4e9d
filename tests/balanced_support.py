"""A balanced study with one random intercept, in which every figure has a closed form.

Subject-level effects are least squares on the subjects' means, and the slope on time is least
squares within subjects. Nothing here uses covstep.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import stats

VISITS = 4
FORMULA = "y ~ t + (1 | id)"
TIMES = np.arange(VISITS) - 1.5


def study(subjects=20, seed=10):
    rng, ids = np.random.default_rng(seed), np.arange(subjects).repeat(VISITS)
    a, b, c = rng.normal(size=(3, subjects))
    frame = pd.DataFrame({"a": 10 + 2 * a, "b": b, "c": 0.9 * a + 0.45 * c})
    frame["arm"] = np.resize(["control", "drug"], subjects)
    level = 2.4 * a + 0.5 * b + 1.1 * (frame["arm"] == "drug") + rng.normal(size=subjects)
    frame = frame.iloc[ids].assign(id=ids, t=np.tile(TIMES, subjects)).reset_index(drop=True)
    return frame.assign(y=level.to_numpy()[ids] + 0.3 * frame["t"] + rng.normal(size=len(ids)))


def design(frame, names):
    """A row for each subject."""
    first = frame.iloc[::VISITS]
    columns = {"(Intercept)": np.ones(len(first))}
    for name in names:
        own = (first[name] == "drug") * 1.0 if name == "arm" else first[name]
        columns["arm[drug]" if name == "arm" else name] = own.to_numpy()
    return pd.DataFrame(columns)


@dataclass
class Model:
    frame: pd.DataFrame
    names: list

    def __post_init__(self):
        y = self.frame["y"].to_numpy().reshape(-1, VISITS)
        self.n = len(y)
        self.between = sm.OLS(y.mean(axis=1), design(self.frame, self.names)).fit()
        self.slope = (y @ TIMES).mean() / (TIMES @ TIMES)
        self.within = ((y - y.mean(axis=1, keepdims=True) - self.slope * TIMES) ** 2).sum()
        self.within_df = self.n * (VISITS - 1) - 1
        self.parameters = len(self.names) + 4

    def variances(self, reml):
        """Of the intercepts, and of the residuals."""
        residual = self.within / (self.within_df + (not reml))
        of_means = self.between.ssr / (self.between.df_resid if reml else self.n)
        return of_means - residual / VISITS, residual

    def marginal_residuals(self, frame):
        means = design(frame, self.names).to_numpy() @ self.between.params.to_numpy()
        return frame["y"].to_numpy().reshape(-1, VISITS) - means[:, None] - self.slope * TIMES

    def logliks(self, frame):
        """Of each subject, at the ML estimates."""
        intercepts, residual = self.variances(reml=False)
        normal = stats.multivariate_normal(cov=intercepts + residual * np.eye(VISITS))
        return np.atleast_1d(normal.logpdf(self.marginal_residuals(frame)))

    @property
    def loglik(self):
        return self.logliks(self.frame).sum()

    def p_value(self, name):
        return self.between.pvalues["arm[drug]" if name == "arm" else name]


def forward(frame, candidates, forced, level):
    """The models that forward selection passes through."""
    path = [list(forced)]
    while left := [name for name in candidates if name not in path[-1]]:
        p_values = {name: Model(frame, [*path[-1], name]).p_value(name) for name in left}
        if p_values[best := min(p_values, key=p_values.get)] >= level:
            break
        path.append([*path[-1], best])
    return path
