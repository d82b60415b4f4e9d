"""The random-effects structure: grouping factors, their columns, and how they nest."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from covstep.adapter import InputError, Ints, Records
from covstep_mixedlm.design import Design, Values
from covstep_mixedlm.formula import Formula, RandomBlock, term_text
from covstep_mixedlm.spec import Grouping

MAX_PER_LEVEL = 12
MAX_OUTSIDE = 3000
"""Random effects outside the largest grouping factor. They form one dense system."""


def build_groupings(formula: Formula, records: Records, values: Values) -> tuple[Grouping, ...]:
    blocks: dict[str, list[RandomBlock]] = {}
    for block in formula.random:
        blocks.setdefault(":".join(block.group), []).append(block)
    groupings = [_grouping(name, found, records, values) for name, found in blocks.items()]
    groupings.sort(key=lambda grouping: -grouping.levels * grouping.size)
    if (outside := sum(g.levels * g.size for g in groupings[1:])) > MAX_OUTSIDE:
        raise InputError(
            f"Outside its largest grouping factor ({groupings[0].name}) the model has {outside:,} "
            f"random effects; the limit is {MAX_OUTSIDE:,}. Drop a factor, or merge its levels."
        )
    return tuple(groupings)


def _grouping(
    name: str, blocks: Sequence[RandomBlock], records: Records, values: Values
) -> Grouping:
    column = records.columns[name]
    levels = len(column.levels or ())
    if not 1 < levels < len(records):
        problem = "only one level" if levels == 1 else "a level for every record"
        raise InputError(
            f"The grouping factor {name} has {problem}, so its variance is unknowable."
        )
    z, inverses, slices = [], [], []
    names: list[str] = []
    for block in blocks:
        design = Design(block.terms, values, len(records))
        for term in block.terms:
            if not design.add(term, values, range(len(design.names))):
                raise InputError(
                    f"The random effect of {term_text(term)} by {name} is constant, or aliased "
                    "with another. Remove it."
                )
        size = len(design.names)
        z.append(design.w[:, :size])
        inverses.append(np.linalg.inv(design.a[:size, :size]))
        slices.append(slice(len(names), len(names) + size))
        names += design.names
    if len(set(names)) < len(names):
        raise InputError(f"The formula gives {name} the same random effect twice. Keep one.")
    if len(names) > MAX_PER_LEVEL:
        raise InputError(f"{name} has {len(names)} random effects; the limit is {MAX_PER_LEVEL}.")
    natural = block_diag(*inverses)
    return Grouping(name, column.codes, levels, np.hstack(z), natural, tuple(names), tuple(slices))


def resampling_units(groupings: Sequence[Grouping]) -> Ints | str:
    """The levels of the factor within which all others nest."""
    outer = min(groupings, key=lambda grouping: grouping.levels)
    for inner in groupings:
        home = np.empty(inner.levels, dtype=np.intp)
        home[inner.codes] = outer.codes
        if (home[inner.codes] != outer.codes).any():
            return (
                f"{outer.name} and {inner.name} are crossed, so no unit is independent of the rest"
            )
    return outer.codes
