"""The best etas under FOCE, where nlmixr2 cannot find them.

If the residual variance follows the prediction, nlmixr2's FOCE gradient in the etas does not match
its objective. Its search then stops short, by several OFV units that depend on where it began. Here
Newton's method works from the values alone:

    g(eta) = (OFV - log|H|) / 2,   for every subject at once.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from covstep.adapter import Floats

Evaluate = Callable[[Floats], tuple[Floats, Floats, Floats]]
"""From etas to each subject's OFV, etas and H."""

# Both in units of an eta's conditional sd.
PROBE, SETTLED = 0.01, 0.01
MAX_ITERATIONS = 40


def best_etas(evaluate: Evaluate, etas: Floats) -> Floats | None:
    """None if some subject's do not settle."""

    def g(at: Floats) -> Floats:
        each, _, hessians = evaluate(at)
        with np.errstate(invalid="ignore"):
            value: Floats = (each - np.linalg.slogdet(hessians)[1]) / 2
        return value

    for _ in range(MAX_ITERATIONS):
        here = g(etas)
        if not np.isfinite(here).all():
            return None
        # Along these axes H is the identity.
        axes = np.linalg.cholesky(np.linalg.inv(evaluate(etas)[2]))
        step = _newton(g, etas, here, PROBE * axes.transpose(2, 0, 1))
        if not np.isfinite(step).all():
            return None
        size = np.abs(step).max(axis=1)
        move: Floats = np.einsum("ijk,ik->ij", axes, step / np.maximum(size / 5, 1)[:, None])
        if size.max() < SETTLED:
            return etas + move
        for _ in range(8):
            if not (worse := ~(g(etas + move) <= here) & (size >= SETTLED)).any():
                break
            move[worse] /= 2
        etas = etas + move
    return None


def _newton(g: Callable[[Floats], Floats], etas: Floats, here: Floats, probes: Floats) -> Floats:
    up, down = (np.array([g(etas + sign * p) - here for p in probes]).T for sign in (1, -1))
    curvature = (up + down)[:, None] * np.eye(len(probes))
    for a, b in combinations(range(len(probes)), 2):
        twist = g(etas + probes[a] + probes[b]) - here - up[:, a] - up[:, b]
        curvature[:, a, b] = curvature[:, b, a] = twist
    values, vectors = np.linalg.eigh(np.nan_to_num(curvature) / PROBE**2)
    along = np.einsum("ijk,ij->ik", vectors, (up - down) / (2 * PROBE))
    step: Floats = -np.einsum("ijk,ik->ij", vectors, along / np.maximum(np.abs(values), 1e-3))
    return step
