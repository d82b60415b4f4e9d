"""Every function that an expression may call, with R's names for its arguments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from covstep.data.columns import Column, Floats
from covstep.data.expressions import bases, factors
from covstep.data.expressions.operators import Operation, arithmetic, sequence
from covstep.data.expressions.vectors import (
    FALSE,
    TRUE,
    Invalid,
    Vector,
    aligned,
    as_logical,
    as_text,
    count,
    flag,
    logical,
    number,
    numbers,
    one_column,
    scalar,
    training_values,
    unified,
)

Function = Callable[..., Vector]
_ZERO = number(0)
_ONE = number(1)


def _elementwise(operation: Operation) -> Function:
    return lambda x: arithmetic(operation, x)


def _known(x: Floats, na_rm: Vector) -> Floats:
    """The values that a summary rests on: the training records', less NA if `na_rm`."""
    x = training_values(x)
    known = x[~np.isnan(x)] if flag(na_rm, "na.rm") else x
    return known if len(known) else np.array([np.nan])


def _summary(operation: Operation) -> Function:
    """A function of one vector, such as mean()."""
    return lambda x, *, na_rm=FALSE: number(operation(_known(one_column(x), na_rm)))


def _pooled(operation: Operation) -> Function:
    """A function of all its arguments together, such as max()."""
    return lambda *x, na_rm=FALSE: number(operation(_known(one_column(_combine(*x)), na_rm)))


def _parallel(strict: np.ufunc, lenient: np.ufunc) -> Function:
    """pmin() or pmax(). `lenient` is the operation that passes over NA."""

    def extreme(*x: Vector, na_rm: Vector = FALSE) -> Vector:
        operation = lenient if flag(na_rm, "na.rm") else strict
        return number(operation.reduce(aligned(*map(one_column, x))))

    return extreme


def _log(x: Vector, base: Vector | None = None) -> Vector:
    if base is None:
        return arithmetic(np.log, x)
    values, to = aligned(numbers(x), numbers(base))
    exact = [np.log10(values), np.log2(values)]
    return number(np.select([to == 10, to == 2], exact, np.log(values) / np.log(to)))


def _round(x: Vector, digits: Vector = _ZERO) -> Vector:
    """R's round(): the nearer candidate as a double, or the even one. So 0.15 gives 0.1."""
    values = numbers(x)
    scale = 10.0 ** count(digits, "digits", -15, 15)
    floor = np.floor(values * scale)
    down = floor / scale
    up = np.ceil(values * scale) / scale
    below = values - down
    above = up - values
    return number(np.where((below < above) | ((below == above) & (floor % 2 == 0)), down, up))


def _combine(*x: Vector) -> Vector:
    parts = unified(*x)
    # Records that are joined to anything else serve only to find knots or breaks.
    values = [training_values(part.values) if len(parts) > 1 else part.values for part in parts]
    return replace(parts[0], values=np.concatenate(values))


def _unique(x: Vector) -> Vector:
    values = training_values(x.values)
    firsts = np.unique(values, return_index=True)[1]
    return replace(x, values=values[np.sort(firsts)])


def _ifelse(test: Vector, yes: Vector, no: Vector) -> Vector:
    if "factor" in (yes.kind, no.kind):
        raise Invalid("R's ifelse() gives a factor's codes. Use as.character() or as.numeric()")
    if len(test) < max(len(yes), len(no)):
        raise Invalid("the test of ifelse() must have a value for each record")
    first, second = unified(yes, no)
    which, a, b = aligned(as_logical(test), first.values, second.values)
    return replace(first, values=np.select([which == 1, which == 0], [a, b], np.nan))


def _as_numeric(x: Vector) -> Vector:
    if x.kind != "text":
        return number(x.values + (x.kind == "factor"))
    values = Column(x.values, x.levels).numbers()
    return number(numbers(x) if values is None else values)


def _scale(x: Vector, center: Vector = TRUE, scale: Vector = TRUE) -> Vector:
    def setting(given: Vector, what: str, usual: Callable[[], float], neutral: float) -> float:
        if given.kind != "logical":
            return scalar(given, what)
        return usual() if flag(given, what) else neutral

    values = one_column(x)
    moved = values - setting(
        center, "center", lambda: float(np.nanmean(training_values(values))), 0
    )
    seen = training_values(moved)
    spare = np.count_nonzero(~np.isnan(seen)) - 1
    return number(moved / setting(scale, "scale", lambda: np.sqrt(np.nansum(seen**2) / spare), 1))


def _quantile(x: Vector, probs: Vector | None = None, na_rm: Vector = FALSE) -> Vector:
    shares = np.linspace(0, 1, 5) if probs is None else one_column(probs)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise Invalid("probs must lie between 0 and 1")
    return number(np.quantile(_known(one_column(x), na_rm), shares))


def _ave(x: Vector, *groups: Vector) -> Vector:
    values, codes = aligned(one_column(x), factors.interaction(*groups).values)
    which = np.nan_to_num(codes + 1).astype(np.intp)
    means = np.bincount(which, values) / np.bincount(which)
    return number(np.where(which, means[which], values))


def _seq(from_: Vector, to: Vector, by: Vector = _ONE) -> Vector:
    return sequence(scalar(from_, "from"), scalar(to, "to"), scalar(by, "by"))


def _rank(x: Vector) -> Vector:
    if np.isnan(values := one_column(x)).any():
        raise Invalid("NA has no rank")
    seen = np.sort(training_values(values))
    return number((seen.searchsorted(values) + seen.searchsorted(values, "right") + 1) / 2)


_SAME = "abs sqrt exp expm1 log2 log10 log1p sin cos tan sinh cosh tanh floor trunc sign".split()
_ELEMENTWISE = {
    **{name: getattr(np, name) for name in _SAME},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh".split()},
    "ceiling": np.ceil,
    "qlogis": special.logit,
    "plogis": special.expit,
    "qnorm": special.ndtri,
    "pnorm": special.ndtr,
}
FUNCTIONS: dict[str, Function] = {
    **{name: _elementwise(operation) for name, operation in _ELEMENTWISE.items()},
    "I": lambda x: x,
    "log": _log,
    "round": _round,
    "atan2": lambda y, x: arithmetic(np.arctan2, y, x),
    "pmin": _parallel(np.minimum, np.fmin),
    "pmax": _parallel(np.maximum, np.fmax),
    "ifelse": _ifelse,
    "xor": lambda x, y: logical(np.abs(np.subtract(*aligned(as_logical(x), as_logical(y))))),
    "is.na": lambda x: logical(np.isnan(x.values)),
    "c": _combine,
    "seq": _seq,
    "unique": _unique,
    "min": _pooled(np.min),
    "max": _pooled(np.max),
    "sum": _pooled(np.sum),
    "mean": _summary(np.mean),
    "median": _summary(np.median),
    "sd": _summary(partial(np.std, ddof=1)),
    "var": _summary(partial(np.var, ddof=1)),
    "quantile": _quantile,
    "rank": _rank,
    "ave": _ave,
    "scale": _scale,
    "as.numeric": _as_numeric,
    "as.double": _as_numeric,
    "as.integer": lambda x: number(np.trunc(_as_numeric(x).values)),
    "as.logical": lambda x: logical(as_logical(x)),
    "as.character": as_text,
    "as.factor": lambda x: x if x.kind == "factor" else factors.factor(x),
    "factor": factors.factor,
    "relevel": factors.relevel,
    "cut": factors.cut,
    "interaction": factors.interaction,
    "poly": bases.poly,
    "ns": bases.ns,
    "bs": bases.bs,
    "mgcv::cSplineDes": bases.cyclic,
}
