"""What stands behind a fit: the units of each test, separation, and overdispersion."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from covstep.adapter import Floats, Ints, Stratum
from covstep_glmmtmb.families import LINKS
from covstep_glmmtmb.spec import Block, Spec


class Strata:
    """By containment: an effect is judged by the coarsest groups whose random effects span it."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._raw = spec, spec.w[:, :-1] @ spec.a[:-1, :-1]

    def _spanned(self, codes: Ints, z: Floats) -> np.ndarray:
        """Which raw columns lie, within every group, in the span of `z`."""
        rest = np.hstack([z, self._raw - self._raw.mean(axis=0) * np.all(z[:, 0] == z[0, 0])])
        whole = (rest**2).sum(axis=0)
        for index in range(z.shape[1]):
            column = rest[:, index].copy()
            sums = np.zeros((codes.max() + 1, rest.shape[1]))
            np.add.at(sums, codes, rest * column[:, None])
            size = np.where(sums[:, index] > 1e-16 * whole[index], sums[:, index], np.inf)
            rest -= column[:, None] * (sums / size[:, None])[codes]
        return np.asarray((rest**2).sum(axis=0) <= 1e-12 * whole + 1e-20)[z.shape[1] :]

    @cached_property
    def _levels(self) -> list[tuple[int, np.ndarray, int]]:
        """Each stratum's units, its columns, and over how many random effects they spread."""
        found, ones = [], np.ones((len(self._raw), 1))
        for block in self._spec.blocks:
            codes = self._spec.records.groups[block.group].codes
            constant, units = self._spanned(codes, ones), int(codes.max()) + 1
            if _has_intercept(block):
                found.append((units, constant, 1))
            if block.structure in ("us", "diag"):
                slopes = self._spanned(codes, block.w) & ~constant
                found.append((units, slopes, max(1, len(block.names) - _has_intercept(block))))
        return sorted(found, key=lambda level: level[0])

    def of(self, columns: Ints, places: Mapping[str, Sequence[int]]) -> dict[str, Stratum]:
        spent = max((units for units, _, _ in self._levels), default=0)
        within = max(len(self._raw) - spent, spent)
        outer = np.any(
            [spanned[columns] for _, spanned, _ in self._levels] or [columns < 0], axis=0
        )
        found = {}
        for name, own in ((name, list(own)) for name, own in places.items() if own):
            # With no dispersion to estimate, nothing is lost to few records.
            if self._spec.model.distribution.dispersion:
                found[name] = Stratum(within, max(0, within - int((~outer).sum())))
            for units, spanned, spread in self._levels:
                if spanned[columns[own]].all():
                    count = max(len(own), math.ceil(spanned[columns].sum() / spread))
                    found[name] = Stratum(units, max(0, units - count))
                    break
        return found


def _has_intercept(block: Block) -> bool:
    ones = np.ones(len(block.w))
    return bool(np.allclose(block.w @ np.linalg.lstsq(block.w, ones)[0], ones))


def is_separated(spec: Spec, columns: Ints, coefficients: Floats) -> bool:
    """Whether some change of the coefficients suits every record, and so has no end."""
    x, share = spec.w[:, columns], spec.y / spec.trials
    binomial = spec.model.family == "binomial"
    sign = binomial * (share == 1) - 1.0 * (share == 0)
    if not sign.any() or spec.model.family == "gaussian":
        return False
    mean = LINKS[spec.model.link].inverse(x @ coefficients + spec.offset)
    if mean.min() > 1e-3 * share.mean() and not (binomial and mean.max() > 0.999):
        return False
    # Imported here: it takes longer than most fits.
    from scipy.optimize import linprog

    ends, inside = x[sign != 0] * sign[sign != 0, None], x[sign == 0]
    found = linprog(
        -ends.sum(axis=0), -ends, np.zeros(len(ends)), inside, np.zeros(len(inside)), (-1, 1)
    )
    return bool(found.success and -(found.fun or 0) > 1e-4)


def overdispersion(spec: Spec, pearson: Floats, parameters: int) -> list[str]:
    """Residuals from the subjects' own predictions are small, so this errs towards silence."""
    if spec.model.distribution.dispersion or spec.trials.max() == 1 == spec.y.max():
        return []
    total, df = float(spec.frequencies @ pearson**2), float(spec.frequencies.sum()) - parameters
    if df < 1 or total < 1.2 * df or chdtrc(df, total) > 0.005:
        return []
    advice = (
        'Use family = "nbinom2"'
        if spec.model.family == "poisson"
        else "Add a random effect for each record"
    )
    return [
        f"The residual variance is {total / df:.1f} times what the family {spec.model.family} "
        f"allows, so null effects enter too often. {advice}."
    ]
