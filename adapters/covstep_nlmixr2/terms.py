"""Effects as numbers: each coefficient's column, and the offset that they add to a parameter.

All effects on a parameter enter the model through one data column, its slot. For a log-normal
parameter the slot holds the log of their factors:

    offset = sum of t x  +  sum over linear effects of log(1 + t1 (x - m) + t2 max(0, x - m))

For other parameters it holds the plain sum.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from covstep.adapter import Floats, Ints

# A linear factor is kept at least this large, for every record.
SMALLEST_FACTOR = 1e-4


@dataclass(frozen=True)
class Slot:
    column: str
    scale: str
    size: float = 1.0
    """An offset of this size is a large change of the parameter."""
    anchor: str | None = None
    """A theta that moves the parameter just as the slot does, which saves evaluations."""
    anchor_scales: bool = False
    """The anchor is a factor of the parameter, not a shift of it."""
    eta: str | None = None
    """An eta that moves the parameter just as the slot does."""
    spanned: tuple[Floats, ...] = ()
    """Columns that the base model's own thetas already estimate."""

    def for_r(self) -> dict[str, str]:
        return {"column": self.column, "scale": self.scale}


@dataclass(frozen=True, eq=False)
class Term:
    """One coefficient."""

    effect: str
    parameter: str
    form: str
    covariate: str
    reference: float
    """For a factor, the index of the level that this coefficient belongs to."""
    values: Floats = field(repr=False)
    """The covariate, by record."""
    level: str | None = None
    fixed: float | None = None

    @property
    def key(self) -> str:
        return self.effect if self.level is None else f"{self.effect}[{self.level}]"

    @property
    def group(self) -> str:
        """Terms of one group make one factor together: a factor's levels, or linear and hinge."""
        return (
            f"{self.parameter}~{'linear' if self.form == 'hinge' else self.form}:{self.covariate}"
        )

    def column(self, values: Floats | None = None) -> Floats:
        x = self.values if values is None else values
        if self.form == "power":
            return np.log(x / self.reference)
        if self.form == "factor":
            return np.equal(x, self.reference).astype(float)
        return np.maximum(x - self.reference, 0) if self.form == "hinge" else x - self.reference

    def take(self, rows: Ints) -> "Term":
        return replace(self, values=self.values[rows])


def multiplies(term: Term, slot: Slot) -> bool:
    """Whether the term stands inside a factor 1 + ..., which must stay positive."""
    return slot.scale == "log" and term.form in ("linear", "hinge")


def positive_range(column: Floats, floor: float = 0.0) -> tuple[float, float]:
    """The values of t for which 1 + t * column >= floor."""
    high, low = float(column.max()), float(column.min())
    return (
        (floor - 1) / high if high > 0 else -math.inf,
        (floor - 1) / low if low < 0 else math.inf,
    )


def estimable(terms: Iterable[Term], slots: Mapping[str, Slot]) -> list[Term]:
    """Drop each term that a constant, the base model or earlier terms already span."""
    bases: dict[str, list[Floats]] = {}
    kept = []
    for term in terms:
        if term.parameter not in bases:
            bases[term.parameter] = []
            for column in (np.ones(len(term.values)), *slots[term.parameter].spanned):
                _extend(bases[term.parameter], column)
        if term.fixed is not None or _extend(bases[term.parameter], term.column()):
            kept.append(term)
    return kept


def _extend(basis: list[Floats], column: Floats) -> bool:
    rest = column
    for _ in range(2):
        for unit in basis:
            rest = rest - unit * (unit @ rest)
    norm = float(np.linalg.norm(rest))
    # `spanned` comes from finite differences, so the threshold cannot be near rounding.
    if norm <= 1e-6 * np.linalg.norm(column):
        return False
    basis.append(rest / norm)
    return True


def offset(
    terms: Sequence[Term], slot: Slot, columns: Sequence[Floats], coefficients: Sequence[float]
) -> tuple[Floats, list[Floats]]:
    """One slot's offset, and its derivative by each coefficient."""
    total = np.zeros(len(columns[0]))
    factors: dict[str, Floats] = {}
    for term, column, value in zip(terms, columns, coefficients):
        if multiplies(term, slot):
            factors[term.group] = factors.get(term.group, 1.0) + value * column
        else:
            total = total + value * column
    with np.errstate(invalid="ignore", divide="ignore"):
        for factor in factors.values():
            total = total + np.log(factor)
        slopes = [
            column / factors[term.group] if multiplies(term, slot) else column
            for term, column in zip(terms, columns)
        ]
    return total, slopes
