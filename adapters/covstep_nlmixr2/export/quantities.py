"""Contrasts in what the plan's `[report]` names: parameters, expressions and exposures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from covstep.adapter import Z95, Column, Contrast, Floats
from covstep_nlmixr2.effects.quantity import Quantity
from covstep_nlmixr2.engine import Method
from covstep_nlmixr2.export.contrasts import central_differences, difference_steps, shown_values
from covstep_nlmixr2.export.names import Export
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.spec import Spec
from covstep_nlmixr2.starting import engine_for, own_method

_STEP = 1e-3
"""Of a central difference, in standard errors."""
_POINTS = 400
"""In the even grid of times, and in the grid that is dense after each dose."""


def reference_subject(spec: Spec, layout: Layout) -> dict[str, float]:
    """Each covariate of the model at its reference, or else at its typical value."""
    records = spec.records
    references = dict[str, float]()
    for term in layout.terms:
        references.setdefault(term.covariate, term.origin)
    in_base = (name for name in records.covariates if name in spec.base_covariates)
    return {name: records.typical(name) for name in in_base} | references


def described(spec: Spec, subject: Mapping[str, float]) -> str:
    """The subject's covariates in words."""

    def shown(name: str, value: float) -> str:
        levels = spec.records.columns[name].levels
        return f"{name} = {levels[int(value)] if levels else format(value, '.4g')}"

    return ", ".join(shown(*pair) for pair in subject.items())


def _times(spec: Spec) -> Floats:
    """The times at which exposures are solved, densest just after each dose.

    The very ends of the window are left out, where a dose would make the value two-sided.
    """
    if not (regimen := spec.report.regimen):
        return np.zeros(1)
    start, end = regimen.window
    doses = np.arange(regimen.count) * (regimen.every or 0)
    doses = doses[doses + (regimen.every or end) > start]
    share = np.linspace(0, 1, _POINTS)
    after = (doses[:, None] + (regimen.every or end) * share**3).ravel()
    edges = np.add.outer(np.append(doses, doses + (regimen.duration or 0)), [-1e-7, 1e-7]).ravel()
    times = np.concatenate([start + (end - start) * share, after, edges])
    return np.unique(times.clip(start + 1e-7, end - 1e-7))


def quantity_contrasts(
    spec: Spec,
    layout: Layout,
    export: Export,
    thetas: Mapping[str, float],
    covariance: pd.DataFrame,
) -> Iterator[Contrast | str]:
    """Each quantity's contrasts, or a sentence where one has no value.

    Intervals are by the delta method on all thetas. One solve serves every subject and finite
    difference.
    """
    reference = reference_subject(spec, layout)
    rows = []
    for name in dict.fromkeys(term.covariate for term in layout.terms):
        levels = spec.records.columns[name].levels
        others = [(float(i), level) for i, level in enumerate(levels or ()) if i != reference[name]]
        rows += [
            (name, *pair)
            for pair in (others if levels else shown_values(spec, name, reference[name]))
        ]
    if not rows:
        return
    subjects = [reference, *(reference | {name: value} for name, value, _ in rows)]
    free = [name for name in thetas if name in covariance.index]
    block = covariance.loc[free, free].to_numpy()
    steps = _STEP * np.sqrt(block.diagonal())
    nudges = difference_steps(steps)

    values = {name: np.full(len(nudges), value) for name, value in thetas.items()}
    values |= {name: values[name] + own for name, own in zip(free, nudges.T)}
    table = {name: Column(np.tile(own, len(subjects))) for name, own in values.items()}
    columns = {
        name: replace(
            spec.records.columns[name],
            values=np.repeat([s[name] for s in subjects], len(nudges)) * 1.0,
        )
        for name in reference
    }
    # A translated stream has further columns, which prepare.py has seen to be of no account here.
    for name in spec.readers.keys() & spec.records.columns.keys() - columns.keys():
        columns[name] = Column(np.zeros(len(subjects) * len(nudges)))
    table |= export.covariates(layout.terms, replace(spec.records, columns=columns))
    times = _times(spec)
    solved = _exposures(spec, export, table, times)
    for quantity in spec.quantities:
        by_subject = quantity.value(solved, times).reshape(len(subjects), len(nudges))
        yield from _contrasts(quantity, by_subject, rows, free, steps, block, layout, export)


def _regimen(spec: Spec) -> dict[str, float]:
    """The columns of the one dose record that gives the plan's regimen."""
    if not (regimen := spec.report.regimen):
        return {"EVID": 1, "AMT": 1}
    states = spec.engine.program.states
    compartment = regimen.compartment
    return {
        "EVID": 1,
        "AMT": regimen.amount,
        "CMT": states.index(compartment) + 1 if compartment else 1,
        "DUR": regimen.duration or 0,
        "II": regimen.every or 0,
        "ADDL": regimen.count - 1,
        "SS": regimen.steady_state,
    }


def _exposures(
    spec: Spec, export: Export, subjects: Mapping[str, Column], times: Floats
) -> dict[str, Floats]:
    """Each variable of the quantities, by time and subject. `subjects` has a row for each."""
    count = len(next(iter(subjects.values())).values)
    owners = np.arange(count).repeat(1 + len(times))
    is_dose = np.diff(owners, prepend=-1) != 0
    data = {name: replace(c, values=c.values[owners]) for name, c in subjects.items()}
    data |= {name: Column(is_dose * float(value)) for name, value in _regimen(spec).items()}
    data["TIME"] = Column(np.tile(np.append(0.0, times), count))
    for eta in (eta for eta in spec.wiring.population.etas if eta.occasion):
        data.setdefault(eta.occasion or "", Column(np.zeros(len(owners))))

    variables = sorted({name for quantity in spec.quantities for name in quantity.variables})
    parameters = sorted({term.slot.parameter for own in spec.terms.values() for term in own})
    exposure = {"terms": export.terms, "variables": variables, "parameters": parameters}
    shape = {"source": spec.source, "exposure": exposure}
    given = spec.engine
    engine, obstacle = engine_for(
        given.session, shape, given.compiler.code, given.estimation, data, owners, 1
    )
    if not obstacle and given.method is not Method.RXODE2:
        engine = replace(engine, method=own_method(engine.program))
    outputs = engine.solve(np.arange(count), np.zeros((1, 1, count)), {})
    return {
        name: outputs[f"variable{i}"].reshape(count, -1).T for i, name in enumerate(variables, 1)
    }


def _contrasts(
    quantity: Quantity,
    values: Floats,
    rows: Sequence[tuple[str, float, str]],
    free: Sequence[str],
    steps: Floats,
    covariance: Floats,
    layout: Layout,
    export: Export,
) -> Iterator[Contrast | str]:
    """One quantity's contrasts. `values` is by (subject, difference step), the reference first."""
    is_finite = np.asarray(np.isfinite(values).all(axis=1))
    if not is_finite[0]:
        yield f"{quantity.text} is not finite for the reference subject, so it has no contrast"
        return
    is_ratio = bool((values[is_finite] > 0).all())
    largest = np.abs(values[is_finite]).max()
    for (name, _, shown), own in zip(rows, values[1:]):
        if not np.isfinite(own).all():
            yield f"{quantity.text} is not finite at {name} = {shown}, so it has no contrast there"
            continue
        change = np.log(own / values[0]) if is_ratio else own - values[0]
        slopes = central_differences(change, steps)
        # What the covariate cannot reach is the same but for the noise of solving and summing.
        if not np.abs(change).max() > 1e-5 * (1 if is_ratio else largest):
            continue
        margin = Z95 * float(np.sqrt(slopes @ covariance @ slopes))
        ends = change[0] + np.array([0, -margin, margin])
        value, low, high = (np.exp(ends) if is_ratio else ends).tolist()
        shares = dict(zip(free, np.abs(slopes * steps).tolist()))
        terms = (term for term in layout.terms if term.covariate == name)
        term = max(terms, key=lambda term: shares.get(export.thetas[term.key], -1))
        has_interval = margin > 1e-5 * abs(change[0])
        has_fixed = any(own.fixed is not None for own in layout.terms if own.covariate == name)
        fixed = " (fixed)" * (
            has_fixed and (term.fixed is not None or shares.get(export.thetas[term.key], 1) < 1e-9)
        )
        yield Contrast(
            term.effect,
            f"{quantity.text}: {name} = {shown}{fixed}",
            value,
            low if has_interval else None,
            high if has_interval else None,
            "ratio" if is_ratio else "difference",
            dict(zip(free, slopes.tolist())) if has_interval else {},
        )
