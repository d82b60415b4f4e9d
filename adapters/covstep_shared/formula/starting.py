"""Candidates beside the base formula: those that it already holds, and what each requires."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from covstep.adapter import InputError, listing
from covstep.adapter.toolkit import Expression
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.design import Design
from covstep_shared.formula.model import Formula
from covstep_shared.formula.terms import Term, term_text
from covstep_shared.formula.values import Values


def split_candidates(
    formula: Formula, declared: Sequence[Candidate], values: Values, records: int
) -> tuple[Formula, list[Candidate], list[str]]:
    """The formula less the terms that are candidates, the candidates, and notes for the user.

    As in lmerTest's `step`, such a term starts in the model and may leave, unless it is part of an
    interaction that stays.
    """
    in_formula = {
        candidate.name: term
        for candidate in declared
        if (term := _term_in_formula(candidate, formula, values, records))
    }
    staying = [term for term in formula.fixed if term not in in_formula.values()]
    holders = {
        name: holder
        for name, term in in_formula.items()
        if (holder := next((other for other in staying if set(term) < set(other)), None))
    }
    leaving = {term for name, term in in_formula.items() if name not in holders}
    names = {frozenset(candidate.term): candidate.name for candidate in declared}
    names = {frozenset(term): name for name, term in in_formula.items()} | names

    candidates = []
    for candidate in declared:
        candidate = replace(
            candidate,
            lower=tuple(_lower_terms(candidate, formula, names, candidate.name in in_formula)),
        )
        if candidate.name in holders:
            candidate = _forced_by_formula(
                candidate, in_formula[candidate.name], holders[candidate.name]
            )
        candidates.append(replace(candidate, starts=candidate.name in in_formula))
    forced = {candidate.name for candidate in candidates if candidate.block.forced}
    notes = [
        f"{name} is part of {term_text(holder)} in the formula, so it stays in every model."
        for name, holder in holders.items()
    ]
    if starting := [name for name in in_formula if name not in forced]:
        notes.append(
            f"The formula already holds {listing(starting, 30)}. The search starts with that, and "
            "the base model is the formula without it."
        )
    return formula.without(leaving), candidates, notes


def _term_in_formula(
    candidate: Candidate, formula: Formula, values: Values, records: int
) -> Term | None:
    """The formula's term that the candidate is, in any spelling, or None.

    age is I(age - 60) and scale(age) too: beside an intercept each spans the other.
    """
    for term in formula.fixed:
        if set(term) == set(candidate.term):
            return term
    for term in formula.fixed if () in formula.fixed and len(candidate.term) == 1 else ():
        if len(term) == 1 and set(term[0].columns) == set(candidate.columns):
            orders = ([(), term, candidate.term], [(), candidate.term, term])
            added = (Design(o, values, records).add_all(o, values)[-1] for o in orders)
            if not any(added):
                return term
    return None


def _lower_terms(
    candidate: Candidate,
    formula: Formula,
    names: Mapping[frozenset[Expression], str],
    in_base: bool,
) -> Iterator[str]:
    """The candidates among an interaction's lower terms. The formula must hold the others."""
    base = set(map(frozenset, formula.fixed))
    for size in range(1, len(candidate.term)):
        for part in combinations(candidate.term, size):
            # The user's own formula may nest one variable in another.
            if in_base and frozenset(part) not in base:
                continue
            if frozenset(part) in names:
                yield names[frozenset(part)]
            elif frozenset(part) not in base:
                raise InputError(
                    f"{candidate.name} requires {term_text(part)}, which is neither a candidate "
                    "nor in the base model. Add it to one of them."
                )


def _forced_by_formula(candidate: Candidate, term: Term, holder: Term) -> Candidate:
    """A candidate that cannot leave, since the formula's interaction `holder` needs it."""
    if candidate.block.fixed is not None:
        raise InputError(
            f"{candidate.name} is part of {term_text(holder)} in the formula, so it cannot be "
            "`fixed`."
        )
    return replace(
        candidate, term=term, block=candidate.block.model_copy(update={"forced": True, "stage": 1})
    )
