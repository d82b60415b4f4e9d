"""Linear compartments in closed form: dx/dt = A x + b, with A and b constant between records.

From one stop of the schedule to the next, x decays, and the production b and the doses add to it.
Arrays of amounts are by (compartment, set, item).
"""

from typing import Any

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.model.regimen import SAME_TIME, Mask
from covstep_nlmixr2.solve.flows import ExponentialFlow, Flow, eigen_flow
from covstep_nlmixr2.solve.program import Program
from covstep_nlmixr2.solve.schedule import LONG_AGO, Deliveries, DoseSeries, Schedule
from covstep_nlmixr2.solve.values import Doses, Values


def amounts(program: Program, values: Values, by_eigenvectors: bool = True) -> Floats:
    """The amounts at the observations, by (compartment, set, observation).

    Matrix exponentials are many times slower than eigenvectors, so only the subjects who need them
    get them.
    """
    schedule = values.schedule(program)
    matrices, production = _coefficients(program, values, schedule.stretch_starts)
    is_undefined = np.asarray(~np.isfinite(matrices).all(axis=(0, 1)))
    matrices = np.where(is_undefined, 0.0, matrices)
    if not by_eigenvectors:
        flow: Flow = ExponentialFlow(np.ascontiguousarray(matrices.transpose(2, 3, 0, 1)))
        return _along(flow, program, values, schedule, production, is_undefined)

    flow, is_unusable = eigen_flow(matrices)
    subjects = values.regimen.subjects
    others = np.unique(subjects[schedule.stretch_starts[is_unusable.any(axis=0)]])
    if len(others) > subjects[-1]:
        return amounts(program, values, by_eigenvectors=False)
    observed = _along(flow, program, values, schedule, production, is_undefined)
    if len(others):
        theirs = np.isin(subjects[values.regimen.evid == 0], others)
        observed[..., theirs] = amounts(program, values.of(others), by_eigenvectors=False)
    return observed


def _along(
    flow: Flow,
    program: Program,
    values: Values,
    schedule: Schedule,
    production: Floats,
    is_undefined: Mask,
) -> Floats:
    """The amounts at the observations.

    The flow's items, like the last two arrays, are stretches.
    """

    # First, what enters on the way to each stop: doses and production.
    at_stops = _from_doses(program, values, schedule, flow)
    at_stops[:, is_undefined[:, schedule.stretch]] = np.nan
    if production.any():
        to_stop = flow.take(schedule.stretch)
        inflow = to_stop.from_amounts(production[..., schedule.stretch])
        at_stops += to_stop.to_amounts(to_stop.infuse(schedule.elapsed, inflow))

    def add_remainder(stops: Ints, earlier: Floats) -> None:
        if earlier.any():
            to_stop = flow.take(schedule.stretch[stops])
            remainder = to_stop.decay(schedule.elapsed[stops], to_stop.from_amounts(earlier))
            at_stops[..., stops] += to_stop.to_amounts(remainder)

    # Then what remains from the stop before: every period's first stop, every second one, and on.
    stops = np.flatnonzero(schedule.fresh)
    add_remainder(stops, values.evaluate(program.initial_amounts, schedule.rows[stops]))
    continues = np.append(~schedule.fresh, False)
    while len(stops := stops[continues[stops + 1]] + 1):
        add_remainder(stops, at_stops[..., stops - 1])
    return at_stops[..., values.regimen.evid[schedule.rows] == 0]


def _coefficients(program: Program, values: Values, rows: Ints) -> tuple[Floats, Floats]:
    """A, by (row, column, set, record), and b, by (compartment, set, record).

    At x = i times the jth unit vector, A x + b has b as its real part and A's jth column as its
    imaginary part. So neither is found by subtracting.
    """
    units = 1j * np.eye(len(program.needed_states))[..., None, None]
    derivatives = values.evaluate(
        program.derivatives, rows, dict(zip(program.needed_states, units))
    )
    return derivatives.imag, derivatives.real[:, 0]


def _from_doses(program: Program, values: Values, schedule: Schedule, flow: Flow) -> Floats:
    """At each stop, the amounts from the doses that went in since the stop before."""
    regimen = values.regimen
    size = len(program.needed_states)
    series, into = schedule.series_into(program.needed_places)

    doses = values.doses(program, schedule, series)
    delay = doses.lag + doses.duration
    deliveries = schedule.deliveries(series, doses.lag.min(axis=0), delay.max(axis=0))
    infused = regimen.is_infusion[series.row][deliveries.series]
    at_stops = np.zeros((len(schedule.rows), size, len(values.inputs)))
    for is_infusion in (False, True):
        part = deliveries.take(infused == is_infusion)
        if len(part.stop):
            own = flow.take(part.stretch)
            sizes = np.eye(size)[:, None, into[part.series]] * doses.size[:, part.series]
            sums = _DoseSums(own, own.from_amounts(sizes), schedule, series, doses, part)
            added = sums.infusions() if is_infusion else sums.boluses()
            np.add.at(at_stops, part.stop, own.to_amounts(added).transpose(2, 0, 1))
    return np.ascontiguousarray(at_stops.transpose(1, 2, 0))


class _DoseSums:
    """By superposition, the amounts that some deliveries' doses leave at their stops.

    Arrays are by (set, delivery).
    """

    def __init__(
        self,
        flow: Flow,
        y: Any,
        schedule: Schedule,
        series: DoseSeries,
        doses: Doses,
        deliveries: Deliveries,
    ) -> None:
        """`y` is the dose's size, in the coordinates of `flow`."""
        self._flow = flow
        self._y = y
        own = series.take(deliveries.series)
        self._interval = schedule.intervals(own.row)
        # A constant infusion at steady state is one dose, from long ago until its record.
        constant = schedule.regimen.amount[own.row] == 0
        self._low = np.where(constant, 0, own.low)
        self._high = np.where(constant, 1, own.high)
        self._duration = np.where(constant, LONG_AGO, doses.duration[:, deliveries.series])
        # Measured from when dose 0 begins.
        lag = np.where(constant, -LONG_AGO, doses.lag[:, deliveries.series])
        self._begin = deliveries.begin - lag
        self._end = deliveries.end - lag

    def _next_dose(self, time: Floats) -> Floats:
        """The number of the first dose still to come. One that is due at `time` has come."""
        return np.asarray(np.clip((time + SAME_TIME) // self._interval + 1, self._low, self._high))

    def _superposed(self, first: Floats, beyond: Floats, time: Floats, y: Any) -> Any:
        """What is left at `time` of `y`, added at each of the doses from `first` to `beyond`."""
        count = np.maximum(beyond - first, 0)
        since_last = np.maximum(time - (beyond - 1) * self._interval, 0) * (count > 0)
        return self._flow.decay(since_last, self._flow.repeat(self._interval, count, y))

    def boluses(self) -> Any:
        return self._superposed(
            self._next_dose(self._begin), self._next_dose(self._end), self._end, self._y
        )

    def infusions(self) -> Any:
        """Infusions that lie wholly between the two stops are summed at once.

        Those that are running at either stop are added one by one.
        """
        flow = self._flow
        duration = self._duration
        begun_before = self._next_dose(self._begin)
        begun = self._next_dose(self._end)
        ended_before = self._next_dose(self._begin - duration)
        ended = self._next_dose(self._end - duration)
        whole = flow.infuse(duration, self._y)
        total = self._superposed(begun_before, ended, self._end - duration, whole)
        running_at_begin = ended_before, begun_before
        running_at_end = np.maximum(ended, begun_before), begun
        for first, beyond in (running_at_begin, running_at_end):
            for more in range(int((beyond - first).max())):
                start = (first + more) * self._interval
                stop = np.minimum(start + duration, self._end)
                length = np.maximum(stop - np.maximum(start, self._begin), 0)
                runs = first + more < beyond
                since = (self._end - stop) * runs
                total = total + flow.decay(since, flow.infuse(length * runs, self._y))
        return total
