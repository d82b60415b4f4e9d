"""A base model: its response, fixed terms and random terms."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from covstep.adapter import InputError, Records, Table
from covstep.adapter.toolkit import (
    Call,
    Chain,
    Expression,
    Name,
    Node,
    deparse,
    parse,
    shown,
    unbracketed,
)
from covstep_shared.formula.terms import Term, Terms, with_variables
from covstep_shared.formula.values import for_r

STRUCTURES = ("us", "diag", "cs", "ar1")
_GROUPING = ("factor", "as.factor", "interaction")


@dataclass(frozen=True)
class RandomBlock:
    """One random term, such as (1 + t | id)."""

    terms: tuple[Term, ...]
    group: tuple[str, ...]
    """The columns whose combinations are the groups."""
    structure: str = "us"
    """glmmTMB's name for its covariance. "us" is unstructured."""

    @property
    def group_name(self) -> str:
        return ":".join(self.group)


@dataclass(frozen=True)
class Formula:
    """A formula such as y ~ t + (t | id), bound to a table's columns."""

    text: str
    response: Expression
    fixed: tuple[Term, ...]
    offsets: tuple[Expression, ...]
    random: tuple[RandomBlock, ...]
    summands: tuple[tuple[str, Node], ...]
    """The right side as it was written, with the sign of each part."""
    variables: Mapping[Node, Expression]
    """By how each is written. As in R, one that is taken out again must still have values."""
    grouping: Mapping[Node, Expression]
    """The same for the variables to the right of a bar."""
    failures: Expression | None = None
    """The second part of cbind(response, failures)."""

    def outcomes(self) -> list[str]:
        return [*self.response.columns, *(self.failures.columns if self.failures else ())]

    def terms(self) -> list[Term]:
        return [*self.fixed, *(term for block in self.random for term in block.terms)]

    def covariates(self) -> list[str]:
        return [name for variable in self.variables.values() for name in variable.columns]

    def without(self, terms: Collection[Term]) -> "Formula":
        """The formula less some fixed terms. The others are then written out one by one."""
        if not terms:
            return self
        fixed = tuple(term for term in self.fixed if term not in terms)
        written = {
            variable: node for node, variable in self.variables.items() if not _is_offset(node)
        }
        nodes = [] if () in fixed else [parse("0")]
        for first, *rest in ([written[variable] for variable in term] for term in fixed if term):
            nodes.append(Chain(first, tuple((":", node) for node in rest)) if rest else first)
        nodes += filter(_is_offset, self.variables)
        nodes += (node for _, node in self.summands if _bar(node))
        text = f"{self.text.partition('~')[0]}~ {' + '.join(map(deparse, nodes))}"
        return replace(self, text=text, fixed=fixed, summands=tuple(("+", node) for node in nodes))

    def in_r(self, records: Records, more: Sequence[str] = ()) -> str:
        """The formula with `more` fixed terms, as lme4 needs it for the user's own file."""

        def variable(node: Node) -> Node:
            found = self.variables[node]
            if _is_offset(node):
                return Call("offset", (found.tree,))
            return for_r(found, records)

        fixed = []
        random = []
        for sign, node in self.summands:
            if bar := _bar(node):
                ((symbol, group),) = bar.rest
                groups = with_variables(group, lambda n: _group_in_r(self.grouping[n]))
                sides = with_variables(bar.first, variable), groups
                random.append(f"+ {_structure(node)}({f' {symbol} '.join(map(deparse, sides))})")
            else:
                fixed.append(f"{sign} {deparse(with_variables(node, variable))}")
        right = " ".join([*fixed, *(f"+ {term}" for term in more), *random])
        left = self.response.tree
        left = Call("cbind", (left, self.failures.tree)) if self.failures else left
        return f"{deparse(left)} ~ {right.removeprefix('+ ')}"


def parse_formula(text: str, table: Table, general: bool = False) -> Formula:
    """Reads lme4's notation. Only a `general` formula may have cbind() or a structure."""
    tree = parse(text)
    if not isinstance(tree, Chain) or [symbol for symbol, _ in tree.rest] != ["~"]:
        raise InputError(
            f"The formula {shown(text)!r} must read: response ~ terms + (terms | group)."
        )
    summands = tuple(_summands(tree.rest[0][1]))
    bars = [
        (_structure(node), bar) for sign, node in summands if sign == "+" and (bar := _bar(node))
    ]
    others = [(sign, node) for sign, node in summands if sign == "-" or not _bar(node)]
    fixed = Terms(_sum(others), table)
    if not bars:
        raise InputError(
            f"The formula {shown(text)!r} has no random effects. Add one, such as (1 | id)."
        )
    variables = dict(fixed.variables)
    random = list[RandomBlock]()
    grouping: dict[Node, Expression] = {}
    for structure, bar in bars:
        if structure and not general:
            raise InputError(f'{structure}() needs backend = "glmmtmb".')
        sides = Terms(bar.first, table), Terms(bar.rest[0][1], table)
        # In glmmTMB, || leaves even a factor's levels uncorrelated.
        diagonal = general and bar.rest[0][0] == "||"
        random += _blocks(bar, *sides, structure or ("diag" if diagonal else ""))
        variables |= sides[0].variables
        grouping |= sides[1].variables
    left = tree.first
    failures = None
    if isinstance(left, Call) and left.function == "cbind":
        if not general or len(left.arguments) != 2:
            raise InputError(
                'cbind(successes, failures) needs backend = "glmmtmb" and family = "binomial".'
            )
        failures = Expression.bind(left.arguments[1], table)
        left = left.arguments[0]
    response = Expression.bind(left, table)
    return Formula(
        text=text.strip(),
        response=response,
        fixed=fixed.with_intercept(),
        offsets=tuple(fixed.offsets),
        random=tuple(random),
        summands=summands,
        variables=variables,
        grouping=grouping,
        failures=failures,
    )


def _summands(node: Node) -> Iterator[tuple[str, Node]]:
    """The parts of a right side, each with its sign."""
    parts = [("+", node)]
    if isinstance(node, Chain) and node.rest[0][0] in "+-":
        parts = [("+", node.first), *node.rest]
    for sign, part in parts:
        # lme4 writes (x || g) as ((1 | g) + (0 + x | g)).
        inside = unbracketed(part)
        is_expanded = isinstance(inside, Chain) and inside.rest[0][0] == "+" and _bar(inside.first)
        if sign == "+" and is_expanded:
            yield from _summands(inside)
        else:
            yield sign, part


def _is_offset(node: Node) -> bool:
    return isinstance(node, Call) and node.function == "offset"


def _sum(summands: Sequence[tuple[str, Node]]) -> Node:
    if not summands or summands[0][0] == "-":
        summands = [("+", parse("1")), *summands]
    return Chain(summands[0][1], tuple(summands[1:])) if summands[1:] else summands[0][1]


def _structure(node: Node) -> str:
    """The covariance structure around a random term, as in ar1(...). Empty if it has none."""
    known = isinstance(node, Call) and node.function in STRUCTURES and len(node.arguments) == 1
    return node.function if isinstance(node, Call) and known else ""


def _bar(node: Node) -> Chain | None:
    """The `terms | group` of a random term. None if `node` is no random term."""
    inside = unbracketed(node.arguments[0] if isinstance(node, Call) and _structure(node) else node)
    is_bar = isinstance(inside, Chain) and inside is not node and inside.rest[0][0] in ("|", "||")
    return inside if isinstance(inside, Chain) and is_bar else None


def _blocks(bar: Chain, effects: Terms, groups: Terms, structure: str) -> Iterator[RandomBlock]:
    """The random terms that one bar stands for: g1/g2 makes two, and || one for each term."""
    terms = effects.with_intercept()
    if len(bar.rest) > 1 or not terms or effects.offsets:
        raise InputError(f"The random term ({shown(deparse(bar))}) must read: (terms | group).")
    plain = all(_is_grouping(variable.tree) for group in groups.terms for variable in group)
    if not groups.terms or groups.offsets or groups.intercept is not None or not plain:
        raise InputError(
            f"In ({shown(deparse(bar))}) the group must be a column, or columns joined by : or /."
        )
    for group in groups.terms:
        names = tuple(name for variable in group for name in variable.columns)
        if bar.rest[0][0] == "||" and not structure:
            yield from (RandomBlock((term,), names) for term in terms)
        else:
            yield RandomBlock(terms, names, structure or "us")


def _is_grouping(tree: Node) -> bool:
    """Whether it is a column, perhaps inside factor() or interaction()."""
    if not isinstance(tree, Call):
        return isinstance(tree, Name)
    fits = tree.function == "interaction" or len(tree.arguments) == 1
    return (
        tree.function in _GROUPING
        and fits
        and not tree.named
        and all(map(_is_grouping, tree.arguments))
    )


def _group_in_r(variable: Expression) -> Node:
    """A group as its bare columns, since lme4 makes a factor of any column that groups."""
    first, *rest = map(Name, variable.columns)
    return Chain(first, tuple((":", name) for name in rest)) if rest else first
