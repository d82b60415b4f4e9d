"""One subject's likelihood, written out from the definitions with nothing of covstep's."""

from itertools import product

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr, logsumexp


class Subject:
    """`moments` gives the observations' means and variances, from the etas."""

    def __init__(self, moments, y, omega, censored=0):
        self.moments, self.y, self.omega, self.censored = moments, y, omega, censored
        self.weights, self.unit = np.linalg.inv(omega), np.eye(len(omega))

    def held(self):
        """With the variances at etas of 0, as in FOCE."""
        variance = self.moments(0 * self.unit[0])[1]
        return Subject(
            lambda eta: (self.moments(eta)[0], variance), self.y, self.omega, self.censored
        )

    def g(self, eta):
        f, r = self.moments(eta)
        # nlmixr2 gives a censored record this constant.
        below = np.log(2 * np.pi) - 2 * log_ndtr((self.y - f) / np.sqrt(r))
        loss = np.where(self.censored, below, (self.y - f) ** 2 / r + np.log(r))
        return loss.sum() + eta @ self.weights @ eta

    def mode(self):
        return minimize(self.g, 0 * self.unit[0], tol=1e-7).x

    def slopes(self, eta):
        """Of the means and of the variances, each by eta and observation."""
        moved = [
            np.subtract(self.moments(eta + h), self.moments(eta - h)) for h in 1e-5 * self.unit
        ]
        return np.swapaxes(moved, 0, 1) / 2e-5

    def ofv(self, method="focei"):
        """-2 loglik, less log(2 pi) for each observation."""
        if method == "foce":
            return self.held().ofv()
        mode = self.mode()
        (a, b), r = self.slopes(mode), self.moments(mode)[1]
        h = a / r @ a.T + (b / r) @ (b / r).T / 2 + self.weights
        if method != "focei":
            h = np.array([[self._second(mode, i, j) / 2 for i in self.unit] for j in self.unit])
        height = self._integral(mode, h) if method == "integral" else self.g(mode)
        return height + np.log(np.linalg.det(h @ self.omega))

    def _second(self, eta, i, j, h=1e-4):
        signs = product((1, -1), repeat=2)
        return sum(s * t * self.g(eta + h * (s * i + t * j)) for s, t in signs) / (4 * h * h)

    def _integral(self, mode, h):
        """By the trapezoid rule, over 6 standard deviations each way."""
        grid = np.array(list(product(np.arange(-6, 6.1, 0.8), repeat=len(mode))))
        points = mode + grid @ np.linalg.inv(np.linalg.cholesky(h))
        total = logsumexp([-self.g(eta) / 2 for eta in points])
        return -2 * total - len(mode) * np.log(0.8**2 / (2 * np.pi))
