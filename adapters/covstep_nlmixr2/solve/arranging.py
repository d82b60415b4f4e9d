"""Records rewritten so that rxode2 5.0 reads them as NONMEM reads the user's.

Each step leaves alone the records that do not need it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from covstep.adapter import Column, Floats, Ints
from covstep_nlmixr2.model.events import RESERVED, ZERO_IF_EMPTY
from covstep_nlmixr2.solve.program import TIME, Program
from covstep_nlmixr2.solve.regimen import SAME_TIME, Mask, Regimen, changes, changes_within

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
    """The user's record that each is, or -1 if it was added."""
    notes: tuple[str, ...] = ()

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
        return np.asarray(np.any([self.subjects < 0, *self.changes.values()], axis=0))

    @property
    def in_changing_subject(self) -> Mask:
        return np.isin(self.subjects, self.subjects[self.any_change])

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
    """`run_in` is by record: the number of earlier doses that stand in for its steady state, or 0.

    `in_doses` are the columns that f(), alag(), rate() and dur() read, if not the program's.
    """
    found = Arranged.of(columns, subjects, program)
    found = in_order(_with_first_resets(_with_run_in(_until_resets(found), run_in)))
    return _with_lags_held(found, program.dosing.reads if in_doses is None else in_doses)


def needs_run_in(regimen: Regimen, program: Program, changing: Mask) -> Mask:
    """The steady states that rxode2 can get wrong. `changing` marks where a covariate changes.

    It loses some of the implied infusions, and with a lag it takes later records' covariates. Its
    tad() and transit() do not start again at each implied dose.
    """
    is_lagged = program.has_lag & np.isin(regimen.subjects, regimen.subjects[changing])
    reads_doses = any(name.endswith("()") for name in program.derivatives.reads)
    at_risk = regimen.is_infusion | is_lagged | reads_doses
    return np.asarray((regimen.steady == 1) & (regimen.amount > 0) & at_risk)


def trifle(times: Floats) -> float:
    """A time that a solver can tell from 0 beside these, and that changes no prediction."""
    return float(10.0 ** math.ceil(math.log10(max(np.abs(times).max(), 1.0)) - 11))


def padded(found: Arranged) -> Arranged:
    """With censoring, nlmixr2 takes one of the first dozen rows for censored, whatever it holds."""
    columns = found.columns
    limited = "LIMIT" in columns and np.isfinite(columns["LIMIT"].values).any()
    censored = "CENS" in columns and columns["CENS"].values.any()
    return found.with_copies(
        np.zeros(_PADDING if limited or censored else 0, dtype=np.intp),
        _IDLE,
        "The first rows do nothing. Without them rxode2 5.0 takes a record for censored.",
    )


def _until_resets(found: Arranged) -> Arranged:
    """ADDL without the doses that a reset cancels, which rxode2 would give."""
    regimen = found.regimen
    time = regimen.time
    last = regimen.period_ends
    reset_follows = np.append(~regimen.first, False)[last + 1]
    reset_time = np.append(time, time[-1])[last + 1]
    interval = np.where(regimen.interval > 0, regimen.interval, np.inf)
    cancelled = reset_follows & (time + regimen.additional * regimen.interval >= reset_time)
    # No later dose than the period's last record can show.
    shown = (time[last] - time + SAME_TIME) // interval
    before_reset = np.ceil((reset_time - time - SAME_TIME) / interval) - 1
    kept = np.where(reset_time >= time[last], np.minimum(shown, before_reset), shown)
    return found.with_values(
        "ADDL",
        np.where(cancelled, np.clip(kept, 0, regimen.additional), regimen.additional),
        "ADDL is cut short where a reset or a steady-state dose cancels the rest.",
    )


def _with_run_in(found: Arranged, run_in: Floats) -> Arranged:
    """A steady state becomes a reset, back in time, and that many doses from there."""
    regimen = found.regimen
    rows = np.flatnonzero(run_in)
    if not len(rows):
        return found
    found = found.with_values("SS", np.where(run_in, 0, regimen.steady))
    found = found.with_values("EVID", np.where(run_in, 1, regimen.evid))
    earlier = regimen.time[rows] - run_in[rows] * regimen.interval[rows]
    found = found.with_copies(
        rows,
        {"TIME": earlier, "EVID": 4, "ADDL": run_in[rows] - 1},
        "A steady state that rxode2 could get wrong is written out as a reset and earlier doses.",
    )
    alone = (found.regimen.steady == 0) & (found.regimen.additional == 0)
    return found.with_values("II", np.where(alone, 0, found.regimen.interval))


def _with_first_resets(found: Arranged) -> Arranged:
    """rxode2 ignores a reset in a subject's first row, and so starts the model at time 0."""
    regimen = found.regimen
    is_late = regimen.first & np.isin(regimen.evid, (3, 4)) & (regimen.time > 0)
    return found.with_copies(
        np.flatnonzero(is_late & found.program.moves_undosed),
        _IDLE,
        "A row that does nothing stands before a subject's first reset, or it would be ignored.",
    )


def in_order(found: Arranged) -> Arranged:
    """At one time rxode2 resets, then doses, then observes. So some rows are made earlier."""
    regimen = found.regimen
    program = found.program
    time = regimen.time
    previous = np.arange(len(regimen.time)) - 1
    begins_tie = changes([time], regimen.first)
    ties = np.cumsum(begins_tie) - 1
    tie_starts = np.flatnonzero(begins_tie)[ties]
    observed = np.cumsum(regimen.evid == 0)
    follows_observation = observed > (observed - (regimen.evid == 0))[tie_starts]

    shows = regimen.is_dose & np.isin(regimen.compartment, program.shown)
    # An infusion has given nothing yet when it begins, unless the model asks when that was.
    shows &= ~regimen.is_infusion | any(name.endswith("()") for name in program.outputs.reads)
    is_event = ~np.isin(regimen.evid, (0, 2))
    overwrites = regimen.resets | (regimen.steady > 0) | (is_event & ~regimen.is_dose)
    overwrites |= (regimen.compartment < 0) & (regimen.evid == 2)
    must_follow = ~begins_tie & (
        overwrites
        | (is_event & overwrites[previous] & (regimen.evid[previous] != 3))
        | (shows & follows_observation)
        | found.any_change
    )
    place = np.cumsum(must_follow)
    steps = place - place[np.searchsorted(ties, ties, side="right") - 1]
    if (program.outputs.reads | program.derivatives.reads) & TIME:
        # A model that reads the time may not be defined before 0.
        steps = np.where(time == 0, place - place[tie_starts], steps)
    return found.with_values(
        "TIME",
        time + steps * trifle(time),
        "TIME is moved by a trifle where rxode2 would change the order of simultaneous rows.",
    )


def _with_lags_held(found: Arranged, in_doses: frozenset[str]) -> Arranged:
    """rxode2 moves a lagged dose's covariates to when it arrives, and so misplaces a change."""
    if not found.program.has_lag:
        return found
    regimen = found.regimen
    lagged = np.flatnonzero((regimen.evid == 1) & (regimen.steady == 0) & found.in_changing_subject)
    emptied = [name for name, own in found.changes.items() if own.any() and name not in in_doses]
    note = "A row before each lagged dose holds its covariates in place."
    found = found.with_copies(lagged, _IDLE, note)
    for name in emptied:
        found.columns[name].values[lagged + np.arange(1, len(lagged) + 1)] = np.nan
    return found
