"""Each period as a sequence of legs, for a solver that goes from one event to the next.

An event is a stop of the schedule, a bolus, or the start or end of an infusion. A leg is the time
up to an event. Sets with other lags may meet their events in another order.
"""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.model.regimen import SAME_TIME
from covstep_nlmixr2.solve.program import Program
from covstep_nlmixr2.solve.schedule import Schedule, ranges
from covstep_nlmixr2.solve.values import Values

NO_STOP = -1


@dataclass(frozen=True)
class _Events:
    """Each field is by event, or by (set, event)."""

    time: Floats
    rank: Floats
    """What orders them: their time, but for ties with a record."""
    row: Ints
    """Their record. It orders those of one rank."""
    stop: Ints
    compartment: Ints
    bolus: Floats
    rate: Floats


@dataclass(frozen=True)
class Legs:
    """Unless it says otherwise an array is by (set, leg). A period's legs stand together."""

    first: Ints
    """By period, its first leg, and at the end the number of legs."""
    origin: Floats
    """By period, the time at which its initial amounts hold."""
    length: Floats
    stretch: Ints
    """Whose rates hold during it."""
    stop: Ints
    """The stop that it ends at, or NO_STOP."""
    compartment: Ints
    """Where its dose goes, among the needed states."""
    bolus: Floats
    """What is added there at its end."""
    rate: Floats
    """What is then added to the rate of infusion there."""


def legs_of(program: Program, values: Values, schedule: Schedule, run_in: Floats) -> Legs:
    """`run_in` is by record: the number of earlier doses that stand in for its steady state."""
    regimen = values.regimen
    parts = _stops(schedule), *_doses(program, values, schedule, run_in)
    sets = len(values.inputs)

    def joined(name: str) -> Any:
        arrays = (np.broadcast_to(getattr(part, name), (sets, len(part.row))) for part in parts)
        return np.hstack(list(arrays))

    events = {field.name: joined(field.name) for field in fields(_Events)}
    periods = regimen.periods[events["row"].astype(np.intp)]
    # Most models have no eta in their doses' timing, and then one sort serves every set.
    distinct = 1 if (events["rank"] == events["rank"][:1]).all() else sets
    order = np.lexsort([key[:distinct] for key in (events["row"], events["rank"], periods)])
    ordered = _Events(**{name: np.take_along_axis(own, order, 1) for name, own in events.items()})

    # What follows a period's last observation can show nowhere.
    periods = np.sort(periods[0])
    is_observed = np.append(regimen.evid[schedule.rows] == 0, False)[ordered.stop].any(axis=0)
    last = np.full(periods[-1] + 1, -1)
    np.maximum.at(last, periods[is_observed], np.flatnonzero(is_observed))
    kept = np.flatnonzero(np.arange(len(periods)) <= last[periods])
    first = np.searchsorted(periods[kept], np.arange(len(last) + 1))

    rows = schedule.rows[schedule.fresh]
    earlier = run_in[rows] * regimen.interval[rows]
    origin = regimen.time[rows] - np.where(earlier, earlier, schedule.elapsed[schedule.fresh])
    before = np.where(np.diff(periods, prepend=-1), origin[periods], np.roll(ordered.time, 1, 1))
    length = ordered.time - before
    next_stop = np.where(ordered.stop == NO_STOP, len(schedule.rows) - 1, ordered.stop)
    next_stop = np.minimum.accumulate(next_stop[:, ::-1], axis=1)[:, ::-1]
    return Legs(
        first=first,
        origin=origin,
        length=np.where(length > SAME_TIME, length, 0)[:, kept],
        stretch=schedule.stretch[next_stop[:, kept]],
        stop=ordered.stop[:, kept],
        compartment=ordered.compartment[:, kept],
        bolus=ordered.bolus[:, kept],
        rate=ordered.rate[:, kept],
    )


def _stops(schedule: Schedule) -> _Events:
    time = schedule.regimen.time[schedule.rows]
    stops = np.arange(len(time))
    return _Events(time, time, schedule.rows, stops, 0 * stops, 0 * time, 0 * time)


def _doses(
    program: Program, values: Values, schedule: Schedule, run_in: Floats
) -> tuple[_Events, _Events]:
    """Every dose's start, and every infusion's end."""
    regimen = values.regimen
    series, into = schedule.series_into(program.needed_places)
    doses = values.doses(program, schedule, series)
    low = np.where(np.isinf(series.low), -run_in[series.row], series.low)
    number, own = ranges(low.astype(np.intp), series.high.astype(np.intp) - 1)
    row = series.row[own]
    start = regimen.time[row] + number * regimen.interval[row] + doses.lag[:, own]
    size = doses.size[:, own]
    infused = regimen.is_infusion[row]

    def events(which: Ints, time: Floats, bolus: Floats, rate: Floats) -> _Events:
        # A dose that is due at the time of a record comes before it, but never before its own.
        earliest = np.where(number < 0, -np.inf, regimen.time[row])
        rank = np.maximum(time - SAME_TIME, earliest)
        return _Events(
            time=time[:, which],
            rank=rank[:, which],
            row=row[which],
            stop=np.full(len(which), NO_STOP),
            compartment=into[own[which]],
            bolus=bolus[:, which],
            rate=rate[:, which],
        )

    return (
        events(np.arange(len(row)), start, size * ~infused, size * infused),
        events(np.flatnonzero(infused), start + doses.duration[:, own], 0 * size, -size),
    )
