"""A data frame as JSON: an object of columns, which keep their types."""

from typing import Any

import pandas as pd

from covstep.data.typed import from_days
from covstep.errors import InputError


def frame_of(columns: dict[str, Any], source: object) -> pd.DataFrame:
    found = {}
    for name, given in columns.items():
        try:
            found[name] = _column(given)
        except (ValueError, TypeError, OverflowError):
            raise InputError(
                f"{source}: the column {name} must be a list of values, "
                '{"levels": [...], "codes": [...]} or {"days": [...]}.'
            ) from None
    if len({len(cells) for cells in found.values()}) > 1:
        raise InputError(f"{source}: the columns of `data` differ in length.")
    return pd.DataFrame(found)


def _column(given: Any) -> "pd.Series[Any]":
    match given:
        case {"levels": [*levels], "codes": [*codes]}:
            codes = [-1 if code is None else code for code in codes]
            return pd.Series(pd.Categorical.from_codes(codes, pd.Index(levels)))
        case {"days": [*days]}:
            return pd.Series(from_days(days))
        case [*cells] if not any(isinstance(cell, list | dict) for cell in cells):
            return pd.Series(cells)
    raise TypeError
