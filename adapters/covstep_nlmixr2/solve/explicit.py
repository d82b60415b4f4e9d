"""Records with every dose spelt out, for rxode2 to solve without f(), alag(), rate() or dur().

rxode2 5.0 can lose or prolong an infusion beside a lag, a reset or a steady state. So it gets only
boluses and infusions of known rate, each at the time when it arrives. A steady state becomes
earlier doses. Each reset and steady state begins a piece, which is a subject of its own for rxode2.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from covstep.adapter import Column, Floats, Ints
from covstep_nlmixr2.model.regimen import Mask, Regimen
from covstep_nlmixr2.solve.arranging import Arranged, in_order, time_epsilon
from covstep_nlmixr2.solve.program import Program
from covstep_nlmixr2.solve.schedule import DoseSeries, Schedule, ranges
from covstep_nlmixr2.solve.values import Values, input_name

_DOSE_COLUMNS = ("AMT", "RATE", "II", "ADDL")


@dataclass(frozen=True)
class Explicit:
    """The new records: for one set, or for each in turn if their doses differ."""

    columns: dict[str, Column]
    subjects: Ints
    """By piece, the real subject."""
    impossible: Mask
    """By set and subject, where a dose cannot be given."""


@dataclass(frozen=True)
class _Pieces:
    """The runs of records that rxode2 solves as subjects. Each has an observation.

    The fields are indices of records, by piece.
    """

    origin: Ints
    """The start of its period. With SS = 2 the doses from there on count too."""
    first: Ints
    last: Ints

    @classmethod
    def of(cls, regimen: Regimen) -> "_Pieces":
        begins = regimen.first | regimen.resets | (regimen.steady > 0)
        first = np.flatnonzero(begins)
        last = np.append(first[1:], len(begins)) - 1
        observed = np.add.reduceat(regimen.evid == 0, first) > 0
        origin = np.searchsorted(regimen.periods, regimen.periods[first])
        return cls(origin[observed], first[observed], last[observed])


@dataclass(frozen=True)
class _Events:
    """Rows of the new records, not yet in order. A column is by event, or by set and event."""

    row: Ints
    piece: Ints
    columns: dict[str, Floats]


def explicit(
    program: Program, data: Mapping[str, Column], values: Values, run_in: Floats
) -> Explicit:
    """Spells out the doses, and merges them with the other records in order of time.

    `run_in` is by record: the number of earlier doses that stand in for its steady state.
    """
    regimen = values.regimen
    inputs = {
        input_name(index): values.inputs[:, index, regimen.subjects] + added
        for index, added in values.varying.items()
    }
    # The inputs of all the sets change at the same records, or at none.
    summed = {name: Column(np.abs(own).sum(axis=0)) for name, own in inputs.items()}
    ordered = in_order(Arranged.of({**data, **summed}, regimen.subjects, program))
    pieces = _Pieces.of(regimen)
    doses = _doses(program, values, ordered.regimen.time, pieces, run_in)
    event_lists = (*_other_events(program, ordered, pieces), doses)

    impossible = np.zeros((len(values.inputs), values.inputs.shape[2]), dtype=bool)
    sets, events = np.nonzero(np.isnan(doses.columns["AMT"]))
    impossible[sets, regimen.subjects[doses.row[events]]] = True
    same = not inputs and all(
        (own == own[:1]).all() for own in doses.columns.values() if own.ndim > 1
    )
    copies = 1 if same else len(values.inputs)

    def merged(name: str) -> Floats:
        parts = (np.atleast_2d(listed.columns.get(name, 0.0))[:copies] for listed in event_lists)
        shaped = [
            np.broadcast_to(p, (copies, len(listed.row))) for p, listed in zip(parts, event_lists)
        ]
        return np.asarray(np.nan_to_num(np.hstack(shaped)))

    row = np.concatenate([listed.row for listed in event_lists])
    piece = np.concatenate([listed.piece for listed in event_lists])
    new = {name: merged(name) for name in ("TIME", "EVID", *_DOSE_COLUMNS)}
    new["ID"] = 1.0 + piece + len(pieces.first) * np.arange(copies)[:, None]
    kept = {name: c.values for name, c in data.items() if name not in (*new, "DUR", "SS")}
    # A dose arrives between records, and has rxode2 take its covariates from those. Before the
    # first record there are none, so it brings that one's.
    origin = pieces.origin[piece]
    is_dose = new["EVID"][0] == 1
    between = is_dose & (new["TIME"] > ordered.regimen.time[origin])
    for name, own in (kept | inputs).items():
        if name in ordered.changes and ordered.changes[name].any():
            new[name] = np.where(between, np.nan, own[..., np.where(is_dose, origin, row)])
        else:
            new[name] = np.broadcast_to(own[..., row], between.shape)
    order = np.lexsort((np.tile(row, copies), new["TIME"].ravel(), new["ID"].ravel()))
    columns = {
        name: replace(data.get(name, Column(own)), values=own.ravel()[order])
        for name, own in new.items()
    }
    return Explicit(columns, regimen.subjects[pieces.first], impossible)


def _other_events(program: Program, ordered: Arranged, pieces: _Pieces) -> list[_Events]:
    """The observations, rows that hold covariates in place, and resets of initial amounts."""
    regimen = ordered.regimen
    row, piece = ranges(pieces.origin, pieces.last)
    observed = (regimen.evid[row] == 0) & (row >= pieces.first[piece])
    keep = observed | ordered.in_changing_subject[row] | (row == pieces.origin[piece])
    evid = np.where(observed, 0.0, 2.0)
    records = _Events(row[keep], piece[keep], {"TIME": regimen.time[row[keep]], "EVID": evid[keep]})

    # rxode2 starts at time 0, and heeds a reset only after another row.
    origin = pieces.origin
    is_reset = np.isin(regimen.evid[origin], (3, 4)) & (regimen.time[origin] > 0)
    piece = np.flatnonzero(
        is_reset & (regimen.steady[pieces.first] == 0) & program.has_endogenous_amounts
    )
    row = origin[piece]
    time = regimen.time[origin[piece]]
    return [
        _Events(row, piece, {"TIME": 0 * time, "EVID": 0 * time + 2}),
        _Events(row, piece, {"TIME": time, "EVID": 0 * time + 3}),
        records,
    ]


def _series(schedule: Schedule, pieces: _Pieces) -> tuple[DoseSeries, Ints]:
    """Each piece's series of doses, and the piece of each.

    A record's own dose is a series apart from its ADDL doses.
    """
    series = schedule.series
    goes_on = np.flatnonzero((series.low == 0) & (series.high > 1))
    low = np.append(series.low, np.ones(len(goes_on)))
    series = series.take(np.append(np.arange(len(series.row)), goes_on))
    series = replace(series, low=low, high=np.where(low == 0, 1, series.high))
    series = series.take(np.argsort(series.row, kind="stable"))
    index, piece = ranges(
        np.searchsorted(series.row, pieces.origin),
        np.searchsorted(series.row, pieces.last, side="right") - 1,
    )
    return series.take(index), piece


def _doses(
    program: Program, values: Values, time: Floats, pieces: _Pieces, run_in: Floats
) -> _Events:
    """The dose rows: each series at the time when it arrives, and with its real size."""
    regimen = values.regimen
    schedule = values.schedule(program)
    series, piece = _series(schedule, pieces)
    dose = values.doses(program, schedule, series)
    record = regimen.take(series.row)
    first_number = np.where(np.isinf(series.low), -run_in[series.row], series.low)
    # A constant infusion has no interval, so it runs for a time that grows with the run-in.
    constant = record.amount == 0
    running = first_number**2 * (1 + np.ptp(regimen.time)) / 64
    duration = np.where(constant, running, dose.duration)
    delay = np.where(constant, -running, first_number * record.interval + dose.lag)
    additional = np.where(constant, 0, series.high - first_number - 1)

    # The solver fails on two times that differ by rounding alone, so each series is a little late
    # by a margin of its own. But a bolus that is due at the time of a sample is there for it.
    margin = time_epsilon(regimen.time) * (0.1 + np.arange(len(piece)) % 13 / 16)
    is_visible = ~record.is_infusion & np.isin(record.compartment, program.observed_compartments)
    shift = (margin - 100 * time_epsilon(regimen.time) * is_visible) * (
        (delay != 0) | record.is_infusion
    )
    shortened = np.maximum(duration - time_epsilon(regimen.time) / 32, duration / 2)
    amount = dose.size * np.where(record.is_infusion, shortened, 1)
    columns = {
        "TIME": time[series.row] + delay + shift,
        "EVID": np.ones(len(additional)),
        "AMT": amount,
        "RATE": np.where(record.is_infusion & (np.abs(amount) > 0), dose.size, 0),
        "II": record.interval * (additional > 0),
        "ADDL": additional,
    }
    return _Events(series.row, piece, columns)
