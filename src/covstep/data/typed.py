"""Columns that come with a type, from pandas, R or SAS. Only a text file's cells are guessed at."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from pandas.api.types import infer_dtype

_NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal")


def with_its_type(cells: "pd.Series[Any]") -> "pd.Series[Any]":
    """A frame's column, where the dtype `object` is left only for cells of mixed types."""
    kind = infer_dtype(cells, skipna=True) if cells.dtype == object else ""
    if kind == "string":
        return cells.astype("string")
    if kind in _NUMERIC:
        return pd.to_numeric(cells)
    if kind in ("date", "datetime"):
        return pd.to_datetime(cells, utc=True)
    return cells


def is_factor(cells: "pd.Series[Any]") -> bool:
    return isinstance(cells.dtype, pd.CategoricalDtype)


def is_labelled(cells: "pd.Series[Any]") -> bool:
    """Whether its type says that it holds labels, whatever they look like."""
    return is_factor(cells) or isinstance(cells.dtype, pd.StringDtype)


def is_date(cells: "pd.Series[Any]") -> bool:
    return cells.dtype.kind == "M"


def in_days(cells: "pd.Series[Any]") -> NDArray[np.float64]:
    """A duration, or a date since 1970-01-01, which is the number that R takes a Date for."""
    if is_date(cells):
        cells = pd.to_datetime(cells, utc=True) - pd.Timestamp(0, tz="UTC")
    return np.asarray(pd.to_timedelta(cells).dt.total_seconds() / 86400, dtype=np.float64)


def from_days(days: ArrayLike) -> NDArray[np.datetime64]:
    """The reverse for dates, to the second."""
    return (np.asarray(days, dtype=np.float64) * 86400).round().astype("datetime64[s]")
