"""R's algebra of terms: + - : * / ^ and %in%."""

from collections.abc import Callable, Iterable
from typing import NoReturn

from covstep.adapter import InputError, Table
from covstep.adapter.toolkit import (
    Call,
    Chain,
    Expression,
    Literal,
    Name,
    Node,
    deparse,
    rebuilt,
    shown,
    unbracketed,
)

MAX_TERMS = 2000
Term = tuple[Expression, ...]
"""A product of variables. The empty one is the intercept."""
_OPERATORS = {"+", "-", ":", "*", "/", "^", "%in%"}


def term_text(term: Term) -> str:
    return ":".join(variable.text for variable in term) or "1"


def is_variable(node: Node) -> bool:
    """Whether a formula takes `node` whole, as one variable."""
    if isinstance(node, Chain):
        return not {symbol for symbol, _ in node.rest} <= _OPERATORS
    return not isinstance(node, Literal) and getattr(node, "function", "") not in ("(", "+", "-")


def with_variables(node: Node, change: Callable[[Node], Node]) -> Node:
    """The formula `node`, with `change` applied to each of its variables."""
    return change(node) if is_variable(node) else rebuilt(node, lambda n: with_variables(n, change))


class Terms:
    """One side of a formula, expanded into terms by the rules of R's `terms.formula`."""

    def __init__(self, tree: Node, table: Table) -> None:
        self._whole = tree
        self._table = table
        self.intercept: bool | None = None
        """None unless the formula says."""
        self.offsets: dict[Expression, None] = {}
        self.variables: dict[Node, Expression] = {}
        """By how each is written."""
        self.idle_removal = False
        """Whether it takes out a term that is not there."""
        self.terms = tuple(sorted(self._expand(tree, adding=True), key=len))
        """Lower orders first."""

    def with_intercept(self) -> tuple[Term, ...]:
        return self.terms if self.intercept is False else ((), *self.terms)

    def _refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{shown(deparse(self._whole))}: {problem}.")

    def _distinct(self, terms: Iterable[Term]) -> list[Term]:
        """The terms with repeats dropped, of terms and of variables within a term."""
        found: dict[frozenset[Expression], Term] = {}
        for term in terms:
            if (key := frozenset(term)) not in found:
                found[key] = tuple(dict.fromkeys(term))
                if len(found) > MAX_TERMS:
                    self._refuse(f"it expands to more than {MAX_TERMS:,} terms, which is the limit")
        return list(found.values())

    def _expand(self, node: Node, adding: bool) -> list[Term]:
        """The terms of `node`. Under a minus sign `adding` is false, which turns 0 and 1 about."""
        if is_variable(node):
            return self._variable(node)
        if isinstance(node, Literal):
            if node.value not in (0, 1):
                self._refuse_arithmetic(self._whole)
            self.intercept = bool(node.value) == adding
            return []
        if isinstance(node, Call):
            signed = ("+" if node.function == "(" else node.function, node.arguments[0])
            return self._sum([signed], adding)
        assert isinstance(node, Chain)
        if node.rest[0][0] in "+-":
            return self._sum([("+", node.first), *node.rest], adding)
        left = self._operand(node.first, node, adding)
        for symbol, other in node.rest:
            if symbol == "^":
                left = self._power(left, other, node)
            else:
                left = self._product(symbol, left, self._operand(other, node, adding))
        return left

    def _refuse_arithmetic(self, node: Node) -> NoReturn:
        advice = f"For arithmetic, write I({shown(deparse(node))})"
        self._refuse(f"in a formula + - * / and ^ combine terms. {advice}")

    def _operand(self, node: Node, within: Node, adding: bool) -> list[Term]:
        """The terms on one side of : * / or %in%, which may be neither a number nor an offset."""
        offsets = len(self.offsets)
        if isinstance(unbracketed(node), Literal):
            self._refuse_arithmetic(within)
        terms = self._expand(node, adding)
        if len(self.offsets) > offsets:
            self._refuse("an offset has no coefficient, so it cannot interact")
        if not terms:
            self._refuse_arithmetic(within)
        return terms

    def _variable(self, node: Node) -> list[Term]:
        if node == Name("."):
            self._refuse("a dot would take in every column, the candidates too. Name the terms")
        if isinstance(node, Chain) and node.rest[0][0] in ("|", "||"):
            self._refuse("a random term stands alone, as + (terms | group). For 'or', use I(a | b)")
        is_offset = isinstance(node, Call) and node.function == "offset"
        if isinstance(node, Call) and is_offset and (len(node.arguments) != 1 or node.named):
            self._refuse("offset() takes one argument")
        inside = node.arguments[0] if isinstance(node, Call) and is_offset else node
        variable = self.variables[node] = Expression.bind(inside, self._table)
        if is_offset:
            # As in R, an offset counts whatever its sign.
            self.offsets[variable] = None
        return [] if is_offset else [(variable,)]

    def _sum(self, parts: Iterable[tuple[str, Node]], adding: bool) -> list[Term]:
        total: dict[frozenset[Expression], Term] = {}
        for sign, node in parts:
            for term in self._expand(node, adding == (sign == "+")):
                if sign == "+":
                    total.setdefault(frozenset(term), term)
                elif total.pop(frozenset(term), None) is None:
                    self.idle_removal = True
            if len(total) > MAX_TERMS:
                break
        return self._distinct(total.values())

    def _product(self, symbol: str, left: list[Term], right: list[Term]) -> list[Term]:
        if symbol == "%in%":
            return self._product(":", left, [sum(right, ())])
        if symbol == "/":
            return self._distinct([*left, *self._product(":", [sum(left, ())], right)])
        pairs = self._distinct(a + b for a in left for b in right)
        return pairs if symbol == ":" else self._distinct([*left, *right, *pairs])

    def _power(self, base: list[Term], exponent: Node, within: Node) -> list[Term]:
        """(a + b + c)^2 and its like: all interactions up to that order."""
        order = exponent.value if isinstance(exponent, Literal) else None
        # R reads z^2 as z, which nobody means.
        if len(base) == 1 or not isinstance(order, float) or order % 1 or order < 1:
            alone = isinstance(self._whole, Chain) and self._whole.rest[0][0] in "*/"
            self._refuse_arithmetic(self._whole if alone else within)
        terms = newest = base
        for _ in range(int(order) - 1):
            before = len(terms)
            terms = self._distinct([*terms, *self._product(":", newest, base)])
            if not (newest := terms[before:]):
                break
        return terms
