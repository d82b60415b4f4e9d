"""How an analysis shows itself."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from covstep.results.record import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Line:
    """A line in the terminal."""

    text: str
    style: str | None = None


@dataclass(frozen=True)
class Grid:
    """A table in the terminal."""

    header: Sequence[str]
    rows: Iterable[Sequence[str]]


Drawer = Callable[[Record], "Figure | list[Figure] | None"]


@dataclass(frozen=True)
class Chapter:
    """One analysis in the terminal and in the report."""

    needs: str | None = None
    """It is left out where the record lacks this table."""
    lines: Callable[[Record], Iterable[Line | Grid]] = lambda record: ()
    template: str | None = None
    """In reporting/templates. It gets `r`, and `rows(name)` for any table."""
    figures: Sequence[Drawer] = ()
    """Each is named after its function; where it draws several, the second gets "_2"."""


def present(chapters: Iterable[Chapter], record: Record) -> list[Chapter]:
    return [chapter for chapter in chapters if not chapter.needs or chapter.needs in record.tables]
