"""What all figures share. No pyplot, so nothing global changes and no display is needed.

Margins are given in inches, since Matplotlib's own layout would draw each figure three times.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.transforms import offset_copy

BLUE = "#1f63a8"
ORANGE = "#d9730d"
GREY = "#8a8f98"
WIDTH = 8.0
MOST_ROWS = 36
"""More would not fit a page."""
SETTINGS: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # A fixed place spares measuring all else.
    "axes.titley": 1.0,
    # A $ in a user's text is a dollar sign.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "covstep",
}


def canvas(
    height: float, width: float = WIDTH, left: float = 0.9, right: float = 0.15, top: float = 0.1
) -> tuple[Figure, Axes]:
    """A figure with one plot. `height` is the plot's, and the rest are margins, all in inches."""
    figure = Figure((width, whole := top + height + 0.55))
    box = left / width, 0.55 / whole, 1 - (left + right) / width, height / whole
    return figure, figure.add_axes(box)


def row_plot(
    names: Sequence[str],
    each: float,
    right: float = 0.15,
    top: float = 0.1,
    bold: Iterable[str] = (),
) -> tuple[Figure, Axes]:
    """A plot with a row for each name, from 0 at the top. Each row is `each` inches high."""
    texts = list(map(label, names))
    heavy = set(bold)
    figure, axes = canvas(
        each * len(texts), left=margin_for(texts, bool(heavy)), right=right, top=top
    )
    axes.set(ylim=(len(texts) - 0.5, -0.5), yticks=[])
    label_rows(axes, texts, 0, ["bold" if name in heavy else "normal" for name in names])
    return figure, axes


def label_rows(axes: Axes, texts: Sequence[str], side: int, weights: Sequence[str] = ()) -> None:
    """Rows' labels, on the left (0) or right (1). As ticks they would take four times as long."""
    moved = offset_copy(axes.get_yaxis_transform(), axes.figure, 0.17 * side - 0.07)  # type: ignore[arg-type]
    for row, (text, weight) in enumerate(zip(texts, weights or ["normal"] * len(texts))):
        align = "left" if side else "right"
        axes.text(side, row, text, transform=moved, ha=align, va="center", weight=weight)


def margin_for(texts: Sequence[str], bold: bool = False) -> float:
    """The margin in inches that these labels need."""
    font = FontProperties(size=9, weight="bold" if bold else "normal")
    longest = sorted(texts, key=len)[-5:]
    sizes = (text_to_path.get_text_width_height_descent(text, font, False) for text in longest)
    return min(0.2 + max(size[0] for size in sizes) / 68, 3.6)


def legend(figure: Figure, handles: Sequence[Artist]) -> None:
    """A legend along the top, in a margin of 0.35."""
    look: dict[str, Any] = {"frameon": False, "columnspacing": 1, "handletextpad": 0.1}
    figure.legend(handles=handles, loc="upper center", ncols=len(handles), borderpad=0, **look)


def label(text: str, most: int = 48) -> str:
    """A user's text, cut to fit and without control characters."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= most else text[: most - 1] + "…"
