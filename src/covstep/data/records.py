"""The analysis set: the one set of records that every fit of a search shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from covstep.data.centres import Centre, by_subject
from covstep.data.columns import Column, Floats, Ints
from covstep.errors import InputError

MOST_CODES = 10
_NEARLY = 0.8


@dataclass(frozen=True)
class Records:
    """The analysis set: every column that any model reads, with no value missing."""

    columns: Mapping[str, Column]
    """By the names that were asked for, whatever their letter case in the file."""
    groups: Mapping[str, Column]
    """The grouping factors. In `columns`, one that is also a covariate is read as a covariate."""
    covariates: tuple[str, ...]
    subject: str
    """Which of the `groups` marks the subjects."""
    row_numbers: NDArray[np.int64]
    notes: tuple[str, ...] = ()
    strata: Column | None = None
    """The column within whose levels subjects are resampled."""
    imputed_rows: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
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
        """These records alone, with further `notes`."""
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
        """The same records, with centres, knots and imputed values taken from `rows` alone."""
        records = replace(self, training=np.isin(np.arange(len(self)), rows))
        columns = dict(self.columns)
        for name, numbers in self.imputed_rows.items():
            column = columns[name]
            gap = np.isin(self.row_numbers, numbers)
            if gap[rows].all():
                raise InputError(f"No training subject has a value of {name}.")
            known = replace(column, values=np.where(gap, np.nan, column.values))
            _, typical = replace(records, columns={name: known}).imputed_values(name)
            columns[name] = replace(column, values=np.where(gap, typical, column.values))
        return replace(records, columns=columns)

    def varies_within_subjects(self, name: str) -> bool:
        values = self.columns[name].values
        subjects = self.subjects.codes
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
        """Refuses a factor with a level for each subject, or for each of another group.

        It would explain all that the random effect did.
        """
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
        """The median of the subjects' medians. For levels or two values, that of most subjects."""
        column = self.columns[name]
        is_choice = column.levels is not None or column.two_values()
        return self._centres(name, "commonest" if is_choice else "median")[1]

    def imputation(self, name: str) -> Centre:
        """The centre that fills a column's gaps. Among codes for groups, a median could be new."""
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

    def imputed_values(self, name: str) -> tuple[Floats, float]:
        """What fills a gap: for each subject, and for one that has no value."""
        return self._centres(name, self.imputation(name))

    def _centres(self, name: str, centre: Centre) -> tuple[Floats, float]:
        """A column's centre in each subject, and the centre of those."""
        values = self.columns[name].values
        if self.training is not None:
            values = np.where(self.training, values, np.nan)
        each = by_subject(values, self.subjects.codes, centre)
        return each, float(by_subject(each, np.zeros(len(each), dtype=np.intp), centre)[0])
