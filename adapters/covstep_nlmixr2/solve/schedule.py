"""Records as covstep's solvers need them: the few at which amounts matter, and series of doses.

    stretch     a run of one subject's records with the same covariates, and so the same rates
    stop        a record at which amounts are worked out: an observation, a reset or a new stretch
    series      a record's dose and its ADDL doses, as far as they are equal
    delivery    the part of a series that goes in between two stops

The exact solver sums a delivery in closed form, so the number of doses hardly counts.
"""

from dataclasses import dataclass, fields

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.model.regimen import SAME_TIME, Mask, Regimen

LONG_AGO = 2.0**27
"""Steady state is what dosing for this long gives. Unlike a limit, it exists for any rates."""


def ranges(first: Ints, last: Ints) -> tuple[Ints, Ints]:
    """Concatenates the ranges from each `first` to its `last`, both included.

    Also gives, for each number, the index of the range that it is from.
    """
    sizes = np.maximum(last - first + 1, 0)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    offsets = np.cumsum(sizes) - sizes
    within_range = np.arange(len(owners)) - offsets[owners]
    return first[owners] + within_range, owners


@dataclass(frozen=True)
class DoseSeries:
    """Equal doses, numbered from `low` to below `high`. Dose j is due at TIME + j II."""

    row: Ints
    """The record that gives the series."""
    stretch: Ints
    """Whose covariates give its bioavailability. Its lag, rate and duration are its record's."""
    low: Floats
    """-inf for the doses that a steady state implies."""
    high: Floats

    def take(self, index: Ints | Mask) -> "DoseSeries":
        return DoseSeries(*(getattr(self, field.name)[index] for field in fields(self)))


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

    def __init__(self, regimen: Regimen, begins_stretch: Mask, nocb: bool) -> None:
        """If `nocb`, the time between two records has the later one's covariates."""
        self.regimen = regimen
        self._nocb = nocb
        self.stretch_starts = np.flatnonzero(begins_stretch)
        """By stretch, its first record."""
        self.stretches = np.cumsum(begins_stretch) - 1
        """By record, its stretch."""
        self._periods = regimen.periods
        self._period_ends = regimen.period_ends
        starts_afresh = regimen.first | regimen.resets
        rates_change = np.roll(begins_stretch, -1) if nocb else begins_stretch
        is_stop = (regimen.evid == 0) | starts_afresh | (regimen.steady > 0) | rates_change
        rows = np.flatnonzero(is_stop)
        self.rows = rows
        """The record that each stop is."""
        self.fresh = starts_afresh[rows]
        """Whether it starts from the initial amounts, and not from the stop before."""
        self._times = regimen.time[rows]
        self.stretch = self.stretches[np.where(self.fresh | nocb, rows, rows - 1)]
        """Whose rates hold on the way to it."""
        self.elapsed = np.select(
            [regimen.steady[rows] == 1, regimen.resets[rows], self.fresh],
            # A model's initial amounts are those at time 0, as x(0) says.
            [LONG_AGO, 0.0, np.maximum(self._times, 0)],
            np.diff(self._times, prepend=0),
        )
        """The time over which the amounts develop on the way to it."""
        self.series = self._series()

    def _first_at(self, rows: Ints, owners: Ints, times: Floats) -> Ints:
        """Among `rows`, the first in each owner's period that is not before its time."""
        # Complex numbers sort by their real part, and then by their imaginary part.
        keys = self._periods[rows] + 1j * self.regimen.time[rows]
        return np.searchsorted(keys, self._periods[owners] + 1j * times)

    def _series(self) -> DoseSeries:
        """Every dose record's series, and then those that steady states imply.

        A dose has the bioavailability of its own time, so a series ends with its stretch.
        """
        regimen = self.regimen
        starts = self.stretch_starts
        doses = np.flatnonzero(regimen.is_dose)
        last_due = regimen.time[doses] + regimen.additional[doses] * regimen.interval[doses]
        following = self._first_at(np.arange(len(regimen.time)), doses, last_due + SAME_TIME)
        last_row = np.where(regimen.additional[doses] > 0, following, doses)
        last_row = np.clip(last_row, doses, self._period_ends[doses])
        # One series for each stretch from the record's own to that of its last dose.
        stretch, dose_index = ranges(self.stretches[doses], self.stretches[last_row])
        row = doses[dose_index]

        begins = regimen.time[starts[stretch] - self._nocb] - regimen.time[row]
        begins += SAME_TIME if self._nocb else -SAME_TIME
        count = regimen.additional[row] + 1
        low = np.clip(np.ceil(begins / self.intervals(row)), 1, count)
        low[stretch == self.stretches[row]] = 0
        high = np.where(np.diff(dose_index, append=-1) == 0, np.roll(low, -1), count)
        is_given = (high > low) & (regimen.amount[row] != 0)

        steady = np.flatnonzero(regimen.steady > 0)
        return DoseSeries(
            np.append(row[is_given], steady),
            np.append(stretch[is_given], self.stretches[steady]),
            np.append(low[is_given], np.full(len(steady), -np.inf)),
            np.append(high[is_given], np.zeros(len(steady))),
        )

    def series_into(self, places: Ints) -> tuple[DoseSeries, Ints]:
        """The series whose compartment has one of the `places`, and the place of each."""
        into = places[self.regimen.compartment[self.series.row]]
        return self.series.take(into >= 0), into[into >= 0]

    def intervals(self, rows: Ints) -> Floats:
        """II, or 1 for a single dose, where any value will do."""
        given = self.regimen.interval[rows]
        return np.where(given > 0, given, 1.0)

    def deliveries(
        self, series: DoseSeries, shortest_lag: Floats, longest_delay: Floats
    ) -> Deliveries:
        """Pairs each series with the stops that its doses may arrive before.

        Over all the sets, a series' doses begin no sooner than `shortest_lag` after they are due,
        and have ended by `longest_delay`.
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
            series=owners,
            stop=stop,
            stretch=np.where(
                is_first & implied[owners], series.stretch[owners], self.stretch[stop]
            ),
            begin=np.where(is_first, -LONG_AGO, self._times[stop - 1] - origin[owners]),
            end=self._times[stop] - origin[owners],
        )
