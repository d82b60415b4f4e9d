"""Figures of the search itself."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator, NullFormatter

from covstep.reporting.style import BLUE, GREY, MOST_ROWS, ORANGE, WIDTH, canvas, legend, row_plot
from covstep.results.search_result import SearchResult
from covstep.rules.tests import step_test

_SHADES = {"fails": "#dcdcdc", "passes": "#b5d2ec", "p < 0.001": "#5fa3d5", "p < 1e-10": "#154f8f"}
_MARKS = {
    "added": ("^", "added"),
    "removed": ("v", "removed"),
    "undecided": ("x", "undecided"),
    "skipped": (".", "skipped"),
}


def path(result: SearchResult) -> Figure | None:
    """-2 loglik after each move."""
    if not result.path:
        return None
    tests = result.comparisons
    deviances = -2 * np.array(result.path_logliks)
    moved = tests["step"][tests["decision"].isin(("added", "removed"))]
    names = ["start", *(f"{move} ({step})" for move, step in zip(result.path, moved))]
    every = math.ceil(len(names) / MOST_ROWS)
    figure, axes = row_plot([name * (i % every == 0) for i, name in enumerate(names)], 0.2 / every)
    places = np.arange(len(names))
    signs = np.array([name[0] for name in names])
    axes.plot(deviances, places, ".-", color=GREY)
    for sign, colour in (("+", BLUE), ("-", ORANGE)):
        axes.plot(deviances[signs == sign], places[signs == sign], "o", color=colour)
    axes.set_xlabel("-2 log likelihood")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.ticklabel_format(axis="x", useOffset=False)
    return figure


def support(result: SearchResult) -> Figure | None:
    """A heat map of each effect's evidence at each step."""
    needed = "level" if step_test(result.rules).has_level else "statistic"
    tests = result.comparisons.dropna(subset=needed)
    if tests.empty:
        return None
    order = [*(move[1:] for move in result.path), *tests.sort_values("log10_p")["effect"].unique()]
    names = list(dict.fromkeys(order))[:MOST_ROWS]
    figure, axes = row_plot(names, 0.2, top=0.35, bold=result.selected)
    rows = tests["effect"].map({name: index for index, name in enumerate(names)}).to_numpy()
    columns = ("step", "log10_p", "level", "statistic", "critical_drop", "decision")
    steps, log_p, levels, drops, needs, decisions = (tests[name].to_numpy() for name in columns)
    passes = np.where(np.isnan(levels), drops > needs, log_p < np.log10(levels))
    shades = np.where(np.isnan(log_p + rows), -1, passes * (1 + (log_p < -3) + (log_p < -10)))

    corners = 0.45 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    keys = list[Line2D]()
    for shade, (meaning, colour) in enumerate(_SHADES.items()):
        if len(cells := np.column_stack([steps, rows])[shades == shade]):
            outline = Path.make_compound_path_from_polys(cells[:, None] + corners)
            axes.add_artist(PathPatch(outline, color=colour, lw=0))
            keys.append(Line2D([], [], marker="s", ms=9, ls="", color=colour, label=meaning))
    for decision, (marker, meaning) in _MARKS.items():
        if (marked := (decisions == decision) & ~np.isnan(rows)).any():
            face = {"added": "white", "removed": ORANGE}.get(decision, "black")
            look: dict[str, Any] = {"marker": marker, "ls": "", "mfc": face, "mec": "black"}
            keys += axes.plot(steps[marked], rows[marked], label=meaning, mew=0.8, **look)
    axes.set(xlabel="Step", xlim=(0.5, steps.max() + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.spines[:].set_visible(False)
    legend(figure, keys)
    return figure


def criterion(result: SearchResult) -> Figure | None:
    """For best subset, the criterion of the best model of each size."""
    if result.subsets.empty:
        return None
    figure, axes = canvas(2.4)
    sizes = result.subsets["size"]
    values = result.subsets[result.rules.criterion]
    chosen = sizes == len(result.selected)
    axes.plot(sizes, values, "o-", color=GREY)
    axes.plot(sizes[chosen], values[chosen], "o", color=BLUE, ms=10, label="selected")
    axes.set(xlabel="Number of effects", ylabel=result.rules.criterion.upper())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def predictions(result: SearchResult) -> Figure | None:
    """For the shortcut, real drops against predicted ones."""
    tests = result.comparisons.dropna(subset=["predicted", "statistic"])
    if tests.empty:
        return None
    figure, axes = canvas(3.2, WIDTH * 0.6)
    top = 1.3 * max(tests["predicted"].max(), tests["statistic"].max(), 1)
    axes.plot([0, top], [0, top], color=GREY, lw=0.8)
    axes.scatter(tests["predicted"], tests["statistic"], s=18, color=BLUE, alpha=0.7)
    for axis, set_scale in ((axes.xaxis, axes.set_xscale), (axes.yaxis, axes.set_yscale)):
        set_scale("symlog", linthresh=1)
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="Predicted drop in -2 loglik", ylabel="Real drop", xlim=(0, top), ylim=(0, top))
    return figure
