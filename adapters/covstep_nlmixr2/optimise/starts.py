"""Places to start a fit from."""

from collections.abc import Callable

import numpy as np

from covstep.adapter import Fit, Floats
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.surface import Surface

Start = Callable[[Surface], tuple[Floats, Floats | None]]
"""Gives x, and the modes if x is a nearby model's optimum."""


def _inside(layout: Layout, x: Floats, moved: Floats) -> Floats:
    """`moved`, but at most half way from `x` to each bound."""
    return np.asarray(np.clip(moved, (x + layout.lower) / 2, (x + layout.upper) / 2))


def scattered(layout: Layout, x: Floats, seed: int) -> Floats:
    """A random point around `x`."""
    # Coefficients are per standard deviation of the covariate, where 0.1 is a large effect.
    spread = np.where(np.arange(len(x)) < layout.base_size, 0.4, 0.1)
    return _inside(layout, x, x + spread * np.random.default_rng(seed).standard_normal(len(x)))


def surveyed(surface: Surface, x: Floats) -> Floats:
    """A random search around poor initial values, for the thetas that predict the data best."""
    layout = surface.layout
    rng = np.random.default_rng(0)
    structural = np.zeros(len(x))
    population = layout.population
    structural[: len(population.free)] = [
        not population.thetas[i].residual for i in population.free
    ]
    for spread in (1.5, 0.7, 0.3):
        moves = spread * structural * rng.standard_normal((20, len(x)))
        trials = [x, *(_inside(layout, x, x + move) for move in moves)]
        z = np.array([layout.prior(trial).mean for trial in trials])
        _, (mean, variance, y, *_) = surface.predictor.moments(layout, surface.everyone, z)
        # A Cauchy loss, since some predictions may be far off at every trial.
        variance = variance + (variance == 0)
        loss = (2 * np.log1p((y - mean) ** 2 / variance) + np.log(variance)).sum(axis=1)
        x = trials[np.nan_to_num(loss, nan=np.inf).argmin()]
    return x


def from_parent(parent: Fit, with_starts: bool = False) -> Start:
    """Starts at the parent's optimum. A new coefficient is null, or at its form's start."""

    def start(surface: Surface) -> tuple[Floats, Floats]:
        starts = surface.layout.starts if with_starts else {}
        return surface.layout.warm_start(
            parent.warm | {"coefficients": starts | parent.warm["coefficients"]}
        )

    return start


def from_initial_values(surface: Surface) -> tuple[Floats, None]:
    population = surface.layout.population
    return surface.layout.start(population.initial_thetas, population.initial_omega), None


def from_survey(surface: Surface) -> tuple[Floats, None]:
    return surveyed(surface, from_initial_values(surface)[0]), None


def from_scattered(centre: Start, seed: int) -> Start:
    return lambda surface: (scattered(surface.layout, centre(surface)[0], seed), None)
