"""A header and its columns, still as they were typed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covstep.data.files import SAMPLE, Row, open_rows, read_transport
from covstep.data.header import FirstRows
from covstep.data.typed import with_its_type
from covstep.errors import InputError, listing, suggestion
from covstep.plan import DataSection

MAX_ROWS = 5_000_000
_FIRST_CHUNK = 2000
"""The rows that are read first, and decide the decimal mark."""
_CHUNK = 300
"""The rows that are read at a time after those: few, to be freed before garbage is collected."""
_JOINER = "\0"
# 1,234 or 1.234 may be a thousand and more; 1,23 and 0,123 can only be decimals.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL = re.compile(r"[-+]?\d*([.,])\d+(?:[eE][-+]?\d+)?")


def fold(name: str) -> str:
    """A name without what people do not tell apart: case, spacing and Unicode's variants."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@dataclass(frozen=True)
class Table:
    """Named columns of cells, from a file or a DataFrame."""

    source: str
    names: tuple[str, ...]
    row_numbers: NDArray[np.int64]
    """Where each record stands in the source, for messages."""
    cells: Callable[[int], "pd.Series[Any]"]
    """Gives the column at an index."""
    decimal: str | None = "."
    """None where the file gives no way to tell."""
    notes: tuple[str, ...] = ()
    """What was left out in reading."""
    ignored: "tuple[Table, Mapping[str, NDArray[np.bool_]]] | None" = None
    """The table before `ignore`, and the rows in which each condition holds."""
    pinned: Mapping[str, str] = field(default_factory=dict)
    """By its text, a constant, a mean or a spline of a given fit, with its values written in."""

    @property
    def before_ignore(self) -> "Table":
        return self.ignored[0] if self.ignored else self

    def take(self, rows: NDArray[np.intp]) -> "Table":
        return replace(
            self, row_numbers=self.row_numbers[rows], cells=lambda i: self.cells(i).iloc[rows]
        )

    def with_column(self, name: str, cells: "pd.Series[Any]") -> "Table":
        """The table with these cells, in place of the column of that name if there is one."""
        place = self.find(name) if self.matches(name) else len(self.names)
        names = (*self.names[:place], name, *self.names[place + 1 :])
        return replace(self, names=names, cells=lambda i: cells if i == place else self.cells(i))

    def matches(self, name: str) -> list[int]:
        """The columns that `name` may mean: those spelled exactly so, else in any letter case."""
        exact = [index for index, other in enumerate(self.names) if other == name]
        return exact or [i for i, other in enumerate(self.names) if fold(other) == fold(name)]

    def find(self, name: str) -> int:
        """The index of the one column that `name` means."""
        found = self.matches(name)
        if not found:
            hint = suggestion(name, filter(None, self.names))
            raise InputError(f"{self.source} has no column {name!r}. {hint}")
        if len(found) > 1:
            twins = listing(f"{self.names[index]!r} (column {index + 1})" for index in found)
            raise InputError(f"{self.source} has duplicate columns: {twins}. Rename all but one.")
        return found[0]

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, source: str = "the data", given: Sequence[str] = ()
    ) -> "Table":
        """A DataFrame as a table. `given` are names to use in place of its own."""
        _check_size(source, len(frame))
        names = tuple(str(name).strip() for name in given or frame.columns)
        if len(names) != frame.shape[1]:
            raise InputError(
                f"There are {len(names)} `names` for the {frame.shape[1]} columns of {source}."
            )
        rows = np.arange(1, len(frame) + 1, dtype=np.int64)
        return cls(source, names, rows, cache(lambda i: with_its_type(frame.iloc[:, i])))

    @classmethod
    def read(cls, path: Path, options: DataSection, may_be_empty: bool = False) -> "Table":
        """Reads a text file, a workbook or a SAS transport file."""
        if path.suffix.lower() == ".xpt":
            return cls.from_frame(read_transport(path, options), str(path), options.names)
        notes = list[str]()
        with open_rows(path, options) as (rows, separator):
            names, records = _header_and_records(path, rows, separator, options, notes)
            columns, numbers, marks = _joined_columns(path, records, len(names))
        if not may_be_empty:
            _check_size(str(path), len(numbers))

        # A column is mostly asked for several times in a row.
        @lru_cache(1)
        def cells_of(index: int) -> "pd.Series[Any]":
            cells = np.fromiter(_JOINER.join(columns[index]).split(_JOINER), object, len(numbers))
            return pd.Series(cells, dtype=object, copy=False)

        decimal = options.decimal or _likeliest_mark(marks, separator)
        row_numbers = np.array(numbers, dtype=np.int64)
        return cls(str(path), tuple(names), row_numbers, cells_of, decimal, tuple(notes))


def _header_and_records(
    path: Path, rows: Iterator[Row], separator: str | None, options: DataSection, notes: list[str]
) -> tuple[list[str], Iterator[Row]]:
    """The columns' names, and the rows that are records. What is skipped goes into `notes`."""
    rows = (row for row in rows if any(row[1]))
    sample = list(islice(rows, SAMPLE))
    first_rows = FirstRows(path, sample, separator)
    if names := options.names:
        start = first_rows.first_record()
    else:
        header, names = first_rows.header()
        start = header + 1
        if first_rows.holds_units(start):
            notes.append(f"Row {sample[start][0]} holds units, and is skipped.")
            start += 1
    records: Iterator[Row] = chain(sample[start:], rows)
    if mark := options.comment or (options.names and "#"):
        records = _uncommented(records, mark, notes)
    if options.names:
        return names, _positional(path, records, len(names), notes)
    return names, _records(path, records, names, separator)


def _joined_columns(
    path: Path, records: Iterator[Row], width: int
) -> tuple[list[list[str]], list[int], Counter[str]]:
    """Each column as chunks of joined cells, the rows' numbers, and the decimal marks seen.

    Joined chunks take about the file's size in memory. Lists of cells would take ten times that.
    """
    columns: list[list[str]] = [[] for _ in range(width)]
    numbers: list[int] = []
    marks: Counter[str] = Counter()
    while chunk := list(islice(records, _CHUNK if numbers else _FIRST_CHUNK)):
        numbers += [number for number, _ in chunk]
        _check_size(str(path), len(numbers))
        marks = marks or _decimal_marks(chunk)
        for column, cells in zip(columns, zip(*(cells for _, cells in chunk))):
            column.append(_JOINER.join(cells))
            if column[-1].count(_JOINER) >= len(chunk):
                raise InputError(f"{path} is damaged: it holds NUL characters.")
    return columns, numbers, marks


def _likeliest_mark(marks: Counter[str], separator: str | None) -> str | None:
    """The decimal mark. A workbook's numbers have a point, and semicolons go with either."""
    if separator and marks:
        return marks.most_common(1)[0][0]
    return None if separator == ";" else "."


def _check_size(source: str, rows: int) -> None:
    if not rows:
        raise InputError(f"{source} has no records.")
    if rows > MAX_ROWS:
        raise InputError(f"{source} has more than {MAX_ROWS:,} rows, which is the limit.")


def _positional(path: Path, rows: Iterator[Row], width: int, notes: list[str]) -> Iterator[Row]:
    """Rows as NONMEM reads them: short ones end in missing values, and further cells are cut."""
    short = []
    long = 0
    widest = 0
    for number, cells in rows:
        if len(cells) < width:
            short.append(number)
        long = long + any(cells[width:])
        widest = max(widest, len(cells))
        yield number, (cells + [""] * width)[:width]
    if widest < width:
        raise InputError(
            f"[data] has {width} `names`, but no row of {path} has over {widest} cells."
        )
    if short:
        notes.append(f"Rows {listing(short)} have fewer cells than `names`; the rest are missing.")
    if long:
        notes.append(f"{long:,} rows have more cells than the {width} `names`; those are not used.")


def _uncommented(rows: Iterator[Row], mark: str, notes: list[str]) -> Iterator[Row]:
    """The rows that do not begin with `mark`, as in NONMEM's IGNORE=C. @ is any letter."""
    skipped = []
    start = re.compile(r"[^\W\d_]|[#@]" if mark == "@" else re.escape(mark))
    for number, cells in rows:
        if start.match(cells[0]):
            skipped.append(number)
        else:
            yield number, cells
    if skipped:
        notes.append(f"{len(skipped):,} rows are comments, and left out: {listing(skipped)}.")


def _records(
    path: Path, rows: Iterator[Row], names: list[str], separator: str | None
) -> Iterator[Row]:
    """The rows, each with a cell for every name. One that may have shifted is refused."""
    width = len(names)
    # A sheet leaves out empty cells at the end of a row; in text, a short row may have shifted.
    needed = max(i for i, name in enumerate(names) if name) + 1 if separator else 0
    for number, cells in rows:
        if len(cells) != width:
            if cells[0].startswith("#"):
                continue
            if len(cells) < needed or any(cells[width:]):
                raise InputError(
                    f"{path}, row {number} has {len(cells)} cells, but the header has {width}. "
                    "Remove the row if it is a note; else look for a lost or extra separator, "
                    "or give `names`."
                )
            cells = (cells + [""] * width)[:width]
        elif cells[0].startswith("#") and re.fullmatch(r"#\s*\d+|# .*", cells[0]):
            raise InputError(
                f"{path}, row {number} starts with {cells[0]!r}, so it may be commented out. "
                "Remove the row, or the #."
            )
        yield number, cells


def _decimal_marks(rows: Sequence[Row]) -> Counter[str]:
    """How many distinct numbers show each mark. With no comma in sight, the first decides."""
    cells = list(chain.from_iterable(row for _, row in rows))
    contested = "," in "".join(cells)
    plain = (cell for cell in (set(cells) if contested else cells) if "." in cell or "," in cell)
    found = (_DECIMAL.fullmatch(cell) for cell in plain if not _EITHER.fullmatch(cell))
    return Counter(islice((match[1] for match in found if match), None if contested else 1))
