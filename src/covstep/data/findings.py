"""What a careful analyst would notice in the covariates before fitting anything."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from covstep.data.columns import Floats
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


def bases(records: Records, names: Sequence[str]) -> list[Floats]:
    """For each covariate, orthonormal columns that span its centred values or levels."""
    rows = slice(None, None, max(1, len(records) // _SAMPLE))
    found = []
    for name in names:
        column = records.columns[name]
        values = column.values[rows, None]
        if column.levels is not None:
            values = (values == np.unique(values)[1:]).astype(float)
        centred = values - values.mean(axis=0)
        if centred.any():
            q, r = np.linalg.qr(centred)
            centred = q * np.where(r.diagonal() < 0, -1, 1)
        found.append(centred)
    return found


def _correlated(records: Records, names: Sequence[str]) -> Iterator[str]:
    """By the first canonical correlation, which for two numeric columns is |r|."""
    spans = bases(records, names)
    if len(spans) < 2:
        return
    ends = np.cumsum([0, *(span.shape[1] for span in spans)])
    whole = np.hstack(spans)
    products = whole.T @ whole
    for a, b in combinations(range(len(names)), 2):
        block = products[ends[a] : ends[a + 1], ends[b] : ends[b + 1]]
        if np.vdot(block, block) < STRONG_CORRELATION**2:
            continue
        if (r := np.linalg.norm(block, 2)) >= STRONG_CORRELATION:
            yield (
                f"{names[a]} and {names[b]} are strongly correlated (|r| = {r:.2f}); "
                "one may stand in for the other."
            )
