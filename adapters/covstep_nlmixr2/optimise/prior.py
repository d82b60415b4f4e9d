"""The distribution of each subject's parameters z, before its records are seen."""

from dataclasses import dataclass

import numpy as np

from covstep.adapter import Floats, Ints


@dataclass(frozen=True)
class Prior:
    """z is normal about `mean` along the random directions, and equal to it along the others."""

    mean: Floats
    """By (direction, subject)."""
    slopes: Floats
    """The derivatives of the mean, by (coordinate, direction, subject)."""
    omega: Floats
    """The covariance of the random directions."""
    omega_slopes: Floats
    """The derivatives of omega, by (coordinate, row, column)."""

    @property
    def weights(self) -> Floats:
        """W, the inverse of omega."""
        return np.asarray(np.linalg.inv(self.omega), dtype=float)

    def of(self, subjects: Ints) -> "Prior":
        """The part for these subjects."""
        return Prior(
            self.mean[:, subjects], self.slopes[..., subjects], self.omega, self.omega_slopes
        )
