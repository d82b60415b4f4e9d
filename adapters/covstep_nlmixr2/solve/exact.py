"""Linear compartments in closed form: dx/dt = A x + b, with A and b constant between records.

From one stop of the schedule to the next, x decays, and b and the doses add to it. Arrays of
amounts are by compartment, set and item.
"""

from typing import Any

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.solve.flows import Flow, flow_of
from covstep_nlmixr2.solve.program import OUTPUT, Program
from covstep_nlmixr2.solve.regimen import SAME_TIME
from covstep_nlmixr2.solve.schedule import LONG_AGO, Deliveries, Schedule, Series
from covstep_nlmixr2.solve.values import Doses, Values


def predictions(program: Program, values: Values) -> dict[str, Floats]:
    """The model's outputs, by set and observation."""
    rows = np.flatnonzero(values.regimen.evid == 0)
    found = amounts(program, values) if program.live else ()
    outputs = values.evaluate(program.outputs, rows, dict(zip(program.live, found)))
    if program.live:
        # A guard such as if (F > 0) must not make a number of amounts that did not solve.
        outputs[:, ~np.isfinite(found).all(axis=0)] = np.nan
    return {name.removeprefix(OUTPUT): v for name, v in zip(program.outputs.targets, outputs)}


def amounts(program: Program, values: Values) -> Floats:
    """In the live compartments, at the observations."""
    schedule = values.schedule(program)
    matrices, production = _coefficients(program, values, schedule.stretch_starts)
    broken = np.asarray(~np.isfinite(matrices).all(axis=(2, 3)))
    flow = flow_of(np.where(broken[..., None, None], 0.0, matrices))

    found = _dosed(program, values, schedule, flow)
    found[:, broken[:, schedule.stretch]] = np.nan
    if production.any():
        own = flow.take(schedule.stretch)
        inflow = own.enter(production[..., schedule.stretch])
        found += own.leave(own.infuse(schedule.elapsed, inflow))

    def carry(stops: Ints, before: Floats) -> None:
        if before.any():
            own = flow.take(schedule.stretch[stops])
            found[..., stops] += own.leave(own.decay(schedule.elapsed[stops], own.enter(before)))

    stops = np.flatnonzero(schedule.fresh)
    carry(stops, values.evaluate(program.initial_amounts, schedule.rows[stops]))
    goes_on = np.append(~schedule.fresh, False)
    while len(stops := stops[goes_on[stops + 1]] + 1):
        carry(stops, found[..., stops - 1])
    return found[..., values.regimen.evid[schedule.rows] == 0]


def _coefficients(program: Program, values: Values, rows: Ints) -> tuple[Floats, Floats]:
    """A, by set, record, row and column; and b, by compartment, set and record.

    At x = i times the jth unit vector, A x + b has b as its real part and A's jth column as its
    imaginary part. So neither is found by subtracting.
    """
    units = 1j * np.eye(len(program.live))[..., None, None]
    found = values.evaluate(program.derivatives, rows, dict(zip(program.live, units)))
    return found.imag.transpose(2, 3, 0, 1), found.real[:, 0]


def _dosed(program: Program, values: Values, schedule: Schedule, flow: Flow) -> Floats:
    """At each stop, what is there of the doses that went in since the stop before."""
    regimen = values.regimen
    size = len(program.live)
    places = np.array([program.live.index(s) if s in program.live else -1 for s in program.states])
    into = places[regimen.compartment[schedule.series.row]]
    series = schedule.series.take(into >= 0)
    into = into[into >= 0]
    doses = values.doses(program, schedule, series)
    delay = doses.lag + doses.duration
    every = schedule.deliveries(series, doses.lag.min(axis=0), delay.max(axis=0))

    found = np.zeros((len(schedule.rows), size, len(values.inputs)))
    infused = regimen.is_infusion[series.row][every.series]
    for part, is_infusion in ((every.take(~infused), False), (every.take(infused), True)):
        if len(part.stop):
            own = flow.take(part.stretch)
            sizes = np.eye(size)[:, None, into[part.series]] * doses.size[:, part.series]
            given = _Given(own, own.enter(sizes), schedule, series, doses, part)
            added = given.infusions() if is_infusion else given.boluses()
            np.add.at(found, part.stop, own.leave(added).transpose(2, 0, 1))
    return np.ascontiguousarray(found.transpose(1, 2, 0))


class _Given:
    """What the doses of some deliveries leave at their ends. Arrays are by set and delivery."""

    def __init__(
        self, flow: Flow, y: Any, schedule: Schedule, series: Series, doses: Doses, of: Deliveries
    ) -> None:
        """`y` is the dose's size, in the coordinates of `flow`."""
        self._flow = flow
        self._y = y
        own = series.take(of.series)
        self._interval = schedule.intervals(own.row)
        # A constant infusion at steady state is one dose, from long ago until its record.
        constant = schedule.regimen.amount[own.row] == 0
        self._low = np.where(constant, 0, own.low)
        self._high = np.where(constant, 1, own.high)
        self._duration = np.where(constant, LONG_AGO, doses.duration[:, of.series])
        # Measured from when dose 0 begins.
        lag = np.where(constant, -LONG_AGO, doses.lag[:, of.series])
        self._begin = of.begin - lag
        self._end = of.end - lag

    def _begun(self, time: Floats) -> Floats:
        """The number of the first dose still to come. One that is due at `time` has come."""
        return np.asarray(np.clip((time + SAME_TIME) // self._interval + 1, self._low, self._high))

    def _sum(self, first: Floats, beyond: Floats, time: Floats, y: Any) -> Any:
        """What is left at `time` of `y`, added at each of the doses from `first` to `beyond`."""
        count = np.maximum(beyond - first, 0)
        since_last = np.maximum(time - (beyond - 1) * self._interval, 0) * (count > 0)
        return self._flow.decay(since_last, self._flow.repeat(self._interval, count, y))

    def boluses(self) -> Any:
        return self._sum(self._begun(self._begin), self._begun(self._end), self._end, self._y)

    def infusions(self) -> Any:
        """Those that lie wholly inside are summed at once, and those that are cut, one by one."""
        flow = self._flow
        duration = self._duration
        begun_before = self._begun(self._begin)
        begun = self._begun(self._end)
        ended_before = self._begun(self._begin - duration)
        ended = self._begun(self._end - duration)
        whole = flow.infuse(duration, self._y)
        total = self._sum(begun_before, ended, self._end - duration, whole)
        cut = (ended_before, begun_before), (np.maximum(ended, begun_before), begun)
        for first, beyond in cut:
            for more in range(int((beyond - first).max())):
                start = (first + more) * self._interval
                stop = np.minimum(start + duration, self._end)
                length = np.maximum(stop - np.maximum(start, self._begin), 0)
                runs = first + more < beyond
                since = (self._end - stop) * runs
                total = total + flow.decay(since, flow.infuse(length * runs, self._y))
        return total
