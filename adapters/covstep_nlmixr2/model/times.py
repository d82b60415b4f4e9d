"""Dates and clock times as elapsed hours, by NONMEM's rules."""

import datetime
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from covstep.adapter import Floats, InputError, Table, listing, read_identifier, read_numbers

DATES = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
"""NONMEM's date items, with the order of day, month and year in each."""
_WORDS = {"d": "day", "m": "month", "y": "year"}
_NO_YEAR = 1
_CLOCK = re.compile(r"(\d+):([0-5]?\d)(?::([0-5]?\d(?:\.\d*)?))?")


def _read(table: Table, name: str, convert: Callable[[str], float], what: str) -> Floats:
    """Converts a column, each distinct cell once. `what` says what a cell should have been."""
    index, distinct = pd.factorize(table.cells(table.find(name)), use_na_sentinel=False)
    values = []
    for number, cell in enumerate(distinct):
        try:
            values.append(convert("" if pd.isna(cell) else str(cell).strip()))
        except ValueError:
            row = table.row_numbers[np.argmax(index == number)]
            raise InputError(f"{table.source}, row {row}: {name} {cell!r} is not {what}.") from None
    return np.asarray(np.array(values)[index])


def _hours(text: str) -> float:
    """Hours from a number or a clock time."""
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1]) + int(clock[2]) / 60 + float(clock[3] or 0) / 3600
    return np.nan if text in ("", ".", "NA") else float(text)


def _day(order: str, text: str) -> float:
    """A day's number, from a number or a date whose parts are in `order`."""
    parts = re.split(r"\D", re.sub(r"\.0$|[ T]00:00:00$", "", text))
    if len(parts) == 1 or text.startswith("-"):
        return int(text.removesuffix(".0"))
    if len(parts[0]) == 4 and not order.startswith("y"):
        order = "ymd"
    order = order if len(parts) > 2 else order.replace("y", "")
    given = dict(zip(order, map(int, parts), strict=True))
    year = given.get("y", _NO_YEAR)
    if "y" in given and year <= 99:
        year += 2000 if year <= 50 else 1900
    return datetime.date(year, given["m"], given["d"]).toordinal()


def _is_clock(table: Table, name: str) -> bool:
    return bool(table.matches(name)) and any(
        ":" in str(c) for c in table.cells(table.find(name)).unique()
    )


def elapsed(table: Table, as_nonmem: bool = False) -> Table:
    """The table with TIME as hours since each subject's first row, from dates and clocks.

    A control stream leaves no doubt that its dates are to be used, so `as_nonmem` asks nothing.
    """
    what = "a number or a clock time, such as 14:30"
    if _is_clock(table, "II"):
        table = table.with_column("II", pd.Series(_read(table, "II", _hours, what)))
    dates = [name for name in DATES if table.matches(name)]
    clock = _is_clock(table, "TIME")
    if not (dates or clock):
        return table
    if len(dates) > 1:
        raise InputError(f"{table.source} has both {dates[0]} and {dates[1]}. Rename one.")
    hours = _read(table, "TIME", _hours, what) if clock else read_numbers(table, "TIME").values
    if not (clock or as_nonmem) and np.nanmax(hours) > 24:
        note = f"{dates[0]} is not used: TIME goes past 24, so it is elapsed time."
        return replace(table, notes=(*table.notes, note))
    begins = np.diff(read_identifier(table, "ID").values, prepend=-1) != 0
    firsts = np.flatnonzero(begins)[np.cumsum(begins) - 1]
    for name in dates:
        order = "-".join(_WORDS[part] for part in DATES[name])
        days = _read(table, name, partial(_day, DATES[name]), f"a day's number or a {order} date")
        _refuse_ambiguous_dates(table, name, days, hours, firsts, clock or as_nonmem)
        hours = hours + 24 * (days - days[firsts])
    source = " and ".join([*dates, "clock times" if clock else "TIME"])
    table = table.with_column("TIME", pd.Series(np.round(hours - hours[firsts], 9)))
    note = f"TIME is hours since each subject's first row, from {source}."
    return replace(table, notes=(*table.notes, note))


def _refuse_ambiguous_dates(
    table: Table, name: str, days: Floats, hours: Floats, firsts: np.ndarray, clock: bool
) -> None:
    changes = (np.diff(days) != 0) & (np.diff(firsts) == 0)
    if (
        not clock
        and changes.any()
        and not hours[firsts].any()
        and (np.diff(hours)[changes] > 0).all()
    ):
        raise InputError(
            f"{table.source}: TIME starts at 0 and rises whenever {name} changes, so it may be "
            f"elapsed time already. If so, `rename` {name}; if not, write TIME as clock times."
        )
    march = datetime.date(_NO_YEAR, 3, 1).toordinal()
    yearless = days.max() <= 365 and _is_calendar_date(table, name)
    if yearless and len(rows := table.row_numbers[(days >= march) & (days[firsts] < march)]):
        raise InputError(
            f"{table.source}: {name} passes the end of February in rows {listing(rows)}, and has "
            "no year to tell whether it is a leap year. Add the year."
        )


def _is_calendar_date(table: Table, name: str) -> bool:
    return bool(re.search(r"\d[^\d.]\d", str(table.cells(table.find(name)).iloc[0])))
