"""A fitted model in the user's own terms and units."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from covstep.adapter import Contrast, Estimate, Floats, Ints, Stratum, Summary, listing
from covstep_mixedlm.groupings import inseparable
from covstep_mixedlm.numerics.deviance import Fitted
from covstep_mixedlm.numerics.reml import RestrictedProfile, Satterthwaite
from covstep_mixedlm.spec import Spec
from covstep_shared.formula import summary as shared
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
                    correlation = (covariance[:, i, j] / np.where(scale, scale, np.nan)).clip(-1, 1)
                    columns[f"cor({terms[j]}, {terms[i]} | {grouping.name})"] = correlation.tolist()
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
    """The summary of a model. `fitted` is by REML, and `values` are its fixed effects."""
    assert isinstance(fitted.profile, RestrictedProfile)
    satterthwaite = Satterthwaite(fitted.profile)
    a = spec.raw_to_orthonormal(gram, columns)
    # The coefficients' covariance is root @ root'.
    root = math.sqrt(fitted.sigma2) * np.linalg.solve(a, fitted.inverse[:-1, :-1])
    errors = np.linalg.norm(root, axis=1)
    strata = (Stratum(df, df) for df in satterthwaite.df(root).tolist())
    estimates = list(shared.coefficients(spec, effects, columns, values, errors, strata))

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
    if final and (confounded := inseparable(spec.groupings)):
        flags.append(
            f"the design cannot separate the variances of {listing(confounded)}: other values fit "
            "equally well. The tests stand, but simplify the random effects before reporting them"
        )
    contrasts = Contrasts(spec, columns)
    return Summary(
        equations=(spec.equation(effects),),
        flags=tuple(flags),
        covariance=pd.DataFrame(root @ root.T, names, names) if final else None,
        labels=_LABELS | contrasts.labels(),
        estimates=tuple(estimates),
        contrasts=tuple(
            _contrasts(list(contrasts.of(effects)), names, values, root, satterthwaite)
        ),
        random_effects=shared.random_effects(
            spec.records, ((g.name, g.terms, b) for g, b in zip(spec.groupings, natural))
        ),
        residuals=_residuals(spec, columns, fitted, predicted) if final else None,
    )


def _contrasts(
    rows: Sequence[tuple[str, str, Floats]],
    names: Sequence[str],
    values: Floats,
    root: Floats,
    satterthwaite: Satterthwaite,
) -> Iterator[Contrast]:
    """The forest plot's rows. The coefficients' covariance is root @ root'."""
    directions = np.array([weights for *_, weights in rows]).reshape(len(rows), len(names)) @ root
    errors = np.linalg.norm(directions, axis=1).tolist()
    for row, se, df in zip(rows, errors, satterthwaite.df(directions).tolist()):
        yield shared.contrast(row, names, values, se, Stratum(df, df))


def _residuals(
    spec: Spec, columns: Ints, fitted: Fitted, predicted: Sequence[Floats]
) -> pd.DataFrame:
    marginal = spec.residuals(columns, fitted.contrast)
    random = sum((g.z * b.T[g.codes]).sum(axis=1) for g, b in zip(spec.groupings, predicted))
    residual = marginal - random
    population = spec.response - marginal
    standardised = residual / math.sqrt(fitted.sigma2)
    return shared.residuals(spec.records, spec.response, population, residual, standardised)
