"""Estimates and contrasts with their intervals: plain, and adjusted for the search."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import starmap
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from covstep.adapter.summary import Z95, Contrast, Estimate, Summary
from covstep.plan import band_scale
from covstep.results.tables import Row
from covstep.rules import truncated
from covstep.rules.comparison import FEWEST_DF
from covstep.rules.fit import Fit
from covstep.rules.quadratic import Floats
from covstep.rules.selection import Selection
from covstep.rules.truncated import Spans


class _Student(NamedTuple):
    """What an estimate over its standard error is referred to."""

    df: float = math.inf
    inflation: float = 1.0
    """By how much ML understates the standard error, where few units estimate the variances."""

    @classmethod
    def of(cls, figure: Estimate | Contrast, fit: Fit) -> "_Student":
        stratum = figure.stratum or fit.strata.get(figure.effect or "")
        if not stratum or math.isinf(stratum.residual_df):
            return cls()
        df = max(stratum.residual_df, FEWEST_DF)
        return cls(df, math.sqrt(max(stratum.units / df, 1.0)))

    @property
    def widening(self) -> float:
        """Of a normal 95% interval."""
        return self.inflation * float(stdtrit(min(self.df, 1e12), 0.975)) / Z95

    def p_value(self, z: float) -> float:
        return 2 * float(stdtr(min(self.df, 1e12), -abs(z) / self.inflation))

    def columns(self) -> Row:
        return {"df": self.df, "inflation": self.inflation} if math.isfinite(self.df) else {}


def plain_estimate(estimate: Estimate, fit: Fit) -> Row:
    """A variance's interval is symmetric in its log, and a correlation's in Fisher's z."""
    row = {key: value for key, value in vars(estimate).items() if key not in ("key", "stratum")}
    row["null"] = null = estimate.null if estimate.kind == "fixed" else None
    value, se, student = estimate.value, estimate.se, _Student.of(estimate, fit)
    if not se:
        return row
    margins = Z95 * student.widening * np.array([-se, se])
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
    row = {key: value for key, value in vars(contrast).items() if key not in ("weights", "stratum")}
    if contrast.low is None:
        return row
    student = _Student.of(contrast, fit)
    margin = Z95 * student.widening
    ends = {"low": _moved(contrast, -margin), "high": _moved(contrast, margin)}
    return _labelled(row | ends | student.columns())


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


class _Aim(NamedTuple):
    """An estimate or contrast of a selected effect, as the search sees it."""

    effect: str
    slopes: Mapping[str, float]
    se: float
    widening: float


class Adjuster:
    """The final model's rows. All directions are replayed together, when one is first needed."""

    def __init__(
        self,
        summary: Summary,
        fit: Fit,
        selection: Selection | None,
        band: Sequence[float] | None = None,
    ) -> None:
        self._summary, self._fit, self._selection, self._band = summary, fit, selection, band

    def estimates(self) -> list[Row]:
        rows = [plain_estimate(estimate, self._fit) for estimate in self._summary.estimates]
        for row, found in zip(rows, self._found):
            if found:
                spans, scale = found
                low, high = (
                    row["value"] + row["se"] * scale * end for end in truncated.interval(spans)
                )
                row |= {"low": low, "high": high}
                if row["null"] is not None:
                    mean = (row["null"] - row["value"]) / row["se"] / scale
                    row["p_value"] = truncated.p_value(spans, mean)
            self._label(row, bool(found))
        return rows

    def contrasts(self) -> list[Row]:
        contrasts = self._summary.contrasts
        rows = [plain_contrast(contrast, self._fit) for contrast in contrasts]
        for own, row, found in zip(contrasts, rows, self._found[len(self._summary.estimates) :]):
            if found:
                low, high = (_moved(own, found[1] * end) for end in truncated.interval(found[0]))
                row |= {"low": low, "high": high}
            self._label(row, bool(found))
        return [judged(row, self._band) for row in rows]

    def _label(self, row: Row, adjusted: bool) -> None:
        if "interval" in row and row["effect"] in self._fit.model:
            row["interval"] = "adjusted" if adjusted else "unadjusted"

    def _aims(self) -> Iterator[_Aim | None]:
        """One for each estimate, and then for each contrast."""
        model, covariance, chosen = self._fit.model, self._summary.covariance, []
        for e in self._summary.estimates:
            if e.se and e.effect in model:
                chosen.append(e.name)
                yield _Aim(e.effect, {e.name: 1.0}, e.se, _Student.of(e, self._fit).widening)
            else:
                yield None
        place = {name: index for index, name in enumerate(() if covariance is None else covariance)}
        matrix, selected = np.asarray(covariance), set(chosen)
        for contrast in self._summary.contrasts:
            slopes = contrast.weights
            if not (place and slopes and contrast.effect in model) or contrast.low is None:
                yield None
                continue
            own, values = [place[name] for name in slopes], list(slopes.values())
            moves = matrix[:, own] @ values
            se = part = math.sqrt(moves[own] @ values)
            if not slopes.keys() <= selected:
                # The search answers only to the part that goes with the selected coefficients.
                own = [place[name] for name in chosen]
                shares = np.linalg.lstsq(matrix[np.ix_(own, own)], moves[own])[0]
                slopes, part = dict(zip(chosen, shares)), math.sqrt(shares @ moves[own])
            widening = _Student.of(contrast, self._fit).widening
            yield _Aim(contrast.effect, slopes, part**2 / se, widening) if se and part else None

    @cached_property
    def _found(self) -> list[tuple[Spans, float] | None]:
        """In units of `se` times a factor, which allows for variances that few units estimate."""
        aims, selection = list(self._aims()), self._selection
        known = selection.quadratic.weights if selection else {}
        directions, keys = dict[bytes, tuple[str, Floats]](), dict[int, tuple[bytes, float]]()
        for index, aim in enumerate(aims):
            if aim and aim.slopes.keys() <= known.keys():
                weight = np.sum([slope * known[name] for name, slope in aim.slopes.items()], axis=0)
                if size := float(weight[np.abs(weight).argmax()]):
                    keys[index] = (np.round(weight / size, 8) + 0.0).tobytes(), size
                    directions.setdefault(keys[index][0], (aim.effect, weight / size))
        replayed = selection.spans(list(directions.values())) if selection and directions else []
        by_key = dict(zip(directions, replayed))

        def scaled(index: int, aim: _Aim | None) -> tuple[Spans, float] | None:
            if not (aim and index in keys and (found := by_key[keys[index][0]])):
                return None
            unit = found[1] * keys[index][1] / (aim.se * aim.widening)
            return tuple(
                (min(a * unit, b * unit), max(a * unit, b * unit)) for a, b in found[0]
            ), aim.widening

        return list(starmap(scaled, enumerate(aims)))


def _moved(contrast: Contrast, errors: float) -> float:
    """Its value so many standard errors away, on the scale of its interval."""
    value, end = contrast.value, contrast.low if errors < 0 else contrast.high
    assert end is not None
    if contrast.scale == "difference":
        return value + (end - value) * abs(errors) / Z95
    with np.errstate(over="ignore"):
        return float(value * np.power(end / value, abs(errors) / Z95))
