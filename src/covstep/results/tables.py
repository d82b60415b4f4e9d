"""A run's tables: their columns, and building or reading each when it is first used."""

import io
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from covstep.data.safe_csv import unescape
from covstep.errors import InputError

Row = dict[str, Any]
Schema = Mapping[str, str]
"""Columns and their types. "Int64" is an integer that may be missing. A column that is added
later must be of a type that can be missing, since stored runs lack it."""
TableBuilder = Callable[[], Any]
"""Gives a table's rows, or its DataFrame."""

SCHEMAS: dict[str, Schema] = {
    "comparisons": {
        "step": "int64", "direction": "str", "effect": "str", "given": "str",
        "loglik_without": "float64", "loglik_with": "float64", "statistic": "float64",
        "df": "Int64", "p_value": "float64", "decision": "str", "reason": "str",
        "level": "float64", "log10_p": "float64", "predicted": "float64", "test": "str",
        "units": "float64", "residual_df": "float64", "replicates": "Int64",
        "critical_drop": "float64", "stage": "Int64",
    },
    "fits": {
        "effects": "str", "loglik": "float64", "parameters": "Int64", "status": "str",
        "observations": "Int64", "tolerance": "float64", "records": "str", "likelihood": "str",
        "random_effects": "str", "reason": "str", "flags": "str", "retries": "str",
        "route": "str", "units": "str", "residual_df": "str", "confirmation": "str",
    },
    "subsets": {
        "size": "int64", "effects": "str", "loglik": "float64", "aic": "float64", "bic": "float64",
    },
    "predictions": {
        "given": "str", "effect": "str", "statistic": "float64", "df": "int64", "error": "float64",
    },
    "simulations": {"given": "str", "effect": "str", "replicate": "int64", "statistic": "float64"},
    "estimates": {
        "model": "str", "name": "str", "kind": "str", "value": "float64", "se": "float64",
        "estimated": "bool", "effect": "str", "shrinkage": "float64", "low": "float64",
        "high": "float64", "p_value": "float64", "interval": "str", "plain_low": "float64",
        "plain_high": "float64", "plain_p_value": "float64", "null": "float64",
        "label": "str", "scale": "str", "df": "float64", "inflation": "float64",
        "median_unbiased": "float64", "adjusted_low": "float64", "adjusted_high": "float64",
        "adjusted_p_value": "float64",
    },
    "contrasts": {
        "effect": "str", "label": "str", "value": "float64", "low": "float64", "high": "float64",
        "scale": "str", "interval": "str", "plain_low": "float64", "plain_high": "float64",
        "verdict": "str", "df": "float64", "inflation": "float64", "median_unbiased": "float64",
        "adjusted_low": "float64", "adjusted_high": "float64",
    },
    "random_effects": {
        "model": "str", "group": "str", "level": "str", "term": "str", "value": "float64",
    },
    "residuals": {
        "row": "int64", "subject": "str", "observed": "float64", "population": "float64",
        "individual": "float64", "residual": "float64", "standardised": "float64",
        "endpoint": "str", "time": "float64",
    },
    "subjects": {"subject": "str", "covariate": "str", "value": "float64", "level": "str"},
    "endpoints": {"endpoint": "str", "subjects": "int64", "observations": "int64"},
    "covariates": {
        "covariate": "str", "time_varying": "bool", "level": "str", "subjects": "int64",
        "mean": "float64", "sd": "float64", "median": "float64", "min": "float64", "max": "float64",
    },
    "correlations": {"first": "str", "second": "str", "r": "float64"},
    "covariance": {"of estimate": "str"},
}  # fmt: skip


def typed(rows: Any, schema: Schema) -> pd.DataFrame:
    """The schema's columns, in its types, and then any others. Missing text is empty."""
    if isinstance(rows, pd.DataFrame):
        given: dict[Any, Any] = {name: cells.to_numpy() for name, cells in rows.items()}
    else:
        given = {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))}
    columns = {}
    for name in dict.fromkeys([*schema, *given]):
        cells = given.get(name, [None] * len(rows))
        kind = schema.get(name)
        if kind == "str":
            cells = np.array(cells, dtype=object)
            cells[pd.isna(cells)] = ""
        columns[name] = pd.Series(cells, dtype=kind)
    return pd.DataFrame(columns, copy=False)


def read_csv(content: bytes, schema: Schema, where: object) -> pd.DataFrame:
    # Python's float gives back exactly the number that was written, in any pandas.
    parsers: dict[str, Any] = {"str": unescape, "float64": lambda cell: float(cell or "nan")}
    converters = {column: parsers[kind] for column, kind in schema.items() if kind in parsers}
    try:
        frame = pd.read_csv(io.BytesIO(content), converters=converters)
        return typed(frame.rename(columns=unescape), schema)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot read {where}: {error}. Run the search again.") from None


class Tables(Mapping[str, pd.DataFrame]):
    """Tables by name. Most callers of a quick search never ask for most of them."""

    def __init__(self, builders: Mapping[str, TableBuilder], schemas: Mapping[str, Schema]) -> None:
        self._builders = builders
        self.schemas = schemas
        self._built: dict[str, pd.DataFrame] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._built:
            self._built[name] = typed(self._builders[name](), self.schemas.get(name, {}))
        return self._built[name]

    def __contains__(self, name: object) -> bool:
        return name in self._builders

    def __iter__(self) -> Iterator[str]:
        return iter(self._builders)

    def __len__(self) -> int:
        return len(self._builders)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, ({name: table.copy for name, table in self.items()}, self.schemas)
