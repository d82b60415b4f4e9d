"""Our CSV files: text that a spreadsheet would run is written behind an apostrophe."""

import pandas as pd

_GUARDED = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def escape(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_GUARDED) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_GUARDED) else cell


def to_csv(frame: pd.DataFrame) -> bytes:
    text = {name: frame[name].map(escape) for name in frame if frame[name].dtype.kind == "O"}
    safe = frame.assign(**text).rename(columns=escape)  # type: ignore[arg-type]
    return safe.to_csv(index=False, lineterminator="\n").encode()
