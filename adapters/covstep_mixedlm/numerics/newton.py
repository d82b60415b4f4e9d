"""The descent. All models, from all their starts, take their steps together."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_mixedlm.numerics.deviance import Local
from covstep_mixedlm.numerics.entries import Entries
from covstep_mixedlm.numerics.steps import ERROR, Stepper

JOINED = 0.25
"""A start ends when its Psi is, in relative terms, this near to that of a better one."""
MAX_EVALUATIONS = 400


class Optima(NamedTuple):
    """For each model, the best that its starts found."""

    deviance: Floats
    solution: Floats
    roots: Floats
    failures: list[list[str]]
    """Of the starts that found nothing."""


class Newton:
    """Minimises deviances over Psi."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._stepper = Stepper(entries)

    def minimise(self, evaluate: Callable[[Ints, Floats], Local], starts: Floats) -> Optima:
        """`starts` are by (model, start). `evaluate` is given the models' numbers, and roots."""
        models, each, *shape = starts.shape
        points = starts.reshape(-1, *shape).copy()
        active = np.arange(models * each)
        deviance = np.full(len(active), np.inf)
        failures = dict[int, str]()
        (roots, move) = np.zeros((2, *points.shape))
        (need, gain) = np.zeros((2, len(active)))
        local = evaluate(active // each, points)
        solution = local.solution.copy()
        for _ in range(MAX_EVALUATIONS):
            steps = self._stepper.steps(points[active], local)
            better = local.deviance < (deviance - need)[active]
            if local.exact.any():
                # A start may just happen to lie there. A descent that leads further out has no end.
                new, old = (np.linalg.norm(x[active], axis=(1, 2)) for x in (points, roots))
                local.deviance[local.exact & better & (old > 0) & (new > old)] = -np.inf
            done = steps.last | (local.deviance == -np.inf)
            found = local.deviance - steps.gain * done, local.solution, *steps[:-1]
            moved = active[better]
            all_better = better.all()
            for whole, new in zip((deviance, solution, points, need, roots, move, gain), found):
                whole[moved] = new if all_better else new[better]
            if not all_better:
                back = active[~better]
                need[back] /= 4
                done[~better] = spent = need[back] < ERROR / 100
                move[back] *= np.where(spent, 0, 0.5)[:, None, None]
                points[back] = roots[back] + move[back]
                for member in back[spent].tolist():
                    if failure := _failure(deviance[member], gain[member]):
                        failures[member] = failure
                        deviance[member] = np.inf
            active = active[~done]
            if each > 1 and len(active):
                active = self._apart(active, points, deviance, each)
            if not len(active):
                break
            local = evaluate(active // each, points[active])
        for member in active.tolist():
            failures[member] = f"the deviance was still falling after {MAX_EVALUATIONS} evaluations"
            deviance[member] = np.inf

        table = deviance.reshape(models, each)
        said = [list[str]() for _ in range(models)]
        best = (table <= table.min(axis=1, keepdims=True) + 1e-6).argmax(axis=1)
        best += np.arange(models) * each
        for member in sorted(failures):
            said[member // each].append(failures[member])
        return Optima(deviance[best], solution[best], points[best], said)

    def _apart(self, active: Ints, points: Floats, deviance: Floats, each: int) -> Ints:
        """Those that have not joined their model's best start. The others are struck out."""
        leaders = deviance.reshape(-1, each).argmin(axis=1)[active // each] + active // each * each
        near = self._entries.distances(points[active], points[leaders]) < JOINED
        joined = near & (leaders != active)
        deviance[active[joined]] = np.inf
        return np.asarray(active[~joined])


def _failure(deviance: float, gain: float) -> str:
    if deviance == np.inf:
        return "the model is singular at these variances"
    # Rounding in a large deviance can hide the last, tiny gain.
    if gain > 2e-5 + 1e-12 * abs(deviance):
        return f"the optimiser stalled with about {gain:.2g} of deviance left to gain"
    return ""
