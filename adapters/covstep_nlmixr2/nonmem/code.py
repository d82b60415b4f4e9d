"""The statements of $PK, $DES, $ERROR and $PRED, with what $ABBREVIATED replaces in them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import lark

from covstep_nlmixr2.nonmem.stream import Span, Stream, fortran_number, parser
from covstep_nlmixr2.nonmem.trees import call, total
from covstep_nlmixr2.solve.program import Tree

OPERATORS = {
    ".EQ.": "==", ".NE.": "!=", ".LT.": "<", ".LE.": "<=", ".GT.": ">", ".GE.": ">=",
    ".AND.": "&", ".OR.": "|", ".NOT.": "!", "**": "^",
}  # fmt: skip
"""R's names for Fortran's."""
_OTHER_OPERATORS = {".EQN.": "==", ".NEN.": "!=", "/=": "!="}
FUNCTIONS = {
    **{name.upper(): name for name in "exp log log10 sqrt abs sin cos tan asin acos atan".split()},
    "TANH": "tanh", "MIN": "min", "MAX": "max", "PHI": "phi", "GAMLN": "lgamma",
}  # fmt: skip
_SMALL = 2.8e-103
"""NONMEM's SMALLZ, which its protected functions keep their arguments above."""
_WRITTEN_OUT = {
    "MOD": "X - Y*INT(X/Y)",
    "PEXP": "EXP(MIN(X, 100))",
    "PLOG": f"LOG(MAX(X, {_SMALL}))",
    "PLOG10": f"LOG10(MAX(X, {_SMALL}))",
    "PSQRT": "SQRT(MAX(X, 0))",
    "PNP": f"MAX(X, {_SMALL})",
    "PNG": "MAX(X, 0)",
}
_REPLACE = re.compile(r"\bREP\w*\s+(\w+)\s*(?:\(([^()]*)\))?\s*=\s*(\w+\s*\([^()]*\)|[^\s,]+)")
_RANGE = re.compile(r"(\d+)(?:\s*(?::|TO)\s*(\d+)(?:\s*BY\s*(\d+))?)?")


@dataclass(frozen=True)
class Assignment:
    """Its target is a name such as CL or DADT(1)."""

    target: str
    tree: Tree
    span: Span
    value_span: Span


@dataclass(frozen=True)
class Branching:
    """IF and ELSE. An ELSE IF is a branching of its own, within `otherwise`."""

    test: Tree
    then: "list[Statement]"
    otherwise: "list[Statement]"
    span: Span


@dataclass(frozen=True)
class Loop:
    """DO WHILE."""

    body: "list[Statement]"
    span: Span


@dataclass(frozen=True)
class Command:
    """Anything else: CALL, EXIT, a line of verbatim code, or one such as (ONLY OBSERVATIONS)."""

    text: str
    span: Span


Statement = Assignment | Branching | Loop | Command


def assignments(statements: list[Statement]) -> Iterator[Assignment]:
    """Those at any depth, in order."""
    for statement in statements:
        match statement:
            case Assignment():
                yield statement
            case Branching():
                yield from assignments(statement.then + statement.otherwise)
            case Loop():
                yield from assignments(statement.body)


def expression(text: str) -> Tree:
    """A formula of covstep's own, in NONMEM's language."""
    return _Reader(0, {}).transform(parser("code").parse(text, "expression"))  # type: ignore[no-any-return]


def read_code(stream: Stream, name: str, replaced: Mapping[str, Tree]) -> list[Statement]:
    """The statements of the records of this name."""
    return [
        statement
        for record in stream.named(name)
        for statement in _Reader(record.body.start, replaced).transform(
            stream.parse(record.body, "block")
        )
    ]


def replacements(stream: Stream) -> dict[str, Tree]:
    """By name, what $ABBREVIATED's REPLACE puts in its place."""
    replaced: dict[str, Tree] = {}
    for record in stream.named("ABBREVIATED"):
        text = re.sub(r";.*", "", stream.text[slice(*record.body)]).upper()
        if re.search(r"\b(INTEGER|FUNCTION|VECTOR)\b", text):
            stream.refuse(record.start, "INTEGER, FUNCTION or VECTOR in $ABBREVIATED")
        for name, inside, value in _REPLACE.findall(text):
            labels = [label.strip() for label in inside.split(",")]
            keys = [f"{name}({label})" for label in labels] if inside else [name]
            array, _, listed = value.partition("(")
            members: list[Tree] = [f"{array.strip()}({number})" for number in _numbers(listed)]
            if not listed and re.fullmatch(r"[\w.+-]+", value):
                members = [value if (number := fortran_number(value)) is None else number]
            if len(members) == len(keys):
                replaced |= dict(zip(keys, members))
            elif len(keys) == 1 and inside and members:
                # ETA(OCC_CL)=ETA(3,4) is ETA(3) where the data item OCC is 1, and ETA(4) at 2.
                item = f"item {inside.strip()}"
                picks = enumerate(members, 1)
                replaced[keys[0]] = total(["*", ["==", item, float(n)], one] for n, one in picks)
            else:
                stream.refuse(record.start, f"REPLACE {keys[0]}={value}")
    return replaced


def _numbers(listed: str) -> Iterator[int]:
    """From a list such as 3,4 or 4 TO 10 BY 3."""
    for first, last, step in _RANGE.findall(listed):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


@lark.v_args(meta=True)
class _Reader(lark.Transformer[lark.Token, Any]):
    """From the parser's tree to statements. A method is called for each rule of the grammar."""

    def __init__(self, offset: int, replaced: Mapping[str, Tree]) -> None:
        super().__init__()
        self._offset = offset
        self._replaced = replaced

    def _span(self, meta: Any) -> Span:
        return Span(self._offset + meta.start_pos, self._offset + meta.end_pos)

    def block(self, _: Any, statements: list[Statement]) -> list[Statement]:
        return statements

    def assignment(self, meta: Any, parts: list[Any]) -> Assignment:
        target, equals, tree = parts
        span = self._span(meta)
        return Assignment(str(target), tree, span, Span(self._offset + equals.end_pos, span.end))

    def command(self, meta: Any, parts: list[Any]) -> Command:
        return Command(parts[0].strip(), self._span(meta))

    verbatim = command
    calling = command

    def one_line_if(self, meta: Any, parts: list[Any]) -> Branching:
        return Branching(parts[0], parts[1:], [], self._span(meta))

    def block_if(self, meta: Any, parts: list[Any]) -> Statement:
        otherwise: list[Statement] = parts[-1] or []
        for test, then in reversed(list(zip(parts[:-1:2], parts[1:-1:2]))):
            otherwise = [Branching(test, then, otherwise, self._span(meta))]
        return otherwise[0]

    def loop(self, meta: Any, parts: list[Any]) -> Loop:
        return Loop(parts[1], self._span(meta))

    def binary(self, _: Any, parts: list[Any]) -> Tree:
        left, operator, right = parts
        return [(OPERATORS | _OTHER_OPERATORS).get(operator, str(operator)), left, right]

    def unary(self, _: Any, parts: list[Any]) -> Tree:
        return call(OPERATORS.get(parts[0], str(parts[0])), parts[1])

    def bracketed(self, _: Any, parts: list[Tree]) -> Tree:
        return parts[0]

    def number(self, _: Any, parts: list[str]) -> Tree:
        return fortran_number(parts[0]) or 0.0

    def name(self, _: Any, parts: list[str]) -> Tree:
        return self._replaced.get(parts[0], str(parts[0]))

    def reference(self, _: Any, parts: list[Any]) -> Tree:
        """A call of a function, or an element such as THETA(2), which becomes a name."""
        name, *arguments = parts
        # DEXP, DLOG and so on are the same functions.
        if function := FUNCTIONS.get(name) or FUNCTIONS.get(name.removeprefix("D")):
            return [function, *arguments]
        if name == "INT":
            return ["ifelse", ["<", arguments[0], 0.0], ["ceil", *arguments], ["floor", *arguments]]
        if name in _WRITTEN_OUT:
            formula = parser("code").parse(_WRITTEN_OUT[name], "expression")
            return _Reader(0, dict(zip("XY", arguments))).transform(formula)  # type: ignore[no-any-return]
        if any(isinstance(argument, list) for argument in arguments):
            return [str(name), *arguments]
        indices = ",".join(f"{one:g}" if isinstance(one, float) else one for one in arguments)
        is_diagonal = name in ("OMEGA", "SIGMA") and len(arguments) == 1
        element = f"{name}({indices},{indices})" if is_diagonal else f"{name}({indices})"
        return self._replaced.get(element, re.sub(r"^ERR\(", "EPS(", element))
