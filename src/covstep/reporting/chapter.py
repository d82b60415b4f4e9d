"""How an analysis shows itself."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from covstep.results.search_result import SearchResult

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


Drawer = Callable[[SearchResult], "Figure | list[Figure] | None"]


@dataclass(frozen=True)
class Chapter:
    """One analysis in the terminal and in the report."""

    needs: str | None = None
    """It is left out where the result lacks this table."""
    lines: Callable[[SearchResult], Iterable[Line | Grid]] = lambda result: ()
    template: str | None = None
    """In reporting/templates. It gets `r`, and `rows(name)` for any table."""
    figures: Sequence[Drawer] = ()
    """Each is named after its function; where it draws several, the second gets "_2"."""


def present(chapters: Iterable[Chapter], result: SearchResult) -> list[Chapter]:
    return [chapter for chapter in chapters if not chapter.needs or chapter.needs in result.tables]
