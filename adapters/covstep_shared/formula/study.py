"""What every backend with a formula makes of a study: its records, values and effects."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from covstep.adapter import (
    Column,
    DataSection,
    Effect,
    Floats,
    InputError,
    Ints,
    Outline,
    Records,
    Study,
    Table,
    digest,
    listing,
    read_outcome,
    select_records,
)
from covstep.adapter.toolkit import SUSPECTS, Call, Expression, Name, deparse, read_as_it_is, walk
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.fixed import Fixed
from covstep_shared.formula.model import Formula
from covstep_shared.formula.terms import Term
from covstep_shared.formula.values import Values, evaluate

_MAKE_FACTORS = ("factor", "as.factor", "as.character", "interaction")


def outline(formula: Formula, more: Sequence[Expression] = ()) -> Outline:
    """For `covstep init`. `more` are variables that the model reads outside its formula."""
    groups = [name for block in formula.random for name in block.group]
    others = [name for variable in more for name in variable.columns]
    taken = [*formula.outcomes(), *formula.covariates(), *groups, *others]
    return Outline(taken, groups[-1], response=next(iter(formula.outcomes()), None))


def _outcome(table: Table, name: str, study: Study) -> Column:
    """The response's column: numbers, or else two labels such as TRUE and FALSE."""
    cells = table.cells(table.find(name))
    if cells.dtype.kind not in "iuf" and cells.nunique() < 6:
        found = read_as_it_is(table, name)
        levels = found.levels or ()
        if len(levels) == 2 and (
            cells.dtype == "category" or not any(x[0].isdigit() for x in levels)
        ):
            return found
    return read_outcome(table, name, study.data)


def read_records(
    study: Study,
    table: Table,
    formula: Formula,
    candidates: Sequence[Candidate],
    subject: str | None,
    more: Sequence[Expression] = (),
) -> tuple[Records, Values]:
    """The analysis set, and every variable's values on it.

    `more` are variables that the model reads outside its formula.
    """
    others = [name for v in more for name in v.columns] + [n for c in candidates for n in c.columns]
    records = select_records(
        table,
        study.data,
        groups=[block.group for block in formula.random],
        covariates=[*formula.covariates(), *others],
        outcomes={name: _outcome(table, name, study) for name in formula.outcomes()},
        stratify_by=study.stratify_by,
        subject=subject,
        coded=_coded(
            [*formula.variables.values(), *more, *(v for c in candidates for v in c.term)]
        ),
    )
    values = variables(formula, candidates, records, more)
    for variable in (v for c in candidates if not c.block.forced for v in c.term):
        if isinstance(found := values[variable], Column):
            records.refuse_copy(variable.text, found)
    return records, values


def records_as_fitted(
    study: Study, table: Table, formula: Formula, more: Sequence[Expression] = ()
) -> tuple[Records, Values]:
    """All of a given fit's records, in which no number is a code for a missing value."""
    declared = [name for name in study.data.categorical if table.matches(name)]
    options = DataSection(categorical=declared, missing_codes=[], real_values=SUSPECTS.tolist())
    return read_records(
        replace(study, data=options, stratify_by=None), table, formula, [], None, more
    )


def _coded(variables: Iterable[Expression]) -> set[str]:
    """The columns that are made factors of, as in factor(stage)."""
    calls = (node for variable in variables for node in walk(variable.tree))
    return {
        argument.text
        for node in calls
        if isinstance(node, Call) and node.function in _MAKE_FACTORS
        for argument in node.arguments
        if isinstance(argument, Name)
    }


def shown_values(study: Study, records: Records) -> dict[str, tuple[float, ...]]:
    """By covariate, the values at which `[report]` wants it shown."""
    given = {name: tuple(study.report.values_of(name)) for name in records.covariates}
    return {name: values for name, values in given.items() if values}


def refuse_binary(formula: Formula, response: Column | Floats) -> None:
    """Refuses a yes/no response, for a plan that names no family."""
    if isinstance(response, Column) or np.isin(response, (0, 1)).all():
        raise InputError(
            f"{formula.response.text} is a yes/no outcome, and [model] has no `family`. Use "
            'family = "binomial" with backend = "glmmtmb", or family = "gaussian" if a normal '
            "error is meant."
        )


def _base_terms(formula: Formula) -> list[Term]:
    return [(formula.response, *formula.offsets), *formula.terms()]


def variables(
    formula: Formula,
    candidates: Sequence[Candidate],
    records: Records,
    more: Sequence[Expression] = (),
) -> Values:
    """The values of every variable of the formula, the candidates and `more`."""
    terms = (*_base_terms(formula), *(candidate.term for candidate in candidates), more)
    return {v: evaluate(v, records) for v in dict.fromkeys(v for term in terms for v in term)}


def definition(term: Term) -> str:
    """A term's text, whatever spaces and brackets it was written with."""
    return ":".join(deparse(variable.tree) for variable in term) or "1"


def kinds(terms: Sequence[Term], values: Values) -> list[bool]:
    """For each variable of the terms, whether it is a factor."""
    return [isinstance(values[variable], Column) for term in terms for variable in term]


def identity(formula: Formula, values: Values) -> str:
    """A digest of the base model, which another spelling of it shares."""
    random = [(list(map(definition, block.terms)), block.group) for block in formula.random]
    outcome = definition((formula.response, *formula.offsets))
    canonical = [outcome, list(map(definition, formula.fixed)), random]
    return digest(canonical, kinds(_base_terms(formula), values))


def effects(fixed: Fixed, candidates: Sequence[Candidate], values: Values) -> tuple[Effect, ...]:
    """The candidates as the engine sees them."""
    return tuple(
        c.block.effect(
            c.name,
            repr((definition(c.term), kinds([c.term], values), c.block.fixed)),
            requires=c.lower,
            covariates=c.columns,
            df=len(fixed.columns[c.name]),
            reference=fixed.reference(c.name),
            starts=c.starts,
        )
        for c in candidates
    )


def idle_notes(fixed: Fixed) -> list[str]:
    """A note on the candidates that the formula spans, as poly(age, 2) does age."""
    in_base = set(fixed.formula.covariates())
    idle = [
        name
        for name, one in fixed.candidates.items()
        if not fixed.columns[name] and one.block.fixed is None and in_base.issuperset(one.columns)
    ]
    text = (
        f"The formula's own terms already span {listing(idle, 30)}, and they stay in every model."
    )
    return [f"{text} To test those, name them as candidates."] if idle else []


def resampling_units(records: Records) -> Ints | str:
    """By record, its level of the factor within which all others nest, or why there is none."""
    name, outer = min(records.groups.items(), key=lambda pair: len(pair[1].levels or ()))
    for other, inner in records.groups.items():
        outer_of_inner = np.empty(len(inner.levels or ()), dtype=np.intp)
        outer_of_inner[inner.codes] = outer.codes
        if (outer_of_inner[inner.codes] != outer.codes).any():
            return f"{name} and {other} are crossed, so no unit is independent of the rest"
    return outer.codes
