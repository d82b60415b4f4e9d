"""What NONMEM makes of each row: whose it is, whether a dose or an observation, and its numbers."""

import copy
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd

from covstep.adapter import Column, Floats, InputError, Ints, Table, listing
from covstep_nlmixr2.model import times
from covstep_nlmixr2.model.regimen import Mask
from covstep_nlmixr2.nonmem.data import NULLS, DataRecords, texts
from covstep_nlmixr2.nonmem.stream import Stream, fortran_number

DOSING = ("AMT", "RATE", "SS", "II", "ADDL")


class Rows:
    """The rows of a stream's data, after its filters and the plan's."""

    def __init__(self, data: DataRecords, table: Table) -> None:
        self.data = data
        self.as_given = table
        """With its dates and clock times."""
        self._names = {item.name for item in data.items if not item.dropped}
        self.has_doses = not data.stream.named("PRED")
        """Under $PRED, AMT and EVID are data like any other."""
        for name in ("ID", "DV", *["TIME"] * self.has_doses):
            if name not in self._names:
                data.stream.fail(
                    data.stream.named("INPUT")[0].start, f"covstep needs {name} in $INPUT"
                )
        self.table = times.elapsed(table, as_nonmem=True) if "TIME" in self._names else table
        self._numbers: dict[str, Floats] = {}
        self.first = np.diff(self.column("ID"), prepend=np.nan) != 0
        """Each subject's first row. A subject is a run of equal IDs."""
        self.subjects: Ints = np.cumsum(self.first) - 1

    def __len__(self) -> int:
        return len(self.first)

    def under(self, stream: Stream) -> "Rows":
        """The same rows, for a stream that differs only in its code."""
        rows = copy.copy(self)
        rows.data = DataRecords(stream)
        return rows

    def refuse(self, rows: Mask, problem: str) -> None:
        """Refuses the `rows`, if there are any. They are listed in the place of {}."""
        if rows.any():
            numbers = listing(self.table.row_numbers[rows])
            raise InputError(f"{self.table.source}: {problem.replace('{}', numbers)}.")

    def cells(self, name: str) -> "pd.Series[str]":
        return texts(self.table, self.table.find(name))

    def column(self, name: str, needed: Mask | bool = True) -> Floats:
        """A column's numbers. An empty cell is 0, and so is a column that $INPUT lacks."""
        if name not in self._names:
            return np.zeros(len(self.table.row_numbers))
        if name not in self._numbers:
            codes, distinct = pd.factorize(self.cells(name))
            numbers = [
                0.0 if cell in (*NULLS, "-", "+") else fortran_number(cell) for cell in distinct
            ]
            self._numbers[name] = np.array(numbers, dtype=float)[codes]
        if (is_word := np.isnan(self._numbers[name]) & needed).any():
            word = self.cells(name)[is_word].iloc[0]
            self.refuse(
                is_word,
                f"{name} is no number in rows {{}}, such as {word!r}. $INPUT goes by position",
            )
        return np.nan_to_num(self._numbers[name])

    def item(self, label: str) -> Floats | None:
        """What the code reads under this label, or None if it is no data item."""
        made: dict[str, Callable[[], Floats]] = {
            "NEWIND": lambda: np.where(self.first, np.minimum(self.subjects, 1), 2.0),
            "MDV": lambda: 1.0 - self.observed,
            **({"EVID": lambda: self.evid} if self.has_doses else {}),
        }
        if (name := self.data.columns.get(label)) is not None:
            return self.column(name, self.observed if name == "DV" else True)
        return made[label]() if label in made else None

    @cached_property
    def evid(self) -> Floats:
        """As given, or as NM-TRAN works it out."""
        if "EVID" in self._names and self.has_doses:
            return self.column("EVID")
        is_dose = self.has_doses and np.any(
            [self.column(n) != 0 for n in ("AMT", "RATE", "SS")], axis=0
        )
        return np.where(is_dose, 1.0, np.where(self.column("MDV") != 0, 2.0, 0.0))

    @cached_property
    def observed(self) -> Mask:
        mdv = self.column("MDV")
        self.refuse(
            ~np.isin(mdv, (0, 1)), "covstep cannot honour an MDV other than 0 or 1, in rows {}"
        )
        self.refuse(~np.isin(self.evid, range(5)), "EVID is not from 0 to 4 in rows {}")
        return np.asarray((self.evid == 0) & (mdv == 0))

    @cached_property
    def is_dose(self) -> Mask:
        return np.isin(self.evid, (1, 4))

    @cached_property
    def is_new_time(self) -> Mask:
        is_new: Mask = self.first | (np.diff(self.time, prepend=0) != 0)
        return is_new

    @cached_property
    def time(self) -> Floats:
        """TIME. A $PRED that has none gets each row's place within its subject."""
        if "TIME" in self._names:
            return self.column("TIME")
        return np.asarray(
            np.arange(len(self)) - np.flatnonzero(self.first)[self.subjects], dtype=float
        )

    def compartments(self, for_doses: int, for_observations: int) -> Ints:
        """Each row's CMT, with these defaults in the place of 0."""
        given = self.column("CMT").astype(np.intp)
        return np.where(given, given, np.where(self.is_dose, for_doses, for_observations))

    def subject_labels(self) -> "pd.Series[str]":
        """Each row's ID. An ID that comes back is another subject, such as "7 (2)"."""
        ids = pd.Series([f"{number:.15g}" for number in self.column("ID")[self.first]])
        turns = ids.groupby(ids).cumcount() + 1
        labels = ids.where(turns == 1, ids + " (" + turns.astype(str) + ")")
        return pd.Series(pd.Categorical(labels.to_numpy()[self.subjects], labels))

    def events(self) -> dict[str, Column]:
        """The event columns but CMT, as the engine takes them."""
        evid = np.where((self.evid == 0) & ~self.observed, 2.0, self.evid)
        dv = np.where(self.observed, self.column("DV", self.observed), np.nan)
        dosing = [name for name in DOSING if name in self._names and self.has_doses]
        events = {"TIME": self.time, "DV": dv, "EVID": evid, **{n: self.column(n) for n in dosing}}
        if "SS" in events:
            # SS = 3 differs from 1 only in where NONMEM starts to look for the steady state.
            events["SS"] = np.where(events["SS"] == 3, 1.0, events["SS"])
        return {name: Column(values) for name, values in events.items()}
