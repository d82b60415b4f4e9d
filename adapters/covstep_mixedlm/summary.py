"""A fitted model in the user's own terms and units."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from covstep.adapter import Z95, Contrast, Estimate, Floats, Ints, Summary, listing
from covstep_mixedlm.groupings import inseparable
from covstep_mixedlm.numerics.deviance import Profile
from covstep_mixedlm.spec import Spec
from covstep_mixedlm.variances import robust
from covstep_shared.formula.fixed import WITH_PARTNER

_LABELS = {
    "difference": "the response",
    "standard errors": "Standard errors take the variances as known.",
}
Kind = Literal["variance", "correlation", "residual"]


def coefficients(
    spec: Spec, gram: Floats, columns: Ints, profile: Profile
) -> tuple[Floats, Floats]:
    """The fixed effects on the raw columns, and the matrix that turns them into ones on W."""
    a = spec.turn(gram, columns)
    return np.linalg.solve(a, spec.a[columns, -1] - profile.contrast[:-1]), a


def variances(spec: Spec, profile: Profile) -> Iterator[tuple[str, Kind, float]]:
    for grouping, root in zip(spec.groupings, profile.roots):
        natural = grouping.to_natural @ root
        covariance, terms = (profile.sigma2 * natural @ natural.T).tolist(), grouping.terms
        for i, term in enumerate(terms):
            yield f"var({term} | {grouping.name})", "variance", covariance[i][i]
        for block in grouping.blocks:
            for i in range(block.start, block.stop):
                for j in range(block.start, i):
                    if scale := math.sqrt(covariance[i][i] * covariance[j][j]):
                        name = f"cor({terms[j]}, {terms[i]} | {grouping.name})"
                        yield name, "correlation", max(-1.0, min(1.0, covariance[i][j] / scale))
    yield "var(residual)", "residual", profile.sigma2


def summarise(
    spec: Spec, gram: Floats, effects: Sequence[str], columns: Ints, profile: Profile, final: bool
) -> Summary:
    values, a = coefficients(spec, gram, columns, profile)
    # The coefficients' covariance is spread @ spread'.
    spread = math.sqrt(profile.sigma2) * np.linalg.solve(a, profile.inverse[:-1, :-1])
    owners = {index: name for name in effects for index in spec.columns[name]}
    estimates = [
        Estimate(spec.names[index], value, "fixed", se, effect=owners.get(index))
        for index, value, se in zip(
            columns, values.tolist(), np.linalg.norm(spread, axis=1).tolist()
        )
    ]
    for name in effects:
        if (size := spec.candidates[name].block.fixed) is not None:
            estimates.append(Estimate(name, size, estimated=False, effect=name))

    predicted = [root @ root.T @ u for root, u in zip(profile.roots, profile.u)]
    natural = [g.to_natural @ b for g, b in zip(spec.groupings, predicted)]
    sds = iter([sd for b in natural for sd in b.std(axis=1, ddof=1).tolist()])
    for name, kind, value in variances(spec, profile):
        sd = next(sds) if kind == "variance" else None
        shrinkage = 1 - sd / math.sqrt(value) if sd and value else None
        estimates.append(Estimate(name, value, kind, shrinkage=shrinkage))

    names, flags = [spec.names[index] for index in columns], []
    if final and (tangled := inseparable(spec.groupings)):
        flags.append(
            f"the design cannot separate the variances of {listing(tangled)}: other values fit "
            "equally well. The tests stand, but simplify the random effects before reporting them"
        )
    return Summary(
        equations=(spec.equation(effects),),
        flags=tuple(flags),
        robust=robust(spec, effects, columns, profile) if final else {},
        covariance=pd.DataFrame(spread @ spread.T, names, names) if final else None,
        labels=_LABELS | ({"contrasts": WITH_PARTNER} if spec.interacts(effects) else {}),
        estimates=tuple(estimates),
        contrasts=tuple(
            c for name in effects for c in _contrasts(spec, name, columns, values, spread)
        ),
        random_effects=_random_effects(spec, natural),
        residuals=_residuals(spec, columns, profile, predicted) if final else None,
    )


def _contrasts(
    spec: Spec, name: str, columns: Ints, values: Floats, spread: Floats
) -> Iterator[Contrast]:
    for label, weight in spec.contrasts(name, columns).items():
        change, margin = float(weight @ values), Z95 * float(np.linalg.norm(weight @ spread))
        slopes = {spec.names[c]: w for c, w in zip(columns, weight.tolist()) if w}
        yield Contrast(name, label, change, change - margin, change + margin, "difference", slopes)


def _random_effects(spec: Spec, natural: Sequence[Floats]) -> pd.DataFrame:
    rows = [
        (grouping.name, level, term, value)
        for grouping, by_term in zip(spec.groupings, natural)
        for term, values in zip(grouping.terms, by_term.tolist())
        for level, value in zip(spec.records.groups[grouping.name].levels or (), values)
    ]
    return pd.DataFrame(rows, columns=["group", "level", "term", "value"])


def _residuals(
    spec: Spec, columns: Ints, profile: Profile, predicted: Sequence[Floats]
) -> pd.DataFrame:
    marginal = spec.residuals(columns, profile.contrast)
    random = sum((g.z * b.T[g.codes]).sum(axis=1) for g, b in zip(spec.groupings, predicted))
    residual, subjects = marginal - random, spec.records.subjects
    return pd.DataFrame(
        {
            "row": spec.records.row_numbers,
            "subject": pd.Categorical.from_codes(subjects.codes, pd.Index(subjects.levels or ())),
            "observed": spec.response,
            "population": spec.response - marginal,
            "individual": spec.response - residual,
            "residual": residual,
            "standardised": residual / math.sqrt(profile.sigma2),
        }
    )
