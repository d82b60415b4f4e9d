"""The random-effects structure: grouping factors, their columns, and how they nest."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from scipy.linalg import block_diag

from covstep.adapter import InputError, Records
from covstep_mixedlm.spec import Grouping, Spec
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.matrices import Matrix, random_matrices
from covstep_shared.formula.model import Formula
from covstep_shared.formula.values import Values, one_column

MAX_PER_LEVEL = 12
MAX_OUTSIDE = 3000
"""Random effects outside the largest grouping factor. They form one dense system."""


def build(
    formula: Formula, candidates: Sequence[Candidate], records: Records, values: Values
) -> Spec:
    """The formula and its candidates on these records."""
    groupings = _groupings(formula, records, values)
    response = one_column(formula.response, records, "the response")
    return Spec.of(formula, candidates, records, values, response, groupings=groupings)


def _groupings(formula: Formula, records: Records, values: Values) -> tuple[Grouping, ...]:
    """The grouping factors, the one with the most random effects first."""
    by_name: dict[str, list[Matrix]] = {}
    matrices = random_matrices(formula, records, values)
    for block, matrix in zip(formula.random, matrices):
        by_name.setdefault(block.group_name, []).append(matrix)
    groupings = [_grouping(name, own, records) for name, own in by_name.items()]
    groupings.sort(key=lambda grouping: -grouping.total)
    if (outside := sum(g.total for g in groupings[1:])) > MAX_OUTSIDE:
        raise InputError(
            f"Outside its largest grouping factor ({groupings[0].name}) the model has {outside:,} "
            f"random effects; the limit is {MAX_OUTSIDE:,}. Drop a factor, or merge its levels."
        )
    return tuple(groupings)


def _grouping(name: str, matrices: Sequence[Matrix], records: Records) -> Grouping:
    """One grouping factor, from the columns of each of its random terms."""
    column = records.groups[name]
    levels = len(column.levels or ())
    if levels >= len(records):
        raise InputError(
            f"The grouping factor {name} has a level for every record, so its variance is "
            "unknowable."
        )
    terms = tuple(term for matrix in matrices for term in matrix.names)
    if len(terms) > MAX_PER_LEVEL:
        raise InputError(f"{name} has {len(terms)} random effects; the limit is {MAX_PER_LEVEL}.")
    ends = accumulate((len(matrix.names) for matrix in matrices), initial=0)
    return Grouping(
        name=name,
        codes=column.codes,
        levels=levels,
        z=np.hstack([matrix.w for matrix in matrices]),
        to_natural=block_diag(*(np.linalg.inv(matrix.a) for matrix in matrices)),
        terms=terms,
        blocks=tuple(slice(start, stop) for start, stop in pairwise(ends)),
    )


def inseparable(groupings: Sequence[Grouping]) -> list[str]:
    """The groupings whose variances can be traded against others with no change in Var(y).

    Var(y) is linear in the variances and covariances. Their matrices are dependent just when
    their products with random vectors are.
    """
    records = len(groupings[0].codes)
    owners = ["the residual"]
    entries = []
    for g in groupings:
        pairs = [
            (i, j) for b in g.blocks for i in range(b.start, b.stop) for j in range(b.start, i + 1)
        ]
        owners += [g.name] * len(pairs)
        entries.append(np.array(pairs).T)
    gram = np.zeros((len(owners), len(owners)))
    probes = min(1 + 2000 // records, len(owners))
    for probe in np.random.default_rng(0).standard_normal((probes, records)):
        sums = [
            np.column_stack([np.bincount(g.codes, z * probe) for z in g.z.T]) for g in groupings
        ]
        for rows in np.array_split(np.arange(records), 1 + records // 50_000):
            columns = [probe[rows, None]]
            for g, total, (i, j) in zip(groupings, sums, entries):
                z = g.z[rows]
                u = total[g.codes[rows]]
                columns.append(z[:, i] * u[:, j] + z[:, j] * u[:, i])
            gram += (whole := np.hstack(columns)).T @ whole
    size = np.sqrt(np.maximum(gram.diagonal(), 1e-12 * gram.max()))
    values, vectors = np.linalg.eigh(gram / size / size[:, None])
    involved = np.abs(vectors[:, values < 1e-10]).max(axis=1, initial=0) > 1e-4
    return list(dict.fromkeys(owner for owner, is_in in zip(owners, involved) if is_in))
