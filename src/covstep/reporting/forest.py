"""Forest plots: rows of contrasts, each with a second interval beside it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from covstep.plan import band_scale
from covstep.reporting.abridging import extremes, records
from covstep.reporting.numbers import format_interval
from covstep.reporting.style import BLUE, GREY, label_rows, legend, margin_for, row_plot
from covstep.results.search_result import SearchResult

PER_FIGURE = 24
Rows = Sequence[Mapping[str, Any]]


def forest(result: SearchResult) -> list[Figure]:
    """The final model's contrasts, with the adjusted and the plain interval of each."""
    rows = result.table("contrasts")
    if result.intervals == "plain":
        known = rows["adjusted_low"].notna()
        second = rows[["value", "adjusted_low", "adjusted_high"]].where(known).to_numpy()
        return draw(result, rows, second, ("plain", "adjusted for the search"))
    adjusted = rows["interval"] == "adjusted"
    second = rows[["value", "plain_low", "plain_high"]].where(adjusted).to_numpy()
    if adjusted.any():
        rows = rows.assign(
            label=rows["label"].where(adjusted | rows["low"].isna(), rows["label"] + " (plain)")
        )
    return draw(result, rows, second, ("adjusted for the search", "plain"))


def draw(
    result: SearchResult, table: pd.DataFrame, second: np.ndarray, names: tuple[str, str]
) -> list[Figure]:
    """Forest plots of a table of contrasts, with ratios and differences apart.

    `second` is by (row, 3): a value, low and high to show beside each, or NaN. `names` are the
    legend's for the two.
    """
    shown, _ = extremes([row | {"second": own} for row, own in zip(records(table), second)], "")
    figures = []
    for scale in sorted({row["scale"] for row in shown}):
        rows = [row for row in shown if row["scale"] == scale]
        band = result.band if result.band and band_scale(result.band) == scale else None
        if scale == "ratio":
            logs = (np.log(np.add(x, 1e-300)) for x in (*_intervals(rows), band or (0.9, 1.1)))
            limits = np.exp(_limits(*logs))
            title = result.labels.get("ratio", "Ratio to the reference subject")
        else:
            limits = _limits(*_intervals(rows), np.array(band or [0]))
            what = result.labels.get("difference")
            title = f"Change in {what}" if what else "Change from the reference"
        pages = math.ceil(len(rows) / PER_FIGURE)
        size = math.ceil(len(rows) / pages)
        for first in range(0, len(rows), size):
            figure, axes = _figure(rows[first : first + size], limits, names)
            axes.set_xlabel(title)
            if band:
                axes.axvspan(*band, color="#e8eef6", zorder=0)
            figures.append(figure)
    return figures


def _intervals(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    own = np.array([[row["value"], row["low"], row["high"]] for row in rows], dtype=float)
    return own, np.array([row["second"] for row in rows], dtype=float)


def _figure(rows: Rows, limits: np.ndarray, names: tuple[str, str]) -> tuple[Figure, Axes]:
    own, other = _intervals(rows)
    paired = not np.isnan(other).all()
    is_ratio = rows[0]["scale"] == "ratio"
    texts = [f"{format_interval(*x)} {row['verdict']}".strip() for x, row in zip(own, rows)]
    figure, axes = row_plot(
        [row["label"] for row in rows], 0.3, margin_for(texts), 0.1 + 0.25 * paired
    )
    label_rows(axes, texts, 1)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if is_ratio:
        axes.set_xscale("log")
        ticks = (1, 3) if limits[1] / limits[0] > 30 else (1, 1.25, 1.5, 2, 3, 4, 5, 6, 8)
        axes.xaxis.set_major_locator(LogLocator(subs=ticks))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(*limits)
    axes.plot([is_ratio] * 2, axes.get_ylim(), color=GREY, lw=0.8)
    place = np.arange(len(rows))
    dots = _bars(axes, place - 0.12 * paired, own, limits, BLUE, names[0])
    if paired:
        legend(figure, dots + _bars(axes, place + 0.2, other, limits, GREY, names[1]))
    return figure, axes


def _limits(own: np.ndarray, other: np.ndarray, band: np.ndarray) -> np.ndarray:
    """The axis's limits.

    A marginal effect's interval is cut short, or it would flatten the rest.
    """
    every = np.concatenate([own, other])
    widths = every[:, 2] - every[:, 1]
    slack = 2 * np.fmin(*widths.reshape(2, -1))
    slack = np.tile(np.nan_to_num(slack, posinf=0), 2)[:, None]
    shown = np.append(np.clip(every, every[:, :1] - slack, every[:, :1] + slack), band)
    low = np.nanmin(shown)
    high = np.nanmax(shown)
    margin = 0.05 * (high - low or 1)
    return np.array([low - margin, high + margin])


def _bars(
    axes: Axes, place: np.ndarray, rows: np.ndarray, limits: np.ndarray, colour: str, name: str
) -> list[Line2D]:
    """Draws intervals, with an arrow where one passes the limits. Gives their legend's handle."""
    value, low, high = np.clip(rows, *limits).T
    gaps = np.full(len(rows), np.nan)
    axes.plot(np.column_stack([low, high, gaps]).ravel(), place.repeat(3), color=colour)
    for end, cut, arrow in ((low, rows[:, 1] < low, "<"), (high, rows[:, 2] > high, ">")):
        if cut.any():
            axes.plot(end[cut], place[cut], arrow, color=colour, ms=5, clip_on=False)
    return axes.plot(value, place, "o", color=colour, ms=4, label=name)
