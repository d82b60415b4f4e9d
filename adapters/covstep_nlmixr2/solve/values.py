"""What a model is given on some records, and the doses that follow from it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.model.regimen import MODELLED_DURATION, MODELLED_RATE, Regimen, changes
from covstep_nlmixr2.solve.program import DOSE_DEFAULTS, OUTPUT, TIME, Program, Slice
from covstep_nlmixr2.solve.schedule import DoseSeries, Schedule

_MOST_OVERLAPPING = 200
"""Infusions of one series that run at once. More come only from absurd parameters."""


def input_name(index: int) -> str:
    """The model's name for an input, as R/inputs.R writes it."""
    return f"covstepIn{index + 1}"


@dataclass(frozen=True)
class Doses:
    """What one dose of each series is, by set and series."""

    lag: Floats
    duration: Floats
    """0 for a bolus, and for a constant infusion at steady state."""
    size: Floats
    """A bolus's amount, or an infusion's rate. NaN if it cannot be given."""


@dataclass(frozen=True)
class Values:
    """All that a model reads on some records, for several sets of inputs."""

    regimen: Regimen
    """With the subjects numbered from 0."""
    covariates: Mapping[str, Floats]
    """By record."""
    inputs: Floats
    """By set, input and subject."""
    varying: Mapping[int, Floats]
    """What is added to some inputs, by set and record."""
    nocb: bool = False
    """Whether covariates are carried backward from the next record, as in NONMEM, or forward."""

    @property
    def input_names(self) -> list[str]:
        return [input_name(index) for index in range(self.inputs.shape[1])]

    def of(self, subjects: Ints) -> "Values":
        """The part for some subjects, in ascending order."""
        rows = np.flatnonzero(np.isin(self.regimen.subjects, subjects))
        regimen = self.regimen.take(rows)
        return Values(
            replace(regimen, subjects=np.searchsorted(subjects, regimen.subjects)),
            {name: own[rows] for name, own in self.covariates.items()},
            self.inputs[..., subjects],
            {index: own[:, rows] for index, own in self.varying.items()},
            self.nocb,
        )

    def evaluate(self, lines: Slice, rows: Ints, amounts: Mapping[str, Any] | None = None) -> Any:
        """The values of some lines at these records, by (target, set, record).

        `amounts` gives each compartment's value. Any further axes that it has stand before the set.
        """
        known = dict.fromkeys(TIME, self.regimen.time[rows]) | dict(amounts or {})
        known |= {name: own[rows] for name, own in self.covariates.items() if name in lines.reads}
        subjects = self.regimen.subjects[rows]
        for index in range(self.inputs.shape[1]):
            if input_name(index) in lines.reads:
                added = self.varying[index][:, rows] if index in self.varying else 0
                known[input_name(index)] = self.inputs[:, index, subjects] + added
        shape = np.broadcast_shapes(
            (len(self.inputs), len(rows)), *map(np.shape, (amounts or {}).values())
        )
        return np.array([np.broadcast_to(value, shape) for value in lines.compiled()(known)])

    def predictions(
        self, program: Program, amounts_of: Callable[["Values"], Floats]
    ) -> dict[str, Floats]:
        """The model's outputs by (set, observation), with the amounts that a solver gives."""
        rows = np.flatnonzero(self.regimen.evid == 0)
        solved = amounts_of(self) if program.needed_states else ()
        outputs = self.evaluate(program.outputs, rows, dict(zip(program.needed_states, solved)))
        if program.needed_states:
            # A guard such as if (F > 0) must not make a number of amounts that did not solve.
            outputs[:, ~np.isfinite(solved).all(axis=0)] = np.nan
        return {name.removeprefix(OUTPUT): v for name, v in zip(program.outputs.targets, outputs)}

    def columns(self, reads: Collection[str]) -> list[Floats]:
        """The covariates and time-varying inputs that are among the names in `reads`."""
        columns = [own for name, own in self.covariates.items() if name in reads]
        return columns + [own for index, own in self.varying.items() if input_name(index) in reads]

    def schedule(self, program: Program) -> Schedule:
        """The schedule for these records.

        A stretch ends where anything changes that the compartments depend on.
        """
        reads = program.derivatives.reads | program.dosing.reads | program.initial_amounts.reads
        begins = changes(self.columns(reads), self.regimen.first)
        return Schedule(self.regimen, begins, self.nocb)

    def doses(self, program: Program, schedule: Schedule, series: DoseSeries) -> Doses:
        """The lag, duration and size of one dose of each series.

        Bioavailability scales an infusion's length if its rate is given, and else its rate.
        """
        dose = self.regimen.take(series.row)
        lines = self.evaluate(program.dosing, schedule.stretch_starts)
        # By (f, alag, rate or dur; set; compartment; stretch).
        lines = lines.reshape(len(DOSE_DEFAULTS), -1, *lines.shape[1:]).swapaxes(1, 2)
        amount = lines[0][:, dose.compartment, series.stretch] * dose.amount
        # The timing is that of the dose's record, even for a later ADDL dose.
        lag, rate, duration = lines[1:, :, dose.compartment, schedule.stretches[series.row]]
        has_duration = (dose.rate == MODELLED_DURATION) | (dose.duration > 0)
        duration = np.where(dose.rate == MODELLED_DURATION, duration, dose.duration)
        rate = np.where(dose.rate == MODELLED_RATE, rate, dose.rate)
        with np.errstate(divide="ignore", invalid="ignore"):
            rate = np.where(has_duration, amount / duration, rate)
            duration = np.where(has_duration | ~dose.is_infusion, duration, amount / rate)
        size = np.where(dose.is_infusion, rate, amount)

        is_single = series.high - series.low == 1
        possible = (duration >= 0) & np.isfinite(lag + duration + size)
        possible &= is_single | (duration < _MOST_OVERLAPPING * schedule.intervals(series.row))
        return Doses(
            np.where(possible & (dose.amount > 0), lag, 0),
            np.where(possible, duration, 0),
            np.where(possible, size, np.nan),
        )
