"""How many earlier doses stand in for a steady state."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.model.regimen import Mask
from covstep_nlmixr2.solve.values import Values

_FEWEST_DOSES = 8.0


def settled_run_in(
    solve: Callable[[Values, Floats], Floats], values: Values, needed: Mask, most: int
) -> tuple[Floats, Mask]:
    """By record, how many doses reach the steady states that are `needed`, and where `most` do not.

    `solve` gives rows of numbers by observation, for a run-in. The doses are doubled until those of
    the first set change little. The error is then about the square of that change.
    """
    regimen = values.regimen
    unsettled = needed.copy()
    doses: Floats = np.where(needed, _FEWEST_DOSES, 0.0)
    if not needed.any():
        return doses, unsettled
    varying = {index: added[:1] for index, added in values.varying.items()}
    first = replace(values, inputs=values.inputs[:1], varying=varying)
    owners = regimen.subjects[regimen.evid == 0]
    before = solve(first, doses)
    while unsettled.any() and doses.max() < most:
        doses[unsettled] *= 2
        after = solve(first, doses)
        size = np.abs(np.nan_to_num(after))
        moved = np.abs(after - before) > 1e-4 * size + 1e-6 * size.mean(axis=1, keepdims=True)
        unsettled &= np.isin(regimen.subjects, owners[moved.any(axis=0)])
        before = after
    return doses, unsettled
