"""All the figures of a result."""

import base64
import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from matplotlib import rc_context
from matplotlib.figure import Figure

from covstep.reporting import forest, model_figures, search_figures
from covstep.reporting.chapter import Chapter, Drawer, present
from covstep.reporting.style import SETTINGS
from covstep.results.search_result import SearchResult

_DRAWERS: tuple[Drawer, ...] = (
    search_figures.path,
    search_figures.support,
    search_figures.criterion,
    search_figures.predictions,
    forest.forest,
    model_figures.random_effects,
    model_figures.residuals,
)


@contextmanager
def _settings() -> Iterator[None]:
    with rc_context(SETTINGS), warnings.catch_warnings():
        # The browser draws the text, in its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def figures(result: SearchResult, chapters: Iterable[Chapter]) -> dict[str, Figure]:
    more = (draw for chapter in present(chapters, result) for draw in chapter.figures)
    with _settings():
        drawn = {draw.__name__: draw(result) for draw in (*_DRAWERS, *more)}
    return {
        name if number == 1 else f"{name}_{number}": figure
        for name, found in drawn.items()
        for number, figure in enumerate(found if isinstance(found, list) else [found], 1)
        if figure is not None
    }


def as_data_url(figure: Figure) -> str:
    """The figure as SVG for an <img>: sharp in print, and a browser runs nothing inside it."""
    buffer = io.BytesIO()
    with _settings():
        figure.savefig(buffer, format="svg", dpi=130, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
