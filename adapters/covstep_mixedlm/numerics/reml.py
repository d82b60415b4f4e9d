"""The restricted likelihood (REML), by which a model is reported, and Satterthwaite's df.

In the terms of deviance.py and strata.py, with p fixed effects and m = n - p:

    deviance = log|V| + log|X' inv(V) X| + m (1 + log(2 pi r2 / m))

Its derivatives are those of ML, with m for n, and with T less B B' in the traces.
"""

import math
from functools import cached_property

import numpy as np

from covstep.adapter import Floats
from covstep_mixedlm.numerics.deviance import Local, Models, Profile
from covstep_mixedlm.numerics.strata import covariance_changes
from covstep_mixedlm.numerics.variance import Parts, Variance

_FLAT = 1e-8
"""A direction with less than this share of the largest curvature is taken as known."""


class RestrictedProfile(Profile):
    """Models with no blank or shared column."""

    def __init__(self, variance: Variance, models: Models) -> None:
        super().__init__(variance, models)
        self.residual_df = m = variance.products.records - models.columns.shape[1] + 1
        # The diagonal is that of the inverse Cholesky factor of [X y]' inv(V) [X y].
        logs = -2 * np.log(self.inverse.diagonal(axis1=1, axis2=2))
        of_residuals = m * (1 + math.log(math.tau / m) + logs[:, -1])
        restricted = variance.log_det + logs[:, :-1].sum(axis=1) + of_residuals
        self.deviance = np.where(np.isfinite(self.deviance), restricted, self.deviance)

    @cached_property
    def _b(self) -> Parts:
        return self.zt_vinv(self.inverse.mT[:, :-1])

    @cached_property
    def changes(self) -> Floats:
        """Q, by (model, entry of Psi, coefficient, coefficient)."""
        width = len(self.inverse[0]) - 1
        q = covariance_changes(self.variance.products, self._b, self._b)[:, 1:]
        return q.reshape(*q.shape[:2], width, width)

    def derivatives(self) -> Local:
        ml = super().derivatives()
        n = self.variance.products.records
        m = self.residual_df
        trace_te, trace_tetf = self.variance.traces
        # What the residuals add to the gradient and the Hessian, for each record.
        slope = (ml.gradient - trace_te) / n
        curvature = (ml.hessian + trace_tetf) / n
        if m < n:
            q = self.changes
            trace_te = trace_te - q.trace(axis1=2, axis2=3)
            trace_tetf = (
                trace_tetf - 2 * self.variance.sandwich(self._b) + np.einsum("meij,mfij->mef", q, q)
            )
        trace_te = np.broadcast_to(trace_te, slope.shape)
        return ml._replace(
            gradient=trace_te + m * slope,
            hessian=m * curvature - trace_tetf,
            information=trace_tetf - trace_te[:, :, None] * trace_te[:, None] / m,
            shares=trace_te / m,
        )


class Satterthwaite:
    """The df of any combination of one model's coefficients, as in lmerTest.

    They are 2 / Var(log v), where v is the combination's estimated variance (Giesbrecht and Burns
    1985). Var(log v) is by the delta method, from the observed information at the REML optimum.
    """

    def __init__(self, profile: RestrictedProfile) -> None:
        entries = profile.variance.products.entries
        root = profile.variance.roots[0]
        local = profile.derivatives()
        self._profile = profile
        self._log_sigma2_slope = local.gradient[0] / profile.residual_df - local.shares[0]

        # The parameters are the root's entries, by which a variance of zero has no slope.
        free = np.argwhere(np.einsum("eij->ij", entries.whole))
        moves = np.zeros((len(free), *root.shape))
        moves[range(len(free)), *free.T] = 1
        half = moves @ root.T
        self._jacobian = (half + half.mT)[:, entries.i, entries.j]
        by_psi = np.einsum("e,eij->ij", local.gradient[0], entries.lower.reshape(-1, *root.shape))
        hessian = self._jacobian @ local.hessian[0] @ self._jacobian.T
        hessian += np.einsum("aik,ij,bjk->ab", moves, by_psi + by_psi.T, moves)

        size = np.sqrt(np.maximum(hessian.diagonal(), 1e-300))
        values, axes = np.linalg.eigh(hessian / size / size[:, None])
        kept = values > _FLAT * max(values[-1], 1)
        self._spread = axes[:, kept] / size[:, None] * np.sqrt(2 / values[kept])
        """The parameters' covariance is spread @ spread'."""

    def df(self, directions: Floats) -> Floats:
        """Each row of `directions` is a combination of the whitened coefficients."""
        if not directions.size:
            return np.empty(len(directions))
        u = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        slopes = np.vecdot(u @ self._profile.changes[0], u).T + self._log_sigma2_slope
        of_psi = ((slopes @ self._jacobian.T @ self._spread) ** 2).sum(axis=1)
        return np.asarray(2 / (2 / self._profile.residual_df + of_psi))
