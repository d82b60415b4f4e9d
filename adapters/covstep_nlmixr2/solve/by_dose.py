"""One subject's amounts the slow and plain way: a matrix exponential from each event to the next.

It shares the model's lines with the exact solver, and none of its schedule, sums or flows.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm

from covstep.adapter import Floats
from covstep_nlmixr2.model.regimen import MODELLED_DURATION, MODELLED_RATE, SAME_TIME
from covstep_nlmixr2.solve.program import Program
from covstep_nlmixr2.solve.values import Values

_DECAYS = 25
"""A steady state is reached by dosing until the slowest amount has decayed by exp(-25)."""
_MOST_IMPLIED = 5000
"""The most doses that are given for that."""


@dataclass(frozen=True, order=True)
class _Event:
    """A bolus, or the start or end of an infusion."""

    time: float
    compartment: int
    amount: float = 0.0
    rate: float = 0.0
    """What it adds to the rate of infusion."""


class _Subject:
    """One subject's compartments, as the linear system dx/dt = M x.

    The state x holds the amounts, then the rates of infusion, and last a 1, which carries the
    model's own production.
    """

    def __init__(self, program: Program, values: Values) -> None:
        self._program = program
        self._regimen = values.regimen
        self._nocb = values.nocb
        rows = np.arange(len(values.regimen.time))
        size = len(program.needed_states)
        # The derivatives at each unit amount and, last, at no amounts.
        probes = dict(zip(program.needed_states, np.eye(size, size + 1)[..., None, None]))
        slopes = values.evaluate(program.derivatives, rows, probes)[:, :, 0]
        self._production = slopes[:, -1].T
        """By (record, compartment), like `_initial`."""
        self._initial = values.evaluate(program.initial_amounts, rows)[:, 0].T
        self._matrices = (slopes[:, :-1] - slopes[:, -1:]).transpose(2, 0, 1)
        """The rate constants, by (record, row, column)."""
        self._dosing = values.evaluate(program.dosing, rows)[:, 0].reshape(4, -1, len(rows))
        """By (f, alag, rate or dur; compartment; record)."""

    def _advanced(
        self, x: Floats, events: list[_Event], begin: float, end: float, row: int, produces: bool
    ) -> Floats:
        """The state at `end`, from `x` at `begin`, under the rates of the record `row`.

        The events that happen on the way are removed from `events`.
        """
        size = len(self._program.needed_states)
        x = x.copy()
        system = np.zeros((2 * size + 1, 2 * size + 1))
        production = self._production[row, :, None] * produces
        system[:size] = np.hstack([self._matrices[row], np.eye(size), production])
        events.sort()
        while events and events[0].time <= end + SAME_TIME:
            event = events.pop(0)
            x = expm(system * (event.time - begin)) @ x
            x[event.compartment] += event.amount
            x[size + event.compartment] += event.rate
            begin = event.time
        return np.asarray(expm(system * (end - begin)) @ x)

    def _events(self, row: int, number: int) -> list[_Event]:
        """The events of the dose that is `number` intervals after the record's own."""
        dose = self._regimen
        live = self._program.needed_states
        if (state := self._program.states[dose.compartment[row]]) not in live:
            return []
        due = dose.time[row] + number * dose.interval[row]
        into = live.index(state)
        governing = self._governing(row, due) if number > 0 else row
        amount = self._dosing[0, dose.compartment[row], governing] * dose.amount[row]
        lag, rate, duration = self._dosing[1:, dose.compartment[row], row]
        if not dose.is_infusion[row]:
            return [_Event(due + lag, into, amount)]
        if dose.rate[row] == MODELLED_DURATION or dose.duration[row]:
            duration = dose.duration[row] or duration
            rate = amount / duration
        else:
            rate = rate if dose.rate[row] == MODELLED_RATE else dose.rate[row]
            duration = amount / rate
        begin = due + lag
        end = due + lag + duration
        if dose.steady[row] and not dose.amount[row]:
            begin = due - self._settling_time(row)
            end = due
        return [_Event(begin, into, rate=rate), _Event(end, into, rate=-rate)]

    def _governing(self, row: int, time: float) -> int:
        """The record, from `row` on, whose covariates hold at `time`."""
        later = self._regimen.time[row : self._regimen.period_ends[row] + 1]
        if self._nocb:
            return row + min(int((later < time - SAME_TIME).sum()), len(later) - 1)
        return row + int((later <= time + SAME_TIME).sum()) - 1

    def _settling_time(self, row: int) -> float:
        """How long it takes to reach a steady state, under this record's rates."""
        slowest = -np.linalg.eigvals(self._matrices[row]).real.max()
        return float(_DECAYS / max(slowest, 1e-6))

    def _steady(self, row: int, x: Floats) -> tuple[Floats, list[_Event]]:
        """The state after the doses that SS implies, and their events that are still to come."""
        now = self._regimen.time[row]
        interval = self._regimen.interval[row]
        settling = self._settling_time(row)
        if self._regimen.amount[row]:
            count = min(math.ceil(settling / interval) + 10, _MOST_IMPLIED)
            events = [event for n in range(-count, 0) for event in self._events(row, n)]
        else:
            events = self._events(row, 0)
        begin = min([now - settling, *(event.time for event in events)])
        return self._advanced(x, events, begin, now, row, self._regimen.steady[row] == 1), events

    def amounts(self) -> Floats:
        regimen = self._regimen
        size = len(self._program.needed_states)
        at_observations = []
        events: list[_Event] = []
        before = min(0.0, regimen.time[0])
        x = np.concatenate([self._initial[0], np.zeros(size), [1]])
        for row, now in enumerate(regimen.time):
            if regimen.resets[row]:
                x = np.concatenate([self._initial[row], np.zeros(size), [1]])
                events = []
            else:
                governing = row if self._nocb else max(row - 1, 0)
                x = self._advanced(x, events, before, now, governing, True)
            if regimen.steady[row] == 1:
                x, events = self._steady(row, x)
            elif regimen.steady[row] == 2:
                more, pending = self._steady(row, 0 * x)
                x = x + more
                events = events + pending
            if regimen.is_dose[row] and regimen.amount[row]:
                numbers = range(int(regimen.additional[row]) + 1)
                events += [event for n in numbers for event in self._events(row, n)]
            if regimen.evid[row] == 0:
                at_observations.append(x[:size])
            before = now
        return np.transpose(at_observations)


def amounts_by_dose(program: Program, values: Values) -> Floats:
    """The amounts by (compartment, observation), for one subject and one set of inputs."""
    return _Subject(program, values).amounts()
