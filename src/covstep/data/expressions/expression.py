"""An expression, bound to a table's columns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from covstep.data.columns import Column
from covstep.data.expressions.dialect import REWRITES, in_r
from covstep.data.expressions.functions import FUNCTIONS
from covstep.data.expressions.operators import INFIX, UNARY
from covstep.data.expressions.spelling_out import with_pinned_values, with_types_written_out
from covstep.data.expressions.syntax import (
    Call,
    Chain,
    Literal,
    Name,
    Node,
    deparse,
    rebuilt,
    shown,
    walk,
)
from covstep.data.expressions.vectors import (
    TRAINING,
    Invalid,
    Vector,
    call_as_r,
    constant,
    logical,
    number,
    of_column,
)
from covstep.data.table import Table
from covstep.errors import InputError, suggestion

_CONSTANTS = {"pi": number(np.pi), "Inf": number(np.inf), "NA": logical(np.nan)}
_ABBREVIATIONS: dict[Node, Node] = {Name("T"): Literal(True), Name("F"): Literal(False)}
_KNOWN = {*FUNCTIONS, *UNARY, "as.Date"}
_PACKAGES = ("base::", "stats::", "splines::")


@dataclass(frozen=True)
class Expression:
    """An expression in a table's columns.

    Two are equal when they compute the same thing in the same way, however each was spelt.
    """

    tree: Node
    """In R's spelling, with the table's own names for its columns."""
    text: str = field(compare=False)
    """As it was written."""
    columns: tuple[str, ...] = field(compare=False)

    @classmethod
    def bind(cls, written: Node, table: Table) -> "Expression":
        """Resolves each name in `written` to a column or a constant, and checks its functions."""
        text = deparse(written)
        columns = dict[str, None]()

        def bound(node: Node) -> Node:
            if isinstance(node, Call):
                named = tuple((k, _abbreviated(v, table)) for k, v in node.named)
                node = Call(node.function, node.arguments, named)
            if not isinstance(node, Name):
                return rebuilt(node, bound)
            if node.text not in table.names and node is not tree:
                if node in _ABBREVIATIONS and table.matches(node.text):
                    raise Invalid(
                        f"{node.text} may be a column or a constant. Write the column's name as "
                        "the data has it, or the constant in full"
                    )
                if node.text in _CONSTANTS or node in _ABBREVIATIONS:
                    return _abbreviated(node, table)
            name = table.names[table.find(node.text)]
            columns[name] = None
            return Name(name)

        with _explained(text):
            tree = in_r(with_pinned_values(written, table))
            _refuse_unknown(tree)
            return cls(with_types_written_out(bound(tree), table), text, tuple(columns))

    def evaluate(
        self,
        columns: Mapping[str, Column],
        training: NDArray[np.bool_] | None = None,
        size: int = 0,
    ) -> Vector:
        """The expression's value for each record.

        Means, knots and breaks come from the `training` records, if those are given. A constant is
        allowed only if `size` gives the number of records.
        """
        values = _CONSTANTS | {name: of_column(columns[name]) for name in self.columns}
        with _explained(self.text), np.errstate(all="ignore"):
            context = copy_context()
            context.run(TRAINING.set, training)
            result = context.run(_value, self.tree, values)
            if size and not self.columns and len(result) == 1:
                return replace(result, values=result.values.repeat(size))
            if not self.columns or len(result) != len(columns[self.columns[0]].values):
                raise Invalid("it does not give one value for each record")
        return result


def _abbreviated(node: Node, table: Table) -> Node:
    """TRUE for T and FALSE for F, unless a column has that name."""
    is_column = isinstance(node, Name) and node.text in table.names
    return node if is_column else _ABBREVIATIONS.get(node, node)


@contextmanager
def _explained(text: str) -> Iterator[None]:
    """Turns `Invalid` into an error for the user, which names the expression."""
    try:
        yield
    except Invalid as error:
        cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise InputError(f"{shown(text)}: {cause}") from None


def _name(call: Call) -> str:
    """The function's name, without a package that needs no naming."""
    return (
        call.function.partition("::")[2] if call.function.startswith(_PACKAGES) else call.function
    )


def _refuse_unknown(tree: Node) -> None:
    for node in walk(tree):
        if isinstance(node, Call) and (name := _name(node)) not in _KNOWN:
            raise Invalid(f"there is no function {name}. {suggestion(name, FUNCTIONS | REWRITES)}")
        for symbol, _ in node.rest if isinstance(node, Chain) else ():
            if symbol not in INFIX:
                advice = f". Write {symbol[0]}" if symbol in ("&&", "||") else ""
                raise Invalid(f"{symbol} does not work record by record{advice}")


def _value(tree: Node, values: Mapping[str, Vector]) -> Vector:
    match tree:
        case Name(name):
            return values[name]
        case Literal(value):
            return constant(value)
        case Chain(first, rest):
            total = _value(first, values)
            for symbol, node in rest:
                total = INFIX[symbol](total, _value(node, values))
            return total
        case Call(symbol, (inside,)) if symbol in UNARY:
            return UNARY[symbol](_value(inside, values))
    arguments = [_value(node, values) for node in tree.arguments]
    named = [(key, _value(node, values)) for key, node in tree.named]
    return call_as_r(_name(tree), FUNCTIONS[_name(tree)], arguments, named)
