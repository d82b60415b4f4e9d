"""A fit comes with its own answer, and that is the check on our reading of its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from covstep.adapter import Floats, InputError, Ints, Records, listing

_ROUNDING = 1e-6
"""The share of a column that may lie outside ours."""
_OTHER_DATA = (
    "Was the data changed after the fit? Or does a term rest on all rows, as cut(x, 3) does, and "
    "`subset` or missing values left some out? Make it a column of the data, and fit again"
)


@dataclass(frozen=True)
class LinearPredictor:
    """A linear predictor."""

    x: Floats
    """Records by columns."""
    names: Sequence[str]
    values: Floats
    """At the estimates, with no offset."""


@dataclass(frozen=True)
class RandomTerm:
    """Random effects by one grouping factor."""

    text: str
    structure: str
    codes: Ints
    z: Floats
    """Records by random effects."""
    covariance: Floats


@dataclass(frozen=True)
class GivenFit:
    """What another program fitted, record by record."""

    source: str
    response: Floats
    """For the binomial, the share of successes."""
    weights: Floats
    """For the binomial, times the trials."""
    offset: Floats
    mean: LinearPredictor | None
    random: Sequence[RandomTerm]
    loglik: float | None
    """By ML at its estimates. None if it has none that could equal ours."""
    residual_variance: float | None = None
    dispersion: LinearPredictor | None = None
    inflation: LinearPredictor | None = None
    advice: str = _OTHER_DATA
    """For when its records or columns are not ours."""

    def refuse(self, difference: str, advice: str = "") -> NoReturn:
        """Stops the run, saying how our reading differs from the fit."""
        raise InputError(
            f"covstep's reading of {self.source} is not the model that was fitted: {difference}. "
            f"{advice or self.advice}."
        )

    def check_records(
        self, records: Records, response: Floats, weights: Floats, offset: Floats
    ) -> None:
        """Refuses a response, weights or an offset that are not the fit's."""
        for name, ours, theirs in (
            ("response differs", response, self.response),
            ("weights differ", weights, self.weights),
            ("offset differs", offset, self.offset),
        ):
            agrees = np.isclose(ours, theirs, rtol=1e-7, atol=_ROUNDING * theirs.std())
            if not agrees.all():
                self.refuse(f"the {name} in rows {listing(np.sort(records.row_numbers[~agrees]))}")

    def coefficients(self, given: LinearPredictor | None, ours: Floats, role: str) -> Floats:
        """Its estimates on our columns, which must span the same space as its own."""
        x = np.empty((len(ours), 0)) if given is None else given.x
        _, outside = _regressed(ours, x)
        if given and outside.any():
            names = listing(name for name, is_out in zip(given.names, outside) if is_out)
            self.refuse(f"in its {role}, {names} cannot be made from the data")
        if _regressed(x, ours)[1].any():
            self.refuse(
                f"its {role} have {x.shape[1]} columns where covstep finds {ours.shape[1]}",
                "Is a column listed under `categorical` that the fit took for numbers? Else give "
                "the formula and the data",
            )
        return np.asarray(np.linalg.lstsq(ours, given.values)[0] if given else [], dtype=float)

    def covariances(self, ours: Sequence[tuple[str, Ints, Floats]]) -> list[Floats]:
        """Its covariances on our random terms, each given as a structure, groups and columns."""
        matched: dict[int, Floats] = {}
        for term in self.random:
            unused = (index for index in range(len(ours)) if index not in matched)
            grouped = [index for index in unused if _same_groups(ours[index][1], term.codes)]
            if not grouped:
                self.refuse(f"the groups of its term {term.text} differ")
            for index in grouped:
                if (change := _change_of_basis(term, ours[index][0], ours[index][2])) is not None:
                    matched[index] = change @ term.covariance @ change.T
                    break
            else:
                self.refuse(
                    f"its random term {term.text} has other columns",
                    "Under diag(), cs() and ||, other contrasts or another centre make another "
                    "model. Put those columns in the data as numbers, and fit again",
                )
        if len(matched) < len(ours):
            self.refuse(f"it has {len(matched)} random terms where covstep finds {len(ours)}")
        return [matched[index] for index in range(len(ours))]

    def check_loglik(self, ours: float, tolerance: float) -> None:
        if self.loglik is not None and not abs(ours - self.loglik) <= tolerance:
            self.refuse(
                f"at its estimates the log likelihood is {ours:.3f}, not {self.loglik:.3f}",
                "Does it have a penalty, a prior or a fixed parameter? covstep maximises the plain "
                "likelihood. To search that, give the formula and the data",
            )


def _regressed(span: Floats, columns: Floats) -> tuple[Floats, np.ndarray]:
    """The least-squares coefficients of `columns` on `span`, and which columns lie outside it."""
    sizes = np.maximum(np.linalg.norm(span, axis=0), 1e-300)
    shares = np.linalg.lstsq(span / sizes, columns)[0] / sizes[:, None]
    left = np.linalg.norm(columns - span @ shares, axis=0)
    # A date has a large offset, which must not hide a difference in what varies.
    varying = np.linalg.norm(columns - columns.mean(axis=0), axis=0)
    return shares, left > _ROUNDING * varying + 1e-9 * np.linalg.norm(columns, axis=0)


def _same_groups(ours: Ints, theirs: Ints) -> bool:
    """Whether two codings divide the records in the same way."""
    pairs = np.unique(ours * (theirs.max() + 1) + theirs)
    return len(pairs) == len(np.unique(ours)) == len(np.unique(theirs))


def _change_of_basis(term: RandomTerm, structure: str, z: Floats) -> Floats | None:
    """The matrix that turns its random effects into ours, if the two terms are one model."""
    change, outside = _regressed(z, term.z)
    if outside.any() or _regressed(term.z, z)[1].any():
        return None
    if z.shape[1] == 1 or structure == term.structure == "us":
        return change
    # Any other structure is tied to its very columns.
    is_scaling = change.shape == (len(change),) * 2 and np.allclose(
        change / np.abs(change).max(axis=0), np.eye(len(change)), atol=_ROUNDING
    )
    return change if is_scaling and structure == term.structure else None
