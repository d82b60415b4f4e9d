"""The descent. All models, from all their starts, take their steps together."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_mixedlm.numerics.deviance import Local
from covstep_mixedlm.numerics.entries import Entries
from covstep_mixedlm.numerics.steps import CONVERGED_GAIN, StepChooser

JOINED = 0.25
"""A start ends when its Psi is, in relative terms, this near to that of a better one."""
MAX_EVALUATIONS = 400


class Optima(NamedTuple):
    """For each model, the best that its starts found."""

    deviance: Floats
    """By model. Infinite if every start failed, and -inf for a perfect fit."""
    solution: Floats
    """(-b, 1) / sqrt(r2), by (model, column)."""
    roots: Floats
    """Of Psi, by (model, row, column)."""
    failures: list[list[str]]
    """By model, why each start that found nothing did not."""


class Newton:
    """Minimises deviances over Psi."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._chooser = StepChooser(entries)

    def minimise(self, evaluate: Callable[[Ints, Floats], Local], starts: Floats) -> Optima:
        """Newton's method with backtracking, for every model from each of its starts.

        `starts` are roots of Psi by (model, start, row, column). `evaluate` is given the numbers of
        some models, and a root for each. Below, a member is one model with one of its starts.
        """
        models, per_model, *shape = starts.shape
        points = starts.reshape(-1, *shape).copy()
        active = np.arange(models * per_model)
        deviance = np.full(len(active), np.inf)
        failures = dict[int, str]()
        roots, move = np.zeros((2, *points.shape))
        need, gain = np.zeros((2, len(active)))
        local = evaluate(active // per_model, points)
        solution = local.solution.copy()
        for _ in range(MAX_EVALUATIONS):
            steps = self._chooser.steps(points[active], local)
            better = local.deviance < (deviance - need)[active]
            if local.exact.any():
                # A start may just happen to lie there. A descent that leads further out has no end.
                new, old = (np.linalg.norm(x[active], axis=(1, 2)) for x in (points, roots))
                local.deviance[local.exact & better & (old > 0) & (new > old)] = -np.inf
            done = steps.last | (local.deviance == -np.inf)
            reached = local.deviance - steps.gain * done, local.solution, *steps[:-1]
            moved = active[better]
            all_better = better.all()
            for whole, new in zip((deviance, solution, points, need, roots, move, gain), reached):
                whole[moved] = new if all_better else new[better]
            if not all_better:
                back = active[~better]
                need[back] /= 4
                done[~better] = spent = need[back] < CONVERGED_GAIN / 100
                move[back] *= np.where(spent, 0, 0.5)[:, None, None]
                points[back] = roots[back] + move[back]
                for member in back[spent].tolist():
                    if failure := _failure(deviance[member], gain[member]):
                        failures[member] = failure
                        deviance[member] = np.inf
            active = active[~done]
            if per_model > 1 and len(active):
                active = self._apart(active, points, deviance, per_model)
            if not len(active):
                break
            local = evaluate(active // per_model, points[active])
        for member in active.tolist():
            failures[member] = f"the deviance was still falling after {MAX_EVALUATIONS} evaluations"
            deviance[member] = np.inf

        table = deviance.reshape(models, per_model)
        reasons = [list[str]() for _ in range(models)]
        best = (table <= table.min(axis=1, keepdims=True) + 1e-6).argmax(axis=1)
        best += np.arange(models) * per_model
        for member in sorted(failures):
            reasons[member // per_model].append(failures[member])
        return Optima(deviance[best], solution[best], points[best], reasons)

    def _apart(self, active: Ints, points: Floats, deviance: Floats, per_model: int) -> Ints:
        """The active members that are not yet near their model's best one. The others end."""
        leaders = (
            deviance.reshape(-1, per_model).argmin(axis=1)[active // per_model]
            + active // per_model * per_model
        )
        near = self._entries.distances(points[active], points[leaders]) < JOINED
        joined = near & (leaders != active)
        deviance[active[joined]] = np.inf
        return np.asarray(active[~joined])


def _failure(deviance: float, gain: float) -> str:
    """Why a member that can move no further has failed. Empty if it is at its optimum."""
    if deviance == np.inf:
        return "the model is singular at these variances"
    # Rounding in a large deviance can hide the last, tiny gain.
    if gain > 2e-5 + 1e-12 * abs(deviance):
        return f"the optimiser stalled with about {gain:.2g} of deviance left to gain"
    return ""
