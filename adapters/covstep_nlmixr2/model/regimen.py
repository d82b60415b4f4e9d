"""What each record does to the compartments, with NONMEM's meaning of its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from covstep.adapter import Column, Floats, Ints

Mask = NDArray[np.bool_]
MODELLED_RATE = -1
MODELLED_DURATION = -2
SAME_TIME = 1e-9
"""Times closer than this are one time: 0.1 + 0.2 is not 0.3 in binary."""


@dataclass(frozen=True)
class Regimen:
    """The dosing columns as arrays by record.

    Records happen in the order in which they are listed.
    """

    subjects: Ints
    time: Floats
    evid: Floats
    """0 for an observation, 1 a dose, 2 neither, 3 a reset, and 4 a reset and a dose."""
    amount: Floats
    compartment: Ints
    """Of a dose, counted from 0."""
    rate: Floats
    """Of an infusion, or MODELLED_RATE or MODELLED_DURATION. 0 for a bolus, or beside DUR."""
    duration: Floats
    """DUR: an infusion's length, if the record gives it."""
    interval: Floats
    """II: the time between repeated doses."""
    additional: Floats
    """ADDL: how many doses follow the record's own."""
    steady: Floats
    """SS: 1 replaces the amounts by those at steady state, and 2 adds those to them."""

    @classmethod
    def read(cls, data: Mapping[str, Column], subjects: Ints, states: Sequence[str]) -> "Regimen":
        """From a data set's columns. An absent column or an empty cell is 0, as in NONMEM."""

        def column(name: str) -> Floats:
            return np.nan_to_num(data[name].values) if name in data else np.zeros(len(subjects))

        cmt = column("CMT").astype(np.intp)
        if "CMT" in data and (levels := data["CMT"].levels):
            cmt_of_level = np.array(
                [states.index(name) + 1 if name in states else 0 for name in levels]
            )
            cmt = np.where(np.isnan(data["CMT"].values), 0, cmt_of_level[cmt])
        evid = column("EVID")
        is_dose = np.isin(evid, (1, 4))
        rate = np.where(column("DUR") < 0, column("DUR"), column("RATE"))
        return cls(
            subjects=subjects,
            time=column("TIME"),
            evid=evid,
            amount=column("AMT"),
            compartment=np.where(cmt == 0, 0, cmt - 1),
            rate=rate * is_dose,
            duration=np.maximum(column("DUR"), 0) * is_dose,
            interval=column("II"),
            additional=column("ADDL") * is_dose,
            steady=column("SS") * is_dose,
        )

    def take(self, rows: Ints) -> "Regimen":
        return Regimen(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def first(self) -> Mask:
        """Each subject's first record."""
        return np.asarray(np.diff(self.subjects, prepend=-1) != 0)

    @property
    def is_dose(self) -> Mask:
        return np.isin(self.evid, (1, 4))

    @property
    def is_infusion(self) -> Mask:
        return np.asarray((self.rate != 0) | (self.duration > 0))

    @property
    def resets(self) -> Mask:
        """The records that empty the compartments, and cancel doses that are under way or due."""
        return np.asarray(np.isin(self.evid, (3, 4)) | (self.steady == 1))

    @property
    def periods(self) -> Ints:
        """Numbers the runs of records that begin with a subject or a reset."""
        return np.cumsum(self.first | self.resets) - 1

    @property
    def period_ends(self) -> Ints:
        """The last record of each record's period."""
        return np.asarray(np.searchsorted(self.periods, self.periods, side="right") - 1)

    @property
    def after_dose(self) -> Mask:
        """The records that come later than the first dose of their period."""
        first_dose = np.full(len(self.time), np.inf)
        np.minimum.at(first_dose, self.periods[self.is_dose], self.time[self.is_dose])
        return np.asarray(self.time > first_dose[self.periods])

    @property
    def events_by_subject(self) -> Floats:
        """How many events rxode2 makes of each subject's records. An infusion has two."""
        events = (1 + self.additional) * (1 + self.is_infusion)
        return np.bincount(self.subjects, events).astype(np.float64)

    @property
    def nested_infusions(self) -> Mask:
        """The infusions that begin and end during an earlier one of the same rate and CMT."""
        rows = np.flatnonzero(self.rate > 0)
        keys = np.array([self.periods, self.compartment, self.rate])[:, rows]
        order = np.lexsort(keys)
        rows = rows[order]
        alike = (np.diff(keys[:, order]) == 0).all(axis=0)
        ends = self.time[rows] + self.amount[rows] / self.rate[rows]
        ends_sooner = np.diff(ends) < -SAME_TIME
        return np.isin(np.arange(len(self.time)), rows[1:][alike & ends_sooner])

    @property
    def adds_steady_infusion(self) -> bool:
        """Whether any infusion has SS = 2."""
        return bool(((self.steady == 2) & self.is_infusion).any())

    @property
    def is_plain(self) -> bool:
        """Whether it only doses and resets. rxode2 can also replace, multiply and switch off."""
        switches_off = (self.compartment < 0) & (self.evid != 0)
        return bool(np.isin(self.evid, range(5)).all() and not switches_off.any())


def changes(columns: Sequence[Floats], first: Mask) -> Mask:
    """The records at which a subject begins, or one of these values changes.

    Records are the last axis of each column.
    """
    found = first.copy()
    for values in columns:
        rows = values.reshape(-1, len(first))
        found[1:] |= (rows[:, 1:] != rows[:, :-1]).any(axis=0)
    return found


def changes_within(columns: Sequence[Floats], first: Mask) -> Mask:
    """The records at which one of these values changes within a subject."""
    return changes(columns, first) & ~first
