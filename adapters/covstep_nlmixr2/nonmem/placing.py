"""The places in a stream where an effect might be written, the most usual first.

Whoever calls this keeps the first that gives the search's own model.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from covstep_nlmixr2.nonmem.code import Assignment, Statement
from covstep_nlmixr2.nonmem.printing import binding, definition, printed
from covstep_nlmixr2.nonmem.stream import Edit, Span, Stream
from covstep_nlmixr2.nonmem.translation import Translation
from covstep_nlmixr2.nonmem.trees import substituted, uses
from covstep_nlmixr2.solve.program import Tree

_LONGEST_NAME = 20
_TIMES = "{x}*{effect}"
_USUAL = (_TIMES, "{x} + {effect}", "{x} - {effect}")
_IN_LOG = "LOG(EXP({x}) + {effect})"
_ODDS = "{x}/({x} + (1 - {x})*EXP(-{effect}))"


@dataclass(frozen=True)
class Effect:
    """What one covariate does to one parameter, in the stream's names."""

    parameter: str
    covariate: str
    factor: Tree | None
    """None unless it multiplies."""
    term: Tree
    """What it adds. If it multiplies, the log of its factor."""
    varies: bool
    """Within subjects, so that it must stay out of MU."""
    comment: str


class Names:
    """Makes names that a stream does not have yet."""

    def __init__(self, stream: Stream) -> None:
        self._taken = set(re.findall(r"\w+", re.sub(";.*", "", stream.text).upper()))

    def unused(self, preferred: str) -> str:
        stem = re.sub(r"[^A-Z0-9_]+", "_", preferred.upper())[: _LONGEST_NAME - 3]
        # These would be a bioavailability, a scale, a rate constant and so on.
        if re.fullmatch(r"(F|S|R|D|K|ALAG|MU_)[\dT]*[CO]?", stem) or not stem[:1].isalpha():
            stem = f"COV_{stem}"[: _LONGEST_NAME - 3]
        names = (stem + f"_{number}" * (number > 1) for number in range(1, 100))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name


def placements(translation: Translation, effect: Effect) -> Iterator[Stream]:
    """The stream with the effect in each place in turn."""
    equations = translation.equations
    own = translation.variables[effect.parameter]
    variables = set(translation.variables.values())
    earlier = [name for name in equations.upstream(own) if name in variables]
    thetas = sorted(
        name for name in equations.slice([own]).reads if re.fullmatch(r"theta\d+", name)
    )
    if effect.varies:
        mus = [
            name for name in equations.trees if equations.origins[name].variable.startswith("MU_")
        ]
        in_mu = equations.slice(mus)
        earlier = [name for name in earlier if name not in [line.target for line in in_mu.lines]]
        thetas = [name for name in thetas if name not in in_mu.reads]
    typical = [
        name
        for prefix in ("TV", "MU_")
        for name in earlier
        if equations.origins[name].variable.startswith(prefix)
    ]
    usual = [template for template in _USUAL if effect.factor or template != _TIMES]

    for name in dict.fromkeys([*typical, own, *earlier]):
        for template in usual:
            yield _at_variable(translation, name, template, effect)
    for name in thetas:
        for template in (*usual, _IN_LOG):
            yield _at_theta(translation, own, int(name.removeprefix("theta")), template, effect)
    yield _at_variable(translation, own, _ODDS, effect)


def with_typical_value(translation: Translation, parameter: str) -> Iterator[Stream]:
    """The stream with a variable for the parameter's typical value, where it has no such place."""
    equations = translation.equations
    stream = translation.rows.data.stream
    statement = equations.origins[translation.variables[parameter]].statement
    if not isinstance(statement, Assignment):
        return
    random = equations.dependants(translation.eta_comments)
    zeros = {equations.origins[name].variable: 0.0 for name in random}
    zeros |= {name: 0.0 for name in uses(statement.tree) if name.startswith("ETA(")}
    typical = substituted(statement.tree, zeros)
    names = Names(stream)
    name = names.unused(f"TV{parameter}")
    lines = definition(name, typical, names.unused)
    for tree in (
        ["*", name, ["/", statement.tree, typical]],
        ["+", name, ["-", statement.tree, typical]],
    ):
        yield stream.edited(
            [_before(stream, statement, lines), (statement.value_span, f" {printed(tree)}")]
        )


def _definition(stream: Stream, template: str, effect: Effect) -> tuple[str, list[str]]:
    """The name of the effect's variable, and the lines that define it."""
    names = Names(stream)
    name = names.unused(effect.parameter + effect.covariate)
    lines = definition(name, (template == _TIMES and effect.factor) or effect.term, names.unused)
    return name, [*lines[:-1], f"{lines[-1]} ; {effect.comment}"]


def _indent(stream: Stream, statement: Statement) -> str:
    before = stream.text[stream.line_around(statement.span.start).start : statement.span.start]
    return before if before.isspace() else ""


def _before(stream: Stream, statement: Statement, lines: list[str]) -> Edit:
    start = statement.span.start
    return Span(start, start), "".join(f"{line}\n{_indent(stream, statement)}" for line in lines)


def _at_variable(translation: Translation, name: str, template: str, effect: Effect) -> Stream:
    """In the variable's own line if it has just one, and else on a new line after its IF."""
    stream = translation.rows.data.stream
    origin = translation.equations.origins[name]
    statement = origin.statement
    if statement is None:
        return stream
    own, lines = _definition(stream, template, effect)
    if isinstance(statement, Assignment) and template != _ODDS:
        old = stream.text[slice(*statement.value_span)]
        value = old.lstrip()
        needs_brackets = template == _TIMES and binding(statement.tree) < binding(["*"])
        new = template.format(x=f"({value})" if needs_brackets else value, effect=own)
        edit = statement.value_span, old.removesuffix(value) + new
        return stream.edited([_before(stream, statement, lines), edit])
    lines.append(f"{origin.variable} = {template.format(x=origin.variable, effect=own)}")
    end = stream.line_around(statement.span.end).end
    return stream.edited(
        [(Span(end, end), "".join(f"\n{_indent(stream, statement)}{line}" for line in lines))]
    )


def _at_theta(
    translation: Translation, name: str, number: int, template: str, effect: Effect
) -> Stream:
    """Wherever the THETA stands in the lines that this equation rests on."""
    stream = translation.rows.data.stream
    equations = translation.equations
    own, lines = _definition(stream, template, effect)
    origins = (equations.origins[line.target] for line in equations.slice([name]).lines)
    statements = {o.statement.span: o.statement for o in origins if o.statement}
    theta = re.compile(rf"\bTHETA\s*\(\s*{number}\s*\)", re.IGNORECASE)
    found = [
        (s, match)
        for span, s in sorted(statements.items())
        for match in theta.finditer(stream.text, *span)
    ]
    edits = [
        (Span(*match.span()), f"({template.format(x=match[0], effect=own)})") for _, match in found
    ]
    return stream.edited([_before(stream, found[0][0], lines), *edits]) if found else stream
