"""How long a step rxode2 may take. It stops at doses only, and can step over a brief change."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.solve.program import TIME, Assignment, Program, Slice, Tree, names_in
from covstep_nlmixr2.solve.regimen import SAME_TIME, Mask, changes
from covstep_nlmixr2.solve.values import Values, input_name

_FEWEST_STEPS = 200
"""Over the longest period, if the rates are a function of time: it may hold a smooth pulse."""


def longest_step(program: Program, values: Values) -> float:
    """Half the shortest time for which the rates differ, so that some step ends within it."""
    regimen, reads = values.regimen, program.derivatives.reads
    begins = regimen.first | regimen.resets
    columns = _columns(program, values)
    lengths = [_spells(own, regimen.time, begins, values.next_governs) for own in columns]
    lengths += _windows(program, values, np.flatnonzero(changes(columns, begins)))
    if reads & TIME:
        longest = (regimen.time[regimen.period_ends] - regimen.time).max()
        lengths.append(np.array([2 * longest / _FEWEST_STEPS]))
    found = np.concatenate([[np.inf], *lengths])
    return float(found[found > SAME_TIME].min()) / 2


def rates_jump(program: Program, values: Values) -> bool:
    first = values.regimen.first
    changing = (changes(_columns(program, values), first) & ~first).any()
    return bool(changing or any(any(_compared(line.tree)) for line in program.derivatives.lines))


def _columns(program: Program, values: Values) -> list[Floats]:
    """What the records give to the rates."""
    reads = program.derivatives.reads
    columns = [own for name, own in values.covariates.items() if name in reads]
    return columns + [own[0] for index, own in values.varying.items() if input_name(index) in reads]


def _spells(column: Floats, time: Floats, begins: Mask, next_governs: bool) -> Floats:
    """How long a covariate stays away from a value to which it then returns, as for a dialysis."""
    rows = np.flatnonzero(changes([column], begins))
    before, away, back = rows[:-2], rows[1:-1], rows[2:]
    returns = (column[before] == column[back]) & ~begins[away] & ~begins[back]
    return np.asarray((time[back - next_governs] - time[away - next_governs])[returns])


def _windows(program: Program, values: Values, rows: Ints) -> Iterator[Floats]:
    """The gaps between the values that a time is compared with, and 0."""
    known = {*values.covariates, *values.input_names}
    clocks = {*TIME, *(name for name in program.derivatives.reads if name.endswith("()"))}
    lines, thresholds = [], list[str]()
    for line in program.derivatives.lines:
        for one, other in _compared(line.tree):
            if names_in(one) & clocks and names_in(other) <= known:
                thresholds.append(f"threshold {len(thresholds)}")
                lines.append(Assignment(thresholds[-1], other))
        lines.append(line)
        reads, target = names_in(line.tree), {line.target}
        known = known | target if reads <= known else known - target
        clocks = clocks | target if reads & clocks else clocks - target
    if thresholds:
        found = values.evaluate(Slice.of(lines, thresholds), rows)
        yield np.diff(np.sort([0 * found[0], *found], axis=0), axis=0).ravel()


def _compared(tree: Tree) -> Iterator[tuple[Tree, Tree]]:
    """The two sides of each inequality, both ways round."""
    if isinstance(tree, list):
        if tree[0] in ("<", "<=", ">", ">="):
            yield from permutations(tree[1:], 2)
        for argument in tree[1:]:
            yield from _compared(argument)
