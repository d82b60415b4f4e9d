"""What a careful analyst would notice in the covariates before fitting anything."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, starmap

import numpy as np

from covstep.data.columns import Column, Floats
from covstep.data.records import Records
from covstep.errors import listing
from covstep.rules.effects import Effect

FEW_SUBJECTS = 5
STRONG_CORRELATION = 0.7
MOST_CODES = 10
_SAMPLE = 20_000


@dataclass(frozen=True)
class Finding:
    """One remark on the covariates."""

    text: str
    matters: bool = True
    """Whether a run repeats it."""


def findings(records: Records, effects: Iterable[Effect]) -> list[Finding]:
    names = list(dict.fromkeys(name for effect in effects for name in effect.covariates))
    constant = [name for name in names if np.ptp(records.columns[name].values) == 0]
    names = [name for name in names if name not in constant]
    found = [Finding(f"{name} is constant, so it cannot enter.") for name in constant]
    if varying := [name for name in names if records.varies_within_subjects(name)]:
        found.append(Finding(f"Time-varying: {listing(varying, 50)}.", matters=False))
    for name in names:
        found += [Finding(f"{text}.") for text in few_subjects(records, name)]
        if codes := _codes(records, name):
            advice = "If these are codes for groups, list it under `categorical`."
            found.append(Finding(f"{name} takes only the values {listing(codes, 10)}. {advice}"))
    return found + [Finding(text) for text in _correlated(records, names)]


def few_subjects(records: Records, name: str) -> Iterator[str]:
    column = records.columns[name]
    if column.levels is not None:
        counts = zip(column.levels, records.subjects_per_level(name))
        if rare := [f"{level} ({count})" for level, count in counts if count < FEW_SUBJECTS]:
            yield f"{name} has levels held by fewer than {FEW_SUBJECTS} subjects: {listing(rare)}"
        return
    unusual = column.values != np.median(column.values[:: max(1, len(records) // _SAMPLE)])
    if 0 < (count := np.count_nonzero(np.bincount(records.subjects.codes, unusual))) < FEW_SUBJECTS:
        yield f"{name} differs from its usual value in only {count} subjects"


def _codes(records: Records, name: str) -> list[str]:
    column = records.columns[name]
    if column.levels is not None or (column.values != np.round(column.values)).any():
        return []
    values = np.unique(column.values)
    # Two codes give the same test whether or not they are a factor.
    return [f"{value:g}" for value in values] if 2 < len(values) <= MOST_CODES else []


def products(records: Records, names: Sequence[str]) -> tuple[Floats, list[slice]]:
    """Of orthonormal columns that span each covariate's centred values or levels, and its place."""
    rows = slice(None, None, max(1, len(records) // _SAMPLE))
    spans = [_span(records.columns[name], rows) for name in names]
    ends = np.cumsum([0, *map(len, spans)]).tolist()
    whole = np.vstack(spans) if spans else np.zeros((0, 0))
    return whole @ whole.T, list(starmap(slice, pairwise(ends)))


def _span(column: Column, rows: slice) -> Floats:
    values = column.values[rows]
    if column.levels is None:
        centred = values - values.mean()
        return np.asarray(centred[None] / (np.linalg.norm(centred) or 1))
    # Records of one level are alike, so each level stands for all of its own.
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    weights = np.sqrt(counts)[:, None]
    q, _ = np.linalg.qr(weights * (np.eye(len(counts)) - counts / len(values))[:, 1:])
    return np.asarray((q / weights).T.take(codes, 1))


def correlations(records: Records, names: Sequence[str]) -> Floats:
    """By pair: Pearson's between numbers, and with a factor the first canonical correlation."""
    inner, places = products(records, names)
    found = np.full((len(names), len(names)), np.nan)
    numbers = [index for index, name in enumerate(names) if records.columns[name].levels is None]
    starts = [places[index].start for index in numbers]
    found[np.ix_(numbers, numbers)] = inner[np.ix_(starts, starts)]
    factors = [i for i, own in enumerate(places) if i not in numbers and own.start < own.stop]
    for a in factors:
        found[a, numbers] = found[numbers, a] = np.linalg.norm(inner[places[a], starts], axis=0)
    for a, b in combinations(factors, 2):
        found[a, b] = found[b, a] = np.linalg.svdvals(inner[places[a], places[b]])[0]
    return found


def _correlated(records: Records, names: Sequence[str]) -> Iterator[str]:
    sizes = np.abs(correlations(records, names))
    for a, b in np.argwhere(np.triu(sizes >= STRONG_CORRELATION, 1)).tolist():
        yield (
            f"{names[a]} and {names[b]} are strongly correlated (|r| = {sizes[a, b]:.2f}); "
            "one may stand in for the other."
        )
