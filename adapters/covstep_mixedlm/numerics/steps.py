"""The next step from each of a stack of covariance matrices, which may be singular at the optimum.

Write Psi = U L L' U', with U its eigenvectors from largest to smallest and L lower triangular,
starting as the diagonal of their roots. L is unconstrained, and in this order a singular Psi that
is not a minimum always shows as negative curvature. So Newton's method in L ends rightly, but from
afar it is slow. There Fisher scoring in Psi is tried first, which is exact in a balanced design.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covstep.adapter import Floats
from covstep_mixedlm.numerics.deviance import Local
from covstep_mixedlm.numerics.entries import Entries

CONVERGED_GAIN = 1e-7
"""Stop when less deviance than this is left to gain."""
LAST_GAIN = 2e-3
"""A step that promises less deviance than this may be taken as the last, without a check."""
LAST_ERROR = 2e-6
"""The most by which the promise of such a last step may be wrong."""
LONG_STEP = 0.3
"""A step is long, so that scoring is tried, if it changes a standard deviation by this share."""
LEAST_SHARE = 0.2
"""A step is accepted if the deviance falls by this share of what the step promised."""


class Steps(NamedTuple):
    """The next point for each model, and how to back off if it disappoints."""

    points: Floats
    """The roots of Psi to try next, by (model, row, column)."""
    need: Floats
    """The least fall in deviance at which a point is accepted."""
    roots: Floats
    """The present points, rotated to their eigenvectors."""
    move: Floats
    """If a point is not accepted, ever smaller halves of this are added to `roots`."""
    gain: Floats
    """The deviance that is left to gain, to second order."""
    last: NDArray[np.bool_]
    """Whether the point is so near the optimum that it need not be evaluated."""


class StepChooser:
    """Chooses steps. It holds the index arrays that depend on the layout of Psi alone."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        i = entries.i
        j = entries.j
        size = entries.size
        # d Psi / d L_ij = s_j (u_i u_j' + u_j u_i'). Its two terms are products of an entry of U
        # and one of U S, whose flat indices are here by (term, entry of L, entry of Psi).
        self._axis_indices = np.array([i, j])[:, None] * size + i[:, None]
        self._root_indices = np.array([j, i])[:, None] * size + j[:, None]
        self._rows = i[:, None] * size + i
        self._same_column = 2.0 * (j[:, None] == j)
        self._whole = entries.whole.reshape(len(i), -1)
        self._places = i * size + j
        self._spread = self._whole / self._whole.sum(axis=1, keepdims=True)
        """Spreads the derivative by a free entry evenly over its one or two places in Psi."""
        # These two keep the information invertible: one scales its diagonal, and one is added.
        self._inflation = 1 + 1e-9 * np.eye(len(i))
        self._ridge = 1e-100 * np.eye(len(i))

    def _by_lower(self, axes: Floats, roots: Floats, local: Local) -> tuple[Floats, Floats]:
        """The gradient and Hessian by the entries of L."""
        terms = axes.reshape(len(axes), -1).take(self._axis_indices, 1)
        terms *= roots.reshape(len(axes), -1).take(self._root_indices, 1)
        jacobian = terms[:, 0] + terms[:, 1]
        gradient = local.gradient[:, None]
        slope = axes.mT @ (gradient @ self._spread).reshape(axes.shape) @ axes
        curvature = slope.reshape(len(axes), -1).take(self._rows, 1) * self._same_column
        return gradient @ jacobian.mT, jacobian @ local.hessian @ jacobian.mT + curvature

    def steps(self, points: Floats, local: Local) -> Steps:
        """From `points`, by (model, row, column), where the deviance is as `local` says."""
        entries = self._entries
        axes, sizes = entries.axes(points)
        roots = axes * sizes[:, None]
        gradient, hessian = self._by_lower(axes, roots, local)
        reach = sizes[:, entries.i] + 0.5
        # Newton's step, with each eigenvalue made positive so that it leads downhill.
        scale = 1 / np.sqrt(np.abs(hessian.diagonal(0, 1, 2)) + 1e-8 / reach**2)[:, :, None]
        values, vectors = np.linalg.eigh(hessian * scale * scale.mT)
        vectors *= scale
        along = (gradient @ vectors)[:, 0]
        lengths = along / np.maximum(np.abs(values), 1e-8)
        step = -np.vecdot(vectors, lengths[:, None])
        gain = np.vecdot(along, lengths) / 2

        relative = np.abs(step / (sizes + entries.resolution).take(entries.i, 1)).max(axis=1)
        saddle = values[:, 0] < -1e-6
        # The quadratic's error shrinks with the step, except along a narrow valley.
        trusted = (gain * relative <= LAST_ERROR) & (gain <= LAST_GAIN) & (values[:, 0] > 0.3)
        last = trusted | ((gain <= CONVERGED_GAIN) & ~saddle)
        far = ((relative > LONG_STEP) | saddle) & ~last
        if not far.any():
            move = self._move(axes, step)
            return Steps(roots + move, LEAST_SHARE * gain, roots, move, gain, last)

        # A step through zero would lead back up the other side.
        floor = np.where(entries.i == entries.j, -0.9 * sizes.take(entries.i, 1), -np.inf)
        first = np.where(far[:, None], np.maximum(step, floor), step)
        first = first * _share(first, reach)
        share = _share(step, reach)
        step = step * share
        promise = gain * share[:, 0]
        if (stuck := saddle & (gain < 1e-5)).any():
            # At a saddle the gradient vanishes, so follow the most negative curvature.
            escape = vectors[stuck, :, 0] * np.where(along[stuck, :1] > 0, -1, 1)
            length = 1 / np.abs(escape / reach[stuck]).max(axis=1)
            first[stuck] = step[stuck] = escape * length[:, None]
            promise[stuck] = -values[stuck, 0] * length**2
        points = roots + self._move(axes, first)
        scored, expected = self._fisher_scoring(roots, local)
        far &= expected > np.minimum(gain / 2, 0.5) + CONVERGED_GAIN
        points[far] = scored[far]
        promise[far] = np.minimum(promise, expected)[far]
        move = self._move(axes, step * (1 + far[:, None]))
        return Steps(points, LEAST_SHARE * promise, roots, move, gain, last)

    def _move(self, axes: Floats, step: Floats) -> Floats:
        return np.asarray(axes @ (step[:, None] @ self._entries.lower).reshape(axes.shape))

    def _fisher_scoring(self, roots: Floats, local: Local) -> tuple[Floats, Floats]:
        """Where scoring leads, with no variance below zero, and the gain that it expects."""
        psi = roots @ roots.mT
        information = local.information * self._inflation + self._ridge
        change = np.linalg.solve(information, -local.gradient[:, :, None]).mT
        # The residual variance, which Psi is measured in, moves too.
        change /= np.maximum(1 - change @ local.shares[:, :, None], 1e-2)
        values, vectors = np.linalg.eigh(psi + (change @ self._whole).reshape(psi.shape))
        scored = vectors * np.sqrt(np.maximum(values, 0))[:, None] @ vectors.mT
        change = (scored @ scored - psi).reshape(len(psi), -1).take(self._places, 1)
        slope = local.gradient + np.vecdot(information, change[:, None]) / 2
        return scored, -np.vecdot(slope, change)


def _share(step: Floats, reach: Floats) -> Floats:
    """How much of a step stays within twice its reach."""
    return np.asarray(2 / np.maximum(np.abs(step / reach).max(axis=1, keepdims=True), 2))
