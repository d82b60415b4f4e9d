"""The forest plot's rows: what a covariate's value does to a parameter."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import numpy as np
import pandas as pd

from covstep.adapter import Z95, Column, Contrast, Floats
from covstep_nlmixr2.effects.terms import Slot, grouped, offset
from covstep_nlmixr2.export.names import Export
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import RError


def shown_values(spec: Spec, covariate: str) -> list[tuple[float, str]]:
    """The plan's, or else the subjects' 5th and 95th percentiles; each with its label."""
    if given := spec.report.values_of(covariate):
        return [(x, f"{x:g}") for x in given]
    at = np.percentile(spec.records.by_subject(covariate), [5, 95]).tolist()
    return [(x, f"{x:.4g} ({p}th percentile)") for x, p in zip(at, (5, 95))]


def contrasts(
    spec: Spec, layout: Layout, x: Floats, export: Export, covariance: pd.DataFrame
) -> Iterator[Contrast]:
    values = layout.estimates(x)
    thetas = {theta.name: values[theta.name] for theta in layout.population.thetas}
    for terms in grouped(layout.terms):
        first = terms[0]
        if first.form.has_levels:
            at = np.array([term.reference for term in terms])
            labels = [str(term.level) for term in terms]
        else:
            pairs = shown_values(spec, first.covariate)
            at, labels = np.array([x for x, _ in pairs]), [text for _, text in pairs]
        # Against the reference, where a user's factor need not be 1.
        reference = -1.0 if first.form.has_levels else first.reference
        columns = np.array([term.column(np.append(at, reference)) for term in terms])
        found = offset(terms, columns, np.array([values[term.key] for term in terms]))
        centre, slopes = (part[..., :-1] - part[..., -1:] for part in found)
        # The delta method on the slot's scale, so that a ratio's interval stays positive.
        names, margin = [export.thetas[term.key] for term in terms], np.full(len(at), np.nan)
        if set(names) <= set(covariance.index):
            block = covariance.loc[names, names].to_numpy()
            margin = Z95 * np.sqrt(np.einsum("ak,ab,bk->k", slopes, block, slopes))
        offsets = np.array([centre, centre - margin, centre + margin])
        scale, moved = _as_ratios(spec, first.slot, thetas, offsets)
        for label, (value, *ends), slope in zip(labels, moved.T.tolist(), slopes.T):
            weights = dict(zip(names, (slope * np.sign(ends[1] - ends[0])).tolist()))
            low, high = sorted(ends) if np.isfinite(ends).all() else (None, None)
            text = f"{first.slot.parameter}: {first.covariate} = {label}"
            text += " (fixed)" * all(term.fixed is not None for term in terms)
            yield Contrast(
                first.effect, text, value, low, high, scale, {} if low is None else weights
            )


def _as_ratios(
    spec: Spec, slot: Slot, thetas: dict[str, float], offsets: Floats
) -> tuple[Literal["ratio", "difference"], Floats]:
    if slot.multiplies:
        return "ratio", np.exp(offsets)
    typical = {
        name: Column(
            column.values[:1] if column.levels else np.nanmedian(column.values, keepdims=True),
            column.levels,
        )
        for name, column in spec.engine.data.items()
        if name == "TIME" or name in spec.symbols
    }
    with suppress(RError):
        reference, *values = spec.engine.session.call(
            "parameter_values",
            source=spec.source,
            slot=slot.for_r(),
            thetas=thetas,
            data=r_columns(typical),
            offsets=np.append(0.0, offsets),
        )
        moved = np.reshape(values, offsets.shape)
        # A ratio of logarithms means nothing, and those are the parameters whose size is left at 1.
        if (
            reference
            and not (moved / reference <= 0).any()
            and (slot.way != "beside" or slot.size != 1)
        ):
            return "ratio", moved / reference
        return "difference", moved - reference
    return "difference", offsets
