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
    """Each effect's degrees of freedom.

    The units are the subjects, less the coefficients of the parameter's typical value. A covariate
    that changes within subjects is judged by their occasions or, if the model has none, by the
    observations that their etas leave over.
    """
    subjects = int(layout.subjects[-1]) + 1
    places = layout.coordinates_by_effect()
    copies = max(eta.copies for eta in layout.population.etas)
    within = subjects * (copies - 1) or len(spec.observed) - subjects * layout.wiring.eta_count
    free = [term for term in layout.terms if term.fixed is None]
    by_effect = {}
    for effect, coordinates in places.items():
        slots = {term.slot for term in free if term.effect == effect}
        beside = {term.key for term in free if term.slot in slots}
        in_base = max(len(spec.spanned[slot]) or 1 for slot in slots)
        units = max(subjects, within) if np.isin(coordinates, layout.varying).any() else subjects
        by_effect[effect] = Stratum(units, max(0, units - in_base - len(beside)))
    return by_effect


def theta_strata(spec: Spec, layout: Layout) -> dict[str, Stratum]:
    """The degrees of freedom of the base model's thetas, whose units are the subjects too."""
    subjects = int(layout.subjects[-1]) + 1
    by_theta = {}
    for direction in layout.directions:
        beside = {t.key for t in layout.terms if t.fixed is None and t.slot in direction.slots}
        in_base = max([1, *(len(spec.spanned[slot]) for slot in direction.slots)])
        for theta in (
            layout.population.thetas[layout.population.free[i]] for i in direction.thetas
        ):
            if not theta.residual:
                by_theta[theta.name] = Stratum(subjects, max(0, subjects - in_base - len(beside)))
    return by_theta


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
    """Sentences on an eta that the model lacks, or on serial correlation of its residuals."""
    at = point.value.at
    population = layout.population
    observations = point.expansion.observations
    rows = np.flatnonzero(observations.censored == 0)
    rows = rows[np.lexsort((observations.endpoints[rows], observations.subjects[rows]))]
    scale = np.exp(-at.s / 2)
    residuals = ((observations.y - at.m) * scale)[rows]
    slopes = (at.a * scale)[:, rows]
    without_eta: dict[str, Floats] = {
        population.thetas[population.free[direction.thetas[0]]].name: slopes[index]
        for index, direction in enumerate(layout.directions[at.q :], at.q)
        if direction.thetas and slopes[index].any()
    }
    within = WithinResiduals(observations.subjects[rows], residuals, list(slopes[: at.q]))
    faults = []
    if names := within.omitted(without_eta):
        faults.append(
            f"Subjects differ in {listing(names)}, for which the base model has no eta, so null "
            f"effects enter too often. Add an eta to {names[0]}."
        )
    elif correlation := within.serial(1.0 * (np.diff(observations.endpoints[rows]) == 0)):
        faults.append(
            f"A subject's neighbouring residuals are correlated (by about {correlation:.2f}), so "
            "null effects may enter too often. Add the compartment, or the eta between occasions, "
            "that the base model lacks."
        )
    return faults


def robust(layout: Layout, point: Point) -> Mapping[str, float]:
    """By effect, the p-value of a sandwich test. A coordinate on its bound is left out."""
    free = np.flatnonzero(
        (point.x > layout.lower + 1e-3) & (point.x < layout.upper - 1e-3)
    ).tolist()
    places = {
        n: list(map(free.index, p))
        for n, p in layout.coordinates_by_effect().items()
        if set(p) <= set(free)
    }
    hessian = point.value.expected_hessian(point.value.scores.shape[1] <= MANY_CLUSTERS)
    scores = -point.value.scores[free].T
    return robust_p_values(point.x[free], scores, hessian[..., free, :][..., free], places)
