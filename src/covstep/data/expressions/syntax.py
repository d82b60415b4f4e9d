"""R's expression syntax: text to a tree, and back."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from covstep.errors import InputError

MAX_LENGTH = 100_000
MAX_DEPTH = 60


@dataclass(frozen=True)
class Name:
    """A column, or a constant such as pi."""

    text: str


@dataclass(frozen=True)
class Literal:
    """TRUE, FALSE, a number, or text in quotes."""

    value: bool | float | str


@dataclass(frozen=True)
class Call:
    """A function's call, a prefix operator, or "(" for brackets."""

    function: str
    arguments: tuple["Node", ...]
    named: tuple[tuple[str, "Node"], ...] = ()


@dataclass(frozen=True)
class Chain:
    """Infix operators of one precedence, from the left. Flat, so that a long sum is not deep."""

    first: "Node"
    rest: tuple[tuple[str, "Node"], ...]


Node = Name | Literal | Call | Chain

_COMPARISON = 5
_SPECIAL = 8
_POWER = 11
# R's precedence. A higher level binds more tightly.
_INFIX = {
    "~": 1, "|": 2, "||": 2, "&": 3, "&&": 3,
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), _COMPARISON),
    "+": 6, "-": 6, "*": 7, "/": 7, ":": 9, "^": _POWER,
}  # fmt: skip
PREFIX = {"!": 4, "+": 10, "-": 10}
_RESPELT = {"**": "^", "//": "%/%", "%": "%%"}
_LOGICAL = {"TRUE": True, "FALSE": False, "True": True, "False": False}
_PLAIN_NAME = r"(?:[^\W\d_]|\.(?!\d))[\w.]*"
_RESERVED = {*_LOGICAL, *"if else repeat while function for next break in NULL NA Inf NaN".split()}
_TOKEN = re.compile(
    rf"""\s*(?:
      (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)L?(?![\w.])
    | (?P<name>(?:{_PLAIN_NAME}::)?(?:{_PLAIN_NAME}|_[\w.]*))
    | `(?P<quoted>[^`]+)`
    | (?P<string>"(?:[^"\\]|\\["'\\])*"|'(?:[^'\\]|\\["'\\])*')
    | (?P<symbol>%in%|%/%|%%|%\w+%|\*\*|//|<-|[<>=!]=|&&|\|\||[-+*/^:~|&!<>=%(),\[\]])
    | (?P<other>\S)
    )""",
    re.VERBOSE,
)


def shown(text: str) -> str:
    """The text, cut short enough for a message."""
    return text if len(text) <= 200 else f"{text[:150]} ... {text[-40:]}"


def parse(text: str) -> Node:
    if len(text) > MAX_LENGTH:
        raise InputError(f"{shown(text)!r} is longer than {MAX_LENGTH:,} characters, the limit.")
    parser = _Parser(text)
    tree = parser.expression(0)
    parser.expect("")
    return tree


class _Parser:
    """A parser by precedence climbing. `tokens` is a stack, with the next one last."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.depth = 0
        found = ((m.lastgroup or "", m[m.lastgroup or 0]) for m in _TOKEN.finditer(text))
        self.tokens = [("symbol", ""), *reversed(list(found))]

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{shown(self.text)!r} cannot be read: {problem}.")

    def unexpected(self) -> NoReturn:
        if not (token := self.tokens[-1][1]):
            self.refuse("it ends too soon. Check its brackets")
        advice = {"=": "Compare with ==", "<-": "Write < - with a space"}.get(
            token, "Put a name with spaces or symbols in backticks"
        )
        self.refuse(f"{token!r} is unexpected. {advice}")

    def symbol(self, ahead: int = 1) -> str | None:
        """The token that is so many `ahead`, if it is a symbol."""
        kind, token = self.tokens[-min(ahead, len(self.tokens))]
        return _RESPELT.get(token, token) if kind == "symbol" else None

    def takes(self, symbol: str) -> bool:
        """Consumes the next token if it is this symbol."""
        return self.symbol() == symbol and bool(self.tokens.pop())

    def expect(self, symbol: str) -> None:
        if not self.takes(symbol):
            self.unexpected()

    def level(self) -> int:
        """The precedence of the next token, or 0 if it is no infix operator."""
        symbol = self.symbol() or ""
        return _SPECIAL if symbol.startswith("%") else _INFIX.get(symbol, 0)

    def expression(self, above: int) -> Node:
        """Reads an expression whose operators have a precedence `above` this."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            self.refuse(f"it nests more than {MAX_DEPTH} deep, which is the limit")
        tree = self.operand()
        while (level := self.level()) > above:
            rest = []
            while self.level() == level:
                operator = self.symbol() or ""
                self.tokens.pop()
                # ^ alone groups from the right.
                rest.append((operator, self.expression(level - (level == _POWER))))
            if level == _COMPARISON and len(rest) > 1:
                self.refuse("comparisons do not chain. Join them with &")
            tree = Chain(tree, tuple(rest))
        self.depth -= 1
        return tree

    def operand(self) -> Node:
        kind, token = self.tokens[-1]
        if kind == "other" or (kind == "symbol" and token not in (*PREFIX, "(", "[")):
            self.unexpected()
        self.tokens.pop()
        if kind == "number":
            return Literal(float(token))
        if kind == "string":
            return Literal(re.sub(r"\\(.)", r"\1", token[1:-1]))
        if kind == "name" and self.takes("("):
            return self.call(token, ")")
        if kind != "symbol":
            return Literal(_LOGICAL[token]) if kind == "name" and token in _LOGICAL else Name(token)
        if token == "[":
            return self.call("c", "]")
        inside = self.expression(PREFIX.get(token, 0))
        if token == "(":
            self.expect(")")
        return Call(token, (inside,))

    def call(self, function: str, closer: str) -> Call:
        arguments: list[Node] = []
        named: list[tuple[str, Node]] = []
        while not self.takes(closer):
            if arguments or named:
                self.expect(",")
            if self.tokens[-1][0] == "name" and self.symbol(2) == "=":
                name = self.tokens.pop()[1]
                _ = self.tokens.pop()
                named.append((name, self.expression(0)))
            else:
                arguments.append(self.expression(0))
        return Call(function, tuple(arguments), tuple(named))


def deparse(tree: Node) -> str:
    """The tree as R's text. It keeps its own brackets, so none need be added."""
    match tree:
        case Name(text):
            plain = re.fullmatch(_PLAIN_NAME, text) and text not in _RESERVED - {"NA", "Inf"}
            return text if plain else "`" + re.sub(r"([\\`])", r"\\\1", text) + "`"
        case Literal(bool(value)):
            return str(value).upper()
        case Literal(str(value)):
            return json.dumps(value, ensure_ascii=False)
        case Literal(value):
            return repr(value).removesuffix(".0")
        case Call(function, arguments) if function in PREFIX:
            return function + deparse(arguments[0])
        case Call(function, arguments, named):
            parts = [*map(deparse, arguments), *(f"{k} = {deparse(v)}" for k, v in named)]
            return f"{function.removesuffix('(')}({', '.join(parts)})"
        case Chain(first, rest):
            spaced = ((op if op in "^:/" else f" {op} ") + deparse(node) for op, node in rest)
            return deparse(first) + "".join(spaced)


def rebuilt(tree: Node, change: Callable[[Node], Node]) -> Node:
    """`tree` with `change` applied to each of its children."""
    match tree:
        case Call(function, arguments, named):
            return Call(
                function, tuple(map(change, arguments)), tuple((k, change(v)) for k, v in named)
            )
        case Chain(first, rest):
            return Chain(change(first), tuple((op, change(node)) for op, node in rest))
    return tree


def walk(tree: Node) -> Iterator[Node]:
    """The tree, and all the nodes below it."""
    yield tree
    match tree:
        case Call(_, arguments, named):
            children = [*arguments, *(node for _, node in named)]
        case Chain(first, rest):
            children = [first, *(node for _, node in rest)]
        case _:
            children = []
    for child in children:
        yield from walk(child)


def unbracketed(tree: Node) -> Node:
    while isinstance(tree, Call) and tree.function == "(":
        tree = tree.arguments[0]
    return tree


def is_operation(tree: Node) -> bool:
    """Whether an operator is outermost, which a formula would read in its own way."""
    tree = unbracketed(tree)
    return isinstance(tree, Chain) or (isinstance(tree, Call) and tree.function in PREFIX)
