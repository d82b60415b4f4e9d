"""A formula's variables on the analysis set."""

from collections.abc import Mapping, Sequence

import numpy as np

from covstep.adapter import Column, Floats, InputError, Records, listing
from covstep.adapter.toolkit import (
    Call,
    Expression,
    Name,
    Node,
    deparse,
    is_operation,
    shown,
    unbracketed,
)
from covstep_shared.formula.terms import Term

Values = Mapping[Expression, Column | Floats]
"""Each variable's levels, or its matrix with a row for each record."""


def evaluate(variable: Expression, records: Records, as_number: bool = False) -> Column | Floats:
    """A variable on the records: a factor's `Column`, or a matrix by (record, column).

    As in R, a logical value is a factor, unless it is asked for `as_number`.
    """
    if _is_declared_factor(variable, records):
        return records.columns[variable.columns[0]]
    evaluated = variable.evaluate(records.columns, records.training)
    matrix = evaluated.values.reshape(len(records), -1)
    if len(rows := records.row_numbers[~np.isfinite(matrix).all(axis=1)]):
        problem = "NaN or infinite" if evaluated.kind == "number" else "NA"
        raise InputError(
            f"{shown(variable.text)} is {problem} in rows {listing(rows)}. No record is left out "
            "for that: correct the values, or use another transform."
        )
    if evaluated.kind == "number" or (as_number and evaluated.kind == "logical"):
        return matrix
    return Column(evaluated.values, evaluated.levels or ("FALSE", "TRUE")).take(
        np.arange(len(records))
    )


def one_column(variable: Expression, records: Records, role: str) -> Floats:
    """A variable that must be one column of numbers. `role` names it in the message."""
    evaluated = evaluate(variable, records, as_number=True)
    if isinstance(evaluated, Column) and [x.upper() for x in evaluated.levels or ()] == [
        "FALSE",
        "TRUE",
    ]:
        return evaluated.values
    if isinstance(evaluated, Column) or evaluated.shape[1] > 1:
        raise InputError(f"{variable.text} is {role}, so it must be one column of numbers.")
    return evaluated[:, 0]


def _is_declared_factor(variable: Expression, records: Records) -> bool:
    tree = unbracketed(variable.tree)
    return isinstance(tree, Name) and records.columns[tree.text].levels is not None


def for_r(variable: Expression, records: Records) -> Node:
    """What makes R see the same variable, on the data as read.csv gives it."""
    tree = unbracketed(variable.tree)
    if _is_declared_factor(variable, records):
        coded = records.columns[variable.columns[0]].numbers() is not None
        return Call("factor", (tree,)) if coded else tree
    return Call("I", (tree,)) if is_operation(tree) else tree


def side_in_r(terms: Sequence[Term], records: Records) -> str:
    """The right side of a formula with just these terms."""
    texts = (":".join(deparse(for_r(variable, records)) for variable in term) for term in terms)
    return " + ".join([str(int(() in terms)), *filter(None, texts)])
