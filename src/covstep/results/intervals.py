"""Estimates and contrasts with their intervals: plain, and adjusted for the search."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from covstep.adapter.summary import Z95, Contrast, Estimate, Summary
from covstep.plan import band_scale
from covstep.results.tables import Row
from covstep.rules import truncated
from covstep.rules.fit import Fit
from covstep.rules.selection import Selection
from covstep.rules.truncated import Spans


def plain_estimate(estimate: Estimate) -> Row:
    """A variance's interval is symmetric in its log, and a correlation's in Fisher's z."""
    row, value, se = asdict(estimate), estimate.value, estimate.se
    del row["key"]
    row["null"] = null = estimate.null if estimate.kind == "fixed" else None
    if not se:
        return row
    margins = Z95 * np.array([-se, se])
    with np.errstate(all="ignore"):
        if estimate.kind == "variance":
            low, high = value * np.exp(margins / value)
        elif estimate.kind == "correlation":
            low, high = np.tanh(np.arctanh(value) + margins / (1 - value**2))
        else:
            low, high = value + margins
    p = None if null is None else 2 * ndtr(-abs(value - null) / se)
    return _labelled(row | {"low": low, "high": high, "p_value": p})


def plain_contrast(contrast: Contrast) -> Row:
    row = {key: value for key, value in vars(contrast).items() if key != "weights"}
    return row if contrast.low is None else _labelled(row)


def judged(row: Row, band: Sequence[float] | None) -> Row:
    """A contrast with its verdict. With no band, or no interval, there is none."""
    if not band or row["low"] is None or row["scale"] != band_scale(band):
        return row
    if band[0] <= row["low"] and row["high"] <= band[1]:
        return row | {"verdict": "not relevant"}
    outside = row["low"] > band[1] or row["high"] < band[0]
    return row | {"verdict": "relevant" if outside else "inconclusive"}


def _labelled(row: Row) -> Row:
    copies = {f"plain_{key}": row[key] for key in ("low", "high", "p_value") if key in row}
    return row | copies | {"interval": "plain"}


class Adjuster:
    """The final model's rows. Each direction is replayed once, when it is first needed."""

    def __init__(
        self,
        summary: Summary,
        fit: Fit,
        selection: Selection | None,
        band: Sequence[float] | None = None,
    ) -> None:
        self._summary, self._fit, self._selection, self._band = summary, fit, selection, band
        self._found: dict[bytes, tuple[Spans, float] | None] = {}

    def estimates(self) -> list[Row]:
        rows = list(map(plain_estimate, self._summary.estimates))
        for row in filter(self._is_selected, rows):
            if found := self._spans(row["effect"], {row["name"]: 1.0}, row["se"]):
                spans, scale = found
                low, high = (
                    row["value"] + row["se"] * scale * end for end in truncated.interval(spans)
                )
                row |= {"low": low, "high": high}
                if row["null"] is not None:
                    mean = (row["null"] - row["value"]) / row["se"] / scale
                    row["p_value"] = truncated.p_value(spans, mean)
            row["interval"] = "adjusted" if found else "unadjusted"
        return rows

    def contrasts(self) -> list[Row]:
        return [judged(self._contrast(one), self._band) for one in self._summary.contrasts]

    def _contrast(self, contrast: Contrast) -> Row:
        row, covariance = plain_contrast(contrast), self._summary.covariance
        if not self._is_selected(row):
            return row
        row["interval"] = "unadjusted"
        slopes: pd.Series[Any] = pd.Series(contrast.weights, dtype=float)
        if covariance is None or slopes.empty:
            return row
        moves = covariance[slopes.index] @ slopes
        se = part = math.sqrt(slopes @ moves[slopes.index])
        chosen = [e.name for e in self._summary.estimates if e.se and e.effect in self._fit.model]
        if not slopes.index.isin(chosen).all():
            # The search answers only to the part of it that goes with the selected coefficients.
            block = covariance.loc[chosen, chosen].to_numpy()
            slopes = pd.Series(np.linalg.lstsq(block, moves[chosen])[0], index=chosen)
            part = math.sqrt(slopes @ moves[chosen])
        if found := self._spans(contrast.effect, dict(zip(slopes.index, slopes)), part**2 / se):
            low, high = (_moved(row, found[1] * end) for end in truncated.interval(found[0]))
            row |= {"low": low, "high": high, "interval": "adjusted"}
        return row

    def _is_selected(self, row: Row) -> bool:
        return "interval" in row and row["effect"] in self._fit.model

    def _spans(
        self, effect: str, slopes: Mapping[str, float], se: float
    ) -> tuple[Spans, float] | None:
        """In units of `se` times a factor, which allows for variances that few units estimate."""
        if self._selection is None or not set(slopes) <= set(self._selection.quadratic.weights):
            return None
        known = self._selection.quadratic.weights
        weight = np.sum([slope * known[name] for name, slope in slopes.items()], axis=0)
        if not (size := float(weight[np.abs(weight).argmax()])) or not se:
            return None
        if (key := (np.round(weight / size, 8) + 0.0).tobytes()) not in self._found:
            self._found[key] = self._selection.spans(effect, weight / size)
        if (found := self._found[key]) is None:
            return None
        factor = 1.0
        if stratum := self._fit.strata.get(effect):
            df = max(stratum.residual_df, 1.0)
            factor = math.sqrt(max(stratum.units / df, 1.0)) * float(stdtrit(df, 0.975)) / Z95
        unit = found[1] * size / (se * factor)
        return [(min(a * unit, b * unit), max(a * unit, b * unit)) for a, b in found[0]], factor


def _moved(row: Row, errors: float) -> float:
    """A contrast's value so many standard errors away, on the scale of its plain interval."""
    value, end = row["value"], row["plain_low" if errors < 0 else "plain_high"]
    if row["scale"] == "difference":
        return float(value + (end - value) * abs(errors) / Z95)
    with np.errstate(over="ignore"):
        return float(value * np.power(end / value, abs(errors) / Z95))
