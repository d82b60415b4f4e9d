"""The ODEs in two parts: what is constant within a stretch, and what each step must work out."""

from collections.abc import Collection
from typing import NamedTuple

from covstep_nlmixr2.solve.program import Assignment, Slice, Tree, names_in


class Hoisted(NamedTuple):
    """Lines in two parts, which are run one after the other."""

    constants: Slice
    """Its targets are what `changing` reads, beside the amounts and the time."""
    changing: Slice

    def nonlinear_names(self) -> set[str]:
        """What the changing lines read otherwise than in sums and with constant factors."""

        def within(tree: Tree) -> set[str]:
            if not isinstance(tree, list):
                return set()
            has_constant = any(part in self.constants.targets for part in tree[1:])
            if tree[0] in ("+", "-") or (tree[0] == "*" and has_constant):
                return set[str]().union(*map(within, tree[1:]))
            return names_in(tree)

        lines = self.changing.lines
        slices = (Slice.of(lines[:index], within(line.tree)) for index, line in enumerate(lines))
        return set[str]().union(*(part.reads for part in slices))


def hoisted(lines: Slice, changing_names: Collection[str]) -> Hoisted:
    """Takes every largest expression that reads none of `changing_names` out of the lines."""
    changes = set(changing_names)
    before: list[Assignment] = []
    within: list[Assignment] = []
    constants: list[str] = []

    def rest(tree: Tree) -> Tree:
        if changes.isdisjoint(names_in(tree)):
            constants.append(f"constant {len(constants)}")
            before.append(Assignment(constants[-1], tree))
            return constants[-1]
        if not isinstance(tree, list):
            return tree
        if tree[0] == "/" and changes.isdisjoint(names_in(tree[2])):
            return ["*", rest(tree[1]), rest(["/", 1.0, tree[2]])]
        return rest(tree[1]) if tree[0] == "(" else [tree[0], *map(rest, tree[1:])]

    for line in lines.lines:
        if changes.isdisjoint(names_in(line.tree)):
            before.append(line)
            changes.discard(line.target)
        else:
            within.append(Assignment(line.target, rest(line.tree)))
            changes.add(line.target)
    within += [Assignment(name, rest(name)) for name in lines.targets if name not in changes]
    return Hoisted(Slice.of(before, constants), Slice.of(within, lines.targets))
