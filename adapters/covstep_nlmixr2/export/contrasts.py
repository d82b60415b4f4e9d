"""The forest plot's rows: what a covariate's value does to a parameter."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from covstep.adapter import Z95, Column, Contrast, Floats
from covstep_nlmixr2.effects.terms import Slot, grouped, offset
from covstep_nlmixr2.export.names import Export
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import RError

_STEP = 1e-3
"""In standard errors, or in a slot's own size."""


def shown_values(spec: Spec, covariate: str, reference: float) -> list[tuple[float, str]]:
    """The covariate's values to show, with labels: the plan's, or the 5th and 95th percentiles."""
    if given := spec.report.values_of(covariate):
        return [(x, f"{x:g}") for x in given]
    if pair := spec.records.columns[covariate].two_values():
        return [(x, f"{x:g}") for x in pair if x != reference]
    at = np.percentile(spec.records.by_subject(covariate), [5, 95]).tolist()
    return [(x, f"{x:.4g} ({p}th percentile)") for x, p in zip(at, (5, 95))]


def difference_steps(steps: Floats) -> Floats:
    """Rows that move nothing, then each input up by its step, and then each down."""
    return np.vstack([0 * steps, np.diag(steps), -np.diag(steps)])


def central_differences(nudged: Floats, steps: Floats) -> Floats:
    """The slope by each input. The first axis of `nudged` runs over `difference_steps(steps)`."""
    up, down = np.split(nudged[1:], 2)
    return np.asarray(((up - down).T / (2 * steps)).T)


def contrasts(
    spec: Spec, layout: Layout, x: Floats, export: Export, covariance: pd.DataFrame
) -> Iterator[Contrast]:
    """A contrast for each shown value of each effect, against its reference.

    Intervals are by the delta method, for a ratio on its log.
    """
    values = layout.estimates(x)
    thetas = {theta.name: values[theta.name] for theta in layout.population.thetas}
    for terms in grouped(layout.terms):
        first = terms[0]
        if first.form.has_levels:
            shown = [(term.reference, str(term.level)) for term in terms]
        else:
            shown = shown_values(spec, first.covariate, first.reference)
        # Against the reference, where a user's factor need not be 1.
        at = np.array([*(value for value, _ in shown), first.origin])
        columns = np.array([term.column(at) for term in terms])
        offset_and_slopes = offset(terms, columns, np.array([values[term.key] for term in terms]))
        offsets, by_coefficient = (part[..., :-1] - part[..., -1:] for part in offset_and_slopes)
        change = _change(spec, first.slot, thetas, offsets, covariance)
        names = [export.thetas[term.key] for term in terms]
        slopes = dict(zip(names, by_coefficient * change.by_offset)) | change.by_theta
        for index, (_, label) in enumerate(shown):
            weights = {name: float(own[index]) for name, own in slopes.items() if own[index]}
            text = f"{first.slot.parameter}: {first.covariate} = {label}"
            text += " (fixed)" * all(term.fixed is not None for term in terms)
            ends = np.full(3, change.values[index])
            margin = 0.0
            if set(names) <= set(covariance.index):
                own = np.array(list(weights.values()))
                known = list(weights)
                margin = Z95 * float(np.sqrt(own @ covariance.loc[known, known].to_numpy() @ own))
                ends += [0, -margin, margin]
            value, low, high = (np.exp(ends) if change.scale == "ratio" else ends).tolist()
            if margin and np.isfinite([low, high]).all():
                yield Contrast(first.effect, text, value, low, high, change.scale, weights)
            else:
                yield Contrast(first.effect, text, value, None, None, change.scale)


class _Change(NamedTuple):
    """What each of some offsets does to a parameter: a difference, or the log of a ratio."""

    scale: Literal["ratio", "difference"]
    values: Floats
    by_offset: Floats
    """The slopes of the values, like `by_theta`."""
    by_theta: dict[str, Floats]


def _change(
    spec: Spec, slot: Slot, thetas: dict[str, float], offsets: Floats, covariance: pd.DataFrame
) -> _Change:
    """Evaluates the parameter's own line in R at each offset, unless the slot just multiplies."""
    if slot.multiplies:
        return _Change("ratio", offsets, np.ones(len(offsets)), {})
    free = [name for name in thetas if name in covariance.index]
    errors = np.sqrt(covariance.loc[free, free].to_numpy().diagonal())
    # The offset is nudged first, and then each theta.
    steps = _STEP * np.append(slot.size, errors)
    nudges = difference_steps(steps)
    grid = np.column_stack([0 * nudges[:, 0], offsets + nudges[:, :1]])
    moved = {name: np.full(grid.size, value) for name, value in thetas.items()}
    moved |= {
        name: moved[name] + own.repeat(grid.shape[1]) for name, own in zip(free, nudges.T[1:])
    }
    try:
        parameter = spec.engine.session.call(
            "parameter_values",
            source=spec.source,
            slot=slot.for_r(),
            thetas={name.removeprefix("tv."): own for name, own in moved.items()} | moved,
            data=r_columns(_typical_data(spec)),
            offsets=grid.ravel(),
        ).reshape(grid.shape)
    except RError:
        return _Change("difference", offsets, np.ones(len(offsets)), {})
    reference = parameter[:, :1]
    others = parameter[:, 1:]
    # A ratio of logarithms means nothing, and those are the parameters whose size is left at 1.
    is_ratio = bool((others * reference > 0).all()) and slot.way != "added"
    is_ratio &= slot.way != "beside" or slot.size != 1
    changes = np.log(others / reference) if is_ratio else others - reference
    by_offset, *by_theta = central_differences(changes, steps)
    return _Change(
        "ratio" if is_ratio else "difference", changes[0], by_offset, dict(zip(free, by_theta))
    )


def _typical_data(spec: Spec) -> dict[str, Column]:
    """One record, with the base model's own covariates at their typical values."""
    records = spec.records
    record = {}
    for name, column in spec.engine.data.items():
        if name in records.covariates and not records.columns[name].levels:
            record[name] = Column(np.array([records.typical(name)]))
        elif column.levels:
            record[name] = Column(column.values[:1], column.levels)
        elif name == "TIME" or name in spec.symbols:
            record[name] = Column(np.nanquantile(column.values, [0.5], method="lower"))
    return record
