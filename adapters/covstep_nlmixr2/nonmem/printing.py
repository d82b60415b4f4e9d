"""Equations in NONMEM's language."""

import textwrap
from collections.abc import Callable

from covstep_nlmixr2.nonmem.code import FUNCTIONS, OPERATORS
from covstep_nlmixr2.nonmem.trees import LOGICAL
from covstep_nlmixr2.solve.program import Tree

_IN_FORTRAN = {ours: theirs for theirs, ours in (OPERATORS | FUNCTIONS).items()}
_BINDING = {
    "|": 1,
    "&": 2,
    "!": 3,
    **dict.fromkeys(LOGICAL[:6], 4),
    "+": 5,
    "-": 5,
    "*": 6,
    "/": 6,
    "^": 8,
}
_TIGHTEST = 9
_WIDTH = 100
"""NM-TRAN takes 160 characters in a line."""


def binding(tree: Tree) -> int:
    """How tightly an expression holds together without brackets."""
    if isinstance(tree, list):
        return _BINDING.get(tree[0], _TIGHTEST)
    return _BINDING["-"] if isinstance(tree, float) and tree < 0 else _TIGHTEST


def printed(tree: Tree, at_least: int = 0) -> str:
    """In brackets if it binds less tightly than `at_least`."""
    if binding(tree) < at_least:
        return f"({printed(tree)})"
    if not isinstance(tree, list):
        return tree if isinstance(tree, str) else f"{tree:.12G}"
    function, *arguments = tree
    word = _IN_FORTRAN.get(function) or str(function)
    if function not in _BINDING:
        return f"{word}({', '.join(map(printed, arguments))})"
    own = _BINDING[function]
    right = printed(arguments[-1], own + 1)
    if len(arguments) == 1:
        return word + right
    left = printed(arguments[0], own + (function == "^"))
    return f"{left} {word} {right}" if function in "+-" else f"{left}{word}{right}"


def definition(name: str, tree: Tree, unused_name: Callable[[str], str]) -> list[str]:
    """The lines that assign the tree to `name`. A condition gets a variable that an IF sets."""
    lines = []

    def as_number(part: Tree) -> Tree:
        if not isinstance(part, list):
            return part
        if part[0] not in ("ifelse", *LOGICAL):
            return [part[0], *map(as_number, part[1:])]
        test, yes, no = part[1:] if part[0] == "ifelse" else (part, 1.0, 0.0)
        condition = printed(as_condition(test))
        values = [printed(as_number(value)) for value in (yes, no)]
        is_level = isinstance(test, list) and test[0] == "==" and isinstance(test[2], float)
        variable = unused_name(f"{test[1]}_{test[2]:g}" if is_level else f"{name}_IF")
        lines.extend([f"{variable} = {values[1]}", f"IF ({condition}) {variable} = {values[0]}"])
        return variable

    def as_condition(part: Tree) -> Tree:
        if not (isinstance(part, list) and part[0] in LOGICAL):
            return ["!=", as_number(part), 0.0]
        return [part[0], *map(as_condition if part[0] in ("&", "|", "!") else as_number, part[1:])]

    last = f"{name} = {printed(as_number(tree))}"
    pieces = (
        textwrap.wrap(line, _WIDTH, break_long_words=False, break_on_hyphens=False)
        for line in [*lines, last]
    )
    return [" &\n    ".join(piece) for piece in pieces]
