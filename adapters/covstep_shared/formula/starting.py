"""Candidates beside the base formula: those that it already holds, and what each requires."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from covstep.adapter import Expression, InputError, listing
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.design import Design
from covstep_shared.formula.model import Formula
from covstep_shared.formula.terms import Term, term_text
from covstep_shared.formula.values import Values


def separated(
    formula: Formula, declared: Sequence[Candidate], values: Values, records: int
) -> tuple[Formula, list[Candidate], list[str]]:
    """The formula less the terms that are candidates, the candidates, and notes for the user.

    As in lmerTest's `step`, such a term starts in the model and may leave, unless it is part of an
    interaction that stays.
    """
    own = {one.name: term for one in declared if (term := _in_base(one, formula, values, records))}
    staying = [term for term in formula.fixed if term not in own.values()]
    holders = {
        name: holder
        for name, term in own.items()
        if (holder := next((other for other in staying if set(term) < set(other)), None))
    }
    leaving = {term for name, term in own.items() if name not in holders}
    names = {frozenset(one.term): one.name for one in declared}
    names = {frozenset(term): name for name, term in own.items()} | names

    candidates = []
    for one in declared:
        one = replace(one, lower=tuple(_lower(one, formula, names, one.name in own)))
        if one.name in holders:
            one = _held(one, own[one.name], holders[one.name])
        candidates.append(replace(one, starts=one.name in own))
    forced = {one.name for one in candidates if one.block.forced}
    notes = [
        f"{name} is part of {term_text(holder)} in the formula, so it stays in every model."
        for name, holder in holders.items()
    ]
    if starting := [name for name in own if name not in forced]:
        notes.append(
            f"The formula already holds {listing(starting, 30)}. The search starts with that, and "
            "the base model is the formula without it."
        )
    return formula.without(leaving), candidates, notes


def _in_base(one: Candidate, formula: Formula, values: Values, records: int) -> Term | None:
    """The formula's term that it is, in any spelling: age is I(age - 60) and scale(age) too."""
    for term in formula.fixed:
        if set(term) == set(one.term):
            return term
    for term in formula.fixed if () in formula.fixed and len(one.term) == 1 else ():
        if len(term) == 1 and set(term[0].columns) == set(one.columns):
            orders = ([(), term, one.term], [(), one.term, term])
            added = (Design(o, values, records).add_all(o, values)[-1] for o in orders)
            if not any(added):
                return term
    return None


def _lower(
    one: Candidate, formula: Formula, names: Mapping[frozenset[Expression], str], in_base: bool
) -> Iterator[str]:
    """The candidates among an interaction's lower terms. The formula must hold the others."""
    base = set(map(frozenset, formula.fixed))
    for size in range(1, len(one.term)):
        for part in combinations(one.term, size):
            # The user's own formula may nest one variable in another.
            if in_base and frozenset(part) not in base:
                continue
            if frozenset(part) in names:
                yield names[frozenset(part)]
            elif frozenset(part) not in base:
                raise InputError(
                    f"{one.name} requires {term_text(part)}, which is neither a candidate nor in "
                    "the base model. Add it to one of them."
                )


def _held(one: Candidate, term: Term, holder: Term) -> Candidate:
    if one.block.fixed is not None:
        raise InputError(
            f"{one.name} is part of {term_text(holder)} in the formula, so it cannot be `fixed`."
        )
    return replace(one, term=term, block=one.block.model_copy(update={"forced": True, "stage": 1}))
