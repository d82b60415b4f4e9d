"""Expressions as trees with R's names for functions, and the algebra that a translation needs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from covstep_nlmixr2.solve.program import FUNCTIONS, Tree

LOGICAL = ("<", "<=", ">", ">=", "==", "!=", "&", "|", "!")


def call(function: str, *arguments: Tree) -> Tree:
    """The call, or something simpler with the same value, such as x for x * 1."""
    if function in FUNCTIONS and all(isinstance(one, float) for one in arguments):
        with np.errstate(all="ignore"):
            value = float(FUNCTIONS[function](*np.array(arguments)))
        # log(0.025) says more than its value does.
        if math.isfinite(value) and (value.is_integer() or not function.isalnum()):
            return value
    match function, *arguments:
        case ("(" | "+", x) | ("+", 0.0, x) | ("+" | "-", x, 0.0) | ("*", 1.0, x):
            return x
        case ("*" | "/" | "^", x, 1.0) | ("&", 1.0, x) | ("&", x, 1.0):
            return x
        case ("|", 0.0, x) | ("|", x, 0.0) | ("-", ["-", x]):
            return x
        case ("*" | "/" | "&", 0.0, _) | ("*" | "&", _, 0.0):
            return 0.0
        case ("|", 1.0, _) | ("|", _, 1.0) | ("^", _, 0.0):
            return 1.0
        case ("-", 0.0, x):
            return call("-", x)
        case ("+", x, ["-", y]):
            return ["-", x, y]
        case ("ifelse", test, yes, no) if isinstance(test, float) or yes == no:
            return yes if test else no
    return [function, *arguments]


def total(terms: Iterable[Tree]) -> Tree:
    return _joined("+", terms)


def _joined(operator: str, parts: Iterable[Tree]) -> Tree:
    joined: Tree = 0.0
    for part in parts:
        joined = call(operator, joined, part)
    return joined


def mapped(tree: Tree, value_of: Callable[[str], Tree]) -> Tree:
    """The tree with each name replaced by its value, and simplified."""
    if isinstance(tree, list):
        return call(tree[0], *(mapped(argument, value_of) for argument in tree[1:]))
    return value_of(tree) if isinstance(tree, str) else tree


def substituted(tree: Tree, values: Mapping[str, Tree]) -> Tree:
    return mapped(tree, lambda name: values.get(name, name))


def uses(tree: Tree) -> Iterator[str]:
    """Each name in the tree, as often as it stands there."""
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, list):
        for argument in tree[1:]:
            yield from uses(argument)


def derivative(tree: Tree, slopes: Mapping[str, Tree]) -> Tree:
    """The tree's slope, given those of its names. An unknown one is a call that nothing knows."""
    if not isinstance(tree, list):
        return slopes.get(tree, 0.0) if isinstance(tree, str) else 0.0
    function, *arguments = tree
    inner = [derivative(argument, slopes) for argument in arguments]
    if function in LOGICAL or not any(inner):
        return 0.0
    x = arguments[0]
    dx = inner[0]
    match function:
        case "+" | "-":
            return call(function, *inner)
        case "*":
            return call("+", call("*", dx, arguments[1]), call("*", x, inner[1]))
        case "/":
            return call("/", call("-", dx, call("*", tree, inner[1])), arguments[1])
        case "^":
            lowered = call("^", x, call("-", arguments[1], 1.0))
            by_base = call("*", call("*", arguments[1], lowered), dx)
            return call("+", by_base, call("*", call("*", tree, call("log", x)), inner[1]))
        case "exp":
            return call("*", tree, dx)
        case "log" | "log10":
            return call("/", dx, call("*", x, math.log(10) if function == "log10" else 1.0))
        case "sqrt":
            return call("/", dx, call("*", 2.0, tree))
        case "ifelse":
            return call("ifelse", x, *inner[1:])
    return [f"EPS inside {function.upper()}", *arguments]


def influence(tree: Tree, influenced: Mapping[str, Tree]) -> Tree:
    """A condition that holds where the tree depends on something, given those of its names.

    A branch that is not taken passes nothing on, and nor does a factor beside a 0.
    """
    if not isinstance(tree, list):
        return influenced.get(tree, 0.0) if isinstance(tree, str) else 0.0
    function, *arguments = tree
    inner = [influence(argument, influenced) for argument in arguments]
    if function == "ifelse":
        inner = [inner[0], call("ifelse", arguments[0], *inner[1:])]
    elif function in ("*", "&"):
        passed_on = [
            call("&", own, ["!=", other, 0.0]) for own, other in zip(inner, arguments[::-1])
        ]
        inner = [*passed_on, call("&", *inner)]
    return _joined("|", inner)
