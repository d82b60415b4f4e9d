"""Records rewritten so that rxode2 5.0 reads them as NONMEM reads the user's.

Each step works around one difference, and leaves alone the records that do not need it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from covstep.adapter import Column, Floats, Ints
from covstep_nlmixr2.model.events import RESERVED, ZERO_IF_EMPTY
from covstep_nlmixr2.model.regimen import SAME_TIME, Mask, Regimen, changes, changes_within
from covstep_nlmixr2.solve.program import TIME, Program

_IDLE = {**dict.fromkeys(ZERO_IF_EMPTY, 0.0), "EVID": 2.0, "DV": np.nan, "LIMIT": np.nan}
"""What makes a row do nothing."""
_PADDING = 16


@dataclass(frozen=True)
class Arranged:
    """The new records. The observations are the same, and in the same order."""

    columns: dict[str, Column]
    subjects: Ints
    program: Program
    rows: Ints
    """The index of each among the user's records, or -1 if it was added."""
    notes: tuple[str, ...] = ()
    """What was changed and why, for the head of final_model.R."""

    @classmethod
    def of(cls, columns: Mapping[str, Column], subjects: Ints, program: Program) -> "Arranged":
        return cls(dict(columns), subjects, program, np.arange(len(subjects)))

    @cached_property
    def regimen(self) -> Regimen:
        return Regimen.read(self.columns, self.subjects, self.program.states)

    @cached_property
    def changes(self) -> dict[str, Mask]:
        """For each covariate, the records at which it changes within a subject."""
        first = self.regimen.first
        names = self.columns.keys() - RESERVED
        return {name: changes_within([self.columns[name].values], first) for name in names}

    @cached_property
    def any_change(self) -> Mask:
        """The records at which some covariate changes within a subject."""
        none = np.zeros(len(self.subjects), dtype=bool)
        return np.asarray(np.any([none, *self.changes.values()], axis=0))

    @property
    def in_changing_subject(self) -> Mask:
        """All the records of the subjects in whom a covariate changes."""
        return np.isin(self.subjects, self.subjects[self.any_change])

    def take(self, rows: Ints) -> "Arranged":
        columns = {name: replace(c, values=c.values[rows]) for name, c in self.columns.items()}
        return Arranged(columns, self.subjects[rows], self.program, self.rows[rows], self.notes)

    def with_copies(self, before: Ints, values: Mapping[str, Any], note: str) -> "Arranged":
        """With a copy in front of each of these records, which has `values` in place of its own."""
        if not len(before):
            return self
        index = np.insert(np.arange(len(self.rows)), before, before)
        new = before + np.arange(len(before))
        columns = {name: replace(c, values=c.values[index]) for name, c in self.columns.items()}
        for name, value in values.items():
            if name in columns or np.any(np.nan_to_num(value)):
                columns.setdefault(name, Column(np.zeros(len(index)))).values[new] = value
        rows = np.insert(self.rows, before, -1)
        return Arranged(columns, self.subjects[index], self.program, rows, (*self.notes, note))

    def with_values(self, name: str, values: Floats, note: str | None = None) -> "Arranged":
        """With these values in the column `name`, if the records have that column."""
        if name not in self.columns or np.array_equal(values, self.columns[name].values):
            return self
        notes = (*self.notes, note) if note else self.notes
        return replace(self, columns=self.columns | {name: Column(values)}, notes=notes)


def arranged(
    columns: Mapping[str, Column],
    subjects: Ints,
    program: Program,
    run_in: Floats,
    in_doses: frozenset[str] | None = None,
) -> Arranged:
    """The records, with every step applied.

    `run_in` is by record: the number of earlier doses that stand in for its steady state, or 0.
    `in_doses` are the columns that f(), alag(), rate() and dur() read, if not the program's.
    """
    records = Arranged.of(columns, subjects, program)
    records = _until_resets(records)
    records = _with_run_in(records, run_in)
    records = _with_first_resets(records)
    records = in_order(records)
    return _with_lags_held(records, program.dosing.reads if in_doses is None else in_doses)


def needs_run_in(regimen: Regimen, program: Program, changing: Mask) -> Mask:
    """The steady states that rxode2 can get wrong. `changing` marks where a covariate changes.

    It loses some of the implied infusions, and with a lag it takes later records' covariates. Its
    tad() and transit() do not start again at each implied dose.
    """
    is_lagged = program.has_lag & np.isin(regimen.subjects, regimen.subjects[changing])
    reads_doses = any(name.endswith("()") for name in program.derivatives.reads)
    at_risk = regimen.is_infusion | is_lagged | reads_doses
    return np.asarray((regimen.steady == 1) & (regimen.amount > 0) & at_risk)


def time_epsilon(times: Floats) -> float:
    """A time that a solver can tell from 0 beside these, and that changes no prediction."""
    return float(10.0 ** math.ceil(math.log10(max(np.abs(times).max(), 1.0)) - 11))


def padded(records: Arranged) -> Arranged:
    """Puts rows that do nothing in front of censored data.

    With censoring, nlmixr2 takes one of the first dozen rows for censored, whatever it holds.
    """
    columns = records.columns
    limited = "LIMIT" in columns and np.isfinite(columns["LIMIT"].values).any()
    censored = "CENS" in columns and columns["CENS"].values.any()
    return records.with_copies(
        np.zeros(_PADDING if limited or censored else 0, dtype=np.intp),
        _IDLE,
        "The first rows do nothing. Without them rxode2 5.0 takes a record for censored.",
    )


def _until_resets(records: Arranged) -> Arranged:
    """Cuts ADDL short where a reset cancels the later doses, which rxode2 would give."""
    regimen = records.regimen
    time = regimen.time
    last = regimen.period_ends
    reset_follows = np.append(~regimen.first, False)[last + 1]
    reset_time = np.append(time, time[-1])[last + 1]
    interval = np.where(regimen.interval > 0, regimen.interval, np.inf)
    cancelled = reset_follows & (time + regimen.additional * regimen.interval >= reset_time)
    # No later dose than the period's last record can show.
    before_last_record = (time[last] - time + SAME_TIME) // interval
    before_reset = np.ceil((reset_time - time - SAME_TIME) / interval) - 1
    kept = np.where(
        reset_time >= time[last], np.minimum(before_last_record, before_reset), before_last_record
    )
    return records.with_values(
        "ADDL",
        np.where(cancelled, np.clip(kept, 0, regimen.additional), regimen.additional),
        "ADDL is cut short where a reset or a steady-state dose cancels the rest.",
    )


def _with_run_in(records: Arranged, run_in: Floats) -> Arranged:
    """Replaces each steady state by an earlier reset and its `run_in` doses."""
    regimen = records.regimen
    rows = np.flatnonzero(run_in)
    if not len(rows):
        return records
    records = records.with_values("SS", np.where(run_in, 0, regimen.steady))
    records = records.with_values("EVID", np.where(run_in, 1, regimen.evid))
    earlier = regimen.time[rows] - run_in[rows] * regimen.interval[rows]
    records = records.with_copies(
        rows,
        {"TIME": earlier, "EVID": 4, "ADDL": run_in[rows] - 1},
        "A steady state that rxode2 could get wrong is written out as a reset and earlier doses.",
    )
    alone = (records.regimen.steady == 0) & (records.regimen.additional == 0)
    return records.with_values("II", np.where(alone, 0, records.regimen.interval))


def _with_first_resets(records: Arranged) -> Arranged:
    """Puts a row that does nothing before a reset that is a subject's first row.

    rxode2 would ignore that reset, and so start the model at time 0.
    """
    regimen = records.regimen
    is_late = regimen.first & np.isin(regimen.evid, (3, 4)) & (regimen.time > 0)
    return records.with_copies(
        np.flatnonzero(is_late & records.program.has_endogenous_amounts),
        _IDLE,
        "A row that does nothing stands before a subject's first reset, or it would be ignored.",
    )


def in_order(records: Arranged) -> Arranged:
    """Moves simultaneous rows slightly apart where their order matters.

    At one time rxode2 resets, then doses, then observes, whatever order they are listed in.
    """
    regimen = records.regimen
    program = records.program
    time = regimen.time
    previous = np.arange(len(regimen.time)) - 1
    begins_tie = changes([time], regimen.first)
    ties = np.cumsum(begins_tie) - 1
    tie_starts = np.flatnonzero(begins_tie)[ties]
    observed = np.cumsum(regimen.evid == 0)
    follows_observation = observed > (observed - (regimen.evid == 0))[tie_starts]

    is_visible = regimen.is_dose & np.isin(regimen.compartment, program.observed_compartments)
    # An infusion has given nothing yet when it begins, unless the model asks when that was.
    is_visible &= ~regimen.is_infusion | any(name.endswith("()") for name in program.outputs.reads)
    is_event = ~np.isin(regimen.evid, (0, 2))
    overwrites = regimen.resets | (regimen.steady > 0) | (is_event & ~regimen.is_dose)
    overwrites |= (regimen.compartment < 0) & (regimen.evid == 2)
    must_follow = ~begins_tie & (
        overwrites
        | (is_event & overwrites[previous] & (regimen.evid[previous] != 3))
        | (is_visible & follows_observation)
        | records.any_change
    )
    # The last row of a tie keeps its time, and the others step back from it.
    rank = np.cumsum(must_follow)
    steps = rank - rank[np.searchsorted(ties, ties, side="right") - 1]
    if (program.outputs.reads | program.derivatives.reads) & TIME:
        # A model that reads the time may not be defined before 0.
        steps = np.where(time == 0, rank - rank[tie_starts], steps)
    return records.with_values(
        "TIME",
        time + steps * time_epsilon(time),
        "TIME is moved by a trifle where rxode2 would change the order of simultaneous rows.",
    )


def _with_lags_held(records: Arranged, in_doses: frozenset[str]) -> Arranged:
    """Puts a row before each lagged dose, to hold the covariates at the dose's own time.

    rxode2 moves a lagged dose's covariates to when it arrives, and so misplaces a change.
    """
    if not records.program.has_lag:
        return records
    regimen = records.regimen
    lagged = np.flatnonzero(
        (regimen.evid == 1) & (regimen.steady == 0) & records.in_changing_subject
    )
    emptied = [name for name, own in records.changes.items() if own.any() and name not in in_doses]
    note = "A row before each lagged dose holds its covariates in place."
    records = records.with_copies(lagged, _IDLE, note)
    for name in emptied:
        records.columns[name].values[lagged + np.arange(1, len(lagged) + 1)] = np.nan
    return records
