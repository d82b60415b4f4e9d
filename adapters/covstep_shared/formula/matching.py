"""Finding a fit's records in a table, which may have more rows, another order, or no types."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter import Column, Floats, InputError, Ints, Table, listing
from covstep.adapter.toolkit import Expression, in_days, parse, read_as_it_is

Pair = tuple[Floats, Floats]
"""One variable as numbers: in the fit's records, and in the table's rows."""


def rows_of_fit(frame: pd.DataFrame, table: Table, guesses: Sequence[Floats]) -> Ints:
    """For each record of the fit's model frame, its index in the table.

    Each of the `guesses`, which count from 1, is tried first. Then records are matched by their
    values.
    """
    pairs = dict(_variables(frame, table))
    size = len(table.row_numbers)
    every = [*guesses, np.arange(1, len(frame) + 1.0)] if len(frame) == size else guesses
    places = [
        guess.astype(np.intp) - 1 for guess in every if ((guess >= 1) & (guess <= size)).all()
    ]
    for rows in places:
        if not any(_differs(pair, rows).any() for pair in pairs.values()):
            return rows
    if (found := _by_value(list(pairs.values()), table.source)) is not None:
        return found
    # The guess that comes nearest shows what changed.
    differences = [{name: _differs(pair, rows) for name, pair in pairs.items()} for rows in places]
    detail = f"its {len(frame):,} records cannot be found among the {size:,} rows"
    if places:
        best = int(np.argmin([np.sum(list(own.values())) for own in differences]))
        names = [name for name, mask in differences[best].items() if mask.any()]
        wrong = table.row_numbers[places[best]][differences[best][names[0]]]
        detail = f"{names[0]} differs in rows {listing(np.sort(wrong))}"
    raise InputError(
        f"The given fit has other records than {table.source}: {detail}. Was the data changed "
        "after the fit? Fit it again, or give the formula and the data."
    )


def _differs(pair: Pair, rows: Ints) -> np.ndarray:
    """By record of the fit, whether the table has another value in these `rows`."""
    theirs, ours = pair
    return ~np.isclose(ours[rows], theirs, rtol=1e-12, atol=1e-9 * np.ptp(theirs))


def _by_value(pairs: Sequence[Pair], source: str) -> Ints | None:
    """Matches records to rows by their values. None if the table lacks some of the records."""
    count = len(pairs[0][0])
    mantissas, exponents = np.frexp(np.column_stack([np.concatenate(pair) for pair in pairs]))
    rounded = pd.DataFrame(np.ldexp(mantissas.round(10), exponents))
    kinds = rounded.groupby(list(rounded), dropna=False).ngroup().to_numpy()
    theirs = kinds[:count]
    ours = kinds[count:]
    used = np.flatnonzero(np.isin(ours, theirs))
    spare = np.bincount(ours, minlength=kinds.max() + 1)[theirs] - np.bincount(theirs)[theirs]
    if (spare < 0).any():
        return None
    if spare.any():
        raise InputError(
            f"Rows of {source} that the fit left out have the same values as rows that it used, so "
            "its records cannot be told apart. Give the data in the order in which it was fitted, "
            "or only the rows that were used."
        )
    rows = np.empty(count, dtype=np.intp)
    rows[np.argsort(theirs, kind="stable")] = used[np.argsort(ours[used], kind="stable")]
    return rows


def _variables(frame: pd.DataFrame, table: Table) -> Iterator[tuple[str, Pair]]:
    """The model frame's variables that the table has, or that can be worked out from it."""
    for name in map(str, frame):
        cells = frame[name]
        if table.matches(name):
            yield name, _column(cells, table, name)
        elif cells.dtype.kind == "f":
            # What cannot be worked out here is left to the check of the model itself.
            with suppress(InputError):
                expression = Expression.bind(parse(name), table)
                found = expression.evaluate({own: _read(table, own) for own in expression.columns})
                if found.values.ndim == 1:
                    yield name, (cells.to_numpy(), found.values)


def _read(table: Table, name: str) -> Column:
    """Reads a column with no checks, since rows that the fit did not use may hold anything."""
    return read_as_it_is(table, name, rows=False)


def _column(cells: "pd.Series[Any]", table: Table, name: str) -> Pair:
    """One variable as comparable numbers on both sides. Labels become the fit's codes."""
    ours = table.cells(table.find(name))
    if cells.dtype.kind == "f":
        numbers = _read(table, name).numbers()
        return cells.to_numpy(), np.full(len(ours), np.nan) if numbers is None else numbers
    if cells.dtype.kind == "M":
        both = (cells, pd.to_datetime(ours, errors="coerce", format="ISO8601"))
        first, second = (in_days(own) for own in both)
        return first, second
    codes, levels = pd.factorize(cells)
    place = {_normalised(level): index for index, level in enumerate(levels)}
    exact = {level: index for index, level in enumerate(levels)}
    index, distinct = pd.factorize(ours)
    found = [exact.get(cell, place.get(_normalised(cell), np.nan)) for cell in distinct]
    return codes.astype(float), np.array([*found, np.nan], dtype=float)[index]


def _normalised(label: object) -> object:
    """A label as files change it: one may have 7 for the level 007, and True for TRUE."""
    with suppress(ValueError):
        return float(str(label))
    return str(label).strip().casefold()
