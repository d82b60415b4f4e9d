"""The analysis set: the one set of records that every fit of a search shares."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covstep.data.centres import Centre, by_subject
from covstep.data.codes import missing_codes, refuse_codes
from covstep.data.columns import Column, Floats, Ints, read_covariate, read_identifier, read_numbers
from covstep.data.table import Table, fold
from covstep.errors import InputError, listing, suggestion
from covstep.plan import DataSection

MAX_LEVELS = 500
MOST_CODES = 10
_NEARLY = 0.8
_SUBJECT = re.compile(
    r"(u?subj(ect)?|pat(ient)?|pt|participant|person|individual|volunteer|animal|child)?"
    r"[._ ]?(id|no|nr|num|number)?"
)
_OCCASION = re.compile(r"(occ|a?visit|a?period|session|cycle|day|week|time).*")


@dataclass(frozen=True)
class Records:
    """The analysis set: every column that any model reads, with no value missing."""

    columns: Mapping[str, Column]
    """By the names that were asked for, whatever their letter case in the file."""
    groups: Mapping[str, Column]
    """The grouping factors. In `columns`, one that is also a covariate is read as a covariate."""
    covariates: tuple[str, ...]
    subject: str
    row_numbers: NDArray[np.int64]
    notes: tuple[str, ...] = ()
    strata: Column | None = None
    borrowed: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    """By column, the row numbers whose value was imputed from other subjects."""
    training: NDArray[np.bool_] | None = None
    """The records that centres and knots come from, if not all."""
    coded: frozenset[str] = frozenset()
    """Columns of numbers that the model makes a factor of."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    @property
    def subjects(self) -> Column:
        return self.groups[self.subject]

    def take(self, keep: NDArray[np.bool_] | Ints, *notes: str) -> "Records":
        return replace(
            self,
            columns={name: column.take(keep) for name, column in self.columns.items()},
            groups={name: column.take(keep) for name, column in self.groups.items()},
            row_numbers=self.row_numbers[keep],
            notes=(*self.notes, *notes),
            strata=self.strata and self.strata.take(keep),
        )

    def resampled(self, rows: Ints, units: Ints) -> "Records":
        """The records at `rows`. A group whose unit is drawn twice becomes two, of one name."""
        groups = {}
        for name, group in self.groups.items():
            labels = group.levels or ()
            pairs, codes = np.unique(units * len(labels) + group.codes[rows], return_inverse=True)
            groups[name] = Column(
                codes.astype(float), tuple(labels[i] for i in pairs % len(labels))
            )
        columns = {name: replace(c, values=c.values[rows]) for name, c in self.columns.items()}
        return Records(columns, groups, self.covariates, self.subject, self.row_numbers[rows])

    def learnt_from(self, rows: Ints) -> "Records":
        """The same records, where nothing that is worked out from them rests on any but `rows`."""
        records = replace(self, training=np.isin(np.arange(len(self)), rows))
        columns = dict(self.columns)
        for name, numbers in self.borrowed.items():
            column, gap = columns[name], np.isin(self.row_numbers, numbers)
            if gap[rows].all():
                raise InputError(f"No training subject has a value of {name}.")
            known = replace(column, values=np.where(gap, np.nan, column.values))
            _, typical = replace(records, columns={name: known}).stand_ins(name)
            columns[name] = replace(column, values=np.where(gap, typical, column.values))
        return replace(records, columns=columns)

    def varies_within_subjects(self, name: str) -> bool:
        values, subjects = self.columns[name].values, self.subjects.codes
        one_each = np.empty(subjects.max() + 1)
        one_each[subjects] = values
        return bool((one_each[subjects] != values).any())

    def by_subject(self, name: str) -> Floats:
        """Each subject's median, or for a categorical column its commonest level."""
        column = self.columns[name]
        centre: Centre = "median" if column.levels is None else "commonest"
        return by_subject(column.values, self.subjects.codes, centre)

    def subjects_per_level(self, name: str) -> Ints:
        """How many subjects have each level at least once."""
        column = self.columns[name]
        count = len(column.levels or ())
        pairs = np.unique(self.subjects.codes * count + column.codes)
        return np.bincount(pairs % count, minlength=count)

    def refuse_copy(self, name: str, column: Column) -> None:
        """A factor with a level for each subject explains all that its random effect did."""
        levels = len(column.levels or ())
        for group, members in self.groups.items() if levels > 1 else ():
            count = len(members.levels or ())
            if levels < _NEARLY * count or (levels < count and levels <= 10):
                continue
            pairs = len(np.unique(members.codes * levels + column.codes))
            if pairs == max(levels, count) and (group == self.subject or levels == count):
                raise InputError(
                    f"The candidate {name} has {levels} levels for the {count} of {group}: it "
                    "copies that grouping factor, and would only take the place of its random "
                    "effect. Leave it out, or recode it as numbers or fewer levels."
                )

    def typical(self, name: str) -> float:
        """The median of the subjects' medians. Of levels or two values, that of most subjects."""
        column = self.columns[name]
        is_choice = column.levels is not None or column.two_values()
        return self._centres(name, "commonest" if is_choice else "median")[1]

    def imputing(self, name: str) -> Centre:
        """How its gaps are filled. Among codes for groups, a median could be a new one."""
        column = self.columns[name]
        if column.levels is not None or name in self.coded or column.two_values():
            return "commonest"
        return "lower median" if self.likely_codes(name) else "median"

    def likely_codes(self, name: str) -> list[float]:
        """A numeric column's values, if they are so few whole numbers that they may be codes."""
        column = self.columns[name]
        if column.levels is not None or (column.values % 1 > 0).any():
            return []
        values = np.unique(column.values[~np.isnan(column.values)])
        most = min(MOST_CODES, len(self.subjects.levels or ()) / 2)
        return list(values.tolist()) if len(values) <= most else []

    def stand_ins(self, name: str) -> tuple[Floats, float]:
        """What fills a gap: for each subject, and for one that has no value."""
        return self._centres(name, self.imputing(name))

    def _centres(self, name: str, centre: Centre) -> tuple[Floats, float]:
        values = self.columns[name].values
        if self.training is not None:
            values = np.where(self.training, values, np.nan)
        each = by_subject(values, self.subjects.codes, centre)
        return each, float(by_subject(each, np.zeros(len(each), dtype=np.intp), centre)[0])


def select_records(
    table: Table,
    options: DataSection,
    *,
    groups: Sequence[str | tuple[str, ...]],
    covariates: Sequence[str],
    outcomes: Mapping[str, Column] | None = None,
    events: Mapping[str, Column] | None = None,
    categorical: Sequence[str] = (),
    strata: str | None = None,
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
    if strata:
        records = replace(records, strata=read_covariate(table, strata, True, ()))
    essential = [*identifiers, *(outcomes or ())]
    if events is not None:
        if len(lost := table.row_numbers[np.isnan(columns[subject].values)]):
            raise InputError(f"{table.source}: {subject} is missing in rows {listing(lost)}.")
        records = _carry(records)
    return _settle(table.source, records, options.missing, essential, events)


def _ignored(table: Table, subject: Sequence[str]) -> Iterator[str]:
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
    """(1 | site/id) and (1 | id/occasion) have one structure, so only their names tell."""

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
    if len(parts) == 1:
        return parts[0]
    codes = np.column_stack([part.values for part in parts])
    known, values = ~np.isnan(codes).any(axis=1), np.full(len(codes), np.nan)
    cells, values[known] = np.unique(codes[known].astype(np.intp), axis=0, return_inverse=True)
    labels = zip(*(np.array(part.levels)[column] for part, column in zip(parts, cells.T)))
    return Column(values, tuple(map(":".join, labels)))


def _gaps(records: Records, names: Sequence[str]) -> dict[str, NDArray[np.bool_]]:
    masks = {name: np.isnan(records.columns[name].values) for name in names}
    return {name: mask for name, mask in masks.items() if mask.any()}


def _carry(records: Records) -> Records:
    columns, notes = dict(records.columns), list(records.notes)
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


def _settle(
    source: str,
    records: Records,
    policy: str,
    essential: Sequence[str],
    events: Mapping[str, Column] | None,
) -> Records:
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
    columns, notes, borrowed = dict(records.columns), list(records.notes), {}
    for name, gap in _gaps(records, records.covariates).items():
        column = columns[name]
        each, typical = records.stand_ins(name)
        own = each[records.subjects.codes]
        borrowed[name] = records.row_numbers[np.isnan(own)]
        filled = np.where(gap, np.nan_to_num(own, nan=typical), column.values)
        columns[name] = replace(column, values=filled)
        kind = records.imputing(name).replace("commonest", "commonest level")
        shown = column.levels[int(typical)] if column.levels else f"{typical:g}"
        notes.append(
            f"{name}: {gap.sum()} missing values were imputed with the subject's own {kind} or, "
            f"where it has none, that of all subjects ({shown})."
        )
    return replace(records, columns=columns, notes=tuple(notes), borrowed=borrowed)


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
