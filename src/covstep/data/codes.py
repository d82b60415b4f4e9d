"""Numbers such as -99 and 9999, which stand for a missing value."""

import numpy as np
import tomli_w

from covstep.data.columns import Column, Floats
from covstep.data.table import Table, fold
from covstep.errors import InputError, listing
from covstep.plan import Code, Codes, DataSection

USUAL_CODE = -99
_NINES = [10**digits - 1 for digits in range(1, 10)]
_CODES = [
    *(nines - less for nines in _NINES[2:] for less in (0, 1, 2)),
    *(nines // 9 * digit for nines in _NINES[1:] for digit in (7, 8, 9)),
    *(float(f"{nines}.{decimals}") for nines in _NINES[:5] for decimals in (9, 99, 999)),
    9,
]
SUSPECTS = np.array([*_CODES, *(-code for code in _CODES)])
"""Numbers that data sets often use for "missing", such as 999, 9998, 88 and 99.9."""


def _for_column(
    table: Table, name: str, entries: Codes, options: DataSection, general: bool = True
) -> list[Code]:
    """The codes that `entries` give for this column by name and, if `general`, for every column."""
    codes: list[Code] = []
    not_yet_derived = {fold(column) for column in options.derive if not table.matches(column)}
    for entry in entries:
        if isinstance(entry, dict):
            for column, own in entry.items():
                if fold(column) not in not_yet_derived and table.find(column) == table.find(name):
                    codes += own
        elif general:
            codes.append(entry)
    return codes


def missing_codes(
    table: Table, name: str, options: DataSection, outcome: bool = False
) -> list[Code]:
    """The values that mean "missing" in a column. In an `outcome`, only those given by its name."""
    # Only an empty list switches the usual code off.
    entries = [*options.missing_codes, USUAL_CODE] if options.missing_codes else []
    real = _for_column(table, name, options.real_values, options)
    return [
        code for code in _for_column(table, name, entries, options, not outcome) if code not in real
    ]


def refuse_codes(table: Table, name: str, column: Column, options: DataSection) -> None:
    """Ask about a number that looks like a code, and lies far outside the rest of its column."""
    if column.levels is not None:
        return
    values = column.values
    declared = _for_column(table, name, options.missing_codes, options)
    numeric = [code for code in declared if not isinstance(code, str)]
    codes = np.append(SUSPECTS, numeric)
    within = (codes >= np.fmin.reduce(values)) & (codes <= np.fmax.reduce(values))
    suspect = np.isin(values, codes[within])
    rest = values[~suspect & ~np.isnan(values)] if suspect.any() else values[:0]
    for code in np.unique(values[suspect]) if len(rest) else ():
        real = _for_column(table, name, options.real_values, options)
        if code not in real and _is_far(code, rest):
            entry = tomli_w.dumps({name: 0}).replace("= 0\n", f"= {code:.15g}")
            raise InputError(
                f"{table.source}: {name} is {code:.15g} in rows "
                f"{listing(table.row_numbers[values == code])}, far from its other values "
                f"({rest.min():g} to {rest.max():g}). Say what it is under [data]: if it means "
                f"missing, add {{ {entry} }} to `missing_codes`; if it is real, to `real_values`."
            )


def _is_far(code: float, rest: Floats) -> bool:
    """Whether a value lies too far from the `rest` of its column to be taken for real."""
    low = rest.min()
    high = rest.max()
    if code < 0 <= low < high:
        return True
    # A short code is a likelier value, so it must lie further out: 99 can be an age.
    ranges = 3 if abs(code) < 100 else 1.5
    return bool(
        max(low - code, code - high) > ranges * (high - low) and (high > low or abs(code) > 9)
    )
