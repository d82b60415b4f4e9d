"""From statements to equations, with NONMEM's meaning of a variable that has not been set."""

import re
from collections.abc import Collection

from covstep_nlmixr2.nonmem.code import (
    Assignment,
    Branching,
    Command,
    Loop,
    Statement,
    assignments,
)
from covstep_nlmixr2.nonmem.equations import Equations, Origin
from covstep_nlmixr2.nonmem.stream import Stream
from covstep_nlmixr2.nonmem.trees import call, mapped, uses
from covstep_nlmixr2.solve.program import Tree

CARRIED = ".before"
"""Ends the name for a variable's value on the row before."""
HELD = {0.0: ".at.new.time", 1.0: ".at.first.row"}
"""By the CALLFL of $PK, what ends the name for a data item on the last row that it ran on."""
ONE = "theta0"
"""A theta that is fixed at 1. A variable must hold some theta to carry an effect."""
_UNSET = ".unset"
_ESTIMATING = {"ICALL": 2.0, "A_0FLG": 1.0}
_UNHONOURED = {
    "F_FLAG": 0.0, "TSCALE": 1.0, "XSCALE": 1.0, "I_SS": 0.0, "MTDIFF": 0.0, "RPTO": 0.0,
    "YLO": None, "YUP": None, "CTLO": None, "CTUP": None,
}  # fmt: skip
"""Variables that change the likelihood by being set, unless to these values."""
_HARMLESS = re.compile(
    r"(WRITE|PRINT|OPEN|CLOSE|REWIND|CALL\s+SUPP|INCLUDE\s.*NONMEM_RESERVED).*"
    # Verbatim code that raises the ODE solver's limit on steps.
    r'|"\s*(FIRST|COMMON\s*/PRCOMG/.*|INTEGER.*IMAX.*|USE.*MXSTP01|(IMAX|MXSTP01)\s*=\s*\d+)?\s*'
)
_CALLS = {"OBS": 0.0, "NEW": 0.0, "ONCE": 1.0}
"""The CALLFL that a word stands for in a line such as (ONLY OBSERVATIONS)."""


class Flattener:
    """Takes the records of code in the order in which NONMEM runs them."""

    def __init__(
        self,
        stream: Stream,
        variables: Collection[str],
        items: Collection[str],
        times_one: Collection[str],
    ) -> None:
        """`variables` are all that any record assigns, and `items` the labels of the data.

        Those in `times_one` are multiplied by ONE.
        """
        self._times_one = times_one
        self._stream = stream
        self._variables = variables
        self._items = items
        self.equations = Equations()
        self.current: dict[str, str] = {}
        """By variable, its latest equation."""
        self.exits: list[int] = []
        """The positions of EXIT statements."""
        self.calls: dict[str, float] = {}
        """By record, its CALLFL."""
        self._record = ""
        self._outermost: Statement | None = None
        self._always_set = set[str]()

    def run(self, record: str, statements: list[Statement]) -> None:
        self._record = record
        for statement in statements:
            # It holds for the whole record, wherever it stands.
            if isinstance(statement, Assignment) and statement.target == "CALLFL":
                self.calls[record] = statement.tree if isinstance(statement.tree, float) else -1.0
            elif isinstance(statement, Command) and statement.text.startswith("("):
                calls = (value for word, value in _CALLS.items() if word in statement.text)
                self.calls[record] = next(calls, -1.0)
        for statement in statements:
            self._outermost = statement
            self._take(statement)
            if isinstance(statement, Assignment):
                self._always_set.add(statement.target)
        self._outermost = None

    def value(self, tree: Tree) -> Tree:
        """An expression in the stream's names, as it stands at this point of the code."""
        return mapped(tree, self._read)

    def assign(self, variable: str, value: Tree, position: int) -> None:
        origin = Origin(variable, position, self._record, self._outermost)
        self.current[variable] = self.equations.add(value, origin)

    def _read(self, name: str) -> Tree:
        if version := self.current.get(name):
            tree = self.equations.trees[version]
            return tree if isinstance(tree, float) else version
        if name.startswith("item "):
            # OCC_CL in $ABBREVIATED picks by the data item OCC.
            parts = name.removeprefix("item ").split("_")
            stems = ("_".join(parts[:count]) for count in range(len(parts), 0, -1))
            return next((stem for stem in stems if stem in self._items), parts[0])
        if name.startswith("MPAST("):
            return [">", "t", self._read(name.replace("MPAST", "MTIME"))]
        if name.startswith("A(") and self._record == "PK":
            return [f"{name} in $PK"]
        if name in self._items and self._record == "PK":
            return name + HELD.get(self.calls.get("PK", -1.0), "")
        # Elsewhere TIME is that of the next row, and so a covariate like any other.
        if (name, self._record) in (("T", "DES"), ("TIME", "ERROR"), ("TIME", "PRED")):
            return "t" if name == "T" or name in self._items else name
        return name + CARRIED if name in self._variables else _ESTIMATING.get(name, name)

    def _take(self, statement: Statement) -> None:
        position = statement.span.start
        match statement:
            case Assignment(target="CALLFL") if statement is not self._outermost:
                self._stream.refuse(position, "a CALLFL that depends on a condition")
            case Assignment(target=target):
                value = self.value(statement.tree)
                if _UNHONOURED.get(target, value) != value:
                    self._stream.refuse(position, target)
                if target in self._items or target.startswith(("THETA(", "ETA(", "EPS(", "A(")):
                    self._stream.refuse(position, f"an assignment to {target}")
                self.assign(
                    target, call("*", ONE, value) if target in self._times_one else value, position
                )
            case Branching():
                self._branch(statement)
            case Loop():
                # Refused only if the likelihood turns out to rest on it.
                for inner in assignments(statement.body):
                    self.assign(inner.target, ["DO WHILE"], position)
            case Command(text=text) if text.startswith("("):
                pass
            case Command(text=text) if text.startswith("EXIT"):
                self.exits.append(position)
            case Command(text=text) if not _HARMLESS.fullmatch(text.partition(";")[0]):
                what = "verbatim code" if text[0] == '"' else text.partition("(")[0].strip()
                self._stream.refuse(position, what)

    def _branch(self, branching: Branching) -> None:
        """Takes both branches, and then chooses between their values."""
        test = self.value(branching.test)
        if isinstance(test, float):
            for statement in branching.then if test else branching.otherwise:
                self._take(statement)
            return
        before = self.current
        ends = []
        for statements in (branching.then, branching.otherwise):
            self.current = dict(before)
            for statement in statements:
                self._take(statement)
            ends.append(self.current)
        self.current = dict(before)
        for variable in ends[0] | ends[1]:
            yes, no = (end.get(variable, variable + _UNSET) for end in ends)
            if yes != no:
                self.assign(variable, call("ifelse", test, yes, no), branching.span.start)

    def finished(self) -> Equations:
        """The equations, with a value for each variable that an IF may leave unset.

        NM-TRAN sets a random variable to 0 there. Any other keeps its value from the row before.
        """
        equations = self.equations
        names = {name for tree in equations.trees.values() for name in uses(tree)}
        sources = {name for name in names if name.startswith(("ETA(", "EPS(", "A("))}
        random = {equations.origins[name].variable for name in equations.dependants(sources)}
        zeroed = random - self._always_set
        unset = (name.removesuffix(_UNSET) for name in names if name.endswith(_UNSET))
        return equations.substituted(
            {name + _UNSET: 0.0 if name in zeroed else name + CARRIED for name in unset}
        )
