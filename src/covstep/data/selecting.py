"""From a table to the analysis set: which columns, who the subjects are, and missing values."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covstep.data.codes import missing_codes, refuse_codes
from covstep.data.columns import Column, read_covariate, read_identifier, read_numbers
from covstep.data.records import Records
from covstep.data.table import Table, fold
from covstep.errors import InputError, listing, suggestion
from covstep.plan import DataSection

MAX_LEVELS = 500
_SUBJECT = re.compile(
    r"(u?subj(ect)?|pat(ient)?|pt|participant|person|individual|volunteer|animal|child)?"
    r"[._ ]?(id|no|nr|num|number)?"
)
_OCCASION = re.compile(r"(occ|a?visit|a?period|session|cycle|day|week|time).*")


def select_records(
    table: Table,
    options: DataSection,
    *,
    groups: Sequence[str | tuple[str, ...]],
    covariates: Sequence[str],
    outcomes: Mapping[str, Column] | None = None,
    events: Mapping[str, Column] | None = None,
    categorical: Sequence[str] = (),
    stratify_by: str | None = None,
    subject: str | None = None,
    coded: Collection[str] = (),
) -> Records:
    """Read the columns that a search uses, and settle missing values once for every fit.

    `groups` are identifier columns, or tuples of them that become a column named "a:b".
    `subject` names the one that marks the subjects; else it is judged from their names and sizes.
    `coded` are covariates whose numbers the model makes a factor of.
    `outcomes` must be present and are never imputed.
    `events` makes this dosing data: they pass untouched, covariates are carried within a subject,
    and only whole subjects are dropped.
    """
    declared = {table.find(name) for name in (*options.categorical, *categorical)}
    keys = [(group,) if isinstance(group, str) else group for group in groups]
    columns = {
        name: read_identifier(table, name, table.find(name) in declared)
        for name in dict.fromkeys(name for key in keys for name in key)
    }
    columns |= {":".join(key): _combined([columns[name] for name in key]) for key in keys}
    identifiers = list(columns)
    grouping = {name: columns[name] for name in map(":".join, keys)}
    subject = _subject(keys, columns, subject)
    columns |= outcomes or {}
    names = tuple(dict.fromkeys(covariates))
    for name in names:
        if name not in (outcomes or ()):
            codes = () if name in identifiers else missing_codes(table, name, options)
            columns[name] = read_covariate(table, name, table.find(name) in declared, codes)
            refuse_codes(table, name, columns[name], options)
        if len(levels := columns[name].levels or ()) > MAX_LEVELS:
            raise InputError(
                f"{table.source}: {name} has {len(levels):,} levels; the limit for a covariate is "
                f"{MAX_LEVELS}. Merge levels, or make it a grouping factor."
            )
    for name, column in columns.items():
        if np.isnan(column.values).all():
            raise InputError(f"{table.source}: column {name} has no values. Leave it out.")

    notes = (*table.notes, *_ignored(table, next(k for k in keys if ":".join(k) == subject)))
    records = Records(
        columns, grouping, names, subject, table.row_numbers, notes, coded=frozenset(coded)
    )
    if stratify_by:
        records = replace(records, strata=read_covariate(table, stratify_by, True, ()))
    essential = [*identifiers, *(outcomes or ())]
    if events is not None:
        if len(lost := table.row_numbers[np.isnan(columns[subject].values)]):
            raise InputError(f"{table.source}: {subject} is missing in rows {listing(lost)}.")
        records = _carry(records)
    return _apply_missing_policy(table.source, records, options.missing, essential, events)


def _ignored(table: Table, subject: Sequence[str]) -> Iterator[str]:
    """A note for each condition of `ignore`, on the rows and subjects that it left out."""
    if not table.ignored:
        return
    whole, conditions = table.ignored
    cells = pd.DataFrame({name: whole.cells(whole.find(name)).to_numpy() for name in subject})
    subjects = cells.groupby(list(subject), dropna=False).ngroup().to_numpy()
    for text, rows in conditions.items():
        touched = np.unique(subjects[rows])
        yield (
            f"ignore {text}: {rows.sum():,} rows of {len(touched):,} subjects are left out, "
            f"{len(np.setdiff1d(touched, subjects[~rows])):,} of those subjects entirely."
        )


def read_outcome(
    table: Table,
    name: str,
    options: DataSection,
    advice: str = "Correct it, or empty the cell",
    rows: NDArray[np.bool_] | bool = True,
) -> Column:
    """The response. Only in `rows` is a value that looks like a code asked about."""
    column = read_numbers(table, name, advice, missing_codes(table, name, options, outcome=True))
    refuse_codes(table, name, Column(np.where(rows, column.values, np.nan)), options)
    return column


def _subject(
    keys: Sequence[tuple[str, ...]], columns: Mapping[str, Column], chosen: str | None
) -> str:
    """The grouping factor that marks the subjects: the `chosen` one, or else the likeliest.

    (1 | site/id) and (1 | id/occasion) have one structure, so only their names tell.
    """

    def likeness(key: tuple[str, ...]) -> tuple[object, ...]:
        names = list(map(fold, key))
        return (
            any(map(_SUBJECT.fullmatch, names)),
            not any(map(_OCCASION.fullmatch, names)),
            max(len(columns[name].levels or ()) for name in key),
            -len(key),
        )

    if chosen is not None:
        named = [k for k in keys if set(fold(chosen).split(":")) <= set(map(fold, k))]
        if not named:
            hint = suggestion(chosen, map(":".join, keys))
            raise InputError(f"`subject` is {chosen!r}, which is not a grouping factor. {hint}")
        shortest = min(named, key=len)
        return ":".join(shortest)
    return ":".join(max(keys, key=likeness))


def _combined(parts: Sequence[Column]) -> Column:
    """One identifier from several, with a level such as "a:b" for each combination that occurs."""
    if len(parts) == 1:
        return parts[0]
    codes = np.column_stack([part.values for part in parts])
    known = ~np.isnan(codes).any(axis=1)
    values = np.full(len(codes), np.nan)
    cells, values[known] = np.unique(codes[known].astype(np.intp), axis=0, return_inverse=True)
    labels = zip(*(np.array(part.levels)[column] for part, column in zip(parts, cells.T)))
    return Column(values, tuple(map(":".join, labels)))


def _gaps(records: Records, names: Sequence[str]) -> dict[str, NDArray[np.bool_]]:
    """For each of these columns that has missing values, where they are."""
    masks = {name: np.isnan(records.columns[name].values) for name in names}
    return {name: mask for name, mask in masks.items() if mask.any()}


def _carry(records: Records) -> Records:
    """Fills a covariate's gaps within each subject: forward, and then backward at its start."""
    columns = dict(records.columns)
    notes = list(records.notes)
    for name, gap in _gaps(records, records.covariates).items():
        subjects = records.subjects.codes
        filled = pd.Series(columns[name].values).groupby(subjects).ffill().groupby(subjects).bfill()
        columns[name] = replace(columns[name], values=np.asarray(filled))
        if count := int(gap.sum() - filled.isna().sum()):
            notes.append(
                f"{name}: {count} missing values were carried within their subject "
                "(forward, and backward before its first value)."
            )
    return replace(records, columns=columns, notes=tuple(notes))


def _apply_missing_policy(
    source: str,
    records: Records,
    policy: str,
    essential: Sequence[str],
    events: Mapping[str, Column] | None,
) -> Records:
    """Stops, drops or imputes. A record that lacks an `essential` column is never imputed."""
    gaps = _gaps(records, list(records.columns))
    if gaps and policy == "stop":
        counts = "; ".join(
            f"{name} in {gap.sum()} records (first at row {records.row_numbers[gap.argmax()]})"
            for name, gap in gaps.items()
        )
        raise InputError(
            f"{source} has missing values: {counts}. They decide who is analysed, so choose under "
            f'[data]: missing = "drop" removes those {"records" if events is None else "subjects"} '
            'from every fit; missing = "impute" fills in the median or the commonest level.'
        )
    records = replace(records, columns={**records.columns, **(events or {})})
    fatal = {name: gap for name, gap in gaps.items() if policy == "drop" or name in essential}
    if fatal:
        records = _drop(source, records, fatal)
    columns = dict(records.columns)
    notes = list(records.notes)
    imputed_rows = {}
    for name, gap in _gaps(records, records.covariates).items():
        column = columns[name]
        each, typical = records.imputed_values(name)
        own = each[records.subjects.codes]
        imputed_rows[name] = records.row_numbers[np.isnan(own)]
        filled = np.where(gap, np.nan_to_num(own, nan=typical), column.values)
        columns[name] = replace(column, values=filled)
        kind = records.imputation(name).replace("commonest", "commonest level")
        shown = column.levels[int(typical)] if column.levels else f"{typical:g}"
        notes.append(
            f"{name}: {gap.sum()} missing values were imputed with the subject's own {kind} or, "
            f"where it has none, that of all subjects ({shown})."
        )
    return replace(records, columns=columns, notes=tuple(notes), imputed_rows=imputed_rows)


def _drop(source: str, records: Records, gaps: Mapping[str, NDArray[np.bool_]]) -> Records:
    # In dosing data a gap that survived carrying covers its whole subject.
    keep = ~np.logical_or.reduce(list(gaps.values()))
    counts = ", ".join(f"{name} in {gap.sum()}" for name, gap in gaps.items())
    if not keep.any():
        raise InputError(f"{source}: no record is complete (missing: {counts}).")
    lost = len(records.subjects.levels or ()) - len(records.subjects.take(keep).levels or ())
    note = (
        f"{(~keep).sum():,} of {len(keep):,} records were dropped from every fit for missing "
        f"values ({counts})." + (f" That leaves out {lost} subjects entirely." if lost else "")
    )
    return records.take(keep, note)
