"""Where a file's records begin, and what its columns are called."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from covstep.data.files import WHITESPACE, Row
from covstep.errors import InputError

_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,:/ -]*([eEdD][-+]?\d+)?")
_NULLS = ("", ".", "NA", "NaN")
_NAMES = "Name the columns under [data]: names = [...]."


class FirstRows:
    """The first rows of a file. Columns that hold numbers tell a record from what is above it."""

    def __init__(self, path: Path, sample: Sequence[Row], separator: str | None) -> None:
        if not sample:
            raise InputError(f"{path} is empty.")
        self._path = path
        self._sample = sample
        self._separator = separator
        self._body = [cells for _, cells in sample[len(sample) // 2 :]]
        cells = [
            (i, cell) for row in self._body for i, cell in enumerate(row) if cell not in _NULLS
        ]
        votes = Counter((i, bool(_NUMERIC.fullmatch(cell))) for i, cell in cells)
        self._numeric = {i for i, _ in votes if votes[i, True] > votes[i, False]}

    def _kinds(self, cells: list[str]) -> tuple[int, int]:
        """How many numbers, and how many words, stand in the numeric columns."""
        own = [cell for i, cell in enumerate(cells) if i in self._numeric and cell not in _NULLS]
        numbers = sum(bool(_NUMERIC.fullmatch(cell)) for cell in own)
        return numbers, len(own) - numbers

    def first_record(self) -> int:
        """The index of the first record, for a file whose columns are named by the plan."""
        for index, (_, cells) in enumerate(self._sample):
            numbers, words = self._kinds(cells)
            if numbers > words or (numbers == words > 0 and not cells[0].startswith(("#", "@"))):
                return index
        raise InputError(f"{self._path} has no row of numbers to take for its first record.")

    def header(self) -> tuple[int, list[str]]:
        """The header's index and names: the first row that is about as full as the records."""
        sample = self._sample
        separator = self._separator
        rows = [_uncommented(cells) for _, cells in sample]
        filled = [sum(map(bool, cells)) for cells in rows]
        typical = Counter(filled).most_common(1)[0][0]
        for index, cells in enumerate(rows):
            full = (
                filled[index] == typical
                if separator == WHITESPACE
                else filled[index] >= typical - 1
            )
            if not full or (filled[index] == 1 and max(filled) > 1):
                continue
            # A title or comment may have as many cells as the header, but then the header is next.
            if index + 1 < len(rows) and _is_remark(sample[index][1], rows[index + 1], separator):
                continue
            numbers, words = self._kinds(cells)
            if numbers and not words and (numbers > 1 or len(rows) > 1):
                raise self._no_header(index, filled)
            return index, [unicodedata.normalize("NFC", cell) for cell in cells]
        raise InputError(f"{self._path} has no header row that names its columns. {_NAMES}")

    def _no_header(self, index: int, filled: list[int]) -> InputError:
        number, cells = self._sample[index]
        if index and filled[index - 1] > 1:
            return InputError(
                f"{self._path}, row {number} has {len(cells)} cells, but the header above it has "
                f"{filled[index - 1]}. {_NAMES}"
            )
        return InputError(f"{self._path} has no header: row {number} is a record. {_NAMES}")

    def holds_units(self, index: int) -> bool:
        """Whether a row is one of units, as in "h, mg, kg": no numbers, and no record's label."""
        if index + 1 >= len(self._sample):
            return False
        cells = self._sample[index][1]
        own = {(i, cell) for i, cell in enumerate(cells) if cell not in _NULLS}
        later = (pair for _, row in self._sample[index + 1 :] for pair in enumerate(row))
        numbers, words = self._kinds(cells)
        return not numbers and words > 0 and own.isdisjoint(later) and not cells[0].startswith("#")


def _uncommented(cells: list[str]) -> list[str]:
    """A header without the mark that NONMEM tables put before it: #ID, # ID or @ID."""
    if cells[0] in ("#", "@") and len(cells) > 1 and cells[1].upper() == "ID":
        return cells[1:]
    return [re.sub(r"^[#@]\s*(?=[^\W\d])", "", cells[0]), *cells[1:]]


def _is_remark(cells: list[str], following: list[str], separator: str | None) -> bool:
    """Whether a row is a title or a comment, above a header that is `following` it."""
    names_follow = all(re.match(r"[^\W\d]", cell) for cell in following if cell)
    fuller = sum(map(bool, following)) > sum(map(bool, cells))
    # Under a header of NONMEM's stand its units, and not another header.
    is_header = separator == WHITESPACE and "ID" in map(str.upper, _uncommented(cells)[:2])
    return names_follow and (fuller or separator == WHITESPACE) and not is_header
