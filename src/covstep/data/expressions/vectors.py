"""R's vectors, and how one kind is coerced to another."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from covstep.data.columns import Column, Floats
from covstep.data.files import cell_text
from covstep.data.table import fold
from covstep.errors import listing, suggestion

T = TypeVar("T")
_TRUTH = {
    **dict.fromkeys(("TRUE", "True", "true", "T"), 1.0),
    **dict.fromkeys(("FALSE", "False", "false", "F"), 0.0),
}

TRAINING: ContextVar[NDArray[np.bool_] | None] = ContextVar("training", default=None)


class Invalid(Exception):
    """What R would refuse, or would do only by accident. Whoever catches it names the place."""


@dataclass(frozen=True, eq=False)
class Vector:
    """Numbers, perhaps in several columns; 0 and 1; or indices into `levels`. NaN is NA."""

    kind: Literal["logical", "number", "text", "factor"]
    values: Floats
    levels: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_labelled(self) -> bool:
        return self.kind in ("text", "factor")

    def recoded(self, by_level: ArrayLike) -> Floats:
        """For each element, the entry of `by_level` for its level."""
        lookup = np.append(np.asarray(by_level, dtype=float), np.nan)
        return lookup[np.nan_to_num(self.values, nan=-1).astype(np.intp)]

    def codes_in(self, levels: Sequence[str]) -> Floats:
        place = {level: index for index, level in enumerate(levels)}
        return self.recoded([place.get(level, np.nan) for level in self.levels])

    def labels(self) -> list[str]:
        if np.isnan(self.values).any():
            raise Invalid("NA cannot be a level")
        text = as_text(self)
        return [text.levels[int(code)] for code in text.values]


def number(values: ArrayLike) -> Vector:
    return Vector("number", np.atleast_1d(np.asarray(values, dtype=float)))


def logical(values: ArrayLike, unknown: ArrayLike = False) -> Vector:
    return Vector("logical", np.atleast_1d(np.where(unknown, np.nan, np.asarray(values, float))))


def constant(value: bool | float | str) -> Vector:
    if isinstance(value, str):
        return Vector("text", np.zeros(1), (value,))
    return logical(value) if isinstance(value, bool) else number(value)


def of_column(column: Column) -> Vector:
    """A column as R sees it. Codes for groups are numbers, unless they are spelt like 007."""
    values = column.numbers()
    if values is not None and all(x == cell_text(float(x)) for x in column.levels or ()):
        return number(values)
    text = Vector("text", column.values, column.levels or ())
    if set(text.levels) <= set(_TRUTH):
        return Vector("logical", text.recoded([_TRUTH[level] for level in text.levels]))
    return text


def numbers(x: Vector) -> Floats:
    if x.is_labelled:
        raise Invalid(
            f"it computes with labels ({listing(x.levels, 4)}). Compare them with == instead"
        )
    return x.values


def one_column(x: Vector) -> Floats:
    """One column of numbers."""
    if x.values.ndim > 1:
        raise Invalid("it needs one column where it is given several")
    return numbers(x)


def training_values(values: Floats) -> Floats:
    """The values that a centre, knot or break may rest on: in `validate`, the training ones."""
    training = TRAINING.get()
    return values if training is None or len(training) != len(values) else values[training]


def as_logical(x: Vector) -> Floats:
    """1, 0 or NaN, as R takes a number for a condition."""
    return np.sign(np.abs(one_column(x)))


def scalar(x: Vector, what: str) -> float:
    if x.is_labelled or x.values.shape != (1,) or np.isnan(x.values[0]):
        raise Invalid(f"{what} must be one number")
    return float(x.values[0])


def flag(x: Vector, what: str) -> bool:
    if x.kind != "logical" or len(x) != 1:
        raise Invalid(f"{what} must be TRUE or FALSE")
    return bool(scalar(x, what))


def count(x: Vector, what: str, least: int = 1, most: int = 500) -> int:
    value = scalar(x, what)
    if value % 1 or not least <= value <= most:
        raise Invalid(f"{what} must be a whole number from {least} to {most:,}")
    return int(value)


def aligned(*arrays: Floats) -> tuple[Floats, ...]:
    """The arrays in one shape. Only a single value is repeated.

    R would recycle any short vector along the records, which is never what was meant.
    """
    if len({len(array) for array in arrays} - {1}) > 1:
        raise Invalid("it pairs vectors of different lengths. To test for one of several, use %in%")
    if any(array.ndim > 1 for array in arrays):
        arrays = tuple(array.reshape(len(array), -1) for array in arrays)
        if len({array.shape[1] for array in arrays} - {1}) > 1:
            raise Invalid("it pairs terms with different numbers of columns")
    return tuple(np.broadcast_arrays(*arrays))


def spelling(value: float) -> str:
    """A number as R's as.character() writes it: 15 digits, in the shorter notation."""
    options: dict[str, Any] = {"precision": 15, "fractional": False, "trim": "-"}
    fixed = np.format_float_positional(value + 0.0, **options)
    scientific = np.format_float_scientific(float(fixed), trim="-")
    return min(fixed, scientific, key=len).replace("inf", "Inf")


def as_text(x: Vector) -> Vector:
    """A vector as text. The levels keep their order: a column's own, or that of the numbers."""
    if x.is_labelled:
        return Vector("text", x.values, x.levels)
    if x.kind == "logical":
        return Vector("text", x.values, ("FALSE", "TRUE"))
    distinct, codes = np.unique(one_column(x), return_inverse=True)
    spellings = tuple(map(spelling, distinct[~np.isnan(distinct)]))
    text = Vector("text", np.where(np.isnan(x.values), np.nan, codes), spellings)
    levels = tuple(dict.fromkeys(spellings))
    return Vector("text", text.codes_in(levels), levels)


def unified(*parts: Vector) -> list[Vector]:
    """The vectors coerced to the one kind that can hold them all."""
    if not any(part.is_labelled for part in parts):
        only_logical = all(part.kind == "logical" for part in parts)
        return [part if only_logical else number(one_column(part)) for part in parts]
    texts = list(map(as_text, parts))
    levels = tuple(sorted({level for text in texts for level in text.levels}, key=_alphabetical))
    return [Vector("text", text.codes_in(levels), levels) for text in texts]


def _alphabetical(text: str) -> tuple[str, str]:
    return fold(text), text.swapcase()


def refuse_near_miss(x: Vector, wanted: Vector) -> None:
    """Refuses a label that differs from a level only in its case or spacing.

    In R, arm == "Placebo" is quietly false for every "placebo".
    """
    if x.kind == "number" or not wanted.is_labelled:
        return
    x = as_text(x)
    folded = {fold(level) for level in x.levels}
    for label in set(wanted.levels) - set(x.levels):
        if fold(label) in folded:
            raise no_level(label, x.levels)


def no_level(label: str, levels: Iterable[str]) -> Invalid:
    return Invalid(f"there is no level {label!r}. {suggestion(label, levels)}")


def call_as_r(
    name: str,
    function: Callable[..., T],
    arguments: Sequence[Any],
    named: Iterable[tuple[str, Any]],
) -> T:
    """Calls `function` with its arguments matched as in R: by name, then the rest in order."""
    parameters = inspect.signature(function).parameters.values()
    # A trailing underscore frees a name that Python reserves.
    known = {
        p.name.rstrip("_").replace("_", "."): p
        for p in parameters
        if p.kind is not p.VAR_POSITIONAL
    }
    given: dict[str, Any] = {}
    for key, value in named:
        if (parameter := known.get(key.replace("_", "."))) is None:
            raise Invalid(f"{name}() takes no argument {key!r} here. {suggestion(key, known)}")
        if given.setdefault(parameter.name, value) is not value:
            raise Invalid(f"{name}() is given {key!r} twice")
    left = list(arguments)
    ordered = list[Any]()
    for p in parameters:
        if p.kind is p.VAR_POSITIONAL and left:
            ordered = [*ordered, *left]
            left = []
        elif p.kind is not p.KEYWORD_ONLY:
            if p.name not in given and not left and p.default is p.empty:
                raise Invalid(f"{name}() lacks its argument {p.name!r}")
            ordered.append(
                left.pop(0) if left and p.name not in given else given.pop(p.name, p.default)
            )
    if left:
        raise Invalid(f"{name}() is given too many arguments")
    return function(*ordered, **given)


TRUE = constant(True)
FALSE = constant(False)
