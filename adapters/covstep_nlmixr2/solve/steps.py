"""How long a step rxode2 may take. It stops at doses only, and can step over a brief change."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.model.regimen import Mask, changes, changes_within
from covstep_nlmixr2.solve.program import (
    COMPARISONS,
    TIME,
    Assignment,
    Program,
    Slice,
    calls_in,
    names_in,
)
from covstep_nlmixr2.solve.values import Values

_FEWEST_STEPS = 200
"""Over the longest period, if the rates are a function of time: it may hold a smooth pulse."""
_GUARD = 1e-5
"""A window below this share of the longest period is ignored: it is a guard, as in `t > 1e-6`."""

_TURNING = frozenset(["abs", "floor", "ceil", "round", "trunc", "%%", "sin", "cos"])
"""Of time, these rise and fall, so one comparison makes a window."""


def longest_step(program: Program, values: Values) -> float:
    """Half the shortest time for which the rates differ, so that some step ends within it."""
    regimen = values.regimen
    reads = program.derivatives.reads
    begins = regimen.first | regimen.resets
    columns = [np.atleast_2d(own)[0] for own in values.columns(reads)]
    lengths = [_excursions(own, regimen.time, begins, values.nocb) for own in columns]
    lengths += _windows(program, values, np.flatnonzero(changes(columns, begins)))
    longest_period = (regimen.time[regimen.period_ends] - regimen.time).max()
    if reads & TIME:
        lengths.append(np.array([2 * longest_period / _FEWEST_STEPS]))
    candidates = np.concatenate([[np.inf], *lengths])
    return float(candidates[candidates > _GUARD * longest_period].min()) / 2


def rates_jump(program: Program, values: Values) -> bool:
    """Whether an ODE changes all at once between doses, by a covariate or a comparison."""
    columns = values.columns(program.derivatives.reads)
    changing = changes_within(columns, values.regimen.first).any()
    trees = (line.tree for line in program.derivatives.lines)
    return bool(changing or any(any(calls_in(tree, COMPARISONS)) for tree in trees))


def _excursions(column: Floats, time: Floats, begins: Mask, nocb: bool) -> Floats:
    """How long a covariate stays away from a value to which it then returns, as for a dialysis."""
    rows = np.flatnonzero(changes([column], begins))
    period = np.cumsum(begins)[rows]
    value = column[rows]
    order = np.lexsort((value, period))
    returns = (np.diff(period[order]) == 0) & (np.diff(value[order]) == 0)
    away = rows[order[:-1][returns] + 1]
    back = rows[order[1:][returns]]
    return np.asarray(time[back - nocb] - time[away - nocb])


def _windows(program: Program, values: Values, rows: Ints) -> Iterator[Floats]:
    """The lengths of the windows that the model cuts out of time, as in `t > 2 & t < 3`.

    They are the gaps between the thresholds that a time is compared with.
    """
    # Going down the lines, `known` are the names with a value by record, and `clocks` those that
    # depend on time.
    known = {*values.covariates, *values.input_names}
    clocks = {*TIME, *(name for name in program.derivatives.reads if name.endswith("()"))}
    lines = []
    thresholds = list[str]()
    for line in program.derivatives.lines:
        pairs = (pair for sides in calls_in(line.tree, COMPARISONS) for pair in permutations(sides))
        compared = [other for one, other in pairs if names_in(one) & clocks]
        compared += [0.0 for parts in calls_in(line.tree, _TURNING) if names_in(parts[0]) & clocks]
        for tree in (tree for tree in compared if names_in(tree) <= known):
            thresholds.append(f"threshold {len(thresholds)}")
            lines.append(Assignment(thresholds[-1], tree))
        lines.append(line)
        reads = names_in(line.tree)
        target = {line.target}
        known = known | target if reads <= known else known - target
        clocks = clocks | target if reads & clocks else clocks - target
    if thresholds:
        numbers = values.evaluate(Slice.of(lines, thresholds), rows)
        yield np.diff(np.sort(numbers, axis=0), axis=0).ravel()
