"""FOCEi's objective on an expansion, with its gradient.

For one subject, with records of mean m and log variance s, W = inv(omega) and e = z - mean:

    g(z) = sum of the records' losses + e' W e                 the mode is where this is least
    H    = sum of (a a' exp(-s) + b b' / 2) + W                a = dm/dz and b = ds/dz
    OFV  = g + log|H| + log|omega|, at the mode

FOCE leaves out b b' / 2. The mode moves with the parameters, and log|H| with it. So the gradient
needs k = inv(g'') d log|H| / dz: a change in g' of d moves the mode, and so log|H| by -k'd
(Almquist, Leander and Jirstrand, 2015).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.optimise.expansion import Expansion
from covstep_nlmixr2.optimise.prior import Prior

MAX_ITERATIONS = 50
_STRIDE = 0.7
"""The longest step of a mode along any direction."""
_OFF_SADDLE = 0.15
"""The step that takes a mode off a saddle point."""
_FOLD = 0.12
"""The share of its expected curvature under which a mode is near to vanishing."""
_NUDGE = 1e-4
"""Of a finite difference."""


@dataclass(frozen=True)
class Approximation:
    """How the integral over a subject's etas is approximated."""

    interaction: bool = True
    """Whether the residual variance follows the etas. Under FOCE it is that at etas of 0."""
    observed_hessian: bool = False
    """Whether H is g'' / 2 itself, as in Laplace's method, and not its expected value."""
    nodes: int = 1
    """Of the quadrature, for each eta."""

    @property
    def is_first_order(self) -> bool:
        """Whether an expansion gives it exactly."""
        return not self.observed_hessian and self.nodes < 2


def _outer(a: Floats, b: Floats) -> Floats:
    """The outer product of each record's two vectors, by (direction, direction, record)."""
    return a[:, None] * b


def _solve(matrices: Floats, vectors: Floats) -> Floats:
    """For each subject. `vectors` and the result are by (direction, subject)."""
    return np.asarray(np.linalg.solve(matrices, vectors.T[..., None])[..., 0].T)


class Conditional:
    """g and its derivatives for every subject, at given values of the random directions.

    `weights` is W, and `modes` are by (random direction, subject). m and s are by record, and a and
    b by (direction, record).
    """

    def __init__(self, expansion: Expansion, prior: Prior, weights: Floats, modes: Floats) -> None:
        self.expansion = expansion
        self.weights = weights
        self.modes = modes
        self.q = len(modes)
        observations = expansion.observations
        self.total = observations.total
        """Sums over each subject's records."""
        self.shift = np.vstack([modes, prior.mean[self.q :]]) - expansion.centre
        """z less the centre, by (direction, subject)."""
        shift = self.shift[:, observations.subjects]
        slopes = expansion.slopes + np.einsum("vabn,bn->van", expansion.curvatures, shift)
        level, self.s = (
            expansion.value + np.einsum("van,an->vn", expansion.slopes + slopes, shift) / 2
        )
        # What is expanded is a level with m = h(level), where h is exp or nothing. h1 is h', h2 is
        # h'', and `raw` is the slope of the level.
        self.h2 = expansion.sign * np.exp(level * np.abs(expansion.sign))
        self.m, self.h1 = (np.where(expansion.sign, self.h2, plain) for plain in (level, 1.0))
        self.raw, self.b = slopes
        self.a = self.raw * self.h1
        self.loss = observations.loss(self.m, self.s)
        self.eta = modes - prior.mean[: self.q]
        self.weighted_eta = weights @ self.eta
        constant = expansion.extra[0]
        slope, second_derivative = np.split(expansion.extra[1:], 2)
        self._extra_slope = slope + second_derivative * self.shift
        extra = constant + ((slope + self._extra_slope) * self.shift).sum(axis=0) / 2
        self.g: Floats = (
            self.total(self.loss.value) + extra + (self.eta * self.weighted_eta).sum(axis=0)
        )

    @cached_property
    def gradient(self) -> Floats:
        """g', by (direction, subject)."""
        gradient: Floats = (
            self.total(self.loss.by_m * self.a + self.loss.by_s * self.b) + self._extra_slope
        )
        gradient[: self.q] += 2 * self.weighted_eta
        return gradient

    @cached_property
    def rows(self) -> Floats:
        """The rows of g'' for the random directions, by (subject, row, direction)."""
        _, by_m, by_s, by_mm, by_ms, by_ss = self.loss
        raw = self.raw
        b = self.b
        q = self.q
        h1 = self.h1
        mixed = by_ms * h1
        each = _outer(raw[:q], (by_mm * h1**2 + by_m * self.h2) * raw + mixed * b)
        each += _outer(b[:q], mixed * raw + by_ss * b)
        each += np.einsum("vabn,vn->abn", self.expansion.curvatures[:, :q], [by_m * h1, by_s])
        rows = self.total(each).transpose(2, 0, 1)
        rows[:, :, :q] += 2 * self.weights
        return rows

    def information(self, count: int, interaction: bool = True) -> Floats:
        """H less W for the first `count` directions, by (subject, direction, direction)."""
        a = self.a[:count]
        b = self.b[:count]
        each = _outer(a * np.exp(-self.s), a) + (_outer(b, b / 2) if interaction else 0)
        return self.total(each).transpose(2, 0, 1)

    def censored_information(self) -> Floats:
        """The same for the random directions, with a censored record weighed by its curvature."""
        a = self.a[: self.q]
        b = self.b[: self.q] * (self.expansion.observations.censored == 0)
        return self.total(_outer(a * self.loss.by_mm, a) + _outer(b, b)).transpose(2, 0, 1) / 2

    @cached_property
    def curvature(self) -> Floats:
        """g'' along the random directions, or its expectation where it is not positive definite."""
        exact = self.rows[:, :, : self.q]
        try:
            if np.isfinite(np.linalg.cholesky(exact)).all():
                return exact
        except np.linalg.LinAlgError:
            pass
        expected = 2 * (self.information(self.q) + self.weights)
        finite = np.isfinite(exact + expected).all(axis=(1, 2), keepdims=True)
        exact, expected = (np.where(finite, part, np.eye(self.q)) for part in (exact, expected))
        expected += 1e-12 * np.einsum("naa->n", expected)[:, None, None] * np.eye(self.q)
        size = np.linalg.eigvalsh(exact)
        return np.where((size[:, 0] > 1e-12 * size[:, -1])[:, None, None], exact, expected)

    @cached_property
    def is_near_fold(self) -> bool:
        """Whether a subject's mode is so flat that it may vanish, and make the OFV jump."""
        expected = 2 * (self.information(self.q) + self.weights)
        shares = np.linalg.solve(expected, self.curvature)
        return bool(np.linalg.eigvals(np.nan_to_num(shares)).real.min() < _FOLD)

    def step(self) -> Floats:
        """Newton's step to the mode. Near a saddle, where it would stop, it also goes downhill."""
        gradient = self.gradient[: self.q]
        exact = self.rows[:, :, : self.q]
        step = np.nan_to_num(-_solve(self.curvature, gradient), posinf=0, neginf=0)
        is_saddle = (self.curvature != exact).any(axis=(1, 2)) & np.isfinite(exact).all(axis=(1, 2))
        if len(near := np.flatnonzero(is_saddle & (np.abs(step).max(axis=0) < _OFF_SADDLE))):
            falling = np.linalg.eigh(exact[near])[1][..., 0].T
            downhill = np.where((falling * gradient[:, near]).sum(axis=0) > 0, -1, 1)
            step[:, near] += _OFF_SADDLE * downhill * falling
        return step


def find_modes(
    expansion: Expansion, prior: Prior, start: Floats, reach: Floats, tolerance: float
) -> tuple[Conditional, Floats]:
    """Newton's method for all subjects at once, each within its `reach` of the centre.

    Gives the last point, and the step that is left. That is zero for a subject held at its reach.
    """
    weights = prior.weights
    centre = expansion.centre[: len(start)]
    low = centre - reach
    high = centre + reach
    here = Conditional(expansion, prior, weights, np.clip(start, low, high))
    length = np.ones(start.shape[1])
    for _ in range(MAX_ITERATIONS):
        step = here.step()
        stride = step * length / np.maximum(1, np.abs(step).max(axis=0) / _STRIDE)
        target = np.clip(here.modes + stride, low, high)
        if np.abs(target - here.modes).max() < tolerance:
            break
        there = Conditional(expansion, prior, weights, target)
        worse = ~(there.g <= here.g + 1e-12 * (1 + np.abs(here.g)))
        length = np.where(worse, length / 4, np.minimum(1, 2 * length))
        here = (
            Conditional(expansion, prior, weights, np.where(worse, here.modes, target))
            if worse.any()
            else there
        )
    return here, step * (np.abs(step).max(axis=0) < 10 * tolerance)


@dataclass(frozen=True)
class Value:
    """The OFV and its gradient at one x."""

    each: Floats
    """Each subject's OFV."""
    scores: Floats
    """The gradient of each subject's OFV, by (coordinate, subject)."""
    modes: Floats
    """By (random direction, subject)."""
    log_det: Floats
    """The part of `each` that rests on derivatives of the predictions: log|H omega|."""
    at: Conditional
    prior: Prior

    @property
    def total(self) -> float:
        """Infinite unless it and its gradient are finite."""
        total = float(self.each.sum())
        return total if np.isfinite(total) and np.isfinite(self.scores).all() else np.inf

    @property
    def gradient(self) -> Floats:
        return np.asarray(self.scores.sum(axis=1))

    def expected_hessian(self, by_subject: bool = False) -> Floats:
        """The OFV's Hessian by the coordinates, in the model made linear about the modes."""
        at = self.at
        prior = self.prior
        q = self.at.q
        whole = at.information(len(prior.mean))
        marginal = whole - whole[:, :, :q] @ np.linalg.solve(
            whole[:, :q, :q] + at.weights, whole[:, :q]
        )
        slopes = prior.slopes.transpose(2, 0, 1)
        out = "nij" if by_subject else "ij"
        hessian = 2 * np.einsum(f"nia,nja->{out}", slopes @ marginal, slopes, optimize=True)
        moving = np.flatnonzero(prior.omega_slopes.any(axis=(1, 2)))
        changes = marginal[:, None, :q, :q] @ prior.omega_slopes[moving]
        hessian[..., moving[:, None], moving] += np.einsum(f"niab,njba->{out}", changes, changes)
        return np.asarray(hessian)


def _first_order_slopes(at: Conditional, inverse: Floats, interaction: bool) -> Floats:
    """d log|H| / dz under FOCE or FOCEi, by (direction, subject). `inverse` is inv(H)."""
    q = at.q
    expansion = at.expansion
    by_record = inverse.transpose(1, 2, 0)[..., expansion.observations.subjects]
    along_a = np.einsum("abn,bn->an", by_record, at.a[:q]) * np.exp(-at.s)
    along_b = np.einsum("abn,bn->an", by_record, at.b[:q]) * interaction
    from_curvatures = np.einsum(
        "van,vabn->bn", [2 * at.h1 * along_a, along_b], expansion.curvatures[:, :q]
    )
    leverage = (along_a * at.raw[:q]).sum(axis=0)
    return np.asarray(at.total(from_curvatures + leverage * (2 * at.h2 * at.raw - at.h1 * at.b)))


def _censored_slopes(at: Conditional, prior: Prior, inverse: Floats) -> Floats:
    """The same where H is from `censored_information`, by differences."""
    slopes = []
    here = at.censored_information()
    for move in _NUDGE * np.eye(len(prior.mean))[..., None]:
        moved = replace(prior, mean=prior.mean + move)
        there = Conditional(at.expansion, moved, at.weights, at.modes + move[: at.q])
        slopes.append(np.einsum("nab,nab->n", inverse, there.censored_information() - here))
    return np.asarray(np.array(slopes) / _NUDGE)


def evaluate(
    expansion: Expansion,
    prior: Prior,
    start: Floats,
    reach: Floats,
    method: Approximation,
    tolerance: float = 1e-4,
) -> Value:
    """Find each subject's mode from `start`, within `reach` of the centre, and the OFV there."""
    at, step = find_modes(expansion, prior, start, reach, tolerance)
    q = at.q
    weights = at.weights
    if method.observed_hessian:
        # The rest of g'' needs third derivatives for its slopes, so general.py adds it.
        hessians = at.censored_information() + weights
    else:
        hessians = at.information(q, method.interaction) + weights
    broken = ~np.isfinite(hessians).all(axis=(1, 2)) | (np.linalg.slogdet(hessians)[0] <= 0)
    hessians[broken] = np.eye(q)
    inverse = np.asarray(np.linalg.inv(hessians), dtype=float)
    if method.observed_hessian:
        log_det_slopes = _censored_slopes(at, prior, inverse)
    else:
        log_det_slopes = _first_order_slopes(at, inverse, method.interaction)
    log_det = np.linalg.slogdet(hessians)[1] + np.linalg.slogdet(prior.omega)[1]
    # The last Newton step, to second order.
    log_det = np.where(broken, np.nan, log_det + (log_det_slopes[:q] * step).sum(axis=0))
    each = at.g + (at.gradient[:q] * step).sum(axis=0) / 2 + log_det

    # The gradient by the prior's mean and by omega, and from those by the coordinates.
    k = _solve(at.curvature, log_det_slopes[:q]) * (reach > 0)
    weighted_eta = weights @ (at.eta + step)
    weighted_k = weights @ k
    others = (
        np.einsum("an,nab->bn", step - k, at.rows[:, :, q:]) + at.gradient[q:] + log_det_slopes[q:]
    )
    by_mean = np.vstack([2 * (weighted_k - weighted_eta), others])
    by_omega = (weights - weights @ inverse @ weights).transpose(1, 2, 0) + _outer(
        2 * weighted_k - weighted_eta, weighted_eta
    )
    scores = np.einsum("pkn,kn->pn", prior.slopes, by_mean) + np.tensordot(
        prior.omega_slopes, by_omega, 2
    )
    return Value(each, scores, at.modes + step, log_det, at, prior)
