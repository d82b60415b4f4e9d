"""From a formula, its candidates and the data to a problem."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import combinations
from typing import Any

import numpy as np

from covstep.adapter import (
    Candidates,
    Column,
    Effect,
    Floats,
    InputError,
    Outline,
    Problem,
    Records,
    Section,
    Study,
    Table,
    digest,
    is_writable,
    limit_candidates,
    listing,
    read_numbers,
    select_records,
)
from covstep_mixedlm.design import Design, Values
from covstep_mixedlm.factors import Factor, column_factor, evaluate
from covstep_mixedlm.fitter import VERSIONS
from covstep_mixedlm.formula import Formula, Term, parse_formula, parse_terms, term_key, term_text
from covstep_mixedlm.from_statsmodels import translate
from covstep_mixedlm.groupings import build_groupings, resampling_units
from covstep_mixedlm.spec import Spec

# Past either size a fit takes long enough to be worth a worker process.
SLOW_OUTSIDE, SLOW_INSIDE = 600, 200_000


class Settings(Section):
    formula: str | None = None
    statsmodels: Any = None


@dataclass(frozen=True)
class Candidate:
    name: str
    term: Term
    block: Candidates


def _read(study: Study) -> tuple[Formula, Table, tuple[str, ...]]:
    settings = Settings.parse(study.model, "[model]")
    if settings.statsmodels is not None:
        text, frame, notes = translate(settings.statsmodels, study.frame)
        return parse_formula(text), Table.from_frame(frame), notes
    if settings.formula is None:
        raise InputError('[model]: mixedlm needs `formula`, such as "y ~ time + (1 | id)".')
    return parse_formula(settings.formula), study.table(), ()


def outline(study: Study) -> Outline:
    formula, table, _ = _read(study)
    groups = [name for block in formula.random for name in block.group]
    taken = [*formula.response.columns, *formula.covariates(), *groups]
    for name in taken:
        table.find(name)
    return Outline(taken, groups[-1])


def prepare(study: Study) -> Problem:
    formula, table, notes = _read(study)
    limit_candidates(sum(len(block.effects) + len(block.covariates) for block in study.candidates))
    candidates = [found for block in study.candidates for found in _candidates(block, table)]
    lower = _lower_terms(candidates, formula)
    outcomes = {name: _outcome(table, name, study) for name in formula.response.columns}
    wanted = [name for c in candidates for factor in c.term for name in factor.columns]
    if len(outcomes) == 1 and (name := next(iter(outcomes))) in wanted:
        raise InputError(f"{name} is the response, so it cannot be a candidate.")
    records = select_records(
        table,
        study.data,
        groups=[block.group for block in formula.random],
        covariates=[*formula.covariates(), *wanted],
        outcomes=outcomes,
        strata=study.strata,
    )
    del table

    random_terms = [term for block in formula.random for term in block.terms]
    terms = [(formula.response, *formula.offsets), *formula.fixed, *random_terms]
    factors = dict.fromkeys(f for term in (*terms, *(c.term for c in candidates)) for f in term)
    values = {factor: evaluate(factor, records) for factor in factors}
    spec = _spec(formula, candidates, lower, records, values)
    outside = sum(g.levels * g.size for g in spec.groupings[1:])
    return Problem(
        effects=tuple(_effect(c, lower[c.name], spec, values) for c in candidates),
        spec=spec,
        base_model=formula.text(),
        estimation="maximum likelihood (not REML) as linear mixed models",
        records=records,
        identity={"base model": digest(_canonical(formula), _kinds(terms, values))},
        versions=VERSIONS,
        notes=notes,
        slow=outside > SLOW_OUTSIDE or spec.groupings[0].levels > SLOW_INSIDE,
        units=resampling_units(spec.groupings),
    )


def _canonical(formula: Formula) -> list[object]:
    random = [(list(map(term_text, block.terms)), block.group) for block in formula.random]
    return [
        term_text((formula.response, *formula.offsets)),
        list(map(term_text, formula.fixed)),
        random,
    ]


def _kinds(terms: Sequence[Term], values: Values) -> list[bool]:
    return [isinstance(values[factor], Column) for term in terms for factor in term]


def _candidates(block: Candidates, table: Table) -> Iterator[Candidate]:
    block.refuse("mixedlm", "parameters", "forms", "reference")
    for text in (*block.covariates, *block.effects):
        text = text.strip()
        # A column's name is never parsed, so it may hold anything.
        if table.matches(text):
            factor = column_factor(text)
            yield Candidate(text if is_writable(text) else factor.text, (factor,), block)
            continue
        if not any(symbol in text for symbol in "(:*+/`^{"):
            table.find(text)
        terms = parse_terms(text)
        if not terms or not all(terms):
            raise InputError(f"The candidate {text!r} is not a term that can be added.")
        for term in terms:
            alone = len(terms) == 1 and is_writable(text)
            yield Candidate(text if alone else term_text(term), term, block)


def _lower_terms(candidates: Sequence[Candidate], formula: Formula) -> dict[str, list[str]]:
    in_base = set(map(term_key, formula.fixed))
    names = {term_key(c.term): c.name for c in reversed(candidates)}
    lower: dict[str, list[str]] = {c.name: [] for c in candidates}
    for c in candidates:
        for part in (p for size in range(1, len(c.term)) for p in combinations(c.term, size)):
            if (key := term_key(part)) in in_base:
                continue
            if key not in names:
                raise InputError(
                    f"{c.name} requires {term_text(part)}, which is neither a candidate nor in the "
                    "base model. Add it to one of them."
                )
            lower[c.name].append(names[key])
    return lower


def _outcome(table: Table, name: str, study: Study) -> Column:
    column = read_numbers(table, name)
    for code in study.data.missing_codes:
        coded = column.values == code
        rest = column.values[~coded & ~np.isnan(column.values)] if coded.any() else []
        if len(rest) and abs(float(code) - np.median(rest)) > 8 * np.std(rest):
            raise InputError(
                f"{table.source}: the response {name} is {code:g} in rows "
                f"{listing(table.row_numbers[coded])}, far from its other values. Empty those "
                "cells if they are missing; if they are real, change `missing_codes`."
            )
    return column


def _single(values: Values, term: Term, role: str) -> Floats:
    parts = [values[factor] for factor in term]
    matrices = [part for part in parts if not isinstance(part, Column) and part.shape[1] == 1]
    if len(matrices) < len(parts):
        raise InputError(f"{term_text(term)} is {role}, so it must be one column of numbers.")
    column: Floats = np.prod([matrix[:, 0] for matrix in matrices], axis=0)
    return column


def _spec(
    formula: Formula,
    candidates: Sequence[Candidate],
    lower: Mapping[str, list[str]],
    records: Records,
    values: Values,
) -> Spec:
    groupings = build_groupings(formula, records, values)
    terms = {c.name: c.term for c in candidates}
    fixed = {c.name: c.block.fixed for c in candidates if c.block.fixed is not None}
    design = Design([*formula.fixed, *terms.values()], values, len(records), spare=1)
    base: list[int] = []
    for term in formula.fixed:
        base += design.add(term, values, base)
    columns: dict[str, list[int]] = {}
    for name in TopologicalSorter(lower).static_order():
        context = sorted({*base, *(index for other in lower[name] for index in columns[other])})
        columns[name] = [] if name in fixed else design.add(terms[name], values, context)

    response = _single(values, (formula.response,), "the response")
    offsets = [_single(values, (factor,), "an offset") for factor in formula.offsets]
    offsets += [size * _single(values, terms[name], "`fixed`") for name, size in fixed.items()]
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
        terms=terms,
        fixed=fixed,
        groupings=groupings,
    )


def _effect(candidate: Candidate, lower: list[str], spec: Spec, values: Values) -> Effect:
    term = candidate.term
    levels: dict[Factor, Any] = {f: getattr(values[f], "levels", None) for f in term}
    return candidate.block.effect(
        candidate.name,
        repr((term_text(term), _kinds([term], values), candidate.block.fixed)),
        requires=lower,
        covariates=tuple(dict.fromkeys(name for factor in term for name in factor.columns)),
        df=len(spec.columns[candidate.name]),
        reference=", ".join(found[0] for found in levels.values() if found),
    )
