"""What R needs for a plain fit of the final model. See R/refit.R."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from covstep.adapter import Column, InputError, Records, Table
from covstep.adapter.toolkit import Call, Chain, Name, Node, read_as_it_is


def data_for_refit(table: Table, records: Records, whole: bool) -> Mapping[str, Column]:
    """The analysis set. If `whole`, with the table's other columns, for update() to use."""
    rows = np.searchsorted(table.row_numbers, records.row_numbers)
    columns = dict[str, Column]()
    for name in filter(None, table.names) if whole else filter(table.matches, records.columns):
        if (column := records.columns.get(name)) is None:
            with suppress(InputError):
                columns[name] = read_as_it_is(table, name).take(rows)
            continue
        # The formula makes factors of numeric codes, and may also compute with them.
        is_factor = table.cells(table.find(name)).dtype == "category"
        numbers = None if is_factor else column.numbers()
        columns[name] = column if numbers is None else Column(numbers)
    return columns


def as_call(node: Node) -> dict[str, Any]:
    """An expression as nested values, from which R builds a call without parsing any text."""
    if isinstance(node, Name):
        return {"name": node.text}
    if isinstance(node, Chain):
        call = as_call(node.first)
        for symbol, other in node.rest:
            call = {"call": symbol, "arguments": [call, as_call(other)], "names": ["", ""]}
        return call
    if isinstance(node, Call):
        pairs = [*(("", argument) for argument in node.arguments), *node.named]
        arguments = [as_call(argument) for _, argument in pairs]
        return {"call": node.function, "arguments": arguments, "names": [key for key, _ in pairs]}
    return {"value": node.value}
