"""The design matrices of a formula's random terms, and of its other small models."""

from collections.abc import Sequence
from dataclasses import dataclass

from covstep.adapter import Floats, InputError, Records
from covstep_shared.formula.design import Design
from covstep_shared.formula.model import Formula
from covstep_shared.formula.terms import Term, term_text
from covstep_shared.formula.values import Values


@dataclass(frozen=True)
class Matrix:
    """Well-scaled columns `w`, by (record, column). The user's own columns are `w @ a`."""

    w: Floats
    a: Floats
    names: tuple[str, ...]


def matrix_of(terms: Sequence[Term], values: Values, records: int) -> tuple[Matrix, list[Term]]:
    """The terms' columns as R would code them, and the terms that have none, being aliased."""
    design = Design(terms, values, records)
    columns = design.add_all(terms, values)
    size = len(design.names)
    matrix = Matrix(design.w[:, :size], design.a[:size, :size], tuple(design.names))
    return matrix, [term for term, own in zip(terms, columns) if not own]


def random_matrices(formula: Formula, records: Records, values: Values) -> list[Matrix]:
    """The columns of each random term. Refuses one whose variance could not be estimated."""
    matrices = []
    seen = set[tuple[str, str]]()
    for block in formula.random:
        group = block.group_name
        if len(records.groups[group].levels or ()) < 2:
            raise InputError(
                f"The grouping factor {group} has only one level, so its variance is unknowable."
            )
        matrix, aliased = matrix_of(block.terms, values, len(records))
        if aliased:
            raise InputError(
                f"The random effect of {term_text(aliased[0])} by {group} is constant, or aliased "
                "with another. Remove it."
            )
        for name in matrix.names:
            if (group, name) in seen:
                raise InputError(
                    f"The formula gives {group} a random {name} twice. Keep one. A slope such as "
                    f"(x | {group}) brings an intercept with it, and (0 + x | {group}) does not."
                )
            seen.add((group, name))
        matrices.append(matrix)
    return matrices
