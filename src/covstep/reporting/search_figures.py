"""Figures of the search itself."""

from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter

from covstep.reporting.style import BLUE, GREY, ORANGE, WIDTH, canvas, label
from covstep.results.record import Record

_MARKS = {
    "added": ("^", "added"),
    "removed": ("v", "removed"),
    "undecided": ("x", "undecided"),
    "skipped": (".", "skipped on a prediction"),
}


def path(result: Record) -> Figure | None:
    if not result.path:
        return None
    figure, axes = canvas(3.4)
    deviances = -2 * np.array(result.path_logliks)
    axes.plot(deviances, color=GREY, zorder=1)
    colours = [GREY, *(BLUE if move[0] == "+" else ORANGE for move in result.path)]
    axes.scatter(range(len(deviances)), deviances, c=colours, zorder=2)
    moved = result.comparisons.query("decision in ('added', 'removed')")["step"]
    names = ["start", *(f"{label(move)} ({step})" for move, step in zip(result.path, moved))]
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right", rotation_mode="anchor")
    axes.set(ylabel="-2 log likelihood", xlabel="Effect added or removed (step)")
    axes.ticklabel_format(axis="y", useOffset=False)
    return figure


def support(result: Record) -> Figure | None:
    tests = result.comparisons.dropna(subset="level" if not result.rules.steered else "statistic")
    if tests.empty:
        return None
    order = [move[1:] for move in result.path] + list(tests.sort_values("log10_p")["effect"])
    row = {name: index for index, name in enumerate(dict.fromkeys(order))}
    tests = tests.assign(row=tests["effect"].map(row))
    grid = np.full((len(row), tests["step"].max()), np.nan)
    grid[tests["row"], tests["step"] - 1] = -tests["log10_p"]
    levels = tests.groupby("step")["level"].first().reindex(range(1, grid.shape[1] + 1))
    passes = grid > -np.log10(levels.to_numpy())
    steered = tests[tests["level"].isna()]
    passes[steered["row"], steered["step"] - 1] = steered["statistic"] > steered["critical_drop"]

    figure, axes = canvas(1.7 + 0.24 * len(row))
    edges = np.arange(grid.shape[1] + 1) + 0.5, np.arange(len(row) + 1) - 0.5
    cells: dict[str, Any] = {"edgecolors": "white", "linewidth": 1.5}
    short = np.where(passes | np.isnan(grid), np.nan, 0.18)
    axes.pcolormesh(*edges, short, cmap="Greys", vmin=0, vmax=1, **cells)
    shades = LogNorm(0.35, 40, clip=True)
    mesh = axes.pcolormesh(
        *edges, np.where(passes, grid, np.nan), cmap="Blues", norm=shades, **cells
    )
    bar = figure.colorbar(mesh, ax=axes, label="p, where it meets the level", aspect=25, pad=0.02)
    bar.set_ticks([1.3, 3, 10, 30], labels=["0.05", "0.001", "1e-10", "1e-30"])
    bar.minorticks_off()

    keys = [Line2D([], [], marker="s", ms=9, ls="", color="#dcdcdc", label="short of the level")]
    for decision, (marker, meaning) in _MARKS.items():
        if len(marked := tests[tests["decision"] == decision]):
            face = {"added": "white", "removed": ORANGE}.get(decision, "black")
            look: dict[str, Any] = {
                "marker": marker,
                "ls": "",
                "mfc": face,
                "mec": "black",
                "mew": 0.8,
            }
            keys += axes.plot(marked["step"], marked["row"], label=meaning, **look)
    steps = tests.drop_duplicates("step")
    ticks = [f"{step}\n{way[0].upper()}" for step, way in zip(steps["step"], steps["direction"])]
    axes.set_xticks(steps["step"], ticks, fontsize=8 if len(ticks) < 30 else 5)
    axes.set_yticks(list(row.values()), list(map(label, row)))
    for tick, name in zip(axes.get_yticklabels(), row):
        tick.set_fontweight("bold" if name in result.selected else "normal")
    axes.set(xlabel="Step (S screen, F forward, B backward)", ylim=(len(row) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return figure


def criterion(result: Record) -> Figure | None:
    if result.subsets.empty:
        return None
    figure, axes = canvas(3.0)
    sizes, values = result.subsets["size"], result.subsets[result.rules.criterion]
    chosen = sizes == len(result.selected)
    axes.plot(sizes, values, "o-", color=GREY)
    axes.plot(sizes[chosen], values[chosen], "o", color=BLUE, ms=10, label="selected")
    axes.set(xlabel="Number of effects", ylabel=result.rules.criterion.upper())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def predictions(result: Record) -> Figure | None:
    tests = result.comparisons.dropna(subset=["predicted", "statistic"])
    if tests.empty:
        return None
    figure, axes = canvas(3.8, WIDTH * 0.6)
    top = 1.3 * max(tests["predicted"].max(), tests["statistic"].max(), 1)
    axes.plot([0, top], [0, top], color=GREY, lw=0.8)
    axes.scatter(tests["predicted"], tests["statistic"], s=18, color=BLUE, alpha=0.7)
    for axis, set_scale in ((axes.xaxis, axes.set_xscale), (axes.yaxis, axes.set_yscale)):
        set_scale("symlog", linthresh=1)
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="Predicted drop in -2 loglik", ylabel="Real drop", xlim=(0, top), ylim=(0, top))
    return figure
