"""The factors of a term: a column, or an expression in columns and known functions."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from scipy.interpolate import CubicSpline

from covstep.adapter import Column, Floats, InputError, Records, listing, suggestion


@dataclass(frozen=True)
class Factor:
    text: str
    columns: tuple[str, ...]
    code: str | None = None
    """Python, in which the columns are _0, _1, ... None for a bare column."""

    @property
    def key(self) -> str:
        return self.text.casefold()

    @property
    def is_label(self) -> bool:
        return self.code is None or bool(re.fullmatch(r"(C|factor)\(_0\)", self.code))


def _natural_spline(x: Floats, df: int = 3) -> Floats:
    """With the intercept, this spans R's ns(x, df): knots at the quantiles."""
    knots = np.quantile(x, np.linspace(0, 1, df + 1))
    return CubicSpline(knots, np.eye(df + 1)[:, 1:], bc_type="natural")(x)


def _categorical(x: Any, reference: Any = None, levels: Any = None) -> Column:
    def label(value: Any) -> str:
        return f"{value:.15g}" if isinstance(value, float) else str(value)

    codes, found = pd.factorize(np.asarray(x), sort=True)
    labels = [label(value) for value in found.tolist()]
    wanted = levels[0] if reference is None and levels else reference
    first = labels.index(label(wanted)) if label(wanted) in labels else 0
    order = [first, *(i for i in range(len(labels)) if i != first)]
    return Column(np.argsort(order)[codes].astype(float), tuple(labels[i] for i in order))


_NUMPY = "log log2 log10 log1p exp expm1 sqrt abs sin cos tan tanh floor round".split()
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NUMPY},
    **{name: TRANSFORMS[name] for name in ("bs", "cr", "cc", "poly", "scale", "center")},
    **{"pmin": np.minimum, "pmax": np.maximum, "ifelse": np.where, "ns": _natural_spline},
    **{"C": _categorical, "factor": _categorical, "standardize": TRANSFORMS["scale"]},
    "I": lambda x: x,
    "offset": lambda x: x,
    "Treatment": lambda reference=None: reference,
}
# Other contrasts span the same columns, so they change no test.
_CONSTANTS = {"TRUE": True, "FALSE": False, **dict.fromkeys(("Sum", "Helmert", "Diff", "Poly"))}
_TOKEN = re.compile(
    r"""("[^"]*"|'[^']*')|`([^`]*)`|(?<![\w.])([^\W\d][\w.]*)(\s*(?:\(|=(?!=)))?|\^"""
)


def column_factor(name: str) -> Factor:
    return Factor(name if re.fullmatch(r"[^\W\d][\w.]*", name) else f"`{name}`", (name,))


def expression_factor(text: str) -> Factor:
    columns: list[str] = []

    def translate(match: re.Match[str]) -> str:
        string, quoted, name, follows = match.groups()
        if match[0] == "^":
            return "**"
        if string or name in (*_CONSTANTS, "True", "False", "None", "np.pi"):
            return match[0]
        if follows and "=" in follows:
            return match[0]
        if follows:
            name = name.removeprefix("as.").replace("numpy.", "np.")
            ufunc = name.startswith("np.") and getattr(np, name[3:], None)
            if name not in FUNCTIONS and not isinstance(ufunc, np.ufunc) and name != "np.where":
                raise InputError(
                    f"{text}: there is no function {name}. {suggestion(name, FUNCTIONS)}"
                )
            return name + follows
        if (column := name or quoted) not in columns:
            columns.append(column)
        return f"_{columns.index(column)}"

    code = _TOKEN.sub(translate, text).strip()
    try:
        nodes = list(ast.walk(ast.parse(code, mode="eval")))
    except SyntaxError:
        nodes = []
    attributes = (n.value for n in nodes if isinstance(n, ast.Attribute))
    if not nodes or not columns or any(getattr(v, "id", "") != "np" for v in attributes):
        raise InputError(
            f"{text!r} is not a column or an expression in columns. "
            "Inside a formula, put a name with spaces or symbols in backticks."
        )
    return column_factor(columns[0]) if code == "_0" else Factor(text, tuple(columns), code)


def evaluate(factor: Factor, records: Records) -> Column | Floats:
    """Levels, or a matrix with a row for each record."""
    columns = [records.columns[name] for name in factor.columns]
    if factor.code is None or (factor.is_label and columns[0].levels):
        return columns[0] if columns[0].levels else columns[0].values[:, None]
    names: dict[str, Any] = {"__builtins__": {}, "np": np, **FUNCTIONS, **_CONSTANTS}
    for index, column in enumerate(columns):
        numbers = column.numbers()
        names[f"_{index}"] = np.array(column.labels()) if numbers is None else numbers
    try:
        with np.errstate(all="ignore"):
            # The code is the plan's, with every name checked. No cell or column name is in it.
            value = eval(factor.code, names)
            if isinstance(value, Column):
                return value
            value = getattr(value, "__wrapped__", value)
            if isinstance(value, Mapping):
                value = np.column_stack(
                    [v for k, v in value.items() if not str(k).startswith("__")]
                )
            matrix = np.asarray(value, dtype=float).reshape(len(records), -1)
    except Exception as error:
        raise InputError(f"{factor.text} cannot be computed: {error}") from None
    if len(rows := records.row_numbers[~np.isfinite(matrix).all(axis=1)]):
        raise InputError(
            f"{factor.text} is NaN or infinite in rows {listing(rows)}. No record is left out for "
            "that: correct the values, or use another transform."
        )
    return matrix
