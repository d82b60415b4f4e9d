"""What R takes from a column's type or from a fit, written into the expression itself.

The expression then means the same on plain values, and on a file that has lost the types.
"""

from contextlib import suppress
from typing import Any

import pandas as pd

from covstep.data.expressions.operators import COMPARISONS
from covstep.data.expressions.syntax import (
    Call,
    Chain,
    Literal,
    Name,
    Node,
    deparse,
    is_operation,
    parse,
    rebuilt,
)
from covstep.data.expressions.vectors import Invalid
from covstep.data.files import cell_text
from covstep.data.table import Table
from covstep.data.typed import in_days, is_date, is_factor

_AS_CODES = ("as.numeric", "as.double", "as.integer")


def with_pinned_values(tree: Node, table: Table) -> Node:
    """The tree with each part that a given fit has worked out replaced by the fit's value."""
    if not table.pinned:
        return tree
    with suppress(KeyError):
        found = parse(table.pinned[deparse(tree)])
        return Call("(", (found,)) if is_operation(found) else found
    return rebuilt(tree, lambda node: with_pinned_values(node, table))


def with_types_written_out(tree: Node, table: Table) -> Node:
    """The tree with a factor's levels and any date written out as values.

    Each column in `tree` must have the table's own name.
    """
    match tree:
        case Call(function, (Name(name),), ()) if function in _AS_CODES and name in table.names:
            if is_factor(cells := _cells(table, name)):
                levels = Call("c", tuple(Literal(cell_text(x)) for x in cells.cat.categories))
                return Call(function, (Call("factor", (Name(name),), (("levels", levels),)),))
        case Call("as.Date", (Literal(str(text)),), ()):
            return _day(text)
        case Call("as.Date"):
            raise Invalid("as.Date() takes one date here, as in as.Date('2020-01-31')")
        case Chain(Name(name), ((symbol, Literal(str(text))),)) if symbol in COMPARISONS:
            if name in table.names and is_date(_cells(table, name)):
                return Chain(Name(name), ((symbol, _day(text)),))
    return rebuilt(tree, lambda node: with_types_written_out(node, table))


def _cells(table: Table, name: str) -> "pd.Series[Any]":
    return table.cells(table.find(name))


def _day(text: str) -> Literal:
    try:
        return Literal(float(in_days(pd.to_datetime(pd.Series([text]), format="ISO8601"))[0]))
    except ValueError:
        raise Invalid(f"{text!r} is not a date, such as '2020-01-31'") from None
