"""A fitted model in the user's own terms and units."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from covstep.adapter import Z95, Contrast, Estimate, Floats, Ints, Stratum, Summary, listing
from covstep_mixedlm.groupings import inseparable
from covstep_mixedlm.numerics.deviance import Fitted
from covstep_mixedlm.numerics.reml import RestrictedProfile, Satterthwaite
from covstep_mixedlm.spec import Spec
from covstep_shared.formula.contrasts import Contrasts

_LABELS = {
    "difference": "the response",
    "standard errors": "Estimates are by REML, and their intervals and p-values by t with "
    "Satterthwaite's degrees of freedom.",
}
_KINDS: dict[str, Literal["variance", "correlation"]] = {"var": "variance", "cor": "correlation"}
_RESIDUAL = "var(residual)"


def variances(spec: Spec, roots: Sequence[Floats], sigma2: Floats) -> list[dict[str, float]]:
    """For a stack of models, each one's variances and correlations by name."""
    columns = {}
    for grouping, root in zip(spec.groupings, roots):
        natural = grouping.to_natural @ root
        terms = grouping.terms
        covariance = sigma2[:, None, None] * natural @ natural.mT
        for i, term in enumerate(terms):
            columns[f"var({term} | {grouping.name})"] = covariance[:, i, i].tolist()
        for block in grouping.blocks:
            for i in range(block.start, block.stop):
                for j in range(block.start, i):
                    scale = np.sqrt(covariance[:, i, i] * covariance[:, j, j])
                    found = (covariance[:, i, j] / np.where(scale, scale, np.nan)).clip(-1, 1)
                    columns[f"cor({terms[j]}, {terms[i]} | {grouping.name})"] = found.tolist()
    columns[_RESIDUAL] = sigma2.tolist()
    rows = zip(*columns.values())
    return [{name: x for name, x in zip(columns, row) if not math.isnan(x)} for row in rows]


def summarise(
    spec: Spec,
    gram: Floats,
    effects: Sequence[str],
    columns: Ints,
    values: Floats,
    fitted: Fitted,
    final: bool,
) -> Summary:
    """`fitted` is by REML, and `values` are its fixed effects."""
    assert isinstance(fitted.profile, RestrictedProfile)
    satterthwaite = Satterthwaite(fitted.profile)
    a = spec.raw_to_orthonormal(gram, columns)
    # The coefficients' covariance is spread @ spread'.
    spread = math.sqrt(fitted.sigma2) * np.linalg.solve(a, fitted.inverse[:-1, :-1])
    owners = {index: name for name in effects for index in spec.columns[name]}
    errors = np.linalg.norm(spread, axis=1).tolist()
    estimates = [
        Estimate(spec.names[i], value, "fixed", se, effect=owners.get(i), stratum=Stratum(df, df))
        for i, value, se, df in zip(
            columns, values.tolist(), errors, satterthwaite.df(spread).tolist()
        )
    ]
    for name in effects:
        if (size := spec.candidates[name].block.fixed) is not None:
            estimates.append(Estimate(name, size, estimated=False, effect=name))

    predicted = [own[0] for own in fitted.predicted(fitted.contrast)]
    natural = [g.to_natural @ b for g, b in zip(spec.groupings, predicted)]
    sds = iter([sd for b in natural for sd in b.std(axis=1, ddof=1).tolist()])
    (components,) = variances(spec, [r[None] for r in fitted.roots], np.array([fitted.sigma2]))
    for name, value in components.items():
        kind = "residual" if name == _RESIDUAL else _KINDS[name[:3]]
        sd = next(sds) if kind == "variance" else None
        shrinkage = 1 - sd / math.sqrt(value) if sd and value else None
        estimates.append(Estimate(name, value, kind, shrinkage=shrinkage))

    names = [spec.names[index] for index in columns]
    flags = []
    if final and (tangled := inseparable(spec.groupings)):
        flags.append(
            f"the design cannot separate the variances of {listing(tangled)}: other values fit "
            "equally well. The tests stand, but simplify the random effects before reporting them"
        )
    contrasts = Contrasts(spec, columns)
    return Summary(
        equations=(spec.equation(effects),),
        flags=tuple(flags),
        covariance=pd.DataFrame(spread @ spread.T, names, names) if final else None,
        labels=_LABELS | contrasts.labels(),
        estimates=tuple(estimates),
        contrasts=tuple(
            _contrasts(list(contrasts.of(effects)), names, values, spread, satterthwaite)
        ),
        random_effects=_random_effects(spec, natural),
        residuals=_residuals(spec, columns, fitted, predicted) if final else None,
    )


def _contrasts(
    rows: Sequence[tuple[str, str, Floats]],
    names: Sequence[str],
    values: Floats,
    spread: Floats,
    satterthwaite: Satterthwaite,
) -> Iterator[Contrast]:
    directions = np.array([weights for *_, weights in rows]).reshape(len(rows), len(names)) @ spread
    margins = (Z95 * np.linalg.norm(directions, axis=1)).tolist()
    for (effect, label, weights), margin, df in zip(
        rows, margins, satterthwaite.df(directions).tolist()
    ):
        change = float(weights @ values)
        slopes = {name: weight for name, weight in zip(names, weights.tolist()) if weight}
        low = change - margin
        high = change + margin
        yield Contrast(effect, label, change, low, high, "difference", slopes, Stratum(df, df))


def _random_effects(spec: Spec, natural: Sequence[Floats]) -> pd.DataFrame:
    rows = [
        (grouping.name, level, term, value)
        for grouping, by_term in zip(spec.groupings, natural)
        for term, values in zip(grouping.terms, by_term.tolist())
        for level, value in zip(spec.records.groups[grouping.name].levels or (), values)
    ]
    return pd.DataFrame(rows, columns=["group", "level", "term", "value"])


def _residuals(
    spec: Spec, columns: Ints, fitted: Fitted, predicted: Sequence[Floats]
) -> pd.DataFrame:
    marginal = spec.residuals(columns, fitted.contrast)
    random = sum((g.z * b.T[g.codes]).sum(axis=1) for g, b in zip(spec.groupings, predicted))
    residual = marginal - random
    subjects = spec.records.subjects
    return pd.DataFrame(
        {
            "row": spec.records.row_numbers,
            "subject": pd.Categorical.from_codes(subjects.codes, pd.Index(subjects.levels or ())),
            "observed": spec.response,
            "population": spec.response - marginal,
            "individual": spec.response - residual,
            "residual": residual,
            "standardised": residual / math.sqrt(fitted.sigma2),
        }
    )
