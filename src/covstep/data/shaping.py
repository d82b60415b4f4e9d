"""What `[data]` does to a table before any backend reads it: rename, derive, and leave out rows."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covstep.data.codes import missing_codes, refuse_codes
from covstep.data.columns import Column, read_as_it_is
from covstep.data.comments import without_comments
from covstep.data.expressions.expression import Expression
from covstep.data.expressions.syntax import Chain, Literal, Name, Node, deparse, parse, walk
from covstep.data.expressions.vectors import Vector
from covstep.data.table import Table, fold
from covstep.errors import InputError, listing
from covstep.plan import DataSection

Mask = NDArray[np.bool_]


def shaped(table: Table, options: DataSection) -> Table:
    """The table after comment rows, `rename`, `derive` and `ignore`."""
    table = without_comments(_renamed(table, options.rename), options)
    if not (options.derive or options.ignore):
        return table
    # Rows that will be left out may hold anything, so conditions go as early as they can.
    derived = set(map(fold, options.derive))
    used = np.ones(len(table.row_numbers), dtype=bool)
    late = [
        text
        for text in options.ignore
        if any(isinstance(node, Name) and fold(node.text) in derived for node in walk(parse(text)))
    ]
    holds: dict[str, Mask] = {}
    for text in (text for text in options.ignore if text not in late):
        holds[text] = _condition(table, text, options, used)
        used = used & ~holds[text]
    for name, text in options.derive.items():
        table = table.with_column(name, _derived(table, name, text, options, used))
        table = replace(table, notes=(*table.notes, f"{name} is derived as {text}."))
    for text in late:
        holds[text] = _condition(table, text, options, used)
        used = used & ~holds[text]
    if not used.any():
        counts = "; ".join(f"{text} in {rows.sum():,}" for text, rows in holds.items())
        raise InputError(f"{table.source}: `ignore` leaves no row ({counts}).")
    return replace(table.take(np.flatnonzero(used)), ignored=(table, holds))


def _renamed(table: Table, wanted: Mapping[str, str]) -> Table:
    new = {table.find(old): name.strip() for old, name in wanted.items()}
    if len(new) < len(wanted):
        raise InputError(f"[data]: `rename` gives one column two names: {listing(wanted)}.")
    names = tuple(new.get(index, name) for index, name in enumerate(table.names))
    for name in (name for name in new.values() if list(map(fold, names)).count(fold(name)) > 1):
        raise InputError(
            f"[data]: after `rename` two columns are called {name}. Rename the other too."
        )
    return replace(table, names=names)


def _value(table: Table, text: str, options: DataSection, used: Mask, key: str) -> Vector:
    """Evaluates an expression of the plan's `key`. Only the rows still `used` are checked.

    A code for a missing value is NA, unless the expression itself names it.
    """
    try:
        expression = Expression.bind(parse(text), table)
        columns = dict[str, Column]()
        literals = [node.value for node in walk(expression.tree) if isinstance(node, Literal)]
        named = [*literals, *(-x for x in literals if isinstance(x, float))]
        for name in expression.columns:
            codes = [code for code in missing_codes(table, name, options) if code not in named]
            column = columns[name] = read_as_it_is(table, name, codes, used)
            if key == "ignore" and _asks_for_codes(expression.tree, name, column):
                others = [code for code in codes if isinstance(code, str) or code > 0]
                columns[name] = read_as_it_is(table, name, others, used)
            if key != "ignore":
                asked = np.where(used & ~np.isin(column.values, named), column.values, np.nan)
                refuse_codes(table, name, replace(column, values=asked), options)
        result = expression.evaluate(columns, size=len(used))
    except InputError as error:
        raise InputError(f"[data] {key}: {error}") from None
    if result.values.ndim > 1:
        raise InputError(f"[data] {key}: {text} gives several columns.")
    if not result.is_labelled and key != "ignore":
        known = np.all([~np.isnan(column.values) for column in columns.values()], axis=0)
        meant = bool(re.search(r"\bNA\b", text))
        undefined = np.isinf(result.values) | (np.isnan(result.values) & known & (not meant))
        if len(rows := table.row_numbers[undefined & used]):
            raise InputError(
                f"[data] {key}: {text} is not a number in rows {listing(rows)} of {table.source}. "
                "Say what is meant there, as in ifelse(DV > 0, log(DV), NA)."
            )
    return result


def _asks_for_codes(tree: Node, name: str, column: Column) -> bool:
    """Whether the expression is about codes such as -99: WT < 0, where no real value is below 0."""
    if column.levels is not None or (column.values < 0).any():
        return False
    for node in walk(tree):
        if isinstance(node, Chain) and node.rest[0][0] in ("<", "<=", ">", ">="):
            sides = {deparse(node.first), deparse(node.rest[0][1])}
            limits = sides - {deparse(Name(name))}
            if len(limits) == 1 and re.fullmatch(r"0|-[\d.]+", limits.pop()):
                return True
    return False


def _condition(table: Table, text: str, options: DataSection, used: Mask) -> Mask:
    """The rows in which a condition of `ignore` holds. One that is NA does not."""
    result = _value(table, text, options, used, "ignore")
    if result.kind != "logical":
        raise InputError(f'[data] ignore: {text} is not a condition, such as "FLAG == 1".')
    return np.asarray(result.values == 1)


def _derived(
    table: Table, name: str, text: str, options: DataSection, used: Mask
) -> "pd.Series[Any]":
    result = _value(table, text, options, used, f"derive, {name}")
    if not result.is_labelled:
        return pd.Series(result.values)
    codes = np.nan_to_num(result.values, nan=-1).astype(int)
    labels = pd.Series(pd.Categorical.from_codes(codes, pd.Index(result.levels)))
    return labels if result.kind == "factor" else labels.astype("string")
