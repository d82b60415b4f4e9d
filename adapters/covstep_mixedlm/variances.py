"""Whether the model's variances are right, and responses simulated from them."""

from collections.abc import Sequence

import numpy as np

from covstep.adapter import Floats, Ints, listing
from covstep_mixedlm.numerics.deviance import Fitted
from covstep_mixedlm.spec import Grouping, Spec
from covstep_shared.formula.study import resampling_units
from covstep_shared.variance_checks import MANY_CLUSTERS, WithinResiduals, robust_p_values

MOST_RECORDS = 20_000
"""More would find only faults too small to matter."""


def simulate(
    groupings: Sequence[Grouping], roots: Sequence[Floats], rng: np.random.Generator
) -> Floats:
    """A response from the model with these roots of Psi, no fixed effects and sigma = 1.

    A drop depends neither on the fixed effects that both models have, nor on the scale.
    """
    noise = rng.standard_normal(len(groupings[0].codes))
    for grouping, root in zip(groupings, roots):
        effects = rng.standard_normal((grouping.levels, grouping.size)) @ root.T
        noise += np.vecdot(grouping.z, effects[grouping.codes])
    return noise


def examine(spec: Spec, columns: Ints, fitted: Fitted) -> list[str]:
    """Sentences on skewed counts, an omitted random slope, and serial correlation."""
    records = spec.records
    subject = spec.records.subject
    subjects = records.subjects.codes
    in_base = [
        name for term in spec.formula.fixed for variable in term for name in variable.columns
    ]
    varying = {
        name: records.columns[name].values
        for name in dict.fromkeys([*in_base, *records.covariates])
        if len(records.columns[name].levels or ()) < 3 and records.varies_within_subjects(name)
    }
    time = next((name for name in in_base if name in varying), None)
    rows = np.flatnonzero(subjects <= subjects.max() * MOST_RECORDS / len(subjects))
    rows = rows[np.lexsort((varying[time][rows] if time else rows, subjects[rows]))]

    residuals = spec.residuals(columns, fitted.contrast)
    random = list[Floats]()
    for grouping, (effects,) in zip(spec.groupings, fitted.predicted(fitted.contrast)):
        level_of_subject = np.empty(subjects.max() + 1, dtype=np.intp)
        level_of_subject[subjects] = grouping.codes
        if (level_of_subject[subjects] == grouping.codes).all():
            random += list(grouping.z[rows].T)
        else:
            residuals = residuals - np.vecdot(grouping.z, effects.T[grouping.codes])
    within = WithinResiduals(subjects[rows], residuals[rows], random)
    faults = []
    y = spec.response
    if 0 <= y.min() < 5 and not (y % 1).any() and ((y - y.mean()) ** 3).mean() > y.std() ** 3:
        faults.append(
            f"{spec.formula.response.text} looks like skewed counts, which a normal error does not "
            'suit, so no test can be trusted. Use family = "nbinom2" or "poisson", with backend = '
            '"glmmtmb".'
        )
    if slopes := within.omitted({name: values[rows] for name, values in varying.items()}):
        faults.append(
            f"The slope of {listing(slopes)} differs between subjects, and the base model does not "
            f"allow for that, so null effects enter too often. Add ({slopes[0]} | {subject})."
        )
        within = WithinResiduals(
            subjects[rows], residuals[rows], [*random, varying[slopes[0]][rows]]
        )
    if correlation := within.serial():
        faults.append(
            f"A subject's neighbouring residuals are correlated (by about {correlation:.2f}), so "
            "null effects enter too often. Mend the shape of the trend, or add "
            f"ar1(0 + factor({time or 'visit'}) | {subject}), "
            'with backend = "glmmtmb".'
        )
    return faults


def robust(spec: Spec, effects: Sequence[str], columns: Ints, fitted: Fitted) -> dict[str, float]:
    """By effect, the p-value of a cluster-robust test. Empty if the factors are crossed."""
    if isinstance(units := resampling_units(spec.records), str) or not effects:
        return {}

    def times_vinv(values: Floats, weights: Floats) -> Floats:
        """inv(V) x = x - Z Psi Z' inv(V) x, for rows x that are [X y] times `weights`."""
        for grouping, own in zip(spec.groupings, fitted.predicted(weights)):
            values = values - np.einsum("na,pan->pn", grouping.z, own.take(grouping.codes, 2))
        return values

    (residuals,) = times_vinv(spec.residuals(columns, fitted.contrast)[None], fitted.contrast)
    scores = np.array([np.bincount(units, spec.w[:, c] * residuals) for c in columns], float).T
    information = fitted.s[:-1, :-1]
    if len(scores) <= MANY_CLUSTERS and len(scores) * len(columns) ** 2 < 1e7:
        x = spec.w.T[columns]
        vinv_x = times_vinv(x, np.eye(len(columns) + 1)[:-1])
        members = np.split(np.argsort(units, kind="stable"), np.cumsum(np.bincount(units))[:-1])
        information = np.array([x[:, rows] @ vinv_x[:, rows].T for rows in members])
    return robust_p_values(
        -fitted.contrast[:-1], scores, information, spec.places(effects, columns)
    )
