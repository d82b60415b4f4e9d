"""R's polynomial and spline bases, column for column."""

from typing import Any

import numpy as np

from covstep.data.columns import Floats
from covstep.data.expressions.vectors import (
    FALSE,
    Invalid,
    Vector,
    count,
    flag,
    number,
    one_column,
    training_values,
)

MAX_DF = 100
_ONE = number(1)
_THREE = number(3)


def _finite(x: Vector) -> Floats:
    if not np.isfinite(values := one_column(x)).all() or not np.ptp(values):
        raise Invalid("a polynomial or spline needs finite values that vary")
    return values


def _matrix(columns: Floats) -> Vector:
    return Vector("number", columns[:, 0] if columns.shape[1] == 1 else columns)


def poly(x: Vector, degree: Vector = _ONE, *, raw: Vector = FALSE) -> Vector:
    """R's poly(): orthogonal polynomials, or plain powers if `raw`."""
    values = _finite(x)
    powers = np.arange(count(degree, "degree", 1, 20) + 1)
    if flag(raw, "raw"):
        return _matrix(values[:, None] ** powers[1:])
    seen = training_values(values)
    if len(powers) > len(np.unique(seen)):
        raise Invalid("the degree must be less than the number of different values")
    monomials = ((values - seen.mean()) / seen.std())[:, None] ** powers
    _, r = np.linalg.qr(training_values(monomials))
    return _matrix((np.linalg.solve(r.T, monomials.T).T * np.sign(r.diagonal()))[:, 1:])


def _splines(knots: Floats, degree: int) -> Any:
    """Every B-spline on these knots, as one function that gives a column for each."""
    # Imported here: it takes longer than most searches.
    from scipy.interpolate import BSpline

    return BSpline(knots, np.eye(len(knots) - degree - 1), degree)


def _knots(
    x: Floats, df: Vector | None, knots: Vector | None, ends: Vector | None, spent: int, degree: int
) -> Floats:
    """All knots, the outer ones repeated. `spent` is the df of a spline with no inner knot."""
    x = training_values(x)
    outer = np.array([x.min(), x.max()]) if ends is None else np.sort(one_column(ends))
    if len(outer) != 2 or not outer[0] < outer[1]:
        raise Invalid("Boundary.knots must be two different numbers")
    inner = np.sort(one_column(knots)) if knots is not None else np.empty(0)
    if df is not None:
        wanted = count(df, "df", spent, MAX_DF) - spent
        if knots is not None and wanted != len(inner):
            raise Invalid("df and knots disagree. Give one of them")
        if knots is None:
            inside = x[(x >= outer[0]) & (x <= outer[1])]
            inner = np.quantile(inside, np.linspace(0, 1, wanted + 2)[1:-1])
            # As in R, a quantile that falls on an end moves an eighth of the way to the next knot.
            for end in outer:
                if len(others := inner[inner != end]):
                    inner[inner == end] += (others[np.abs(others - end).argmin()] - end) / 8
    if len(inner) > MAX_DF or not ((inner > outer[0]) & (inner < outer[1])).all():
        raise Invalid(
            f"its knots, {MAX_DF} at most, must lie inside the range, {outer[0]:g} to {outer[1]:g}"
        )
    return np.sort(np.concatenate([np.repeat(outer, degree + 1), inner]))


def bs(
    x: Vector,
    df: Vector | None = None,
    knots: Vector | None = None,
    degree: Vector = _THREE,
    intercept: Vector = FALSE,
    Boundary_knots: Vector | None = None,
) -> Vector:
    """R's splines::bs()."""
    values = _finite(x)
    order = count(degree, "degree", 1, 10)
    whole = flag(intercept, "intercept")
    splines = _splines(_knots(values, df, knots, Boundary_knots, order + whole, order), order)
    return _matrix(splines(values)[:, 1 - whole :])


def ns(
    x: Vector,
    df: Vector | None = None,
    knots: Vector | None = None,
    intercept: Vector = FALSE,
    Boundary_knots: Vector | None = None,
) -> Vector:
    """R's splines::ns(): cubic splines with no curvature at the outer knots, straight beyond."""
    values = _finite(x)
    whole = flag(intercept, "intercept")
    every = _knots(values, df, knots, Boundary_knots, 1 + whole, 3)
    splines = _splines(every, 3)
    ends = every[[0, -1]]
    inside = np.clip(values, *ends)
    columns = splines(inside) + (values - inside)[:, None] * splines(inside, 1)
    q, _ = np.linalg.qr(splines(ends, 2)[:, 1 - whole :].T, mode="complete")
    return _matrix(columns[:, 1 - whole :] @ q[:, 2:])


def cyclic(x: Vector, knots: Vector) -> Vector:
    """mgcv's cSplineDes: cubic splines that join up between the first knot and the last."""
    values = _finite(x)
    at = np.sort(one_column(knots))
    if not 4 <= len(at) <= MAX_DF or values.min() < at[0] or values.max() > at[-1]:
        raise Invalid(f"a cyclic spline needs 4 to {MAX_DF} knots that span its values")
    period = at[-1] - at[0]
    columns = _splines(np.concatenate([at[-4:-1] - period, at, at[1:4] + period]), 3)(values)
    columns[:, :3] += columns[:, -3:]
    return _matrix(columns[:, :-3])
