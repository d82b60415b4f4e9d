"""Data on its way to R and back. See `as_frame` and `as_columns` in dispatch.R."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter import Column, Ints
from covstep.adapter.toolkit import from_days


def r_columns(columns: Mapping[str, Column], rows: Ints | slice = slice(None)) -> dict[str, Any]:
    """Columns as `as_frame` takes them: numbers, or the codes and levels of text."""
    return {
        name: c.values[rows] if c.levels is None else {"codes": c.values[rows], "levels": c.levels}
        for name, c in columns.items()
    }


def from_r_columns(columns: Mapping[str, Any], keep_order: bool = False) -> pd.DataFrame:
    """A data frame from `as_columns`. With `keep_order`, text keeps R's order of levels."""

    def cells(column: Any) -> Any:
        if not isinstance(column, dict):
            return column[:, 0]
        if "days" in column:
            return from_days(column["days"][:, 0])
        codes = np.nan_to_num(column["codes"][:, 0], nan=-1).astype(np.intp)
        labels = pd.Categorical.from_codes(codes, column["levels"])
        return labels if column["factor"] or keep_order else np.asarray(labels)

    return pd.DataFrame({name: cells(column) for name, column in columns.items()})
