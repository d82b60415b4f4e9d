"""R's infix and prefix operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from covstep.data.expressions.vectors import (
    Invalid,
    Vector,
    aligned,
    as_logical,
    logical,
    number,
    numbers,
    refuse_near_miss,
    scalar,
    unified,
)

MAX_SEQUENCE = 10_000
Operation = Callable[..., Any]


def arithmetic(operation: Operation, *parts: Vector) -> Vector:
    return number(operation(*aligned(*map(numbers, parts))))


def _comparison(operation: Operation, a: Vector, b: Vector) -> Vector:
    if (a.is_labelled or b.is_labelled) and operation not in (np.equal, np.not_equal):
        raise Invalid("labels have no order that is the same everywhere. Use == or %in%")
    refuse_near_miss(*sorted((a, b), key=len, reverse=True))
    x, y = aligned(*(part.values for part in unified(a, b)))
    return logical(operation(x, y), np.isnan(x) | np.isnan(y))


def _either(decisive: float, a: Vector, b: Vector) -> Vector:
    """& or |. The `decisive` value, FALSE for & and TRUE for |, settles it even beside an NA."""
    x, y = aligned(as_logical(a), as_logical(b))
    settled = (x == decisive) | (y == decisive)
    return logical(np.where(settled, decisive, 1 - decisive), ~settled & np.isnan(x + y))


def _among(x: Vector, table: Vector) -> Vector:
    """%in%."""
    refuse_near_miss(x, table)
    values, wanted = (part.values for part in unified(x, table))
    return logical(np.isin(values, wanted) | (np.isnan(values) & np.isnan(wanted).any()))


def sequence(first: float, last: float, step: float) -> Vector:
    steps = (last - first) / step if step else np.inf
    if not 0 <= steps < MAX_SEQUENCE:
        raise Invalid(f"a sequence must reach its end within {MAX_SEQUENCE:,} steps")
    return number(first + step * np.arange(int(steps + 1e-10) + 1))


def _range(a: Vector, b: Vector) -> Vector:
    first, last = (scalar(end, "inside a function : is a range, so each end") for end in (a, b))
    return sequence(first, last, 1 if first <= last else -1)


_ARITHMETIC = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power,
    "%%": np.mod, "%/%": np.floor_divide,
}  # fmt: skip
COMPARISONS = {
    "==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater,
    ">=": np.greater_equal,
}  # fmt: skip
INFIX: dict[str, Callable[[Vector, Vector], Vector]] = {
    **{symbol: partial(arithmetic, operation) for symbol, operation in _ARITHMETIC.items()},
    **{symbol: partial(_comparison, operation) for symbol, operation in COMPARISONS.items()},
    "&": partial(_either, 0.0),
    "|": partial(_either, 1.0),
    "%in%": _among,
    ":": _range,
}
UNARY: dict[str, Callable[[Vector], Vector]] = {
    "(": lambda x: x,
    "+": lambda x: number(numbers(x)),
    "-": lambda x: number(-numbers(x)),
    "!": lambda x: logical(1 - as_logical(x)),
}
