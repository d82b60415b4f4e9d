"""What a careful analyst would notice in the covariates before fitting anything."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise, starmap

import numpy as np

from covstep.data.columns import Floats, Ints
from covstep.data.records import Records
from covstep.errors import listing
from covstep.rules.effects import Effect

FEW_SUBJECTS = 5
STRONG_CORRELATION = 0.7
_SAMPLE = 20_000


@dataclass(frozen=True)
class Finding:
    """One remark on the covariates."""

    text: str
    matters: bool = True
    """Whether a run repeats it."""


def findings(records: Records, effects: Iterable[Effect]) -> list[Finding]:
    """Remarks on constant, time-varying, sparse, code-like and correlated covariates."""
    names = list(dict.fromkeys(name for effect in effects for name in effect.covariates))
    constant = [name for name in names if np.ptp(records.columns[name].values) == 0]
    names = [name for name in names if name not in constant]
    remarks = [Finding(f"{name} is constant, so it cannot enter.") for name in constant]
    if varying := [name for name in names if records.varies_within_subjects(name)]:
        remarks.append(Finding(f"Time-varying: {listing(varying, 50)}.", matters=False))
    for name in names:
        remarks += [Finding(f"{text}.") for text in few_subjects(records, name)]
        # Two codes give the same test whether or not they are a factor.
        if len(codes := records.likely_codes(name)) > 2:
            values = listing((f"{code:g}" for code in codes), 10)
            advice = "If these are codes for groups, list it under `categorical`."
            remarks.append(Finding(f"{name} takes only the values {values}. {advice}"))
    return remarks + [Finding(text) for text in _correlated(records, names)]


def few_subjects(records: Records, name: str) -> Iterator[str]:
    """Remarks on a covariate whose effect would rest on very few subjects."""
    column = records.columns[name]
    if column.levels is not None:
        counts = zip(column.levels, records.subjects_per_level(name))
        if rare := [f"{level} ({count})" for level, count in counts if count < FEW_SUBJECTS]:
            yield f"{name} has levels held by fewer than {FEW_SUBJECTS} subjects: {listing(rare)}"
        return
    unusual = column.values != np.median(column.values[:: max(1, len(records) // _SAMPLE)])
    if 0 < (count := np.count_nonzero(np.bincount(records.subjects.codes, unusual))) < FEW_SUBJECTS:
        yield f"{name} differs from its usual value in only {count} subjects"


def products(records: Records, names: Sequence[str]) -> tuple[Floats, list[slice]]:
    """The cross-products of columns that span the covariates, and each one's place among them.

    A covariate's own columns are centred and orthonormal: one for a number, and one less than its
    levels for a factor.
    """
    rows = slice(None, None, max(1, len(records) // _SAMPLE))
    columns = [records.columns[name] for name in names]
    numbers = np.array([c.values[rows] for c in columns if c.levels is None], ndmin=2)
    numbers -= numbers.mean(axis=1, keepdims=True) if numbers.size else 0
    numbers /= np.maximum(np.linalg.norm(numbers, axis=1, keepdims=True), 1e-300)
    factors = {i: _by_level(c.values[rows]) for i, c in enumerate(columns) if c.levels is not None}
    sizes = [factors[i][1].shape[1] if i in factors else 1 for i in range(len(names))]
    places = list(starmap(slice, pairwise(accumulate(sizes, initial=0))))
    starts = [place.start for i, place in enumerate(places) if i not in factors]
    cross = np.eye(sum(sizes))
    cross[np.ix_(starts, starts)] = numbers @ numbers.T
    for a, (codes, span) in factors.items():
        for start, values in zip(starts, numbers):
            cross[start, places[a]] = cross[places[a], start] = np.bincount(codes, values) @ span
        for b, (others, theirs) in ((b, factor) for b, factor in factors.items() if b < a):
            counts = np.bincount(codes * len(theirs) + others, minlength=len(span) * len(theirs))
            cross[places[a], places[b]] = span.T @ counts.reshape(len(span), -1) @ theirs
            cross[places[b], places[a]] = cross[places[a], places[b]].T
    return cross, places


def _by_level(values: Floats) -> tuple[Ints, Floats]:
    """Each record's level, and each level's row: Helmert's contrasts, weighted by the counts."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    # Each later level against the first and those after itself.
    own = np.eye(len(counts))[:, 1:]
    others = np.tri(len(counts), k=-1)[:, 1:]
    others[0] = 1
    span = own / counts[1:] - others / (counts @ others)
    return codes, span / np.sqrt(counts @ span**2)


def correlations(records: Records, names: Sequence[str]) -> Floats:
    """By pair: Pearson's between numbers, and with a factor the first canonical correlation."""
    inner, places = products(records, names)
    by_pair = np.full((len(names), len(names)), np.nan)
    numbers = [index for index, name in enumerate(names) if records.columns[name].levels is None]
    starts = [places[index].start for index in numbers]
    by_pair[np.ix_(numbers, numbers)] = inner[np.ix_(starts, starts)]
    factors = [i for i, own in enumerate(places) if i not in numbers and own.start < own.stop]
    for a in factors:
        by_pair[a, numbers] = by_pair[numbers, a] = np.linalg.norm(inner[places[a], starts], axis=0)
    for a, b in combinations(factors, 2):
        by_pair[a, b] = by_pair[b, a] = np.linalg.svdvals(inner[places[a], places[b]])[0]
    return by_pair


def _correlated(records: Records, names: Sequence[str]) -> Iterator[str]:
    sizes = np.abs(correlations(records, names))
    for a, b in np.argwhere(np.triu(sizes >= STRONG_CORRELATION, 1)).tolist():
        yield (
            f"{names[a]} and {names[b]} are strongly correlated (|r| = {sizes[a, b]:.2f}); "
            "one may stand in for the other."
        )
