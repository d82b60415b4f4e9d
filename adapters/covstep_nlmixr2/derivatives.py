"""Slopes and curvatures of each subject's OFV, by finite differences.

An exact probe lets nlmixr2 optimise the etas. A quick one, at a third of the cost, sets them where
the last exact probes predict. The OFV is nearly flat in the etas there, so quick probes serve for
curvatures and for steering. Convergence is judged only on exact ones, or on quick ones so near to
exact ones that the prediction cannot have changed.
"""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.surface import Point, Surface, Unsolved

NEAR = 0.05
"""No subject's parameters have moved by more than about 5%."""


@dataclass(frozen=True)
class Derivatives:
    """At one point. In each array the first axis is the subject, and the last the direction."""

    surface: Surface
    point: Point
    step: float
    slopes: Floats
    curvatures: Floats
    eta_slopes: Floats
    probed_at: Floats
    """Where `eta_slopes` was measured."""
    exact: bool = True

    def scores(self) -> Floats:
        """d OFV / dx for each subject."""
        return self.slopes[:, self.surface.routes] * self.surface.weights(self.point.x)

    def gradient(self) -> Floats:
        return np.asarray(self.scores().sum(axis=0))

    def hessian(self) -> Floats:
        """The measured Hessian, made positive definite."""
        weights, routes = self.surface.weights(self.point.x), self.surface.routes
        each = self.curvatures[:, routes][:, :, routes]
        measured = np.einsum("ip,ipq,iq->pq", weights, each, weights)
        # Near a bound the curvature vanishes with the slope; the scores' spread keeps the scale.
        spread = np.minimum(self.scores().var(axis=0) * len(weights) / 2, len(weights))
        size = np.sqrt(np.maximum(np.abs(np.diag(measured)), spread / 5) + 1e-3)
        scaled = measured / np.outer(size, size)
        np.fill_diagonal(scaled, 1.0)
        values, vectors = np.linalg.eigh(scaled)
        floor = 1e-4 if values[0] > 0 else 0.1
        positive = vectors * np.maximum(np.abs(values), floor) @ vectors.T
        return np.asarray(positive * np.outer(size, size))

    def predicted_etas(self, x: Floats) -> Floats:
        moves = self.surface.weights(self.point.x) * (x - self.point.x)
        change: Floats = np.einsum("ikp,ip->ik", self.eta_slopes[..., self.surface.routes], moves)
        return self.point.etas + np.clip(change, -1, 1)

    def moved_to(self, point: Point, exact: bool) -> "Derivatives":
        """Slopes at a nearby point: one probe a direction, corrected by the known curvature."""
        slopes, eta_slopes = np.empty_like(self.slopes), self.eta_slopes.copy()
        moves = np.abs(self.surface.weights(point.x) * (point.x - self.probed_at))
        near = bool(moves.max() < NEAR)
        optimise = exact and not near
        for d, direction in enumerate(self.surface.directions):
            curvature = self.curvatures[:, d, d]
            down, up = self.surface.room(point.x, direction)
            # About a twentieth of a standard error: well above noise, and nearly linear.
            h = self.step * min(1.0, 7 / math.sqrt(abs(curvature.sum()) + 1))
            h = min(h, up) if up >= min(h, down) else -min(h, down)
            moved = _probe(self.surface, point, {d: h}, eta_slopes, optimise)
            slopes[:, d] = (moved.each - point.each) / h - curvature * h / 2
            if optimise:
                eta_slopes[..., d] = (moved.etas - point.etas) / h
        probed_at = point.x if optimise else self.probed_at
        found = slopes, self.curvatures, eta_slopes
        return Derivatives(self.surface, point, self.step, *found, probed_at, exact or near)


def _probe(
    surface: Surface, point: Point, steps: dict[int, float], eta_slopes: Floats, exact: bool
) -> Point:
    etas = point.etas + sum(h * eta_slopes[..., d] for d, h in steps.items())
    moves = {surface.directions[d]: h for d, h in steps.items()}
    moved = surface.at(point.x, etas, moves, optimise=exact)
    if moved.trouble:
        raise Unsolved(moved.trouble)
    return moved


def survey(surface: Surface, point: Point, step: float, careful: bool = False) -> Derivatives:
    """Measure everything afresh. When `careful`, no slope rests on a quick probe."""
    subjects, count = len(point.each), len(surface.directions)
    slopes, curvatures = np.empty((subjects, count)), np.empty((subjects, count, count))
    eta_slopes = np.zeros((*point.etas.shape, count))
    steps, rises = [], []
    for d, direction in enumerate(surface.directions):
        down, up = surface.room(point.x, direction)
        h = min(step, max(down, up) / 2)
        a, b = (h, -h) if min(down, up) >= h else (h, 2 * h) if up > down else (-h, -2 * h)
        first = _probe(surface, point, {d: a}, eta_slopes, exact=True)
        eta_slopes[..., d] = (first.etas - point.etas) / a
        second = _probe(surface, point, {d: b}, eta_slopes, exact=careful)
        # The parabola through the point and its two probes.
        over_a, over_b = (first.each - point.each) / a, (second.each - point.each) / b
        slopes[:, d] = (b * over_a - a * over_b) / (b - a)
        curvatures[:, d, d] = 2 * (over_b - over_a) / (b - a)
        steps.append(b)
        rises.append(second.each - point.each)
    for c, d in combinations(range(count), 2):
        both = _probe(surface, point, {c: steps[c], d: steps[d]}, eta_slopes, exact=careful)
        twist = (both.each - point.each - rises[c] - rises[d]) / (steps[c] * steps[d])
        curvatures[:, c, d] = curvatures[:, d, c] = twist
    return Derivatives(surface, point, step, slopes, curvatures, eta_slopes, point.x)
