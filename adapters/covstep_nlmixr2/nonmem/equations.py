"""A stream's code as equations: each name is assigned once, and IF has become ifelse().

This is the static single assignment form of compilers. Every later step is then plain algebra.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from covstep_nlmixr2.nonmem.code import Statement
from covstep_nlmixr2.nonmem.trees import substituted, uses
from covstep_nlmixr2.solve.program import Assignment, Slice, Tree


@dataclass(frozen=True)
class Origin:
    """Where an equation comes from."""

    variable: str
    """The stream's name for it, or "" if covstep made it."""
    position: int
    record: str = ""
    statement: Statement | None = None
    """The outermost one that holds it."""


@dataclass
class Equations:
    """In an order in which they can be worked out."""

    trees: dict[str, Tree] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)

    def add(self, tree: Tree, origin: Origin, name: str = "") -> str:
        """Appends an equation. Unless it has a `name`, it is the next version of its variable."""
        name = name or f"{origin.variable}#{len(self.trees)}"
        self.trees[name] = tree
        self.origins[name] = origin
        return name

    def slice(self, targets: Iterable[str]) -> Slice:
        return Slice.of([Assignment(*line) for line in self.trees.items()], targets)

    def needed(self, targets: Iterable[str]) -> "Equations":
        """Just those that the targets rest on."""
        lines = self.slice(targets).lines
        return replace(self, trees={line.target: line.tree for line in lines})

    def without(self, *names: str) -> "Equations":
        """With these taken for given."""
        return replace(self, trees={n: tree for n, tree in self.trees.items() if n not in names})

    def substituted(self, values: Mapping[str, Tree]) -> "Equations":
        """With these names replaced. A name that comes to a number is replaced by that."""
        values = dict(values)
        trees = {}
        for name, tree in self.trees.items():
            trees[name] = substituted(tree, values)
            if isinstance(trees[name], float):
                values[name] = trees[name]
        return replace(self, trees=trees)

    def dependants(self, names: Collection[str]) -> set[str]:
        """The equations that rest on any of these names."""
        found = set(names)
        for name, tree in self.trees.items():
            if not found.isdisjoint(uses(tree)):
                found.add(name)
        return found - set(names)

    def upstream(self, name: str) -> list[str]:
        """The equations that this one rests on, the latest first."""
        return [line.target for line in self.slice([name]).lines[-2::-1]]

    def resolved(self, tree: Tree) -> Tree:
        """What a name stands for, through any equations that only rename it."""
        while isinstance(tree, str) and not isinstance(self.trees.get(tree, []), list):
            tree = self.trees[tree]
        return tree

    def latest(self) -> dict[str, str]:
        """By each plain variable of the stream, its last equation."""
        variables = {name: self.origins[name].variable for name in self.trees}
        return {own: name for name, own in variables.items() if own.isidentifier()}

    def read_early(self) -> set[str]:
        """The variables that another reads before their last equation."""
        latest = self.latest()
        return {
            self.origins[used].variable
            for name, tree in self.trees.items()
            for used in uses(tree)
            if used in self.trees
            and latest.get(self.origins[used].variable, used) != used
            and self.origins[used].variable != self.origins[name].variable
        }

    def tidied(self, names: Mapping[str, str]) -> "Equations":
        """With these new `names`. Any other equation that is used once goes into its user."""
        counts = Counter(used for tree in self.trees.values() for used in uses(tree))
        values: dict[str, Tree] = dict(names)
        versions = Counter[str]()
        tidy = Equations()
        for name, tree in self.trees.items():
            tree = substituted(tree, values)
            if name not in names and (counts[name] < 2 or not isinstance(tree, list)):
                values[name] = tree
                continue
            if name not in names:
                stem = re.sub(r"\W+", "_", name.partition("#")[0]).strip("_") or "part"
                versions[stem] += 1
                values[name] = f"{stem}.{versions[stem]}"
            tidy.add(tree, self.origins[name], str(values[name]))
        return tidy
