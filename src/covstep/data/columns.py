"""What a column holds: numbers, or labels. Anything between the two is an error."""

import math
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from typing import NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covstep.data.digest import digest
from covstep.data.files import cell_text
from covstep.data.table import Table, fold
from covstep.data.typed import in_days, is_factor, is_labelled
from covstep.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

MISSING = frozenset({"", ".", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"})
_MAYBE_MISSING = frozenset({"-", "--", "?", "na", "n.a.", "#value!", "#div/0!", "#ref!", "#num!"})
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_FORTRAN = re.compile(r"^([-+]?\d*\.\d*|[-+]?\d+(?=.[-+]))[dD]([-+]?\d+)$")
_QUANTITY = re.compile(r"[<>=~'(]?\s*(?:[A-Z]{3} |[$€£])?\s*[-+]?[.,]?\d")
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average")
_MANY_QUANTITIES = 8
"""With more distinct cells like "72 kg" than this, a column is measurements and not labels."""
_BLOCK = 5000
_TO_POINT = str.maketrans(",.", ".,")


@dataclass(frozen=True)
class Column:
    """Numbers, or for a categorical column the index of each record's level. NaN is missing."""

    values: Floats
    levels: tuple[str, ...] | None = None

    @property
    def codes(self) -> Ints:
        return self.values.astype(np.intp)

    def take(self, rows: Ints | NDArray[np.bool_]) -> "Column":
        """The column at these records, less any level that none of them has."""
        values = self.values[rows]
        if self.levels is None:
            return Column(values)
        known = ~np.isnan(values)
        used, values[known] = np.unique(values[known], return_inverse=True)
        return Column(values, tuple(self.levels[int(code)] for code in used))

    def numbers(self) -> Floats | None:
        """The values as numbers, if they all are, also for a column of numeric codes."""
        if self.levels is None:
            return self.values
        if not all(map(_NUMBER.fullmatch, self.levels)):
            return None
        lookup = np.array([*map(float, self.levels), np.nan])
        if len(np.unique(lookup)) < len(lookup):
            return None
        return lookup[np.nan_to_num(self.values, nan=-1).astype(np.intp)]

    def two_values(self) -> tuple[float, float] | None:
        """The lower and the higher value, if it holds numbers and has no third."""
        if self.levels is not None:
            return None
        low = float(np.fmin.reduce(self.values))
        high = float(np.fmax.reduce(self.values))
        between = (self.values > low) & (self.values < high)
        return (low, high) if low < high and not between.any() else None

    def labels(self) -> list[str]:
        """Each record's level, as text."""
        assert self.levels is not None
        return [self.levels[code] for code in self.codes]

    def digest(self) -> str:
        """A digest that is the same whether or not numeric codes are declared categorical."""
        numbers = self.numbers()
        return digest(self.values, self.levels) if numbers is None else digest(numbers)


class _Cells:
    """A column's distinct spellings, each read once. Below, `i` is the index of a spelling."""

    def __init__(
        self,
        table: Table,
        name: str,
        missing_codes: Collection[float | str],
        must_be_numbers: bool = False,
    ) -> None:
        self.table = table
        self.name = name
        cells = table.cells(table.find(name))
        self.decimal = table.decimal if cells.dtype == object else "."
        self.index, distinct = pd.factorize(cells, use_na_sentinel=False)
        """By record, its spelling."""
        self.texts = [_spelling(value) for value in distinct.tolist()]
        self.numbers = [self._number(i, text) for i, text in enumerate(self.texts)]
        """By spelling, the number that it is, or None."""
        # pandas leaves numbers as text when NONMEM's or SAS's mark for a gap stands among them.
        others = {text for text, number in zip(self.texts, self.numbers) if number is None}
        unparsed = "." in others and others <= MISSING and not is_factor(cells)
        self.typed = is_labelled(cells) and not (unparsed or must_be_numbers)
        """Whether the column's type says that these are labels."""
        missing = {*(("", ".") if self.typed else MISSING), *missing_codes}
        self.present = [
            i
            for i, (text, number) in enumerate(zip(self.texts, self.numbers))
            if text not in missing and number not in missing
        ]
        self.words = [i for i in self.present if self.numbers[i] is None]
        """The spellings that are `present`, and so not missing, but are no numbers."""
        self.order = list(map(_spelling, cells.cat.categories)) if is_factor(cells) else None
        """A factor's own order of levels."""

    def _number(self, i: int, text: str) -> float | None:
        text = text.replace("\N{MINUS SIGN}", "-")
        if self.decimal is None and re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text):
            self.refuse(i, 'may have a decimal mark or a thousands mark. Set decimal = "," or "."')
        if self.decimal == ",":
            text = text.translate(_TO_POINT)
        if "d" in text or "D" in text:
            text = _FORTRAN.sub(r"\1e\2", text)
        return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None

    def row(self, i: int) -> int:
        """The number of the first row that has this spelling."""
        return int(self.table.row_numbers[np.argmax(self.index == i)])

    def refuse(self, i: int, problem: str) -> NoReturn:
        raise InputError(
            f"{self.table.source}, row {self.row(i)}, column {self.name}: "
            f"{self.texts[i]!r} {problem}."
        )

    def refuse_word(self, i: int, advice: str) -> NoReturn:
        mark = self.table.decimal or "."
        if re.fullmatch(r"[-+]?[\d.,' \xa0\u202f]+", self.texts[i]):
            advice = f"The file's decimal mark is {mark!r} (see `decimal`); remove thousands marks"
        self.refuse(i, f"is not a number. {advice}")

    def by_record(self, by_spelling: dict[int, float]) -> Floats:
        """A value for each record, from values for some spellings. The others are NaN."""
        lookup = np.full(len(self.texts), np.nan)
        lookup[list(by_spelling)] = list(by_spelling.values())
        return lookup[self.index]

    def as_numbers(self) -> Column:
        return Column(self.by_record({i: self.numbers[i] or 0.0 for i in self.present}))

    def as_labels(self, verbatim: bool) -> Column:
        """A categorical column, with its levels in a fixed order.

        Spellings that may or may not mean one level are refused. Numbers are respelt, unless
        `verbatim`.
        """
        first: dict[float | str, int] = {}
        label: dict[int, str] = {}
        for i in self.present:
            text = self.texts[i]
            number = self.numbers[i]
            if self.typed or (number is not None and abs(number) >= 2**53):
                number = None
            twin = first.setdefault(fold(text).rstrip(".,;") if number is None else number, i)
            if self.texts[twin] != text and not self.order:
                self.refuse(
                    i,
                    f"and {self.texts[twin]!r} (row {self.row(twin)}) may or may not be the same. "
                    "Spell them alike if they are, and clearly apart if not",
                )
            label[i] = text if number is None or verbatim else cell_text(number)
        if self.order:
            rank = {text: position for position, text in enumerate(self.order)}
            ordered = sorted(label, key=lambda i: rank[self.texts[i]])
        elif self.words or self.typed:
            ordered = sorted(label, key=lambda i: fold(label[i]))
        else:
            ordered = sorted(label, key=lambda i: self.numbers[i] or 0.0)
        levels = tuple(dict.fromkeys(label[i] for i in ordered))
        code = {level: float(position) for position, level in enumerate(levels)}
        return Column(self.by_record({i: code[label[i]] for i in label}), levels)


def _spelling(value: object) -> str:
    if value is pd.NA or value is pd.NaT:
        return ""
    return unicodedata.normalize("NFC", cell_text(value))


def _plain_numbers(table: Table, name: str, codes: Collection[float | str]) -> Column | None:
    """A column of plain numbers, read quickly. None if its spellings need a closer look."""
    cells = table.cells(table.find(name))
    if cells.dtype.kind in "iuf":
        values: Floats = cells.to_numpy(dtype=np.float64, na_value=np.nan)
    elif table.decimal == "." and cells.dtype == object:
        missing = MISSING.union(code for code in codes if isinstance(code, str))
        try:
            values = _floats(cells.to_numpy(), missing)
        except (TypeError, ValueError):
            return None
        if np.isnan(values).all():
            return None
    else:
        return None
    if np.isinf(values).any():
        return None
    coded = np.isin(values, [code for code in codes if isinstance(code, int | float)])
    return Column(np.where(coded, np.nan, values) if coded.any() else values)


def _numbers_or_days(table: Table, name: str, codes: Collection[float | str]) -> Column | None:
    cells = table.cells(table.find(name))
    return (
        Column(in_days(cells)) if cells.dtype.kind in "Mm" else _plain_numbers(table, name, codes)
    )


def _floats(cells: NDArray[np.object_], missing: frozenset[str]) -> Floats:
    """Text as numbers. Raises ValueError for anything but digits, signs, points and exponents.

    Python would also read inf, 1_000 and other alphabets' digits, which are left to `_Cells`.
    """
    values = np.full(len(cells), np.nan)
    # In blocks that stay in the processor's cache.
    for start in range(0, len(cells), _BLOCK):
        texts = cells[start : start + _BLOCK].tolist()
        block = values[start : start + _BLOCK]
        known: slice | list[bool] = slice(None)
        if not missing.isdisjoint(texts):
            known = [text not in missing for text in texts]
            texts = list(compress(texts, known))
        if "".join(texts).encode("ascii").translate(None, b"-+.0123456789eE"):
            raise ValueError
        block[known] = np.fromiter(map(float, texts), float, len(texts))
    return values


def read_numbers(
    table: Table,
    name: str,
    advice: str = "Correct it, or empty the cell",
    missing_codes: Collection[float | str] = (),
) -> Column:
    """A column that must be numeric, such as the response."""
    if column := _plain_numbers(table, name, missing_codes):
        return column
    cells = _Cells(table, name, missing_codes, must_be_numbers=True)
    if cells.words:
        cells.refuse_word(cells.words[0], advice)
    return cells.as_numbers()


def read_covariate(
    table: Table, name: str, categorical: bool, missing_codes: Collection[float | str]
) -> Column:
    """A covariate, as numbers or as labels. A column that mixes the two is refused.

    `categorical` says that the user declared it to hold labels.
    """
    if not categorical and (column := _numbers_or_days(table, name, missing_codes)):
        return column
    cells = _Cells(table, name, missing_codes)
    if cells.typed:
        if not (categorical or cells.order):
            _refuse_measurements(cells)
    elif categorical:
        # Declaring codes categorical must not let one stray word pass as a level.
        rare = [i for i in cells.words if (cells.index == i).sum() == 1]
        if len(rare) == len(cells.words) == 1 and len(cells.present) > 2:
            cells.refuse(rare[0], "is the only text among numeric codes. Correct it, or recode it")
    else:
        declare = "or list the column under `categorical` if its values are labels"
        if not cells.words:
            return cells.as_numbers()
        if len(cells.words) < len(cells.present):
            cells.refuse_word(cells.words[0], f"Correct it, add it to `missing_codes`, {declare}")
        quantities = [i for i in cells.words if _QUANTITY.match(cells.texts[i])]
        if len(quantities) > _MANY_QUANTITIES:
            cells.refuse_word(quantities[0], f"Write plain numbers without units, {declare}")
        for i in cells.words:
            if fold(cells.texts[i]) in _MAYBE_MISSING:
                cells.refuse(i, f"may mean missing. Add it to `missing_codes`, {declare}")
    return cells.as_labels(verbatim=False)


def _refuse_measurements(cells: _Cells) -> None:
    """Refuses typed text that looks like measurements, which would get a level for each value."""
    texts = {i: cells.texts[i] for i in cells.present}
    quantities = [i for i, text in texts.items() if _QUANTITY.match(text)]
    odd = [i for i, text in texts.items() if not text.isdigit()]
    if len(quantities) > _MANY_QUANTITIES and odd:
        cells.refuse(
            next((i for i in odd if i in cells.words), odd[0]),
            "is text, in a column that looks like measurements. Convert the column to numbers, "
            "or list it under `categorical` if its values are labels",
        )


def read_as_it_is(
    table: Table,
    name: str,
    missing_codes: Collection[float | str] = (),
    rows: NDArray[np.bool_] | bool = True,
) -> Column:
    """A column as R would read it: numbers if `rows` hold no text, and else labels."""
    if column := _numbers_or_days(table, name, missing_codes):
        return column
    cells = _Cells(table, name, missing_codes)
    has_text = (np.isin(cells.index, cells.words) & rows).any()
    if cells.typed or has_text or cells.words == cells.present:
        return cells.as_labels(verbatim=False)
    cells.present = [i for i in cells.present if cells.numbers[i] is not None]
    return cells.as_numbers()


def read_identifier(table: Table, name: str, declared: bool = False) -> Column:
    """A column that says which records belong together.

    A row that looks like a total or a note is refused, unless the column is `declared` categorical.
    """
    cells = _Cells(table, name, ())
    if not (declared or cells.order) and 2 * len(cells.words) < len(cells.present):
        for i in cells.words:
            if not re.search(r"\d", cells.texts[i]):
                cells.refuse(
                    i,
                    "stands among numeric identifiers. Remove the row if it is a total, a note or "
                    "a header; else list the column under `categorical`",
                )
    last = int(cells.index[-1])
    if not (declared or cells.typed) and fold(cells.texts[last]).rstrip(":") in _TOTALS:
        cells.refuse(
            last, "may head a row of totals. Remove the row, or list the column under `categorical`"
        )
    return cells.as_labels(verbatim=True)
