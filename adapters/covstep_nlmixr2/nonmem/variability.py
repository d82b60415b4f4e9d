"""ETA and EPS in nlmixr2's terms, and the way back from its estimates to OMEGA and SIGMA."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from covstep.adapter import Floats
from covstep_nlmixr2.nonmem.equations import Equations, Origin
from covstep_nlmixr2.nonmem.structure import MEAN, Output, Structure
from covstep_nlmixr2.nonmem.trees import call, derivative, total
from covstep_nlmixr2.nonmem.trial import Trial
from covstep_nlmixr2.nonmem.values import Block, Theta
from covstep_nlmixr2.solve.program import Tree

SD = "the residual sd"


@dataclass(frozen=True)
class EtaBlock:
    """Etas that nlmixr2 declares together."""

    numbers: tuple[int, ...]
    matrix: Floats
    fixed: bool
    occasion: str | None = None
    """The column that says which occasion's copy a row has."""


def eta(number: int) -> str:
    return f"eta{number}"


def _sd(number: int) -> str:
    return f"sd.eps{number}"


def _correlation(a: int, b: int) -> str:
    return f"cor.eps{a}.eps{b}"


def _root(row: int, column: int) -> str:
    return f"root.omega{row}.{column}"


def _with_copies(blocks: Sequence[Block]) -> Iterator[tuple[Block, list[Block]]]:
    """Each block that has values of its own, and all that share them, itself first."""
    for block in (block for block in blocks if not block.same_as):
        yield block, [other for other in blocks if block.first in (other.first, other.same_as)]


def zeros(array: str, blocks: Sequence[Block]) -> dict[str, Tree]:
    """0 for each ETA or EPS whose variance is fixed at that."""
    return {
        f"{array}({n})": 0.0 for block in blocks if not block.matrix.any() for n in block.numbers
    }


def fixed_entries(name: str, blocks: Sequence[Block]) -> dict[str, Tree]:
    """The fixed entries of OMEGA or SIGMA, for code that reads them."""
    return {
        f"{name}({a},{b})": float(block.matrix[i, j])
        for block in blocks
        if block.fixed
        for i, a in enumerate(block.numbers)
        for j, b in enumerate(block.numbers)
    }


# Residual errors.


def residual_thetas(sigma: Sequence[Block]) -> tuple[dict[str, Theta], dict[int, Tree]]:
    """The thetas that may stand for SIGMA, and by the number of each EPS its sd."""
    thetas = {}
    sds: dict[int, Tree] = {}
    for block, copies in _with_copies(sigma):
        sizes = np.sqrt(block.matrix.diagonal())
        for i, (number, size) in enumerate(zip(block.numbers, sizes.tolist())):
            comment = f"sd of EPS({number}) {block.comments[i]}".strip()
            thetas[_sd(number)] = Theta(size, 0.0, fixed=block.fixed, comment=comment)
            is_number = block.fixed and size in (0, 1)
            sds |= {copy.numbers[i]: size if is_number else _sd(number) for copy in copies}
        for (i, a), (j, b) in combinations(enumerate(block.numbers), 2):
            if block.matrix[i, j]:
                value = float(block.matrix[i, j] / sizes[i] / sizes[j])
                comment = f"correlation of EPS({a}) and EPS({b})"
                thetas[_correlation(a, b)] = Theta(value, -1.0, 1.0, block.fixed, comment)
    return thetas, sds


def slopes_by_eps(equations: Equations, numbers: Sequence[int]) -> tuple[Equations, dict[int, str]]:
    """The equations at EPS = 0, and by each EPS the one for Y's slope. NONMEM uses no more of Y."""
    with_slopes = Equations(origins=dict(equations.origins))
    slopes: dict[int, dict[str, Tree]] = {number: {f"EPS({number})": 1.0} for number in numbers}
    for name, tree in equations.trees.items():
        origin = equations.origins[name]
        with_slopes.add(tree, origin, name)
        for number, known in slopes.items():
            if slope := derivative(tree, known):
                made = Origin("", origin.position)
                known[name] = with_slopes.add(slope, made, f"by_eps{number}#{name}")
    at_zero = with_slopes.substituted({f"EPS({number})": 0.0 for number in numbers})
    found = {number: str(known[MEAN]) for number, known in slopes.items() if MEAN in known}
    return at_zero, {number: name for number, name in found.items() if at_zero.trees[name]}


def residual_model(
    structure: Structure, trial: Trial, sigma: Sequence[Block], slopes: Mapping[int, str]
) -> Tree:
    """The right side of the endpoint's line. Unless nlmixr2 has a word for it, adds an sd."""
    equations = structure.equations
    sds = residual_thetas(sigma)[1]
    terms = {number: call("*", slope, sds[number]) for number, slope in slopes.items()}
    crossed = list(_cross_terms(structure, trial, sigma, slopes, terms))
    words = []
    for number, slope in slopes.items():
        if equations.resolved(slope) == 1:
            words.append(("add", sds[number]))
        elif equations.resolved(slope) == equations.resolved(MEAN):
            words.append(("prop", sds[number]))
    reads = equations.slice([*structure.outputs, *slopes.values()]).reads
    is_plain = (
        len(dict(words))
        == len({sd for _, sd in words if isinstance(sd, str)} - reads)
        == len(slopes)
    )
    if is_plain and not crossed:
        return total([word, sd] for word, sd in sorted(words))
    variance = total([*(call("^", term, 2.0) for term in terms.values()), *crossed])
    sd = call("sqrt", variance) if len(terms) > 1 else next(iter(terms.values()))
    equations.add(sd, equations.origins[MEAN], SD)
    structure.outputs[SD] = structure.outputs[MEAN]
    return ["add", SD]


def _cross_terms(
    structure: Structure,
    trial: Trial,
    sigma: Sequence[Block],
    slopes: Mapping[int, str],
    terms: Mapping[int, Tree],
) -> Iterator[Tree]:
    """Twice the covariance of two errors of one block, if any observation has both."""
    for block, copies in _with_copies(sigma):
        for copy in copies:
            live = [(i, number) for i, number in enumerate(copy.numbers) if number in slopes]
            pairs = []
            for (i, a), (j, b) in combinations(live, 2):
                both = np.multiply(*trial.evaluate(structure.equations, [slopes[a], slopes[b]]))
                if block.matrix[i, j] and both[:, trial.rows.observed].any():
                    correlation = _correlation(block.numbers[i], block.numbers[j])
                    pairs.append(call("*", call("*", ["*", 2.0, correlation], terms[a]), terms[b]))
            if len(pairs) > 1 and not block.fixed:
                trial.rows.data.stream.refuse(
                    block.position, "three correlated EPS in one observation"
                )
            yield from pairs


def sigma_from(sigma: Sequence[Block], estimates: Mapping[str, float]) -> Floats:
    """The whole of SIGMA. What was not estimated keeps its sd or its correlation."""
    values = {name: theta.value for name, theta in residual_thetas(sigma)[0].items()} | dict(
        estimates
    )
    matrices: dict[int, Floats] = {}
    for block, copies in _with_copies(sigma):
        correlations = np.eye(len(block.matrix))
        for (i, a), (j, b) in combinations(enumerate(block.numbers), 2):
            correlations[i, j] = correlations[j, i] = values.get(_correlation(a, b), 0.0)
        sizes = [values[_sd(number)] for number in block.numbers]
        matrices |= {copy.first: correlations * np.outer(sizes, sizes) for copy in copies}
    return np.asarray(block_diag(*(matrices[block.first] for block in sigma)))


# Random effects.


def random_effects(
    structure: Structure, trial: Trial, omega: Sequence[Block]
) -> tuple[list[EtaBlock], dict[str, Tree], dict[str, Theta]]:
    """The etas to declare, what each ETA is in their terms, and any thetas that this needs."""
    reads = structure.equations.slice(structure.outputs).reads
    declared = []
    values: dict[str, Tree] = {}
    thetas: dict[str, Theta] = {}
    for block, copies in _with_copies(omega):
        is_read = np.array([[f"ETA({n})" in reads for n in copy.numbers] for copy in copies])
        copies = [copy for copy, own in zip(copies, is_read) if own.any()]
        places = np.flatnonzero(is_read.any(axis=0))
        matrix = block.matrix[np.ix_(places, places)]
        own = tuple(block.numbers[i] for i in places)
        numbers = [tuple(copy.numbers[i] for i in places) for copy in copies]
        occasion = _occasion(structure, trial, numbers) if len(copies) > 1 else None
        if len(copies) == 1 or occasion:
            declared.append(EtaBlock(own, matrix, block.fixed, occasion))
            values |= {f"ETA({n})": eta(shared) for copy in numbers for n, shared in zip(copy, own)}
            continue
        # The copies act together. So they are standard normal, times one Cholesky root of thetas.
        root = np.linalg.cholesky(matrix)
        for copy in numbers:
            declared += [EtaBlock((number,), np.eye(1), True) for number in copy]
            for i, number in enumerate(copy):
                columns = np.flatnonzero(root[i]).tolist()
                for j in columns:
                    lower = 0.0 if i == j else -math.inf
                    comment = f"entry ({own[i]},{own[j]}) of the Cholesky root of OMEGA"
                    thetas[_root(own[i], own[j])] = Theta(
                        float(root[i, j]), lower, math.inf, block.fixed, comment
                    )
                values[f"ETA({number})"] = total(
                    ["*", _root(own[i], own[j]), eta(copy[j])] for j in columns
                )
    return declared, values, thetas


def _occasion(structure: Structure, trial: Trial, copies: Sequence[tuple[int, ...]]) -> str | None:
    """Adds a column that numbers each row's copy of a block. None if a row has two."""
    outputs: Mapping[str, Output] = structure.outputs
    names = ([f"ETA({number})" for number in copy] for copy in copies)
    acts = np.array([trial.resting_on(structure.equations, own, outputs) for own in names])
    if (acts.sum(axis=0) > 1).any():
        return None
    numbers = pd.Series(np.where(acts.any(axis=0), acts.argmax(axis=0) + 1.0, np.nan))
    subjects = trial.rows.subjects
    column = (
        numbers.groupby(subjects)
        .bfill()
        .groupby(subjects)
        .ffill()
        .ffill()
        .bfill()
        .fillna(1)
        .to_numpy()
    )
    earlier = [name for name in trial.columns if name.startswith("occasion.")]
    same = (name for name in earlier if (trial.columns[name] == column).all())
    name = next(same, f"occasion.{len(earlier) + 1}")
    trial.columns[name] = np.asarray(column, dtype=float)
    return name


def omega_from(omega: Sequence[Block], estimates: Mapping[str, float]) -> Floats:
    """The whole of OMEGA. An ETA that the model does not use keeps its regression on the others."""
    matrices: dict[int, Floats] = {}
    for block, copies in _with_copies(omega):
        used, estimated = _estimated(block, estimates)
        matrix = block.matrix
        if used and not block.fixed:
            old = matrix[np.ix_(used, used)]
            slopes = matrix[:, used] @ np.linalg.inv(old)
            matrix = (matrix + slopes @ (estimated - old) @ slopes.T) * (matrix != 0)
        matrices |= {copy.first: matrix for copy in copies}
    return np.asarray(block_diag(*(matrices[block.first] for block in omega)))


def _estimated(block: Block, estimates: Mapping[str, float]) -> tuple[list[int], Floats]:
    """The places in a block that have estimates, and their covariance matrix."""
    if used := [i for i, n in enumerate(block.numbers) if _root(n, n) in estimates]:
        numbers = [block.numbers[i] for i in used]
        root = np.array([[estimates.get(_root(a, b), 0.0) for b in numbers] for a in numbers])
        return used, root @ root.T
    used = [i for i, number in enumerate(block.numbers) if eta(number) in estimates]
    names = [eta(block.numbers[i]) for i in used]

    def entry(a: str, b: str) -> float:
        return (
            estimates[a]
            if a == b
            else estimates.get(f"({a},{b})", estimates.get(f"({b},{a})", 0.0))
        )

    return used, np.array([[entry(a, b) for b in names] for a in names])
