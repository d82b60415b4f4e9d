"""$INPUT and $DATA: which rows NONMEM reads, and what it calls their cells."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter import InputError, Table, listing
from covstep.adapter.toolkit import MAX_ROWS, cell_text
from covstep_nlmixr2.model.regimen import Mask
from covstep_nlmixr2.model.times import DATES
from covstep_nlmixr2.nonmem.stream import Option, Span, Stream, fortran_number, unquoted

NULLS = ("", ".")
RESERVED = (*"ID L1 L2 DV MDV TIME EVID AMT RATE SS II ADDL CMT PCMT CALL CONT".split(), *DATES)
NLMIXR2_ONLY = ("DUR", "CENS", "LIMIT", "DVID")
"""Ordinary data items to NONMEM, and events to nlmixr2."""
_UNHONOURED = ("L2", "CALL", "CONT")
_HARMLESS = "WIDE NOWIDE REWIND NOREWIND CHECKOUT NOOPEN LRECL BLANKOK NOFDATACSV".split()
"""Options of $DATA that do not change what is read."""
_AS_TEXT = {".EQ.": "==", "==": "==", "=": "==", ".NE.": "!=", "/=": "!="}
_AS_NUMBERS = {".EQN.": "==", ".NEN.": "!=", ".LE.": "<=", ".LT.": "<", ".GE.": ">=", ".GT.": ">"}
_HOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt,
    ">=": operator.ge,
}  # fmt: skip
_SEPARATOR = re.compile(r" *[,\t] *| +")


@dataclass(frozen=True)
class Item:
    """One column, as $INPUT names it."""

    name: str
    """In a plan. One that would be taken for an event, and is none, ends in _COLUMN."""
    labels: tuple[str, ...]
    """In the stream, in capitals: its name and any synonym."""
    dropped: bool


@dataclass(frozen=True)
class Condition:
    """One of a list in IGNORE or ACCEPT."""

    column: int
    relation: str
    """As in R."""
    value: str
    compares_text: bool
    text: str
    position: int

    def holds_for(self, cell: str) -> bool | None:
        """None if the cell should have been a number."""
        if self.compares_text:
            return bool(_HOLDS[self.relation](cell or ".", self.value))
        number = 0.0 if cell in NULLS else fortran_number(cell)
        return None if number is None else _HOLDS[self.relation](number, fortran_number(self.value))

    def twins(self, cells: "pd.Series[Any]") -> list[str]:
        """Other spellings of its number, which a comparison of text takes for other values."""
        number = fortran_number(self.value) if self.compares_text else None
        others = sorted(set(cells) - {self.value})
        return [cell for cell in others if number is not None and fortran_number(cell) == number]


class DataRecords:
    """What a stream says of its data."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        stream.required("INPUT")
        stream.required("DATA")
        self.items = self._items()
        options = stream.options("DATA", ["IGNORE", "ACCEPT"])
        if not options or not options[0].name:
            stream.fail(stream.named("DATA")[0].start, "$DATA names no file")
        file = options[0]
        self.file_span = Span(file.span.start, file.span.start + len(file.name))
        self.path = stream.path.parent / unquoted(file.name).replace("\\", "/")
        self.comment = "#"
        """The character that a row of comment starts with. @ is any letter."""
        self.conditions: list[Condition] = []
        self.accepts = False
        """Whether a row is kept if any condition holds. Otherwise it is left out."""
        if file.value:
            stream.refuse(file.span.start, "a Fortran format in $DATA")
        for option in options[1:]:
            self._read_option(option)

    def _items(self) -> list[Item]:
        items = []
        for option in self.stream.options("INPUT"):
            sides = [side for side in (option.name, option.value) if side]
            labels = [side for side in sides if side.upper() not in ("DROP", "SKIP")]
            if not all(re.fullmatch(r"[A-Za-z]\w*", label, re.ASCII) for label in labels):
                self.stream.fail(option.span.start, f"{'='.join(sides)} is no name for a column")
            dropped = len(labels) < len(sides)
            reserved = (label.upper() for label in labels if label.upper() in RESERVED)
            name = next(reserved, labels[0] if labels else "")
            if name in _UNHONOURED and not dropped:
                advice = f"If it does not matter, write {name}=DROP"
                self.stream.refuse(option.span.start, f"{name} in $INPUT", advice)
            if name.upper() in NLMIXR2_ONLY or (dropped and name in RESERVED and name not in DATES):
                name = f"{name.upper()}_COLUMN"
            items.append(
                Item("ID" if name == "L1" else name, tuple(map(str.upper, labels)), dropped)
            )
        kept = {item.name.upper() for item in items if not item.dropped}
        return [
            replace(item, name=f"{item.name}_COLUMN")
            if item.dropped and item.name.upper() in kept
            else item
            for item in items
        ]

    def _read_option(self, option: Option) -> None:
        value = option.value or ""
        ignores = option.is_short_for("IGNORE")
        accepts = option.is_short_for("ACCEPT")
        if (ignores or accepts) and value.startswith("("):
            if self.conditions and accepts != self.accepts:
                self.stream.fail(option.span.start, "IGNORE and ACCEPT lists cannot be mixed")
            self.accepts = accepts
            self.conditions += self._conditions(
                Span(option.value_span.start + 1, option.span.end - 1)
            )
        elif ignores and len(unquoted(value)) == 1:
            self.comment = unquoted(value)
        elif option.name.upper()[:3] in ("IGN", "ACC") and option.name[-1] in "@#":
            self.comment = option.name[-1]
        elif not (option.is_short_for("NULL") and unquoted(value) in ("0", ".")) and not any(
            map(option.is_short_for, _HARMLESS)
        ):
            self.stream.refuse(option.span.start, f"{option.name or 'a Fortran format'} in $DATA")

    def _conditions(self, span: Span) -> Iterator[Condition]:
        for found in self.stream.parse(span, "conditions").children:
            label, given, value = found.children
            position = span.start + found.meta.start_pos
            text = self.stream.text[position : span.start + found.meta.end_pos]
            columns = [i for i, item in enumerate(self.items) if label.upper() in item.labels]
            if not columns:
                self.stream.fail(position, f"{text} compares {label}, which $INPUT lacks")
            given = (given or "=").upper()
            if given not in _AS_TEXT and fortran_number(unquoted(value)) is None:
                self.stream.fail(position, f"{text} compares numbers, and {value} is none")
            relation = (_AS_TEXT | _AS_NUMBERS).get(given, given)
            column = min(columns, key=lambda i: self.items[i].dropped)
            yield Condition(column, relation, unquoted(value), given in _AS_TEXT, text, position)

    @property
    def columns(self) -> Mapping[str, str]:
        """By each label that the code may read, the name of its column."""
        return {
            label: item.name for item in self.items if not item.dropped for label in item.labels
        }

    def is_comment(self, line: str) -> bool:
        if self.comment == "@":
            return bool(re.match(r"[ \t]*[A-Za-z@#]", line))
        return line.startswith(self.comment)

    def read(self, path: Path, encoding: str = "utf-8") -> Table:
        """The rows of a data file that NONMEM would keep."""
        try:
            text = path.read_text(encoding, errors="replace")
        except (OSError, LookupError) as error:
            cause = getattr(error, "strerror", error)
            self.stream.fail(
                self.file_span.start,
                f"cannot read the data, {path}: {cause}. Correct $DATA, or set [data] path",
            )
        return self.parse(text, str(path))

    def parse(self, text: str, source: str) -> Table:
        lines = enumerate(text.lstrip("\ufeff").rstrip("\x1a").split("\n"), 1)
        width = len(self.items)
        rows = {
            number: _SEPARATOR.split(line.strip(" \r"), width)[:width]
            for number, line in lines
            if line.strip(" \t\r,") and not self.is_comment(line)
        }
        # NONMEM would stop at a header that is not marked as a comment. It can mean nothing else.
        for number, cells in list(rows.items())[:1]:
            if all(fortran_number(cell) is None for cell in cells):
                del rows[number]
        if not rows or len(rows) > MAX_ROWS:
            raise InputError(f"{source} must have from 1 to {MAX_ROWS:,} rows of data.")
        columns = [
            pd.Series(cells, dtype=object) for cells in zip_longest(*rows.values(), fillvalue="")
        ]
        columns += [pd.Series("", range(len(rows)), object)] * (width - len(columns))
        names = tuple(item.name for item in self.items)
        return self._filtered(Table(source, names, np.array(list(rows)), columns.__getitem__))

    def from_frame(self, frame: pd.DataFrame) -> Table:
        """The same for a data frame, whose columns go by name. Further ones may be candidates."""
        given = Table.from_frame(frame)
        places = [
            next((given.find(n) for n in (item.name, *item.labels) if n and given.matches(n)), None)
            for item in self.items
        ]
        filtered = {condition.column for condition in self.conditions}
        for column, (item, place) in enumerate(zip(self.items, places)):
            if place is None and (column in filtered or not item.dropped):
                raise InputError(
                    f"The data has no column {item.labels[0]}, which $INPUT names. The columns of "
                    "a data frame go by their names."
                )
        others = [index for index in range(len(given.names)) if index not in places]
        names = (*(item.name for item in self.items), *(given.names[index] for index in others))
        empty = pd.Series("", range(len(frame)), object)
        columns = [empty if place is None else given.cells(place) for place in places + others]
        return self._filtered(replace(given, names=names, cells=columns.__getitem__))

    def _filtered(self, table: Table) -> Table:
        """Applies the conditions in their order, so that a later one sees no row that has gone."""
        matched = np.zeros(len(table.row_numbers), dtype=bool)
        notes = list[str]()
        for condition in self.conditions:
            cells = texts(table, condition.column)
            holds = self._holding(table, condition, cells, ~matched)
            matched |= holds
            verb = "ACCEPT" if self.accepts else "IGNORE"
            notes.append(
                f"{verb} {condition.text} holds in {holds.sum():,} {'more ' * bool(notes)}rows."
            )
            if twins := condition.twins(cells):
                notes[-1] += (
                    f" It compares text, so {listing(twins)} is another value, as in NONMEM."
                )
        kept = np.flatnonzero(matched == self.accepts)
        if not len(kept):
            self.stream.fail(self.conditions[0].position, f"$DATA leaves no row of {table.source}")
        return replace(table.take(kept), notes=tuple(notes))

    def _holding(
        self, table: Table, condition: Condition, cells: "pd.Series[Any]", rows: Mask
    ) -> Mask:
        verdicts = {cell: condition.holds_for(cell) for cell in cells[rows].unique()}
        for cell in (cell for cell, verdict in verdicts.items() if verdict is None):
            row = table.row_numbers[rows & (cells == cell).to_numpy()][0]
            problem = (
                f"{condition.text} compares numbers, but row {row} of {table.source} has {cell!r}"
            )
            self.stream.fail(condition.position, problem)
        return np.asarray(
            rows & cells.isin([c for c, holds in verdicts.items() if holds]).to_numpy()
        )


def texts(table: Table, column: int) -> "pd.Series[Any]":
    """A column's cells as they would stand in a file."""
    codes, distinct = pd.factorize(table.cells(column), use_na_sentinel=False)
    spellings = [cell_text(None if pd.isna(cell) else cell) for cell in distinct.tolist()]
    return pd.Series(np.array(spellings, dtype=object)[codes], dtype=object)
