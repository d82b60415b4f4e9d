"""The terms that `[[candidates]]` blocks declare."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from covstep.adapter import Candidates, InputError, Records, Study, Table
from covstep.adapter.toolkit import (
    Name,
    deparse,
    is_operation,
    is_writable,
    limit_candidates,
    parse,
    shown,
)
from covstep_shared.formula.model import Formula
from covstep_shared.formula.terms import Term, Terms, term_text
from covstep_shared.formula.values import for_r


@dataclass(frozen=True)
class Candidate:
    """A term that a `[[candidates]]` block declares."""

    name: str
    term: Term
    block: Candidates
    lower: tuple[str, ...] = ()
    """The candidates that an interaction requires."""
    starts: bool = False
    """Whether the user's formula holds it."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The data's columns that the term reads."""
        return tuple(dict.fromkeys(name for variable in self.term for name in variable.columns))

    def in_r(self, records: Records) -> str:
        """The term for a formula in R. One with a fixed coefficient is an offset."""
        if self.block.fixed is None:
            return ":".join(deparse(for_r(variable, records)) for variable in self.term)
        trees = (variable.tree for variable in self.term)
        factors = (f"({deparse(tree)})" if is_operation(tree) else deparse(tree) for tree in trees)
        return f"offset({self.block.fixed!r} * {' * '.join(factors)})"


def read_candidates(study: Study, formula: Formula, table: Table, backend: str) -> list[Candidate]:
    """The blocks' terms, in order. A term that is declared twice comes twice, under one name."""
    blocks = study.candidates
    limit_candidates(sum(len(block.effects) + len(block.covariates) for block in blocks))
    candidates: list[Candidate] = []
    first: dict[frozenset[object], Candidate] = {}
    for block in blocks:
        block.refuse(backend, "parameters", "forms", "reference", "shared", "scale")
        for text in (*block.covariates, *block.effects):
            for candidate in _declared(text.strip(), block, table):
                # However it is spelt, a term that comes again is the same effect.
                known = first.setdefault(frozenset(candidate.term), candidate)
                candidates.append(replace(known, block=block))
            limit_candidates(len(first))
    # In a change from baseline, y - y0, the baseline is a fair candidate.
    response, *others = formula.response.columns or ("",)
    if not others and any(response in candidate.columns for candidate in candidates):
        raise InputError(f"{response} is the response, so it cannot be a candidate.")
    return candidates


def _declared(text: str, block: Candidates, table: Table) -> Iterator[Candidate]:
    """The terms that one entry expands to: a * b declares three."""
    # A column's name is never parsed, so it may hold anything.
    if not any(symbol in text for symbol in "(:*+/`^%<>=!&|"):
        table.find(text)
    expanded = Terms(Name(text) if table.matches(text) else parse(text), table)
    if expanded.offsets:
        raise InputError(
            f"{shown(text)} has no coefficient to test. Put it in the formula, or declare its "
            "inside with forced = true and fixed = 1."
        )
    if not expanded.terms or expanded.intercept is not None or expanded.idle_removal:
        raise InputError(
            f"The candidate {shown(text)!r} is not a term that can be added. For arithmetic, "
            f"write I({shown(text)})."
        )
    for term in expanded.terms:
        alone = len(expanded.terms) == 1 and is_writable(text)
        name = text if alone else term_text(term)
        yield Candidate(name if is_writable(name) else f"({name})", term, block)
