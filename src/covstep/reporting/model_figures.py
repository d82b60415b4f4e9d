"""Figures of the final model."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from covstep.reporting.style import BLUE, GREY, ORANGE, WIDTH, label
from covstep.results.record import Record

MOST_POINTS = 4000
MOST_PANELS = 12


def _thinned(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sample(MOST_POINTS, random_state=0) if len(frame) > MOST_POINTS else frame


def random_effects(result: Record) -> Figure | None:
    """Each random effect against the selected covariates, or else the first candidates."""
    effects = result.table("random_effects").query("group == @result.subject_column")
    subjects = result.table("subjects")
    if effects.empty or subjects.empty:
        return None
    covariates = {effect.name: effect.covariates for effect in result.effects}
    in_model = {*result.selected, *result.forced}
    order = [name for name in (*(m[1:] for m in result.path), *covariates) if name in in_model]
    names = [name for effect in order for name in covariates[effect]]
    terms = list(effects["term"].unique())[:4]
    names = list(dict.fromkeys(names or subjects["covariate"]))[: MOST_PANELS // len(terms)]
    models = list(effects["model"].unique()) if result.selected else ["final"]
    pairs = [(term, name) for name in names for term in terms]
    across = 2 if len(pairs) > 1 else 1
    down = -(-len(pairs) // across)
    figure = Figure((WIDTH, 0.3 + 1.75 * down), layout="constrained")
    cells = figure.subfigures(down, across, squeeze=False).ravel()
    for cell, (term, name) in zip(cells, pairs):
        covariate = _thinned(subjects[subjects["covariate"] == name]).set_index("subject")
        panels = cell.subplots(1, len(models), sharey=True, squeeze=False)[0]
        for axes, model in zip(panels, models):
            values = effects.query("term == @term and model == @model").set_index("level")["value"]
            _against(axes, covariate, values.reindex(covariate.index), model)
            axes.set_xlabel(label(name, 24))
        panels[0].set_ylabel(label(term, 20))
    return figure


def _against(axes: Axes, covariate: pd.DataFrame, values: "pd.Series[float]", model: str) -> None:
    known = values.notna()
    covariate, y = covariate[known], values[known].to_numpy()
    colour = GREY if model == "base" else BLUE
    axes.axhline(0, color=GREY, lw=0.6)
    if covariate["value"].notna().all():
        x = shown = covariate["value"].to_numpy()
        axes.xaxis.set_major_locator(MaxNLocator(3))
    else:
        x, levels = pd.factorize(covariate["level"], sort=True)
        shown = x + np.random.default_rng(0).uniform(-0.15, 0.15, len(x))
        axes.set_xticks(range(len(levels)), [label(level, 8) for level in levels], fontsize=7)
    axes.scatter(shown, y, s=6, color=colour, alpha=0.5, lw=0, rasterized=True)
    _trend(axes, x, y)
    axes.set_title(f"{model} model", fontsize=8, color=colour)


def _trend(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Means within groups of neighbouring points: a trend that assumes no shape."""
    if len(np.unique(x)) > 10:
        edges = np.quantile(x, np.linspace(0, 1, min(9, len(x) // 10 + 2))[1:-1])
        groups = np.searchsorted(edges, x)
    else:
        groups = x
    means = pd.DataFrame({"x": x, "y": y}).groupby(groups).mean()
    axes.plot(means["x"], means["y"], ".-", color=ORANGE, lw=1.2, ms=4)


def residuals(result: Record) -> Figure | None:
    table = _thinned(result.residuals.dropna())
    if table.empty:
        return None
    figure = Figure((WIDTH, 5.6), layout="constrained")
    (population, individual), (spread, normal) = figure.subplots(2, 2)
    dots = {"s": 7, "color": BLUE, "alpha": 0.4, "lw": 0, "rasterized": True}
    for axes, name in ((population, "population"), (individual, "individual")):
        axes.scatter(table[name], table["observed"], **dots)
        axes.axline((table[name].mean(),) * 2, slope=1, color=GREY, lw=0.8)
        axes.set(xlabel=f"{name.capitalize()} prediction", ylabel="Observed")
    spread.scatter(table["population"], table["standardised"], **dots)
    spread.axhline(0, color=GREY, lw=0.8)
    _trend(spread, table["population"].to_numpy(), table["standardised"].to_numpy())
    spread.set(xlabel="Population prediction", ylabel="Standardised residual")
    expected = ndtri((np.arange(len(table)) + 0.5) / len(table))
    normal.scatter(expected, np.sort(table["standardised"]), **dots)
    normal.axline((0, 0), slope=1, color=GREY, lw=0.8)
    normal.set(xlabel="Normal quantile", ylabel="Standardised residual")
    return figure
