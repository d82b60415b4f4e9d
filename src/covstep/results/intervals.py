"""Estimates and contrasts with their plain intervals, which take no account of the search."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from covstep.adapter.summary import Z95, Contrast, Estimate
from covstep.plan import band_scale
from covstep.results.tables import Row
from covstep.rules.comparison import FEWEST_DF
from covstep.rules.fit import Fit
from covstep.rules.reference import LARGE


class Student(NamedTuple):
    """The t distribution that an estimate over its standard error is referred to."""

    df: float = LARGE
    inflation: float = 1.0
    """By how much ML understates the standard error, where few units estimate the variances."""

    @classmethod
    def of(cls, figure: Estimate | Contrast, fit: Fit) -> "Student":
        """By its own degrees of freedom, or else its effect's. Without either, it is normal."""
        stratum = figure.stratum or fit.strata.get(figure.effect or "")
        if not stratum or stratum.residual_df >= LARGE:
            return cls()
        df = max(stratum.residual_df, FEWEST_DF)
        return cls(df, math.sqrt(max(stratum.units / df, 1.0)))

    @property
    def quantile(self) -> float:
        """The half width of a 95% interval, in inflated standard errors."""
        return float(stdtrit(self.df, 0.975))

    def p_value(self, z: float) -> float:
        """Two-sided, for an estimate that lies `z` standard errors from its null value."""
        return 2 * float(stdtr(self.df, -abs(z) / self.inflation))

    def columns(self) -> Row:
        return {"df": self.df, "inflation": self.inflation} if self.df < LARGE else {}


def plain_estimate(estimate: Estimate, fit: Fit) -> Row:
    """An estimate's row, with its Wald interval and p-value.

    A variance's interval is symmetric in its log, and a correlation's in Fisher's z.
    """
    row = {key: value for key, value in vars(estimate).items() if key not in ("key", "stratum")}
    null = estimate.null if estimate.kind == "fixed" else None
    row["null"] = null
    value = estimate.value
    se = estimate.se
    student = Student.of(estimate, fit)
    if not se:
        return row
    margins = student.quantile * student.inflation * np.array([-se, se])
    with np.errstate(all="ignore"):
        if estimate.kind == "variance":
            low, high = value * np.exp(margins / value)
        elif estimate.kind == "correlation":
            low, high = np.tanh(np.arctanh(value) + margins / (1 - value**2))
        else:
            low, high = value + margins
    p = None if null is None else student.p_value((value - null) / se)
    return _labelled(row | {"low": low, "high": high, "p_value": p} | student.columns())


def plain_contrast(contrast: Contrast, fit: Fit) -> Row:
    """A contrast's row, with the backend's normal interval widened to that of t."""
    row = {key: value for key, value in vars(contrast).items() if key not in ("weights", "stratum")}
    if contrast.low is None:
        return row
    student = Student.of(contrast, fit)
    margin = student.quantile * student.inflation
    ends = {"low": at_errors(contrast, -margin), "high": at_errors(contrast, margin)}
    return _labelled(row | ends | student.columns())


def with_verdict(row: Row, band: Sequence[float] | None) -> Row:
    """A contrast with its verdict. With no band, or no interval, there is none."""
    if not band or row["low"] is None or row["scale"] != band_scale(band):
        return row
    if band[0] <= row["low"] and row["high"] <= band[1]:
        return row | {"verdict": "not relevant"}
    outside = row["low"] > band[1] or row["high"] < band[0]
    return row | {"verdict": "relevant" if outside else "inconclusive"}


def _labelled(row: Row) -> Row:
    """With copies of the interval and p-value, which stay when adjusted ones come first."""
    copies = {f"plain_{key}": row[key] for key in ("low", "high", "p_value") if key in row}
    return row | copies | {"interval": "plain"}


def at_errors(contrast: Contrast, errors: float) -> float:
    """The value that lies so many standard errors from a contrast: for a ratio, on the log."""
    value = contrast.value
    end = contrast.low if errors < 0 else contrast.high
    assert end is not None
    if contrast.scale == "difference":
        return value + (end - value) * abs(errors) / Z95
    with np.errstate(over="ignore"):
        return float(value * np.power(end / value, abs(errors) / Z95))
