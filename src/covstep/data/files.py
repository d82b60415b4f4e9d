"""Text files and workbooks as numbered rows of text cells, and SAS files with their types."""

import codecs
import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from covstep.errors import InputError, listing, suggestion
from covstep.plan import DataSection

Row = tuple[int, list[str]]
"""A row's number in the file, and its cells."""
SAMPLE = 200
"""So many rows decide a file's separator and header."""
WHITESPACE = " "
_MIXED = re.compile(r"\s*,\s*|\s+")
# Spreadsheets write this line, and obey it.
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*$')


@contextmanager
def open_rows(path: Path, options: DataSection) -> Iterator[tuple[Iterator[Row], str | None]]:
    """The file's rows, and its separator if it is text."""
    suffix = path.suffix.lower()
    refuse_absent(path)
    if suffix in (".xls", ".ods", ".sas7bdat", ".rds", ".gz", ".zip"):
        raise InputError(f"{path}: {suffix} files are not read. Save it as CSV, xlsx or xpt.")
    try:
        if suffix in (".xlsx", ".xlsm"):
            options.refuse("a workbook", "encoding", "decimal")
            yield _sheet_rows(path, options.sheet), None
        else:
            options.refuse("a text file", "sheet")
            with path.open(encoding=_codec(options.encoding), newline="") as file:
                yield _text_rows(path, file, len(options.names))
    except UnicodeError:
        raise InputError(
            f"{path} is not {options.encoding} text. Save it as UTF-8, or name its encoding under "
            '[data], such as encoding = "cp1252" or encoding = "utf-16".'
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def refuse_absent(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Paths in a plan are relative to the plan.")


def _codec(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        raise InputError(f'[data] encoding {encoding!r} is unknown. Try "cp1252".') from None
    return "utf-8-sig" if name == "utf-8" else name


def _text_rows(path: Path, file: Iterator[str], width: int) -> tuple[Iterator[Row], str]:
    """The rows of a text file, and its separator. `width` is the number of any `names`."""
    sample = list(islice(file, SAMPLE))
    if any("\0" in line for line in sample):
        raise UnicodeError
    if sample and (hint := _SEPARATOR_HINT.match(sample[0])):
        separator = hint[1]
        sample[0] = "\n"
    else:
        separator = _separator(sample)
        if _is_mixed(sample, separator, width):
            lines = enumerate(chain(sample, file), 1)
            return ((number, _MIXED.split(line.strip())) for number, line in lines), ","
    return _split(path, chain(sample, file), separator), separator


def _is_mixed(sample: list[str], separator: str, width: int) -> bool:
    """Whether the cells are set apart by a mixture of commas, tabs and spaces, as NONMEM allows."""
    lines = [line.strip() for line in sample if line.strip() and not line.startswith("#")]
    if any('"' in line for line in lines):
        return False
    plain = [len(line.split(separator.strip(" ") or None)) for line in lines]
    mixed = [len(_MIXED.split(line)) for line in lines]
    if width:
        return (
            sum(n >= width for n in mixed[1:]) > sum(n >= width for n in plain[1:])
            and separator != ";"
        )
    return len(set(mixed)) == 1 < len(set(plain)) and separator != ";"


def _separator(sample: list[str]) -> str:
    """The separator that cuts the most lines, the header among them, into equally many cells.

    On a tie commas lose, because they also serve as decimal marks.
    """
    lines = [line for line in sample if line.strip()]
    even = {}
    for separator in ("\t", ";", "|", ","):
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if 2 * widths.total() > len(lines):
            even[separator] = max(widths.values())
    return max(even, key=even.__getitem__, default=WHITESPACE)


def _split(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            # An unclosed quote swallows the records after it, which would then vanish unseen.
            if reader.line_num > start and any(
                cell.count("\n") and cell.count(separator) > max(len(cells), 2) for cell in cells
            ):
                raise csv.Error("a quote opens here and runs over later records")
            yield start, list(map(str.strip, cells))
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, row {start}: {error}. Check its quotes.") from None


def cell_text(value: object) -> str:
    """A typed cell as text. A whole number has no point, and a missing value is empty."""
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    return str(value).strip()


def _sheet_rows(path: Path, name: str | None) -> Iterator[Row]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except Exception as error:
        raise InputError(f"{path} is not a readable xlsx workbook: {error}.") from None
    try:
        for sheet in book.worksheets:
            # Some programs write a wrong size, which would cut the sheet short.
            sheet.reset_dimensions()
        used = [s.title for s in book.worksheets if any(map(any, s.iter_rows(values_only=True)))]
        if name is None and len(used) > 1:
            raise InputError(
                f"{path} has several sheets ({listing(used)}). "
                f'Choose one under [data]: sheet = "{used[0]}".'
            )
        if name is not None and name not in used:
            raise InputError(f"{path} has no sheet {name!r}. {suggestion(name, used)}")
        for title in [name] if name else used:
            for number, values in enumerate(book[title].iter_rows(values_only=True), 1):
                yield number, [cell_text(value) for value in values]
    finally:
        book.close()


def read_transport(path: Path, options: DataSection) -> pd.DataFrame:
    """A SAS transport (xpt) file."""
    import pyreadstat

    refuse_absent(path)
    options.refuse("an xpt file", "sheet", "decimal", "comment")
    try:
        frame, _ = pyreadstat.read_xport(str(path), encoding=options.encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise InputError(
            f"{path} is not a readable SAS transport file: {error}. "
            "If its text is not UTF-8, set `encoding` under [data]."
        ) from None
    return pd.DataFrame(frame)
