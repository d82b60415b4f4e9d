"""Figures of the final model."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import ndtri

from covstep.reporting.lattice import Lattice, Scale
from covstep.reporting.style import WIDTH, label
from covstep.results.search_result import SearchResult

MOST_POINTS = 4000
MOST_PANELS = 20


def _thinned(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sample(MOST_POINTS, random_state=0) if len(frame) > MOST_POINTS else frame


def random_effects(result: SearchResult) -> list[Figure]:
    """For each random effect, a panel for each covariate: selected ones first, then the rest."""
    effects = result.table("random_effects")
    subjects = result.table("subjects")
    effects = effects[(effects["group"] == result.subject_column) & effects["value"].notna()]
    if "final" not in set(effects["model"]) or subjects.empty:
        return []
    covariates = {effect.name: effect.covariates for effect in result.effects}
    nearest = result.comparisons.sort_values("log10_p")["effect"].unique()
    order = (*result.selected, *result.forced, *nearest, *covariates)
    names = list(dict.fromkeys(n for effect in order for n in covariates.get(effect, ())))
    groups = subjects.groupby("covariate").indices
    columns = {name: _thinned(subjects.iloc[groups[name]]) for name in names[:MOST_PANELS]}
    in_model = {n for effect in (*result.selected, *result.forced) for n in covariates[effect]}
    return [
        _against(str(term), rows, columns, in_model, bool(result.selected))
        for term, rows in effects.groupby("term", sort=False)
    ]


def _against(
    term: str,
    effects: pd.DataFrame,
    columns: Mapping[str, pd.DataFrame],
    bold: Collection[str],
    with_base: bool,
) -> Figure:
    """One random effect against each covariate, with its trend in the base model too."""
    values = effects.pivot(index="level", columns="model", values="value").dropna()
    final = values["final"].to_numpy()
    panels = []
    for own in columns.values():
        places = values.index.get_indexer(pd.Index(own["subject"]))
        x, shown, scale = _positions(own, places >= 0)
        places = places[places >= 0]
        lines = {"dots": (shown, final[places]), "trend": _trend(x, final[places])}
        if with_base and "base" in values:
            lines["before"] = _trend(x, values["base"].to_numpy()[places])
        panels.append((scale, lines))
    up = Scale.over(np.concatenate([y for _, lines in panels for _, y in lines.values()]))

    across = min(4, len(columns))
    down = math.ceil(len(columns) / across)
    step = (WIDTH - 0.75) / across
    lattice = Lattice(0.1 + 1.6 * down)
    lattice.text(0.1, 0.8 * down + 0.2, label(term, 24), rotation=90)
    for index, (name, (scale, lines)) in enumerate(zip(columns, panels)):
        row, column = divmod(index, across)
        box = 0.7 + step * column, 0.45 + 1.6 * (down - 1 - row), step - 0.15, 1.1
        lattice.panel(box, scale, up, numbered=not column)
        lattice.title(label(name, 22), weight="bold" if name in bold else "normal")
        lattice.guide(0)
        for kind, line in lines.items():
            lattice.plot(kind, *line)
    return lattice.figure()


def _positions(covariate: pd.DataFrame, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray, Scale]:
    """Each subject's value or level, and where it is drawn."""
    if not np.isnan(x := covariate["value"].to_numpy()[kept]).any():
        return x, x, Scale.over(x)
    x, levels = pd.factorize(covariate["level"].to_numpy()[kept], sort=True)
    shown = x + np.random.default_rng(0).uniform(-0.15, 0.15, len(x))
    places = range(0, len(levels), 1 if len(levels) < 7 else math.ceil(len(levels) / 4))
    return x, shown, Scale.over(shown, {i: label(levels[i], 24 // len(places)) for i in places})


def _trend(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means within groups of neighbouring points: a trend that assumes no shape."""
    distinct, groups = np.unique(x, return_inverse=True)
    if len(distinct) > 10:
        count = min(8, len(x) // 10 + 1)
        edges = np.sort(x)[np.arange(1, count) * (len(x) - 1) // count]
        _, groups = np.unique(np.searchsorted(edges, x), return_inverse=True)
    sizes = np.bincount(groups)
    return np.bincount(groups, x) / sizes, np.bincount(groups, y) / sizes


def residuals(result: SearchResult) -> list[Figure]:
    """Goodness-of-fit plots for each endpoint. Pooled, endpoints would flatter the fit."""
    drawn = result.residuals[["population", "individual", "standardised"]].to_numpy()
    table = result.residuals.iloc[np.flatnonzero(np.isfinite(drawn).all(axis=1))]
    endpoints = table.groupby("endpoint", sort=False)
    return [
        _residuals(_thinned(rows), str(name) * (len(endpoints) > 1)) for name, rows in endpoints
    ]


def _residuals(table: pd.DataFrame, endpoint: str) -> Figure:
    names = ("observed", "population", "individual", "standardised", "time")
    observed, population, individual, residual, time = (table[name].to_numpy() for name in names)
    expected = ndtri((np.arange(len(table)) + 0.5) / len(table))
    panels = [
        (population, observed, "Population prediction", "Observed", 1),
        (individual, observed, "Individual prediction", "Observed", 1),
        (population, residual, "Population prediction", "Standardised residual", 0),
        (expected, np.sort(residual), "Normal quantile", "Standardised residual", 1),
    ]
    if not np.isnan(time).any():
        panels.insert(3, (time, residual, "Time", "Standardised residual", 0))
    lattice = Lattice(4.75 + 0.25 * bool(endpoint))
    lattice.text(WIDTH / 2, 4.85, label(endpoint), weight="bold")
    for bottom, row in ((2.85, panels[:2]), (0.5, panels[2:])):
        for index, (x, y, along, up, slope) in enumerate(row):
            box = 0.7 + index * WIDTH / len(row), bottom, WIDTH / len(row) - 0.85, 1.8
            lattice.panel(box, Scale.over(x), Scale.over(y))
            lattice.title(along)
            lattice.title(up, side=1)
            lattice.guide(slope)
            lattice.plot("dots", x, y)
            if not slope:
                lattice.plot("trend", *_trend(x, y))
    return lattice.figure()
