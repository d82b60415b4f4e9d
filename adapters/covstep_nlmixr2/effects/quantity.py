"""One of `[report]`'s quantities: an expression in a model's variables and their exposures."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from covstep.adapter import Column, Floats, InputError, Table, suggestion
from covstep.adapter.toolkit import Call, Expression, Name, Node, parse, rebuilt

_OVER_TIME = ("auc", "max", "min")


@dataclass(frozen=True)
class Quantity:
    """Such as "cl", "100 / cl" or "max(cp) / min(cp)"."""

    text: str
    expression: Expression
    parts: Mapping[str, tuple[str, str]]
    """By each of the expression's columns: a function over time, or "", and its variable."""

    @classmethod
    def read(cls, text: str, static: Collection[str], variables: Collection[str]) -> "Quantity":
        """Parses and checks a quantity. `static` are the variables that do not change over time."""
        parts: dict[str, tuple[str, str]] = {}

        def named(node: Node) -> Node:
            function = ""
            inner = node
            if isinstance(node, Call) and node.function.lower() in _OVER_TIME:
                function = node.function.lower()
                inner = node.arguments[0] if len(node.arguments) == 1 else node
                if not isinstance(inner, Name):
                    raise InputError(f"[report]: in {text}, {function}() takes one variable.")
            if not isinstance(inner, Name):
                return rebuilt(node, named)
            if inner.text not in variables:
                hint = suggestion(inner.text, variables)
                raise InputError(f"[report]: the model has no variable {inner.text!r}. {hint}")
            if not function and inner.text not in static:
                raise InputError(
                    f"[report]: {inner.text} is no parameter. Take its auc(), max() or min()."
                )
            parts[f"{function} {inner.text}".strip()] = function, inner.text
            return Name(f"{function} {inner.text}".strip())

        tree = named(parse(text))
        if not parts:
            raise InputError(f"[report]: the quantity {text} has no variable of the model.")
        table = Table.from_frame(pd.DataFrame(0.0, [0], list(parts)))
        return cls(text, Expression.bind(tree, table), parts)

    @property
    def variables(self) -> list[str]:
        return [variable for _, variable in self.parts.values()]

    @property
    def needs_regimen(self) -> bool:
        return any(function for function, _ in self.parts.values())

    def value(self, solved: Mapping[str, Floats], times: Floats) -> Floats:
        """The quantity by subject. `solved` has each variable by (time, subject)."""
        columns = {}
        for name, (function, variable) in self.parts.items():
            curve = solved[variable]
            area = np.diff(times) @ (curve[1:] + curve[:-1]) / 2
            summaries = {
                "": curve[0],
                "auc": area,
                "max": curve.max(axis=0),
                "min": curve.min(axis=0),
            }
            columns[name] = Column(summaries[function])
        return self.expression.evaluate(columns).values
