"""The likelihood straight from its definition, with no expansion and no shared directions.

With g(eta) = a subject's losses + eta' inv(omega) eta, and H for half of g's curvature at the mode:

    OFV = g(mode) + log|H| + log|omega|

FOCEi and FOCE take H from first derivatives, as in objective.py. Laplace's own H is g''/2. Adaptive
quadrature (Pinheiro and Bates 1995) puts a weighted sum over nodes in the place of g(mode).
"""

from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import logsumexp

from covstep.adapter import Floats
from covstep_nlmixr2.optimise.expansion import ObservationModel
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.objective import Approximation
from covstep_nlmixr2.optimise.residuals import LOG_OF_ZERO

_SETS_AT_ONCE = 64
_FLAT = 0.5
"""The share of the expected curvature below which an observed one is raised."""


@dataclass(frozen=True)
class Linearised:
    """The model made linear about some etas, on the scale where the error is normal.

    Values are by record, and slopes by (eta, record).
    """

    y: Floats
    limit: Floats
    mean: Floats
    variance: Floats
    mean_slopes: Floats
    log_variance_slopes: Floats
    gradient: Floats
    """The gradient of g, by (eta, subject)."""


@dataclass(frozen=True)
class Evaluation:
    """The OFV and its parts, by subject."""

    each: Floats
    """The OFV."""
    log_det: Floats
    """Its part log|H omega|."""
    gain_left: Floats
    """What g would lose by one more step of the etas."""
    smallest_variance: float
    """The least residual variance of any record that has one."""


def _floored(observed: Floats, expected: Floats) -> Floats:
    """The observed Hessians, kept smoothly above a share of the expected ones in every direction.

    Where a subject's mode is about to split in two, g'' nears zero and Laplace's likelihood rises
    without limit, though the true one does not. An optimiser would seek such places out.
    """
    root = np.linalg.cholesky(expected)
    inverse = np.linalg.inv(root)
    relative = inverse @ np.nan_to_num(observed) @ inverse.transpose(0, 2, 1)
    shares, axes = np.linalg.eigh(relative)
    raised = (np.maximum(shares, 0) ** 2 + _FLAT**2) / (2 * _FLAT)
    axes = root @ axes
    floored = axes * np.where(shares < _FLAT, raised, shares)[:, None] @ axes.transpose(0, 2, 1)
    return np.asarray(floored + 0 * observed)


class DirectLikelihood:
    """One model's likelihood at one x. Etas are in the model's own units, by (eta, subject)."""

    def __init__(
        self,
        layout: Layout,
        predictor: ObservationModel,
        method: Approximation,
        x: Floats,
        step: float | None = None,
    ):
        self._layout = layout
        self._predictor = predictor
        self._method = method
        self._everyone = np.arange(len(predictor.observations.starts))
        self.omega = layout.population.with_occasions(layout.population.omega(x)[0])
        self._weights = np.linalg.inv(self.omega)
        self._x = x
        # Not the stencil's own, so as not to share its error. Beside a jump, well within it.
        self._step = step or predictor.step / (10 if layout.population.has_jumps else 2)

    def predictions(self, etas: Floats) -> Floats:
        """The predictions by observation, on the scale of DV."""
        inputs, varying = self._layout.plain_inputs(self._x, etas[None])
        return np.asarray(self._predictor.solver.solve(self._everyone, inputs, varying)["f"][0])

    def _moments(self, etas: Floats) -> Floats:
        """What `on_scale` gives for several sets of etas, by (5, set, record)."""

        def solved(etas: Floats) -> Floats:
            inputs, varying = self._layout.plain_inputs(self._x, etas)
            return self._predictor.on_scale(self._layout.wiring, self._everyone, inputs, varying)

        pieces = np.array_split(etas, 1 + len(etas) // _SETS_AT_ONCE)
        moments = np.concatenate([solved(piece) for piece in pieces], axis=1)
        if not self._method.interaction:
            moments[1] = solved(0 * etas[:1])[1]
        return moments

    def _g(self, etas: Floats, moments: Floats) -> Floats:
        """g by (set, subject), for sets of etas and their moments."""
        losses = []
        for mean, variance, y, limit, log_slope in moments.swapaxes(0, 1):
            observations = self._predictor.observations.on_scale(y, limit)
            certain = variance == 0
            loss = observations.loss(mean, np.log(variance + certain)).value
            losses.append(observations.total(loss + LOG_OF_ZERO * certain - 2 * log_slope))
        return np.asarray(losses + np.einsum("kan,ab,kbn->kn", etas, self._weights, etas))

    def _linearised(self, etas: Floats) -> tuple[Linearised, Floats]:
        """The linearised model, and g at `etas`, then a step up each eta, then a step down."""
        steps = self._step * self._layout.units[:, None]
        moves = np.diag(steps[:, 0])[..., None]
        points = np.concatenate([etas[None], etas + moves, etas - moves])
        moments = self._moments(points)
        mean, variance, y, limit = moments[:4]
        g = self._g(points, moments)

        def slopes(values: Floats) -> Floats:
            return np.asarray(np.subtract(*np.split(values[1:], 2)) / (2 * steps))

        log_variance = np.log(np.where((variance == 0).any(axis=0), 1.0, variance))
        values = y[0], limit[0], mean[0], variance[0]
        return Linearised(*values, slopes(mean - y), slopes(log_variance), slopes(g)), g

    def linearised(self, etas: Floats) -> Linearised:
        return self._linearised(etas)[0]

    def evaluate(self, etas: Floats) -> Evaluation:
        """The OFV, with `etas` taken for the modes."""
        linear, g = self._linearised(etas)
        a = linear.mean_slopes
        b = linear.log_variance_slopes
        observations = self._predictor.observations
        variance = linear.variance + (linear.variance == 0)
        precision = 1 / variance
        if self._method.observed_hessian:
            precision = (
                observations.on_scale(linear.y, linear.limit)
                .loss(linear.mean, np.log(variance))
                .by_mm
                / 2
            )
            b = b * (observations.censored == 0)
        information = a[:, None] * a * precision + b[:, None] * b / 2
        hessians = observations.total(information).transpose(2, 0, 1) + self._weights
        usable = np.asarray(np.isfinite(hessians).all(axis=(1, 2)))[:, None, None]
        hessians = np.where(usable, hessians, self._weights)
        newton = np.linalg.solve(hessians, linear.gradient.T[..., None])[..., 0]
        gain_left = (newton * linear.gradient.T).sum(axis=1) / 4
        if self._method.observed_hessian:
            hessians = _floored(self._curvature(etas, g) / 2, hessians)
        sign, log_det = np.linalg.slogdet(hessians @ self.omega)
        log_det = np.where((sign > 0) & usable[:, 0, 0], log_det, np.nan)
        g_term = self._integrated(etas, hessians) if self._method.nodes > 1 else g[0]
        return Evaluation(g_term + log_det, log_det, gain_left, float(variance.min()))

    def _curvature(self, etas: Floats, g: Floats) -> Floats:
        """g'' by central differences, by (subject, row, column)."""
        size = len(etas)
        steps = self._step * self._layout.units
        along = np.add(*np.split(g[1:], 2)) - 2 * g[0]
        curvature = np.zeros((size, size, etas.shape[1]))
        curvature[range(size), range(size)] = along
        if size > 1:
            i, j = np.transpose(list(combinations(range(size), 2)))
            moves = (np.diag(steps)[i] + np.diag(steps)[j])[..., None]
            points = np.concatenate([etas + moves, etas - moves])
            both = np.add(*np.split(self._g(points, self._moments(points)), 2)) - 2 * g[0]
            curvature[i, j] = curvature[j, i] = (both - along[i] - along[j]) / 2
        return np.asarray(curvature.transpose(2, 0, 1) / np.outer(steps, steps))

    def _integrated(self, etas: Floats, hessians: Floats) -> Floats:
        """What adaptive Gauss-Hermite quadrature puts in the place of g(mode).

        It is -2 log of the mean of exp((|u|^2 - g) / 2), for eta = mode + inv(root of H)' u.
        """
        nodes, weights = hermegauss(self._method.nodes)
        grid = np.array(list(product(range(len(nodes)), repeat=len(etas))))
        u = nodes[grid]
        log_weights = np.log(weights / weights.sum())[grid].sum(axis=1)
        inverse_root = np.linalg.inv(np.linalg.cholesky(hessians))
        points = etas + np.einsum("nba,kb->kan", inverse_root, u)
        # A far node may lie where the model is not defined. It has no weight.
        g = np.nan_to_num(self._g(points, self._moments(points)), nan=np.inf)
        terms = (log_weights + (u**2).sum(axis=1) / 2)[:, None] - g / 2
        return np.asarray(-2 * logsumexp(terms, axis=0))
