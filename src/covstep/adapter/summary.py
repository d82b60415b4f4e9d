"""One fitted model in full, in terms that need no knowledge of its backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd
from scipy.special import ndtri

from covstep.rules.quadratic import Quadratic
from covstep.rules.reference import Stratum

Z95 = float(ndtri(0.975))
"""The normal quantile of a 95% interval."""


@dataclass(frozen=True)
class Estimate:
    """One parameter of a fitted model."""

    name: str
    value: float
    kind: Literal["fixed", "variance", "correlation", "residual"] = "fixed"
    se: float | None = None
    estimated: bool = True
    """False if the user fixed it."""
    effect: str | None = None
    """The candidate that it is a coefficient of."""
    shrinkage: float | None = None
    """For a variance: 1 - sd(predicted random effects) / sqrt(value)."""
    null: float | None = 0.0
    """For a fixed effect, the value that its p-value is against. None if there is none."""
    label: str = ""
    """The model's own words for it, with its unit."""
    scale: Literal["", "log", "logit"] = ""
    """Of the parameter, on which this is its typical value or its variance."""
    key: str = ""
    """Its name in `Fit.estimates`, if that is another."""
    stratum: Stratum | None = None
    """What its interval and p-value rest on, if not the stratum of its effect in `Fit.strata`.
    They use t on `residual_df`, and `se` times the root of `units` over `residual_df`, which undoes
    the bias of ML. With REML give the df for both."""


@dataclass(frozen=True)
class Contrast:
    """One row of the forest plot: what a covariate value does, against the reference."""

    effect: str
    label: str
    value: float
    low: float | None
    high: float | None
    """`Z95` standard errors from the value, or from a ratio's log. The engine widens them by t."""
    scale: Literal["ratio", "difference"]
    weights: dict[str, float] = field(default_factory=dict)
    """By estimate, the slope of the value, or of anything that rises with it."""
    stratum: Stratum | None = None
    """As for an `Estimate`."""


@dataclass(frozen=True)
class Summary:
    """One model in full. Leave out what the backend cannot give."""

    equations: tuple[str, ...] = ()
    estimates: tuple[Estimate, ...] = ()
    contrasts: tuple[Contrast, ...] = ()
    random_effects: pd.DataFrame | None = None
    """Columns: group, level, term, value."""
    residuals: pd.DataFrame | None = None
    """Columns: row, subject, observed, population, individual, residual, standardised; and where
    they apply, endpoint and time."""
    flags: tuple[str, ...] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    covariance: pd.DataFrame | None = None
    """Of the estimates, with their names on both axes."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The report's words for this backend: what a contrast's "difference" is a change in, and
    sentences on its "contrasts", "reference", "residuals" and "standard errors"."""
    robust: Mapping[str, float] = field(default_factory=dict)
    """By effect, the p-value of a test that does not trust the model's variances."""
    quadratic: Quadratic | None = None
    """About the final model. Without it, intervals are not adjusted for the search."""
    failure: str = ""
    """Why it is not whole, or not to be trusted. The search is then not complete, and a resumed
    run tries again."""
