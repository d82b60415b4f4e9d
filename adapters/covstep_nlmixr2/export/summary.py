"""A model in full: its estimates, and for the final one a plain nlmixr2 fit of its own code."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from covstep.adapter import Estimate, Fit, Floats, Quadratic, Summary
from covstep_nlmixr2.effects.terms import estimable, unfixed
from covstep_nlmixr2.export.contrasts import contrasts
from covstep_nlmixr2.export.files import FinalFiles
from covstep_nlmixr2.export.names import Export
from covstep_nlmixr2.export.quantities import described, quantity_contrasts, reference_subject
from covstep_nlmixr2.export.residuals import residuals
from covstep_nlmixr2.optimise.covariance import METHODS, covariance
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.surface import Surface
from covstep_nlmixr2.scoring import Optimum
from covstep_nlmixr2.spec import Spec
from covstep_nlmixr2.variances import robust, theta_strata


def summarise(spec: Spec, surface: Surface, fit: Fit, final: bool) -> Summary:
    """The model's summary. Only the `final` one gets residuals and files."""
    summary, export, x, etas = own_summary(spec, surface, fit, final)
    layout = surface.layout
    matrix = summary.covariance
    if not (final or layout.terms):
        return summary
    code = spec.engine.session.call("plain_code", **export.arguments(layout, x, as_given=True))
    summary = replace(summary, equations=tuple(code))
    if spec.quantities:
        thetas = {e.name: e.value for e in summary.estimates if e.kind in ("fixed", "residual")}
        known = pd.DataFrame() if matrix is None else matrix
        contrasts_or_flags = list(quantity_contrasts(spec, layout, export, thetas, known))
        summary = replace(
            summary,
            contrasts=tuple(one for one in contrasts_or_flags if not isinstance(one, str)),
            flags=(*summary.flags, *(one for one in contrasts_or_flags if isinstance(one, str))),
        )
    if not final:
        return summary
    optimum = Optimum(layout, x, etas)
    summary = replace(summary, residuals=residuals(spec, optimum))
    summary = FinalFiles(spec, export, optimum, fit).added_to(summary)
    if not spec.original:
        return summary
    from covstep_nlmixr2.export.final_stream import with_final_stream

    return with_final_stream(summary, spec, export, layout, x)


def own_summary(
    spec: Spec, surface: Surface, fit: Fit, final: bool
) -> tuple[Summary, Export, Floats, Floats]:
    """The part of the summary that needs no fit by nlmixr2, and the model's names, x and etas."""
    layout = surface.layout
    method = spec.engine.estimation.covariance
    x, modes = layout.warm_start(fit.warm)
    export = Export(spec, layout.terms, fit.warm["coefficients"])
    point = surface.around(x, modes)
    etas = layout.etas(modes, point.value.prior)
    estimates = list(_estimates(layout, x, export, etas))
    names = [estimate.name for estimate in estimates]

    def values(at: Floats) -> Floats:
        return np.array([estimate.value for estimate in _estimates(layout, at, export, etas)])

    estimated = covariance(surface, point, method, values) if method else None
    matrix = pd.DataFrame(
        np.zeros((len(names),) * 2) if estimated is None else estimated, names, names
    )
    errors = np.sqrt(np.diag(matrix)).tolist()
    with_se = [name for name, error in zip(names, errors) if error]
    matrix = matrix.loc[with_se, with_se]
    flags = [f"rxode2 warned about the data: {warning}" for warning in spec.warnings]
    if method and estimated is None:
        flags.append("the likelihood is flat in some direction, so there are no standard errors")
    labels = {
        "difference": "the quantity" if spec.quantities else "the parameter",
        "residuals": "Standardised residuals are conditional weighted ones (CWRES).",
    }
    if subject := described(spec, reference_subject(spec, layout)):
        labels["reference"] = f"The reference subject has {subject}, and no random effects."
    if regimen := spec.report.regimen:
        labels["contrasts"] = regimen.in_words()
    if with_se:
        labels["standard errors"] = (
            f"Standard errors come from {METHODS[method]}. Intervals and p-values of thetas use t "
            "on the tests' df, and allow for the bias of ML."
        )
    of_thetas = theta_strata(spec, layout)
    summary = Summary(
        estimates=tuple(
            replace(e, se=error or None, stratum=of_thetas.get(e.name))
            for e, error in zip(estimates, errors)
        ),
        contrasts=tuple(contrasts(spec, layout, x, export, matrix)),
        random_effects=_random_effects(spec, layout, etas),
        covariance=matrix if with_se else None,
        flags=tuple(flags),
        labels=labels,
    )
    if final:
        quadratic = _quadratic(spec, layout, fit, export)
        summary = replace(summary, quadratic=quadratic, robust=robust(layout, point))
    return summary, export, x, etas


def _quadratic(spec: Spec, final: Layout, fit: Fit, export: Export) -> Quadratic | None:
    """The log likelihood as a quadratic in every candidate's coefficients.

    It comes from one expansion at the final model, with every other effect in it at zero.
    """
    chosen = {term.effect for term in final.terms}
    others = (
        estimable(own, spec.spanned) for name, own in spec.terms.items() if name not in chosen
    )
    terms = unfixed([*final.terms, *(term for own in others for term in own if term.fixed is None)])
    layout = Layout(spec.wiring, spec.engine.subjects, terms)
    x, modes = layout.warm_start(fit.warm)
    value = spec.surface(layout).around(x, modes).value
    if not np.isfinite(value.total):
        return None
    # In the coefficients themselves: a hinge's coordinate also moves its line's slope.
    free = [layout.keys.index(key) for key in layout.free]
    jacobian = np.eye(len(x))
    own = slice(layout.base_size, None)
    slopes = np.array(
        [layout.coefficients(x + row) - layout.coefficients(x) for row in jacobian[own]]
    )
    jacobian[own, own] = np.linalg.inv(slopes.reshape(len(free), len(layout.keys))[:, free])
    information = jacobian @ value.expected_hessian() @ jacobian.T / 2
    is_inside = (x > layout.lower + 1e-6) & (x < layout.upper - 1e-6)
    slope = -jacobian @ np.where(is_inside, value.gradient, 0) / 2
    # The score at the null, by following the quadratic back from the estimates.
    from_null = layout.coefficients(x) - layout.coefficients(0 * x)
    score = slope + information[:, own] @ from_null[free]
    units = dict(zip(layout.free, np.eye(len(x))[own]))
    # At its null a user's form may have coefficients that do nothing.
    places = {
        name: [i for i in indices if not spec.terms[name][0].form.own or information[i, i] > 1e-9]
        for name, indices in layout.coordinates_by_effect().items()
    }
    return Quadratic.profiled(
        information,
        score,
        {name: [] for name in spec.terms} | places,
        {export.thetas[key]: units[key] for key in final.free},
    )


def _estimates(layout: Layout, x: Floats, export: Export, etas: Floats) -> Iterator[Estimate]:
    """The thetas, the coefficients, the variances and the correlations at x."""
    population = layout.population
    values = layout.estimates(x)
    for theta in population.thetas:
        kind: Literal["residual", "fixed"] = "residual" if theta.residual else "fixed"
        yield Estimate(
            theta.name,
            values[theta.name],
            kind,
            estimated=not theta.fixed,
            label=theta.label or "",
            scale=theta.scale,
        )
    for key, term in {term.key: term for term in layout.terms}.items():
        null = term.declared.null if term.declared else term.null
        yield Estimate(
            export.thetas[key],
            values[key],
            estimated=term.fixed is None,
            effect=term.effect,
            null=null,
            label=key,
            key=key,
        )
    for eta, own_etas in zip(
        population.etas, np.split(etas, np.cumsum([e.copies for e in population.etas]))
    ):
        shrinkage = (
            None if eta.occasion else float(1 - own_etas.std(ddof=1) / np.sqrt(values[eta.name]))
        )
        yield Estimate(
            eta.name,
            values[eta.name],
            "variance",
            None,
            not eta.fixed,
            shrinkage=shrinkage,
            label=eta.label or "",
            scale=eta.scale,
        )
    for i, j in population.entries:
        if i != j:
            a = population.etas[j].name
            b = population.etas[i].name
            yield Estimate(
                f"cor({a}, {b})",
                values[f"({a},{b})"] / (values[a] * values[b]) ** 0.5,
                "correlation",
            )


def _random_effects(spec: Spec, layout: Layout, etas: Floats) -> pd.DataFrame:
    """Each subject's etas, without those of occasions."""
    firsts = np.unique(spec.engine.subjects, return_index=True)[1]
    labels = spec.engine_records.subjects.labels()
    population = layout.population
    rows = [
        (spec.records.subject, labels[first], population.etas[owner].name, value)
        for owner, values in zip(population.declared_eta.tolist(), etas.tolist())
        if not population.etas[owner].occasion
        for first, value in zip(firsts, values)
    ]
    return pd.DataFrame(rows, columns=["group", "level", "term", "value"])
