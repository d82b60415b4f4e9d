"""Newton's method over covariance matrices, which may be singular at the optimum.

Each iteration writes Psi = U L L' U', with U its eigenvectors from largest to smallest and L lower
triangular, starting as the diagonal of their roots. L is unconstrained, and in this order a
singular Psi that is not a minimum always shows as negative curvature, so the method walks off it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.linalg import lapack

from covstep.adapter import Floats
from covstep_mixedlm.numerics.deviance import Profile, System
from covstep_mixedlm.spec import Grouping

GAIN = 1e-7
"""Stop when less deviance than this is left to gain."""
MAX_ITERATIONS = 200


class Stalled(Exception):
    """No step gains, though the derivatives promise one."""


class Entries:
    """Where the free entries of L stand, for all grouping factors in one block-diagonal matrix."""

    def __init__(self, groupings: Sequence[Grouping]) -> None:
        ends = np.cumsum([0, *(grouping.size for grouping in groupings)]).tolist()
        self.size = ends[-1]
        self.factors = [slice(start, stop) for start, stop in pairwise(ends)]
        self.blocks = [
            slice(start + block.start, start + block.stop)
            for start, grouping in zip(ends, groupings)
            for block in grouping.blocks
        ]
        pairs = [
            (i, j)
            for b in self.blocks
            for i in range(b.start, b.stop)
            for j in range(b.start, i + 1)
        ]
        self.i, self.j = np.array(pairs).T
        whole = np.zeros((len(pairs), self.size, self.size))
        whole[range(len(pairs)), self.i, self.j] = whole[range(len(pairs)), self.j, self.i] = 1
        self.changes = [whole[:, place, place] for place in self.factors]
        """For each grouping factor, how each free entry changes its Psi."""
        self.same_column = 2.0 * (self.j[:, None] == self.j)

    def join(self, matrices: Sequence[Floats]) -> Floats:
        if len(matrices) == 1:
            return matrices[0]
        whole = np.zeros((self.size, self.size))
        for place, matrix in zip(self.factors, matrices):
            whole[place, place] = matrix
        return whole

    def split(self, whole: Floats) -> list[Floats]:
        return [whole[place, place] for place in self.factors]

    def frame(self, roots: Sequence[Floats]) -> "Frame":
        whole, axes, sizes = self.join(roots), np.eye(self.size), np.empty(self.size)
        for block in self.blocks:
            axes[block, block], sizes[block], _, _ = lapack.dgesvd(whole[block, block])
        return Frame(self, axes, sizes)


@dataclass(frozen=True)
class Frame:
    """Psi as its axes U and the roots of its eigenvalues."""

    entries: Entries
    axes: Floats
    sizes: Floats

    def roots(self, step: Floats) -> list[Floats]:
        lower = np.diag(self.sizes)
        lower[self.entries.i, self.entries.j] += step
        return self.entries.split(self.axes @ lower)

    def derivatives(self, profile: Profile) -> tuple[Floats, Floats]:
        """The gradient and Hessian by the entries of L."""
        entries, i, j = self.entries, self.entries.i, self.entries.j
        slope = entries.join(profile.slopes)
        # d Psi / d L_ij = s_j (u_i u_j' + u_j u_i')
        half = self.axes.T[i, :, None] * (self.axes * self.sizes).T[j, None, :]
        jacobian = (half + half.transpose(0, 2, 1)).reshape(len(i), -1)
        if (curvature := profile.curvature()) is not None:
            hessian = jacobian @ curvature @ jacobian.T
        else:
            steps = 1e-5 * (self.sizes[i] + 0.01)
            moved = [entries.join(profile.system.at(self.roots(s)).slopes) for s in np.diag(steps)]
            hessian = jacobian @ (np.array(moved) - slope).reshape(len(i), -1).T / steps
            hessian = (hessian + hessian.T) / 2
        turned = self.axes.T @ slope @ self.axes
        return jacobian @ slope.ravel(), hessian + turned[i][:, i] * entries.same_column


def minimise(system: System, entries: Entries, roots: Sequence[Floats]) -> tuple[Profile, Frame]:
    profile = system.at(roots)
    for _ in range(MAX_ITERATIONS):
        frame = entries.frame(profile.roots)
        gradient, hessian = frame.derivatives(profile)
        reach = frame.sizes[entries.i] + 0.5
        scale = 1 / np.sqrt(np.abs(hessian.diagonal()) + 1e-8 / reach**2)
        values, vectors, _ = lapack.dsyev(hessian * scale * scale[:, None])
        along = (gradient * scale) @ vectors
        step = -scale * (vectors @ (along / np.maximum(np.abs(values), 1e-8)))
        gain = float(-gradient @ step) / 2

        better = _search(profile, frame, step, reach) if gain > GAIN else None
        if better is None and values[0] < -1e-6:
            escape = scale * vectors[:, 0] * (-1 if along[0] > 0 else 1)
            better = _search(profile, frame, escape / np.abs(escape / reach).max(), reach, GAIN)
        if better is None:
            # Rounding in a large deviance can hide the last, tiny gain.
            if gain > 2e-5 + 1e-12 * abs(profile.deviance):
                raise Stalled(
                    f"the optimiser stalled with about {gain:.2g} of deviance left to gain"
                )
            return _snap(profile, frame)
        profile = better
    raise Stalled(f"the deviance was still falling after {MAX_ITERATIONS} iterations")


def _search(
    profile: Profile, frame: Frame, step: Floats, reach: Floats, least: float = 0.0
) -> Profile | None:
    step = step / max(1.0, np.abs(step / reach).max() / 2)
    for _ in range(24):
        trial = profile.system.at(frame.roots(step))
        if trial.deviance < profile.deviance - least:
            return trial
        step = step / 2
    return None


def _snap(profile: Profile, frame: Frame) -> tuple[Profile, Frame]:
    """Set to zero the variances that are on their way there, where that costs nothing."""
    for limit in (3e-2, 1e-3):
        if ((frame.sizes > 0) & (frame.sizes < limit)).any():
            snapped = Frame(frame.entries, frame.axes, frame.sizes * (frame.sizes >= limit))
            trial = profile.system.at(snapped.roots(np.zeros(len(frame.entries.i))))
            if trial.deviance <= profile.deviance + GAIN:
                return trial, snapped
    return profile, frame
