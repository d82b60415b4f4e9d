"""Records as the exact solver needs them: the few at which amounts matter, and series of doses.

A stretch is a run of one subject's records with the same covariates, and so the same rates. A stop
is a record at which the amounts are worked out: an observation, a reset, or where the rates change.
Doses between two stops are summed in closed form, so their number hardly counts.
"""

from dataclasses import dataclass, fields

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.solve.regimen import SAME_TIME, Mask, Regimen

LONG_AGO = 2.0**27
"""Steady state is what dosing for this long gives. Unlike a limit, it exists for any rates."""


def ranges(first: Ints, last: Ints) -> tuple[Ints, Ints]:
    """Every number from each `first` to its `last`, and the index of the range that it is from."""
    sizes = np.maximum(last - first + 1, 0)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return first[owners] + np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners], owners


@dataclass(frozen=True)
class Series:
    """Equal doses, numbered from `low` to below `high`. Dose j is due at TIME + j II."""

    row: Ints
    stretch: Ints
    """Whose covariates give its bioavailability. Its lag, rate and duration are its record's."""
    low: Floats
    """-inf for the doses that a steady state implies."""
    high: Floats

    def take(self, index: Ints | Mask) -> "Series":
        return Series(*(getattr(self, field.name)[index] for field in fields(self)))


@dataclass(frozen=True)
class Deliveries:
    """Each pairs a series with a stop, up to which some of its doses may go in."""

    series: Ints
    stop: Ints
    stretch: Ints
    """Whose rates hold meanwhile."""
    begin: Floats
    """Measured from the series' record, like `end`."""
    end: Floats

    def take(self, index: Mask) -> "Deliveries":
        return Deliveries(*(getattr(self, field.name)[index] for field in fields(self)))


class Schedule:
    """The stops and series of some records. Unless it says otherwise, an array is by stop."""

    def __init__(self, regimen: Regimen, begins_stretch: Mask, next_governs: bool) -> None:
        """If `next_governs`, the time between two records has the later one's covariates."""
        self.regimen = regimen
        self._next_governs = next_governs
        self.stretch_starts = np.flatnonzero(begins_stretch)
        self.stretches = np.cumsum(begins_stretch) - 1
        """By record."""
        self._periods = regimen.periods
        self._period_ends = regimen.period_ends
        starts_afresh = regimen.first | regimen.resets
        rates_change = np.roll(begins_stretch, -1) if next_governs else begins_stretch
        is_stop = (regimen.evid == 0) | starts_afresh | (regimen.steady > 0) | rates_change
        self.rows = rows = np.flatnonzero(is_stop)
        self.fresh = starts_afresh[rows]
        """Whether it starts from the initial amounts, and not from the stop before."""
        self._times = regimen.time[rows]
        self.stretch = self.stretches[np.where(self.fresh | next_governs, rows, rows - 1)]
        """Whose rates hold on the way to it."""
        self.elapsed = np.select(
            [regimen.steady[rows] == 1, regimen.resets[rows], self.fresh],
            # A model's initial amounts are those at time 0, as x(0) says.
            [LONG_AGO, 0.0, np.maximum(self._times, 0)],
            np.diff(self._times, prepend=0),
        )
        self.series = self._series()

    def _first_at(self, rows: Ints, owners: Ints, times: Floats) -> Ints:
        """Among `rows`, the first in each owner's period that is not before its time."""
        # Complex numbers sort by their real part, and then by their imaginary part.
        keys = self._periods[rows] + 1j * self.regimen.time[rows]
        return np.searchsorted(keys, self._periods[owners] + 1j * times)

    def _series(self) -> Series:
        """A dose has the bioavailability of its own time, so a series ends with its stretch."""
        regimen = self.regimen
        starts = self.stretch_starts
        doses = np.flatnonzero(regimen.is_dose)
        last_due = regimen.time[doses] + regimen.additional[doses] * regimen.interval[doses]
        after = self._first_at(np.arange(len(regimen.time)), doses, last_due + SAME_TIME)
        reach = np.where(regimen.additional[doses] > 0, after, doses)
        reach = np.clip(reach, doses, self._period_ends[doses])
        stretch, owners = ranges(self.stretches[doses], self.stretches[reach])
        row = doses[owners]

        begins = regimen.time[starts[stretch] - self._next_governs] - regimen.time[row]
        begins += SAME_TIME if self._next_governs else -SAME_TIME
        count = regimen.additional[row] + 1
        low = np.clip(np.ceil(begins / self.intervals(row)), 1, count)
        low[stretch == self.stretches[row]] = 0
        high = np.where(np.diff(owners, append=-1) == 0, np.roll(low, -1), count)
        given = (high > low) & (regimen.amount[row] != 0)

        steady = np.flatnonzero(regimen.steady > 0)
        return Series(
            np.append(row[given], steady),
            np.append(stretch[given], self.stretches[steady]),
            np.append(low[given], np.full(len(steady), -np.inf)),
            np.append(high[given], np.zeros(len(steady))),
        )

    def intervals(self, rows: Ints) -> Floats:
        """II, or 1 for a single dose, where any value will do."""
        given = self.regimen.interval[rows]
        return np.where(given > 0, given, 1.0)

    def deliveries(self, series: Series, shortest_lag: Floats, longest_delay: Floats) -> Deliveries:
        """A series' doses begin no sooner than `shortest_lag` after they are due, and have ended
        by `longest_delay`.
        """
        row = series.row
        implied = np.isinf(series.low)
        origin = self.regimen.time[row]
        interval = self.intervals(row)
        earliest = origin + np.maximum(series.low, 0) * interval + shortest_lag - SAME_TIME
        latest = origin + (series.high - 1) * interval + longest_delay + SAME_TIME
        next_stop = np.searchsorted(self.rows, row, side="right")
        first = np.maximum(next_stop, self._first_at(self.rows, row, earliest))
        first = np.where(implied, next_stop - 1, first)
        last = np.maximum(first, self._first_at(self.rows, row, latest))
        last_in_period = np.searchsorted(self.rows, self._period_ends[row], side="right") - 1
        stop, owners = ranges(first, np.minimum(last, last_in_period))

        is_first = stop == first[owners]
        return Deliveries(
            owners,
            stop,
            np.where(is_first & implied[owners], series.stretch[owners], self.stretch[stop]),
            np.where(is_first, -LONG_AGO, self._times[stop - 1] - origin[owners]),
            self._times[stop] - origin[owners],
        )
