"""The parts of a summary that are the same for every backend with a formula."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from covstep.adapter import Z95, Contrast, Estimate, Floats, Ints, Records, Stratum
from covstep_shared.formula.fixed import Fixed


def coefficients(
    fixed: Fixed,
    effects: Sequence[str],
    columns: Ints,
    values: Floats,
    errors: Floats,
    strata: Iterable[Stratum],
) -> Iterator[Estimate]:
    """One for each of `columns`, and then one for each effect that the plan fixes."""
    owners = {index: name for name in effects for index in fixed.columns[name]}
    for index, value, se, stratum in zip(columns, values.tolist(), errors.tolist(), strata):
        name = fixed.names[index]
        yield Estimate(name, value, "fixed", se or None, effect=owners.get(index), stratum=stratum)
    for name in effects:
        if (value := fixed.candidates[name].block.fixed) is not None:
            yield Estimate(name, value, estimated=False, effect=name)


def contrast(
    row: tuple[str, str, Floats],
    names: Sequence[str],
    values: Floats,
    se: float,
    stratum: Stratum,
    is_ratio: bool = False,
) -> Contrast:
    """`row` is the effect, the label, and the weights on the coefficients `names` and `values`."""
    effect, label, weights = row
    ends = weights @ values + Z95 * se * np.array([0, -1, 1])
    value, *interval = (np.exp(ends.clip(-300, 300)) if is_ratio else ends).tolist()
    low, high = interval if se else (None, None)
    slopes = {name: weight for name, weight in zip(names, weights.tolist()) if weight}
    if is_ratio:
        return Contrast(effect, label, value, low, high, "ratio", slopes, stratum)
    return Contrast(effect, label, value, low, high, "difference", slopes, stratum)


def random_effects(
    records: Records, blocks: Iterable[tuple[str, Sequence[str], Floats]]
) -> pd.DataFrame:
    """Each block is a grouping factor's name, its terms, and their values by (term, level)."""
    rows = [
        (group, level, term, value)
        for group, terms, by_term in blocks
        for term, values in zip(terms, by_term.tolist())
        for level, value in zip(records.groups[group].levels or (), values)
    ]
    return pd.DataFrame(rows, columns=["group", "level", "term", "value"])


def residuals(
    records: Records, observed: Floats, population: Floats, residual: Floats, standardised: Floats
) -> pd.DataFrame:
    """`population` is the prediction without the random effects; `residual` is with them."""
    subjects = records.subjects
    return pd.DataFrame(
        {
            "row": records.row_numbers,
            "subject": pd.Categorical.from_codes(subjects.codes, pd.Index(subjects.levels or ())),
            "observed": observed,
            "population": population,
            "individual": observed - residual,
            "residual": residual,
            "standardised": standardised,
        }
    )
