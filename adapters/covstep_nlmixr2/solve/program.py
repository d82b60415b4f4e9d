"""A model's lines, evaluated in NumPy as rxode2 would, and whether its compartments are linear."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import itemgetter
from typing import Any

import numpy as np
from scipy import special

from covstep.adapter import Ints

Tree = float | str | list[Any]
"""A number, a name, or a function's name followed by its arguments. See `as_tree` in solver.R."""
OUTPUT = "covstep."
"""The prefix of the variables that the solver returns, as in R/solver.R."""
TIME = frozenset(["t", "time", "Time", "TIME"])
COMPARISONS = frozenset(["<", "<=", ">", ">="])
DOSE_DEFAULTS = {"f": 1.0, "alag": 0.0, "rate": 0.0, "dur": 0.0}
_DECLARATIONS = ("cmt", "dvid", "param", "params")
_ABOUT_DOSES = {f"{name}()" for name in ("transit", "podo", "podo0", "dose", "dose0", "dosenum")}
_ABOUT_DOSES |= {"podo", "amt", "AMT", "Amt"}
"""These read a dose as its record gives it."""
_EPSILON = float(np.finfo(float).eps)
_CONSTANT, _LINEAR, _OTHER = range(3)
"""How an expression depends on the amounts in the compartments."""


def _nonzero(x: Any) -> Any:
    return np.where(x == 0, _EPSILON, x)


def _as_number(test: Callable[..., Any]) -> Callable[..., Any]:
    """A comparison that gives 1 or 0, as rxode2's do."""
    return lambda *arguments: test(*arguments) * 1.0


def _onto_interval(inverse_link: Callable[[Any], Any]) -> Callable[..., Any]:
    """An inverse link that takes rxode2's optional bounds, as in expit(x, low, high)."""
    return lambda x, low=0.0, high=1.0: low + (high - low) * inverse_link(x)


def _from_interval(link: Callable[[Any], Any]) -> Callable[..., Any]:
    """A link that takes rxode2's optional bounds, as in logit(x, low, high)."""
    return lambda x, low=0.0, high=1.0: link((x - low) / (high - low))


# Division, log and powers avoid infinities in the way that rxode2 does by default.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "(": lambda x: x,
    "+": lambda a, b=None: a if b is None else a + b,
    "-": lambda a, b=None: -a if b is None else a - b,
    "*": np.multiply,
    "/": lambda a, b: a / _nonzero(b),
    **dict.fromkeys(("^", "**", "pow"), lambda a, b: np.where(b < 0, _nonzero(a), a) ** b),
    "<": _as_number(np.less),
    "<=": _as_number(np.less_equal),
    ">": _as_number(np.greater),
    ">=": _as_number(np.greater_equal),
    "==": _as_number(np.equal),
    "!=": _as_number(np.not_equal),
    "!": _as_number(np.logical_not),
    **dict.fromkeys(("&", "&&"), _as_number(np.logical_and)),
    **dict.fromkeys(("|", "||"), _as_number(np.logical_or)),
    "ifelse": lambda test, yes, no: np.where(test != 0, yes, no),
    "min": lambda *values: reduce(np.minimum, values),
    "max": lambda *values: reduce(np.maximum, values),
    "log": lambda x: np.log(np.where(x <= 0, _EPSILON, x)),
    **{
        name: getattr(np, name)
        for name in "exp expm1 log1p log2 log10 sqrt abs sin cos tan tanh floor ceil".split()
    },
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "lgamma": special.gammaln,
    "expit": _onto_interval(special.expit),
    "logit": _from_interval(special.logit),
    "probitInv": _onto_interval(special.ndtr),
    "probit": _from_interval(special.ndtri),
    "phi": special.ndtr,
    "pnorm": lambda x, mean=0.0, sd=1.0: special.ndtr((x - mean) / sd),
}


def derivative(state: str) -> str:
    return f"d/dt({state})"


def initial_amount(state: str) -> str:
    return f"{state}(0)"


def names_in(tree: Tree) -> set[str]:
    """The variables that an expression reads.

    A function that NumPy does not evaluate here, such as tad(), counts as one, with its brackets.
    """
    if isinstance(tree, list):
        unknown = set() if tree[0] in FUNCTIONS else {f"{tree[0]}()"}
        return unknown.union(*map(names_in, tree[1:]))
    return {tree} if isinstance(tree, str) else set()


def calls_in(tree: Tree, functions: Collection[str]) -> Iterator[list[Tree]]:
    """The arguments of each call in `tree` to one of `functions`."""
    if isinstance(tree, list):
        if tree[0] in functions:
            yield tree[1:]
        for argument in tree[1:]:
            yield from calls_in(argument, functions)


def _function(tree: Tree) -> Callable[[Mapping[str, Any]], Any]:
    """The expression as a function of the names' values. An ODE solver calls it very often."""
    if not isinstance(tree, list):
        return itemgetter(tree) if isinstance(tree, str) else lambda _: np.float64(tree)
    function = FUNCTIONS[tree[0]]
    arguments = list(map(_function, tree[1:]))
    if len(arguments) == 2:
        first, second = arguments
        return lambda known: function(first(known), second(known))
    return lambda known: function(*[argument(known) for argument in arguments])


def _degree(tree: Tree, known: Mapping[str, int]) -> int:
    """How an expression depends on the amounts. Whatever changes with time is _OTHER."""
    if not isinstance(tree, list):
        return known.get(tree, _CONSTANT) if isinstance(tree, str) else _CONSTANT
    function = tree[0]
    degrees = [_degree(argument, known) for argument in tree[1:]]
    if function in ("(", "+", "-"):
        return max(degrees)
    if function == "*":
        return min(sum(degrees), _OTHER)
    if function == "/" and degrees[1] == _CONSTANT:
        return degrees[0]
    if function == "ifelse" and degrees[0] == _CONSTANT:
        return max(degrees)
    return _OTHER if any(degrees) else _CONSTANT


@dataclass(frozen=True)
class Assignment:
    """One line, whose target may also be such as d/dt(depot), alag(depot) or effect(0)."""

    target: str
    tree: Tree


@dataclass(frozen=True)
class Slice:
    """A program slice: the lines that some targets need, in order."""

    lines: tuple[Assignment, ...]
    targets: tuple[str, ...]
    reads: frozenset[str]
    """The names that must be given."""

    @classmethod
    def of(cls, every_line: Sequence[Assignment], targets: Iterable[str]) -> "Slice":
        targets = tuple(targets)
        wanted = set(targets)
        lines = []
        for line in reversed(every_line):
            if line.target in wanted:
                wanted = wanted - {line.target} | names_in(line.tree)
                lines.append(line)
        return cls(tuple(reversed(lines)), targets, frozenset(wanted))

    def compiled(self) -> Callable[[Mapping[str, Any]], list[Any]]:
        """A function that runs the lines on the given values, and returns the targets."""
        functions = [(line.target, _function(line.tree)) for line in self.lines]

        def run(given: Mapping[str, Any]) -> list[Any]:
            known = dict(given)
            for target, function in functions:
                known[target] = function(known)
            return [known[target] for target in self.targets]

        return run

    def degree(self, states: Iterable[str]) -> int:
        """The highest degree of any target in the amounts of `states`."""
        known = dict.fromkeys(states, _LINEAR) | dict.fromkeys(TIME, _OTHER)
        for line in self.lines:
            known[line.target] = _degree(line.tree, known)
        return max((known[target] for target in self.targets), default=_CONSTANT)


class Program:
    """A model as plain assignments. A line inside an `if` becomes an ifelse() of its own."""

    def __init__(self, code: Sequence[Tree], states: Sequence[str], outputs: Sequence[str]) -> None:
        self.states = tuple(states)
        """In the order of their CMT numbers."""
        self.defaults = {derivative(s): 0.0 for s in states}
        self.defaults |= {initial_amount(s): 0.0 for s in states}
        self.defaults |= {f"{p}({s})": v for p, v in DOSE_DEFAULTS.items() for s in states}
        self._lines = [Assignment("pi", math.pi)]
        self._lines += [Assignment(*pair) for pair in self.defaults.items()]
        self._unsupported: list[str] = []
        self.written: set[str] = set()
        """The targets that the model itself assigns."""
        for statement in code:
            self._add(statement, None)
        self.outputs = self.slice(OUTPUT + name for name in outputs)

    def _add(self, statement: Tree, condition: str | None) -> None:
        """Flattens a statement into lines. `condition` names the `if` branch that it is in."""
        kind, *parts = statement if isinstance(statement, list) else [statement]
        if kind == "{":
            for part in parts:
                self._add(part, condition)
        elif kind == "if":
            test = f"test {len(self._lines)}"
            self._lines.append(Assignment(test, parts[0]))
            for branch, holds in zip(parts[1:], (test, ["!", test])):
                name = f"branch {len(self._lines)}"
                self._lines.append(Assignment(name, ["&", condition or 1.0, holds]))
                self._add(branch, name)
        elif kind == "<-":
            target = str(parts[0])
            tree = parts[1]
            if condition:
                # A variable that no branch sets has no value, and the subject cannot be solved.
                assigned = target in self.written or target in self.defaults
                tree = ["ifelse", condition, tree, target if assigned else math.nan]
            self._lines.append(Assignment(target, tree))
            self.written.add(target)
            if "(" in target and target not in self.defaults:
                self._unsupported.append(target)
        elif kind not in _DECLARATIONS:
            self._unsupported.append(f"{kind}()")

    def slice(self, targets: Iterable[str]) -> Slice:
        return Slice.of(self._lines, targets)

    @cached_property
    def needed_states(self) -> tuple[str, ...]:
        """The compartments that a prediction depends on. An AUC, say, need not be solved."""
        found = set[str]()
        more = self.outputs.reads & set(self.states)
        while more:
            found |= more
            more = self.slice(map(derivative, more)).reads & (set(self.states) - found)
        return tuple(state for state in self.states if state in found)

    @cached_property
    def needed_places(self) -> Ints:
        """For each compartment its index among the needed ones, or -1."""
        needed = self.needed_states
        return np.array([needed.index(state) if state in needed else -1 for state in self.states])

    @cached_property
    def derivatives(self) -> Slice:
        return self.slice(map(derivative, self.needed_states))

    @cached_property
    def initial_amounts(self) -> Slice:
        return self.slice(map(initial_amount, self.needed_states))

    @cached_property
    def dosing(self) -> Slice:
        """Bioavailability, lag, rate and duration."""
        return self.slice(f"{name}({state})" for name in DOSE_DEFAULTS for state in self.states)

    @property
    def probes(self) -> dict[str, float]:
        """The lines that covstep's solvers rest on, which rxode2 is asked to output for a check.

        Each comes with the value that it has where no branch assigns it.
        """
        parts = self.derivatives, self.dosing, self.initial_amounts
        targets = (target for part in parts for target in part.targets)
        return {target: self.defaults[target] for target in targets if target in self.written}

    @property
    def has_lag(self) -> bool:
        return any(f"alag({state})" in self.written for state in self.states)

    @cached_property
    def has_endogenous_amounts(self) -> bool:
        """Whether there may be amounts without a dose: initial ones, or some production."""
        if any(initial_amount(state) in self.written for state in self.needed_states):
            return True
        if any(name.endswith("()") for name in self.derivatives.reads):
            return True
        anything = {name: np.float64(0.5) for name in self.derivatives.reads}
        with np.errstate(all="ignore"):
            empty = dict.fromkeys(self.states, np.float64(0))
            return any(self.derivatives.compiled()(anything | empty))

    @property
    def observed_compartments(self) -> list[int]:
        """The compartments that a prediction reads, and so shows a bolus in at once.

        The central compartment is one, and the gut is not.
        """
        reads = self.outputs.reads
        asks_about_doses = any(name.endswith("()") for name in reads)
        return [i for i, state in enumerate(self.states) if asks_about_doses or state in reads]

    def dosing_obstacles(self, given: Collection[str]) -> Iterator[str]:
        """Reasons why only rxode2 can work out the doses.

        `given` are the names that the records and the inputs supply.
        """
        used = self.outputs.reads | self.derivatives.reads
        unknown = (self.dosing.reads - {*given, *self.states, *TIME}) | (used & _ABOUT_DOSES)
        # A statement such as splitBolus() or evid_() may give or move a dose.
        unknown |= {name for name in self._unsupported if not name.startswith("mtime(")}
        yield from (f"it uses {name}" for name in sorted(unknown))
        if self.dosing.degree(self.states) != _CONSTANT:
            yield "its doses depend on time or on an amount"

    def obstacles(self, given: Collection[str]) -> Iterator[str]:
        """The other reasons why only rxode2 can solve the model."""
        reads = (self.outputs.reads - {"CMT"}) | self.derivatives.reads | self.initial_amounts.reads
        unknown = sorted(reads - {*given, *self.states, *TIME})
        yield from (f"it uses {name}" for name in (*self._unsupported, *unknown))
        if self.initial_amounts.degree(self.states) != _CONSTANT:
            yield "its initial amounts depend on time or on an amount"

    @property
    def is_linear(self) -> bool:
        """Whether the ODEs are linear in the amounts, with rates that do not read the time."""
        return self.derivatives.degree(self.states) != _OTHER
