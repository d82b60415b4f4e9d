"""Figures of the final model."""

from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from covstep.reporting.style import BLUE, GREY, ORANGE, WIDTH, label
from covstep.results.record import Record

MOST_POINTS = 4000
MOST_PANELS = 24


def _thinned(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sample(MOST_POINTS, random_state=0) if len(frame) > MOST_POINTS else frame


def random_effects(result: Record) -> list[Figure]:
    """For each random effect, a panel for each covariate: selected ones first, then the rest."""
    effects = result.table("random_effects").query("group == @result.subject_column")
    subjects = result.table("subjects")
    if effects.empty or subjects.empty:
        return []
    covariates = {effect.name: effect.covariates for effect in result.effects}
    nearest = result.comparisons.sort_values("log10_p")["effect"]
    order = (name for name in (*result.selected, *result.forced, *nearest, *covariates))
    names = list(dict.fromkeys(n for effect in order for n in covariates.get(effect, ())))[
        :MOST_PANELS
    ]
    columns = {name: _thinned(subjects[subjects["covariate"] == name]) for name in names}
    in_model = {n for effect in (*result.selected, *result.forced) for n in covariates[effect]}
    found, across = [], min(4, len(names))
    down = -(-len(names) // across)
    for term, rows in effects.groupby("term", sort=False):
        values = {m: own.set_index("level")["value"] for m, own in rows.groupby("model")}
        figure = Figure((WIDTH, height := 0.1 + 1.7 * down))
        margins = {"left": 0.08, "right": 0.99, "top": 1 - 0.1 / height, "bottom": 0.45 / height}
        panels = figure.subplots(
            down,
            across,
            sharey=True,
            squeeze=False,
            gridspec_kw={**margins, "hspace": 0.45, "wspace": 0.08},
        )
        for axes, name in zip_longest(panels.ravel(), names):
            if name is None:
                axes.remove()
                continue
            _against(
                axes, columns[name], values["final"], values["base"] if result.selected else None
            )
            axes.set_xlabel(label(name, 24), fontweight="bold" if name in in_model else "normal")
        panels[0, 0].yaxis.set_major_locator(MaxNLocator(3))
        figure.supylabel(label(str(term), 24), x=0.005, fontsize=9)
        found.append(figure)
    return found


def _against(
    axes: Axes, covariate: pd.DataFrame, final: "pd.Series[float]", base: "pd.Series[float] | None"
) -> None:
    covariate = covariate[covariate["subject"].isin(final.index)]
    axes.axhline(0, color=GREY, lw=0.6)
    if covariate["value"].notna().all():
        x = shown = covariate["value"].to_numpy()
        axes.xaxis.set_major_locator(MaxNLocator(3))
    else:
        x, levels = pd.factorize(covariate["level"], sort=True)
        shown = x + np.random.default_rng(0).uniform(-0.15, 0.15, len(x))
        step = 1 + len(levels) // 7
        axes.set_xticks(
            range(0, len(levels), step), [label(x, 8) for x in levels[::step]], fontsize=7
        )
    y = final[covariate["subject"]].to_numpy()
    axes.plot(shown, y, ".", ms=4, color=BLUE, alpha=0.5, mew=0, rasterized=len(y) > 500)
    if base is not None:
        _trend(axes, x, base[covariate["subject"]].to_numpy(), GREY)
    _trend(axes, x, y)


def _trend(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str = ORANGE) -> None:
    """Means within groups of neighbouring points: a trend that assumes no shape."""
    if len(np.unique(x)) > 10:
        edges = np.quantile(x, np.linspace(0, 1, min(9, len(x) // 10 + 2))[1:-1])
        groups = np.searchsorted(edges, x)
    else:
        groups = x
    means = pd.DataFrame({"x": x, "y": y}).groupby(groups).mean()
    axes.plot(means["x"], means["y"], ".-", color=colour, lw=1.2, ms=4)


def residuals(result: Record) -> list[Figure]:
    """Pooled, endpoints of different sizes would line up and flatter the fit."""
    table = result.residuals.dropna(subset=["population", "individual", "standardised"])
    return [
        _residuals(_thinned(rows), str(name))
        for name, rows in table.groupby("endpoint", sort=False)
    ]


def _residuals(table: pd.DataFrame, endpoint: str) -> Figure:
    timed = table["time"].notna().all()
    figure = Figure((WIDTH, 4.8), layout="constrained")
    panels = figure.subplot_mosaic("aabbcc;dddeee" if timed else "ab;dc")
    if endpoint:
        figure.suptitle(label(endpoint), fontweight="bold")
    dots: dict[str, Any] = {"s": 7, "color": BLUE, "alpha": 0.4, "lw": 0, "rasterized": True}
    for axes, name in ((panels["a"], "population"), (panels["b"], "individual")):
        axes.scatter(table[name], table["observed"], **dots)
        axes.axline((table[name].mean(),) * 2, slope=1, color=GREY, lw=0.8)
        axes.set(xlabel=f"{name.capitalize()} prediction", ylabel="Observed")
    for key, name, title in [("d", "population", "Population prediction"), ("e", "time", "Time")][
        : 1 + timed
    ]:
        panels[key].scatter(table[name], table["standardised"], **dots)
        panels[key].axhline(0, color=GREY, lw=0.8)
        _trend(panels[key], table[name].to_numpy(), table["standardised"].to_numpy())
        panels[key].set(xlabel=title, ylabel="Standardised residual")
    expected = ndtri((np.arange(len(table)) + 0.5) / len(table))
    panels["c"].scatter(expected, np.sort(table["standardised"]), **dots)
    panels["c"].axline((0, 0), slope=1, color=GREY, lw=0.8)
    panels["c"].set(xlabel="Normal quantile", ylabel="Standardised residual")
    return figure
