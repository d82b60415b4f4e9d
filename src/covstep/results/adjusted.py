"""The final model's estimates and contrasts, with intervals that allow for selection."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from covstep.adapter.summary import Contrast, Estimate, Summary
from covstep.plan import ReportSection
from covstep.results.intervals import (
    Student,
    at_errors,
    plain_contrast,
    plain_estimate,
    with_verdict,
)
from covstep.results.tables import Row
from covstep.rules.fit import Fit
from covstep.rules.quadratic import Floats
from covstep.rules.replay import FinishedSearch
from covstep.rules.selection import Selection, reduced_df
from covstep.rules.truncated import Truncated

_COLUMNS = ("adjusted_low", "median_unbiased", "adjusted_high")


class _Part(NamedTuple):
    """The part of an estimate or contrast that rests on the selected coefficients."""

    slopes: Mapping[str, float]
    """By selected coefficient."""
    se: float
    """How far it moves when the whole moves by one standard error."""
    share: float = 1.0
    """Of the whole's variance."""

    @classmethod
    def of(
        cls, weights: Mapping[str, float], covariance: pd.DataFrame, selected: list[str]
    ) -> Self:
        """For the contrast with these `weights` on the estimates.

        If it holds base parameters too, the part is its regression on the `selected` coefficients.
        """
        names = list(covariance.index)
        matrix = covariance.to_numpy()
        vector = np.array([weights.get(name, 0.0) for name in names])
        se = math.sqrt(vector @ matrix @ vector)
        if weights.keys() <= set(selected):
            return cls(weights, se)
        own = [names.index(name) for name in selected]
        slopes = np.linalg.lstsq(matrix[np.ix_(own, own)], matrix[own] @ vector)[0]
        share = float(slopes @ matrix[own] @ vector) / se**2
        return cls(dict(zip(selected, slopes)), share * se, share)


class Adjuster:
    """Gives the final model's rows their intervals by selective inference.

    See rules/selection.py. Without a `search` to replay, the rows of selected effects are labelled
    unadjusted.
    """

    def __init__(
        self, summary: Summary, fit: Fit, search: FinishedSearch | None, report: ReportSection
    ) -> None:
        self._summary = summary
        self._fit = fit
        self._search = search
        self._report = report
        self._regions: dict[tuple[str, float, bytes], Floats | None] = {}

    def estimates(self) -> list[Row]:
        return [
            self._with_first_interval(self._estimate(estimate))
            for estimate in self._summary.estimates
        ]

    def contrasts(self) -> list[Row]:
        rows = (
            self._with_first_interval(self._contrast(contrast))
            for contrast in self._summary.contrasts
        )
        return [with_verdict(row, self._report.band) for row in rows]

    def _estimate(self, estimate: Estimate) -> Row:
        row = plain_estimate(estimate, self._fit)
        if not (estimate.se and estimate.effect in self._fit.model):
            return row
        student = Student.of(estimate, self._fit)
        part = _Part({estimate.name: 1.0}, estimate.se)
        if distribution := self._truncated(estimate.effect, part, student):
            se = estimate.se * student.inflation
            row |= zip(_COLUMNS, estimate.value + se * distribution.quantiles)
            if row["null"] is not None:
                row["adjusted_p_value"] = distribution.p_value((row["null"] - estimate.value) / se)
        return row

    def _contrast(self, contrast: Contrast) -> Row:
        row = plain_contrast(contrast, self._fit)
        summary = self._summary
        is_known = contrast.low is not None and contrast.weights
        if not is_known or summary.covariance is None or contrast.effect not in self._fit.model:
            return row
        selected = [e.name for e in summary.estimates if e.se and e.effect in self._fit.model]
        part = _Part.of(contrast.weights, summary.covariance, selected)
        student = Student.of(contrast, self._fit)
        if distribution := self._truncated(contrast.effect, part, student):
            row |= zip(
                _COLUMNS,
                (at_errors(contrast, student.inflation * x) for x in distribution.quantiles),
            )
        return row

    def _truncated(self, effect: str, part: _Part, student: Student) -> Truncated | None:
        """The distribution of an estimate or contrast, given that `effect` is selected."""
        search = self._search
        if not (search and part.se > 0 and part.slopes.keys() <= search.quadratic.weights.keys()):
            return None
        weights = np.sum([x * search.quadratic.weights[n] for n, x in part.slopes.items()], axis=0)
        # Most contrasts are a multiple of one coefficient, and share its replays.
        multiple = weights[np.abs(weights).argmax()] or 1.0
        if (line := search.quadratic.line(self._fit.model, weights / multiple)) is None:
            return None
        key = effect, round(part.share, 2), (np.round(weights / multiple, 6) + 0.0).tobytes()
        if key not in self._regions:
            self._regions[key] = Selection(search, effect, line, part.share).region()
        if (spans := self._regions[key]) is None:
            return None
        # From the likelihood's standard errors to the reported ones, which may be REML or robust.
        spans = np.sort(spans * multiple * line.se / (part.se * student.inflation))
        return Truncated.bounded(spans, reduced_df(search, effect, student.df), student.quantile)

    def _with_first_interval(self, row: Row) -> Row:
        """The row, with the interval that the plan puts first as `low`, `high` and `p_value`."""
        if self._report.intervals == "plain" or "interval" not in row:
            return row
        if "median_unbiased" in row:
            keys = (key for key in ("low", "high", "p_value") if f"adjusted_{key}" in row)
            return row | {key: row[f"adjusted_{key}"] for key in keys} | {"interval": "adjusted"}
        return row | {"interval": "unadjusted"} if row["effect"] in self._fit.model else row
