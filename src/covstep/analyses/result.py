"""A search's result together with the ways to show it, every analysis included."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from covstep.analyses.analysis import all_analyses
from covstep.reporting.chapter import Chapter
from covstep.reporting.explain import explain
from covstep.results.formats import read_result
from covstep.results.search_result import SearchResult
from covstep.results.tables import SCHEMAS, Schema

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"


def chapters() -> list[Chapter]:
    return [analysis.chapter for analysis in all_analyses()]


def schemas() -> dict[str, Schema]:
    return SCHEMAS | {name: schema for a in all_analyses() for name, schema in a.tables.items()}


# Matplotlib and Jinja are imported on first use: they take longer than most searches.
@dataclass(frozen=True, kw_only=True, repr=False)
class Result(SearchResult):
    """What a search returns. See docs/outputs.md."""

    def explain(self, effect: str) -> str:
        """Every test of one effect, and why it is in or out."""
        return explain(self, effect)

    def figures(self) -> dict[str, "Figure"]:
        """The report's plots that this result can show, by name."""
        from covstep.reporting.figures import figures

        return figures(self, chapters())

    def html(self) -> str:
        """The whole report."""
        from covstep.reporting.page import page

        return page(self, chapters())

    def _repr_html_(self) -> str:
        from covstep.reporting.page import notebook

        return notebook(self)

    def __repr__(self) -> str:
        state = "complete" if self.complete else "NOT complete"
        return f"<covstep.Result selected={self.selected} loglik={self.loglik:.4f} {state}>"


def load(folder: str | Path) -> Result:
    """Open the result in a run folder."""
    return Result(**vars(read_result(Path(folder), schemas())))
