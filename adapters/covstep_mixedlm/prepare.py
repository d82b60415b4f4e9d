"""From a formula, its candidates and the data to a problem."""

from collections.abc import Sequence
from typing import Any

from covstep.adapter import (
    Column,
    Effect,
    InputError,
    Outline,
    Problem,
    Section,
    Study,
    Table,
    deparse,
    digest,
    read_outcome,
    select_records,
)
from covstep_mixedlm import from_statsmodels
from covstep_mixedlm.building import base_terms, build, variables
from covstep_mixedlm.fitter import VERSIONS
from covstep_mixedlm.groupings import resampling_units
from covstep_mixedlm.spec import Spec
from covstep_shared.formula.candidates import Candidate, read_candidates
from covstep_shared.formula.model import Formula, parse_formula
from covstep_shared.formula.terms import Term
from covstep_shared.formula.values import Values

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
    return Outline(
        [*formula.response.columns, *formula.covariates(), *groups],
        groups[-1],
        response=next(iter(formula.response.columns), None),
    )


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
    values = variables(formula, candidates, records)
    for variable in (v for c in candidates if not c.block.forced for v in c.term):
        if isinstance(found := values[variable], Column):
            records.refuse_copy(variable.text, found)
    spec = build(formula, candidates, records, values)
    if settings.statsmodels is not None:
        from_statsmodels.refuse_other_design(settings.statsmodels, spec)
    outside = sum(g.levels * g.size for g in spec.groupings[1:])
    return Problem(
        effects=tuple(_effect(candidate, spec, values) for candidate in candidates),
        spec=spec,
        base_model=formula.text,
        estimation="maximum likelihood (not REML) as linear mixed models",
        records=records,
        identity={"base model": digest(_canonical(formula), _kinds(base_terms(formula), values))},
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
