"""Tables of likelihoods and of predictions."""

import math
from typing import Any

from covstep.adapter import (
    Basis,
    Fit,
    InputError,
    Prediction,
    Stratum,
    Table,
    read_numbers,
    suggestion,
)
from covstep.adapter.toolkit import split_names, unescape

Model = frozenset[str]

# Figures typed from a listing are rounded, commonly to 0.01 of OFV or better.
DEFAULT_TOLERANCE = 0.005
_BASIS = ("records", "likelihood", "random_effects")
_CHECKS = ("status", "observations", "tolerance", "units", "residual_df", *_BASIS)


def _texts(table: Table, name: str, required: bool = False) -> list[str]:
    """A column's cells as text. An absent column is empty, unless it is `required`."""
    if not required and not table.matches(name):
        return [""] * len(table.row_numbers)
    cells = table.cells(table.find(name))
    return ["" if gap else unescape(str(cell).strip()) for cell, gap in zip(cells, cells.isna())]


def _numbers(table: Table, name: str, required: bool = False) -> list[Any]:
    if not required and not table.matches(name):
        return [None] * len(table.row_numbers)
    values = read_numbers(table, name).values.tolist()
    return [None if math.isnan(value) else value for value in values]


def _counts(table: Table, name: str, required: bool = False) -> list[Any]:
    values = _numbers(table, name, required)
    for row, value in zip(table.row_numbers, values):
        if value is not None and (value < 0 or value % 1):
            raise InputError(f"{table.source}, row {row}: {name} must be a count, not {value:g}.")
    return [None if value is None else int(value) for value in values]


def _logliks(table: Table) -> list[float | None]:
    if table.matches("loglik"):
        return _numbers(table, "loglik")
    if table.matches("ofv"):
        return [None if ofv is None else -ofv / 2 for ofv in _numbers(table, "ofv")]
    raise InputError(f"{table.source} needs a column `loglik`, or `ofv` for -2 loglik.")


def _model(cell: str) -> Model:
    return frozenset(split_names(cell))


def read_fits(table: Table, forced: Model) -> dict[Model, Fit]:
    """By model, less the `forced` effects, its fit."""
    for name in table.names:
        # A misspelt `status` would let a failed fit pass for a good one.
        hint = suggestion(name, (check for check in _CHECKS if not table.matches(check)), 0.8)
        if hint.startswith("Did"):
            raise InputError(f"{table.source} has a column {name!r}. {hint}")
    rows = zip(
        table.row_numbers,
        _texts(table, "effects", required=True),
        _logliks(table),
        _counts(table, "parameters", required=True),
        zip(*(_texts(table, name) for name in _BASIS), _counts(table, "observations")),
        _numbers(table, "tolerance"),
        zip(*(_texts(table, name) for name in ("status", "reason", "flags"))),
        zip(_texts(table, "units"), _texts(table, "residual_df")),
    )
    fits: dict[Model, Fit] = {}
    for row, effects, loglik, parameters, basis, tolerance, (status, reason, flags), strata in rows:
        where = f"{table.source}, row {row}"
        if status.lower() not in ("", "converged", "failed"):
            raise InputError(f"{where}: status must be converged or failed, not {status!r}.")
        failed = status.lower() == "failed"
        if not failed and None in (loglik, parameters):
            raise InputError(
                f"{where} lacks its likelihood or parameter count. Fill it in, or set its `status` "
                "to failed."
            )
        fit = Fit(
            loglik,
            parameters,
            Basis(basis[0] or None, basis[1] or None, basis[2] or None, basis[3]),
            DEFAULT_TOLERANCE if tolerance is None else abs(tolerance),
            failure=(reason or "it is recorded as failed") if failed else "",
            flags=tuple(filter(None, flags.split("; "))),
            strata=_strata(where, split_names(effects), strata, table.decimal),
        )
        if fits.setdefault(_model(effects) - forced, fit) != fit:
            label = effects or "the base model"
            raise InputError(f"{where} gives a second, different fit of {label}. Keep one.")
    return fits


def _strata(
    where: str, effects: list[str], given: tuple[str, str], decimal: str | None
) -> dict[str, Stratum]:
    """A row's strata. Each `given` cell holds one number for all the effects, or one for each."""
    cells = [cell.replace(decimal or ".", ".").split() for cell in given]
    if not any(cells):
        return {}
    try:
        pairs = zip(effects, *(c * len(effects) if len(c) == 1 else c for c in cells), strict=True)
        found = {name: Stratum(float(n), float(v)) for name, n, v in pairs if n != "NA"}
        if all(0 <= one.residual_df <= one.units > 0 for one in found.values()):
            return found
    except ValueError:
        pass
    raise InputError(
        f"{where}: `units` and `residual_df` each need one number, or one for each effect, and the "
        "df cannot exceed the units."
    )


def read_simulations(table: Table) -> dict[tuple[Model, str, int], float | None]:
    """The null drops, by the smaller model, the added effect and the replicate."""
    given = map(_model, _texts(table, "given", True))
    keys = zip(given, _texts(table, "effect", True), _counts(table, "replicate", True))
    return dict(zip(keys, _numbers(table, "statistic", True)))


def read_predictions(table: Table) -> dict[tuple[Model, str], Prediction]:
    """The shortcut's predictions, by the parent model and the added effect."""
    if not len(table.row_numbers):
        return {}
    keys = zip(map(_model, _texts(table, "given", True)), _texts(table, "effect", True))
    values = zip(
        _numbers(table, "statistic", True), _counts(table, "df", True), _numbers(table, "error")
    )
    return {key: Prediction(*value) for key, value in zip(keys, values) if None not in value[:2]}
