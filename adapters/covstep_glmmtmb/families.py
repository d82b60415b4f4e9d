"""Distributions and links. A new one is one entry."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtr, ndtri

from covstep.adapter import Floats


@dataclass(frozen=True)
class Link:
    """From the mean to the linear predictor, and back."""

    forward: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]
    has_units: bool = False
    """Whether the linear predictor's size depends on the response's unit."""


LINKS = {
    "identity": Link(np.positive, np.positive, has_units=True),
    "log": Link(np.log, np.exp),
    "logit": Link(logit, expit),
    "probit": Link(ndtri, ndtr),
    "cloglog": Link(lambda mu: np.log(-np.log1p(-mu)), lambda eta: -np.expm1(-np.exp(eta))),
    "inverse": Link(np.reciprocal, np.reciprocal, has_units=True),
    "sqrt": Link(np.sqrt, np.square, has_units=True),
}


@dataclass(frozen=True)
class Family:
    """One of glmmTMB's families."""

    links: tuple[str, ...]
    """The first is R's default."""
    allows: Callable[[Floats], NDArray[np.bool_]]
    """Which responses it can have, and below, the same in words."""
    needs: str
    variance: Callable[[Floats, Floats], Floats]
    """From the mean and the exponential of the dispersion model."""
    dispersion: str = ""
    """What that exponential is. Empty if the family has none."""
    ratio: str = "Ratio of means"
    """What a contrast is under the log link."""


def _is_count(y: Floats) -> NDArray[np.bool_]:
    return np.asarray((y >= 0) & (np.abs(y - y.round()) < 1e-6))


_COUNT = ("log", "sqrt", "identity"), _is_count, "a count: a whole number, and not negative"
_SHARES = ("logit", "probit", "cloglog")
FAMILIES = {
    "gaussian": Family(
        ("identity", "log", "inverse"), np.isfinite, "a number", lambda mu, d: d**2, "sd(residual)"
    ),
    "binomial": Family(
        (*_SHARES, "log"),
        _is_count,
        "0 or 1, cbind(successes, failures), or a share whose trials are the `weights`",
        lambda mu, d: mu * (1 - mu),
        ratio="Risk ratio",
    ),
    "poisson": Family(*_COUNT, lambda mu, d: mu, ratio="Rate ratio"),
    "nbinom1": Family(*_COUNT, lambda mu, d: mu * (1 + d), "dispersion", "Rate ratio"),
    "nbinom2": Family(*_COUNT, lambda mu, d: mu + mu**2 / d, "dispersion", "Rate ratio"),
    "Gamma": Family(
        ("inverse", "log", "identity"), lambda y: y > 0, "above 0", lambda mu, d: mu**2 / d, "shape"
    ),
    "beta": Family(
        _SHARES,
        lambda y: (y > 0) & (y < 1),
        "between 0 and 1",
        lambda mu, d: mu * (1 - mu) / (1 + d),
        "precision",
    ),
}
