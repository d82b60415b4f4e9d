"""The final model's estimates and contrasts, with intervals that allow for selection."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from covstep.adapter.summary import Contrast, Estimate, Summary
from covstep.plan import ReportSection
from covstep.results.intervals import Student, judged, moved, plain_contrast, plain_estimate
from covstep.results.tables import Row
from covstep.rules.effects import Model
from covstep.rules.fit import Fit
from covstep.rules.quadratic import Floats
from covstep.rules.replay import Finished
from covstep.rules.selection import reduced_df, region
from covstep.rules.truncated import Truncated

_COLUMNS = ("adjusted_low", "median_unbiased", "adjusted_high")


class Adjuster:
    """Without a `search` to replay, the rows of selected effects are labelled unadjusted."""

    def __init__(
        self, summary: Summary, fit: Fit, search: Finished | None, report: ReportSection
    ) -> None:
        self._summary, self._fit, self._search, self._report = summary, fit, search, report
        self._selected = {
            e.name: e.effect for e in summary.estimates if e.effect in fit.model and e.se
        }
        """By the name of each selected coefficient, its effect."""
        self._regions: dict[tuple[Model, bytes], Floats | None] = {}

    def estimates(self) -> list[Row]:
        return [self._headed(self._estimate(estimate)) for estimate in self._summary.estimates]

    def contrasts(self) -> list[Row]:
        rows = (self._headed(self._contrast(contrast)) for contrast in self._summary.contrasts)
        return [judged(row, self._report.band) for row in rows]

    def _estimate(self, estimate: Estimate) -> Row:
        row = plain_estimate(estimate, self._fit)
        if not (estimate.se and estimate.effect in self._fit.model):
            return row
        student = Student.of(estimate, self._fit)
        se = estimate.se * student.inflation
        if found := self._truncated(frozenset([estimate.effect]), {estimate.name: 1}, se, student):
            row |= zip(_COLUMNS, (estimate.value + se * x for x in found.quantiles))
            if row["null"] is not None:
                row["adjusted_p_value"] = found.p_value((row["null"] - estimate.value) / se)
        return row

    def _contrast(self, contrast: Contrast) -> Row:
        row = plain_contrast(contrast, self._fit)
        effects = frozenset(self._selected[n] for n in contrast.weights if n in self._selected)
        if not effects or contrast.low is None or self._summary.covariance is None:
            return row
        student = Student.of(contrast, self._fit)
        slopes, se = _selected_part(contrast.weights, self._summary.covariance, [*self._selected])
        if found := self._truncated(effects, slopes, se * student.inflation, student):
            row |= zip(_COLUMNS, (moved(contrast, student.inflation * x) for x in found.quantiles))
        return row

    def _truncated(
        self, effects: Model, slopes: Mapping[str, float], se: float, student: Student
    ) -> Truncated | None:
        """The distribution of a sum of estimates, given that `effects` are selected."""
        search = self._search
        if not (search and se > 0 and slopes.keys() <= search.quadratic.weights.keys()):
            return None
        weights = np.sum([x * search.quadratic.weights[name] for name, x in slopes.items()], axis=0)
        # Most contrasts are a multiple of one coefficient, and share its replays.
        multiple = weights[np.abs(weights).argmax()] or 1.0
        key = effects, (np.round(weights / multiple, 6) + 0.0).tobytes()
        if key not in self._regions:
            self._regions[key] = region(search, effects, weights / multiple)
        if (spans := self._regions[key]) is None:
            return None
        df = reduced_df(search, effects, student.df)
        return Truncated.bounded(np.sort(spans * multiple / se), df, student.quantile)

    def _headed(self, row: Row) -> Row:
        """With the interval that the plan puts first as `low`, `high` and `p_value`."""
        if self._report.intervals == "plain" or "interval" not in row:
            return row
        if "median_unbiased" in row:
            keys = (key for key in ("low", "high", "p_value") if f"adjusted_{key}" in row)
            return row | {key: row[f"adjusted_{key}"] for key in keys} | {"interval": "adjusted"}
        return row | {"interval": "unadjusted"} if row["effect"] in self._fit.model else row


def _selected_part(
    weights: Mapping[str, float], covariance: pd.DataFrame, selected: list[str]
) -> tuple[Mapping[str, float], float]:
    """The part of a contrast that the search answers to, and its move by one standard error.

    That is all of it, unless it holds base parameters. Then it is its regression on the `selected`.
    """
    names, matrix = list(covariance.index), covariance.to_numpy()
    vector = np.array([weights.get(name, 0.0) for name in names])
    se = math.sqrt(vector @ matrix @ vector)
    if weights.keys() <= set(selected):
        return weights, se
    own = [names.index(name) for name in selected]
    slopes = np.linalg.lstsq(matrix[np.ix_(own, own)], matrix[own] @ vector)[0]
    return dict(zip(selected, slopes)), float(slopes @ matrix[own] @ vector) / se
