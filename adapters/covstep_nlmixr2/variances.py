"""What stands behind each test: its units, and whether the model's variances can be trusted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from covstep.adapter import Floats, Stratum, listing
from covstep_nlmixr2.effects.terms import Term
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.surface import Point
from covstep_nlmixr2.spec import Spec
from covstep_shared.variance_checks import MANY_CLUSTERS, WithinResiduals, robust_p_values


def strata(spec: Spec, layout: Layout) -> dict[str, Stratum]:
    """The units are the subjects, and the coefficients those of the parameter's typical value.

    A covariate that changes within subjects is judged by their occasions or, if the model has
    none, by the observations that their etas leave over.
    """
    subjects = int(layout.subjects[-1]) + 1
    places = layout.places()
    copies = max(eta.copies for eta in layout.population.etas)
    within = subjects * (copies - 1) or len(spec.observed) - subjects * layout.wiring.random
    free = [term for term in layout.terms if term.fixed is None]
    found = {}
    for effect, coordinates in places.items():
        slots = {term.slot for term in free if term.effect == effect}
        beside = {term.key for term in free if term.slot in slots}
        own = max(len(spec.spanned[slot]) or 1 for slot in slots)
        units = max(subjects, within) if np.isin(coordinates, layout.varying).any() else subjects
        found[effect] = Stratum(units, max(0, units - own - len(beside)))
    return found


def theta_strata(spec: Spec, layout: Layout) -> dict[str, Stratum]:
    """For the base model's thetas, of which the subjects are the units too."""
    subjects = int(layout.subjects[-1]) + 1
    found = {}
    for home in layout.directions:
        beside = {t.key for t in layout.terms if t.fixed is None and t.slot in home.slots}
        own = max([1, *(len(spec.spanned[slot]) for slot in home.slots)])
        for theta in (layout.population.thetas[layout.population.free[i]] for i in home.thetas):
            if not theta.residual:
                found[theta.name] = Stratum(subjects, max(0, subjects - own - len(beside)))
    return found


def permuted(spec: Spec, terms: Sequence[Term], rng: np.random.Generator) -> list[Term]:
    """Each subject gets another's covariate. One that changes is stretched over its records."""
    subjects = spec.engine.subjects
    sizes = np.bincount(subjects)
    starts = np.cumsum(sizes) - sizes
    donors = rng.permutation(len(sizes))[subjects]
    rank = np.arange(len(subjects)) - starts[subjects]
    rows = starts[donors] + rank * sizes[donors] // sizes[subjects]
    return [replace(term, values=term.values[rows]) for term in terms]


def examine(layout: Layout, point: Point) -> list[str]:
    at = point.value.at
    population = layout.population
    seen = point.expansion.observations
    rows = np.flatnonzero(seen.censored == 0)
    rows = rows[np.lexsort((seen.endpoints[rows], seen.subjects[rows]))]
    scale = np.exp(-at.s / 2)
    residuals = ((seen.y - at.m) * scale)[rows]
    slopes = (at.a * scale)[:, rows]
    without_eta: dict[str, Floats] = {
        population.thetas[population.free[direction.thetas[0]]].name: slopes[index]
        for index, direction in enumerate(layout.directions[at.q :], at.q)
        if direction.thetas and slopes[index].any()
    }
    within = WithinResiduals(seen.subjects[rows], residuals, list(slopes[: at.q]))
    found = []
    if names := within.omitted(without_eta):
        found.append(
            f"Subjects differ in {listing(names)}, for which the base model has no eta, so null "
            f"effects enter too often. Add an eta to {names[0]}."
        )
    elif correlation := within.serial(1.0 * (np.diff(seen.endpoints[rows]) == 0)):
        found.append(
            f"A subject's neighbouring residuals are correlated (by about {correlation:.2f}), so "
            "null effects may enter too often. Add the compartment, or the eta between occasions, "
            "that the base model lacks."
        )
    return found


def robust(layout: Layout, point: Point) -> Mapping[str, float]:
    free = np.flatnonzero(
        (point.x > layout.lower + 1e-3) & (point.x < layout.upper - 1e-3)
    ).tolist()
    places = {
        n: list(map(free.index, p)) for n, p in layout.places().items() if set(p) <= set(free)
    }
    hessian = point.value.expected_hessian(point.value.scores.shape[1] <= MANY_CLUSTERS)
    scores = -point.value.scores[free].T
    return robust_p_values(point.x[free], scores, hessian[..., free, :][..., free], places)
