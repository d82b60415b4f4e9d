"""Forest plots: rows of contrasts, each with a second interval beside it."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from covstep.plan import band_scale
from covstep.reporting.numbers import format_interval
from covstep.reporting.style import BLUE, GREY, WIDTH, label
from covstep.results.record import Record


def forest(result: Record) -> Figure | None:
    rows = result.table("contrasts")
    adjusted = rows["interval"] == "adjusted"
    beside = rows[["value", "plain_low", "plain_high"]].where(adjusted).to_numpy()
    if adjusted.any():
        rows = rows.assign(
            label=rows["label"].where(adjusted | rows["low"].isna(), rows["label"] + " (plain)")
        )
    return draw(result, rows, beside, ("adjusted for the search", "plain"))


def draw(
    result: Record,
    rows: pd.DataFrame,
    beside: np.ndarray,
    names: tuple[str, str],
) -> Figure | None:
    """`beside` holds a value, low and high for each of the rows, or NaN."""
    groups = [(str(scale), part) for scale, part in rows.reset_index().groupby("scale")]
    if not groups:
        return None
    paired = not np.isnan(beside).all()
    heights = [0.8 + 0.3 * len(part) for _, part in groups]
    figure = Figure((WIDTH, sum(heights) + 0.3 * paired), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (scale, part) in zip(panels, groups):
        own, other = part[["value", "low", "high"]].to_numpy(), beside[part.index]
        band = result.band if result.band and band_scale(result.band) == scale else None
        if band:
            axes.axvspan(*band, color="#e8eef6", zorder=0)
        if scale == "ratio":
            logs = (np.log(np.add(x, 1e-300)) for x in (own, other, band or (0.9, 1.1)))
            limits = np.exp(_limits(*logs))
            axes.set_xscale("log")
            ticks = (1, 3) if limits[1] / limits[0] > 30 else (1, 1.25, 1.5, 2, 3, 4, 5, 6, 8)
            axes.xaxis.set_major_locator(LogLocator(subs=ticks))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
            what = result.labels.get("ratio", "Ratio to the reference subject")
            axes.set_xlabel(what)
        else:
            limits, what = (
                _limits(own, other, np.array(band or [0])),
                result.labels.get("difference", ""),
            )
            axes.set_xlabel(f"Change in {what}" if what else "Change from the reference")
        axes.axvline(float(scale == "ratio"), color=GREY, lw=0.8)
        place = np.arange(len(part))
        _bars(axes, place - 0.12 * paired, own, limits, BLUE, names[0])
        _bars(axes, place + 0.2, other, limits, GREY, names[1])
        axes.set(xlim=limits, ylim=(len(part) - 0.5, -0.5))
        axes.set_yticks(place, list(map(label, part["label"])))
        figures = axes.secondary_yaxis("right")
        figures.set_ticks(
            place,
            [f"{format_interval(*row)} {said}".strip() for row, said in zip(own, part["verdict"])],
        )
        figures.tick_params(length=0)
        figures.spines[:].set_visible(False)
    if paired:
        handles = panels[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _limits(own: np.ndarray, other: np.ndarray, band: np.ndarray) -> np.ndarray:
    """A marginal effect's interval can be so wide that it would flatten all the others."""
    every = np.concatenate([own, other])
    widths = every[:, 2] - every[:, 1]
    room = 2 * np.fmin(*widths.reshape(2, -1))
    room = np.tile(np.nan_to_num(room, posinf=0), 2)[:, None]
    shown = np.append(np.clip(every, every[:, :1] - room, every[:, :1] + room), band)
    low, high = np.nanmin(shown), np.nanmax(shown)
    margin = 0.05 * (high - low or 1)
    return np.array([low - margin, high + margin])


def _bars(
    axes: Axes, place: np.ndarray, rows: np.ndarray, limits: np.ndarray, colour: str, name: str
) -> None:
    value, low, high = np.clip(rows, *limits).T
    axes.hlines(place, low, high, color=colour)
    axes.plot(value, place, "o", color=colour, ms=4, label=name)
    for end, cut, arrow in ((low, rows[:, 1] < low, "<"), (high, rows[:, 2] > high, ">")):
        if cut.any():
            axes.plot(end[cut], place[cut], arrow, color=colour, ms=5, clip_on=False)
