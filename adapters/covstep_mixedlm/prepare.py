"""From a formula, its candidates and the data to a problem."""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from covstep.adapter import (
    Column,
    Effect,
    InputError,
    Outline,
    Problem,
    Records,
    Section,
    Study,
    Table,
    deparse,
    digest,
    read_outcome,
    select_records,
)
from covstep_mixedlm import from_statsmodels
from covstep_mixedlm.design import Design
from covstep_mixedlm.fitter import VERSIONS
from covstep_mixedlm.groupings import build_groupings, resampling_units
from covstep_mixedlm.spec import Spec
from covstep_shared.formula.candidates import Candidate, read_candidates
from covstep_shared.formula.model import Formula, parse_formula
from covstep_shared.formula.terms import Term
from covstep_shared.formula.values import Values, evaluate, one_column

# Past either size a fit takes long enough to be worth a worker process.
SLOW_OUTSIDE, SLOW_INSIDE = 600, 200_000


class Settings(Section):
    """The keys of `[model]`."""

    formula: str | None = None
    statsmodels: Any = None
    subject: str | None = None


def _read(study: Study) -> tuple[Settings, Formula, Table]:
    settings = Settings.parse(study.model, "[model]")
    if (settings.formula is None) == (settings.statsmodels is None):
        raise InputError('[model]: mixedlm needs one `formula`, such as "y ~ time + (1 | id)".')
    if settings.formula is None:
        text, table = from_statsmodels.translate(settings.statsmodels, study)
    else:
        text, table = settings.formula, study.table()
    return settings, parse_formula(text, table), table


def outline(study: Study) -> Outline:
    _, formula, _ = _read(study)
    groups = [name for block in formula.random for name in block.group]
    return Outline([*formula.response.columns, *formula.covariates(), *groups], groups[-1])


def prepare(study: Study) -> Problem:
    settings, formula, table = _read(study)
    candidates = read_candidates(study.candidates, formula, table, "mixedlm")
    records = select_records(
        table,
        study.data,
        groups=[block.group for block in formula.random],
        covariates=[*formula.covariates(), *(name for c in candidates for name in c.columns)],
        outcomes={name: read_outcome(table, name, study.data) for name in formula.response.columns},
        strata=study.strata,
        subject=settings.subject,
    )
    base_terms = [(formula.response, *formula.offsets), *formula.terms()]
    variables = dict.fromkeys(
        v for term in (*base_terms, *(c.term for c in candidates)) for v in term
    )
    values = {variable: evaluate(variable, records) for variable in variables}
    for variable in (v for c in candidates if not c.block.forced for v in c.term):
        if isinstance(found := values[variable], Column):
            records.refuse_copy(variable.text, found)
    spec = _spec(formula, candidates, records, values)
    if settings.statsmodels is not None:
        from_statsmodels.refuse_other_design(settings.statsmodels, spec)
    outside = sum(g.levels * g.size for g in spec.groupings[1:])
    return Problem(
        effects=tuple(_effect(candidate, spec, values) for candidate in candidates),
        spec=spec,
        base_model=formula.text,
        estimation="maximum likelihood (not REML) as linear mixed models",
        records=records,
        identity={"base model": digest(_canonical(formula), _kinds(base_terms, values))},
        versions=VERSIONS,
        knows_strata=True,
        slow=outside > SLOW_OUTSIDE or spec.groupings[0].levels > SLOW_INSIDE,
        units=resampling_units(spec.groupings),
    )


def _definition(term: Term) -> str:
    return ":".join(deparse(variable.tree) for variable in term) or "1"


def _canonical(formula: Formula) -> list[object]:
    random = [(list(map(_definition, block.terms)), block.group) for block in formula.random]
    outcome = _definition((formula.response, *formula.offsets))
    return [outcome, list(map(_definition, formula.fixed)), random]


def _kinds(terms: Sequence[Term], values: Values) -> list[bool]:
    return [isinstance(values[variable], Column) for term in terms for variable in term]


def _spec(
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


def _effect(candidate: Candidate, spec: Spec, values: Values) -> Effect:
    term = candidate.term
    return candidate.block.effect(
        candidate.name,
        repr((_definition(term), _kinds([term], values), candidate.block.fixed)),
        requires=candidate.lower,
        covariates=candidate.columns,
        df=len(spec.columns[candidate.name]),
        reference=spec.references[candidate.name],
    )
