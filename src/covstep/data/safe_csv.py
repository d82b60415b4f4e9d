"""Our CSV files: text that a spreadsheet would run is written behind an apostrophe."""

import csv
import io
from collections.abc import Iterable
from typing import Any

import pandas as pd

_CHUNK = 20_000
_GUARDED = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def escape(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_GUARDED) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_GUARDED) else cell


def to_csv(frame: pd.DataFrame) -> bytes:
    text = io.TextIOWrapper(content := io.BytesIO(), encoding="utf-8", newline="")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(escape, frame.columns))
    for start in range(0, len(frame), _CHUNK):
        columns = [_cells(column) for _, column in frame.iloc[start : start + _CHUNK].items()]
        writer.writerows(zip(*columns))
    text.flush()
    return content.getvalue()


def _cells(column: "pd.Series[Any]") -> Iterable[object]:
    cells = column.to_numpy(dtype=object, copy=True)
    cells[pd.isna(column.array)] = None
    texts = cells.tolist()
    distinct = set(texts) if column.dtype.kind == "O" else ()
    return map(escape, texts) if any(escape(cell) is not cell for cell in distinct) else texts
