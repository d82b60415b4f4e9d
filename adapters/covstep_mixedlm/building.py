"""A formula and its candidates, evaluated on one set of records."""

from collections.abc import Sequence
from graphlib import TopologicalSorter

import numpy as np

from covstep.adapter import Records
from covstep_mixedlm.design import Design
from covstep_mixedlm.groupings import build_groupings
from covstep_mixedlm.spec import Spec
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.model import Formula
from covstep_shared.formula.terms import Term
from covstep_shared.formula.values import Values, evaluate, one_column


def base_terms(formula: Formula) -> list[Term]:
    return [(formula.response, *formula.offsets), *formula.terms()]


def variables(formula: Formula, candidates: Sequence[Candidate], records: Records) -> Values:
    terms = (*base_terms(formula), *(candidate.term for candidate in candidates))
    return {v: evaluate(v, records) for v in dict.fromkeys(v for term in terms for v in term)}


def build(
    formula: Formula, declared: Sequence[Candidate], records: Records, values: Values
) -> Spec:
    groupings = build_groupings(formula, records, values)
    candidates = {candidate.name: candidate for candidate in declared}
    terms = [*formula.fixed, *(candidate.term for candidate in candidates.values())]
    design = Design(terms, values, len(records), spare=1)
    base = [index for columns in design.add_all(formula.fixed, values) for index in columns]
    response = one_column(formula.response, records, "the response")
    offsets = [one_column(variable, records, "an offset") for variable in formula.offsets]
    columns: dict[str, list[int]] = {}
    for name in TopologicalSorter({c.name: c.lower for c in declared}).static_order():
        candidate = candidates[name]
        if (size := candidate.block.fixed) is None:
            context = {*base, *(index for other in candidate.lower for index in columns[other])}
            columns[name] = design.add(candidate.term, values, sorted(context))
        else:
            parts = [one_column(variable, records, "`fixed`") for variable in candidate.term]
            columns[name], offsets = [], [*offsets, size * np.prod(parts, axis=0)]
    last = len(design.names)
    design.finish(response - sum(offsets), len(base))
    return Spec(
        formula=formula,
        records=records,
        w=design.w[:, : last + 1],
        a=design.a[: last + 1, : last + 1],
        response=response,
        names=tuple(design.names),
        ranges=tuple(design.ranges),
        base=tuple(base),
        columns={name: tuple(indices) for name, indices in columns.items()},
        candidates=candidates,
        references={name: _reference(c.term, values) for name, c in candidates.items()},
        groupings=groupings,
    )


def _reference(term: Term, values: Values) -> str:
    levels = (getattr(values[variable], "levels", None) for variable in term)
    return ", ".join(found[0] for found in levels if found)
