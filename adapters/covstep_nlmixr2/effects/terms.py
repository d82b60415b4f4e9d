"""Effects as numbers: each coefficient's column, and the offset that they give a parameter.

Effects enter the model through slots, which are data. So one compiled model serves every candidate.
A slot that multiplies holds the log of their factors:

    offset = sum of t x  +  sum over linear effects of log(1 + t1 (x - m) + t2 max(0, x - m))

A slot that adds holds the plain sum.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from covstep.adapter import Floats, Ints, Records
from covstep_nlmixr2.effects.forms import Form

SMALLEST_FACTOR = 1e-4
"""A linear factor is kept at least this large, for every record."""


@dataclass(frozen=True)
class Slot:
    """One place where effects enter one parameter."""

    parameter: str
    way: str
    """How R puts it in: see `with_term` in slots.R."""
    size: float = field(default=1.0, compare=False)
    """An offset of this size is a large change of the parameter."""

    @property
    def multiplies(self) -> bool:
        return self.way in ("whole", "typical")

    def for_r(self) -> dict[str, object]:
        return {"parameter": self.parameter, "way": self.way, "multiplies": self.multiplies}


@dataclass(frozen=True, eq=False)
class Term:
    """One coefficient in one slot."""

    effect: str
    slot: Slot
    form: Form
    covariate: str
    reference: float
    """For a factor, the covariate's value at the level that this coefficient belongs to."""
    values: Floats = field(repr=False)
    """The covariate, by record."""
    level: str | None = None
    fixed: float | None = None
    null: float = 0.0
    """The coefficient's value in the model without it. If it `frees` a fixed one, that one's."""
    frees: bool = False
    coefficient: str | None = None
    """Its name in a user's form."""
    centred: bool = False
    """Whether `reference` is the median of the data."""
    baseline: float | None = None
    """For a factor, the covariate's value at the reference level."""

    @property
    def key(self) -> str:
        """The coefficient's name."""
        part = self.level if self.coefficient is None else self.coefficient
        return self.effect if part is None else f"{self.effect}[{part}]"

    @property
    def place(self) -> tuple[object, ...]:
        """The same for a fixed coefficient and for the free one that takes its place."""
        return self.slot, self.form.name, self.covariate.casefold(), self.level

    @property
    def group(self) -> str:
        """Terms of one group make one factor together: a factor's levels, or linear and hinge."""
        return f"{self.slot.parameter}~{self.form.extends or self.form.name}:{self.covariate}"

    @property
    def origin(self) -> float:
        """The covariate's value for the reference subject."""
        return self.reference if self.baseline is None else self.baseline

    @property
    def one_plus(self) -> bool:
        return self.slot.multiplies and self.form.one_plus

    def column(self, values: Floats | None = None) -> Floats:
        return self.form.column(self.values if values is None else values, self.reference)

    def on(self, records: Records) -> "Term":
        reference = records.typical(self.covariate) if self.centred else self.reference
        return replace(self, values=records.columns[self.covariate].values, reference=reference)

    def take(self, rows: Ints) -> "Term":
        return replace(self, values=self.values[rows])


def grouped(terms: Iterable[Term]) -> list[list[Term]]:
    groups: dict[str, list[Term]] = {}
    for term in terms:
        groups.setdefault(term.group, []).append(term)
    return list(groups.values())


def positive_range(column: Floats, floor: float = 0.0) -> tuple[float, float]:
    """The values of t for which 1 + t * column >= floor."""
    high = float(column.max())
    low = float(column.min())
    return (
        (floor - 1) / high if high > 0 else -math.inf,
        (floor - 1) / low if low < 0 else math.inf,
    )


def offset(group: Sequence[Term], columns: Floats, coefficients: Floats) -> tuple[Floats, Floats]:
    """What one group gives its slot, and the derivative by each of its coefficients."""
    if own := group[0].form.own:
        return own.log(columns[0], group[0].reference, coefficients)
    total = coefficients @ columns
    if not group[0].one_plus:
        return total, columns
    factor = np.maximum(1 + total, SMALLEST_FACTOR / 100)
    return np.log(factor), columns / factor


def slope(term: Term) -> Floats:
    """What a small change of its coefficient does to its slot, by record."""
    if not (own := term.form.own):
        return term.column()
    place = list(own.given.coefficients).index(term.coefficient or "")
    return np.asarray(own.log(term.values, term.reference, own.probe)[1][place])


def unfixed(terms: Sequence[Term]) -> list[Term]:
    """Without the fixed terms that free ones replace."""
    freed = {term.place for term in terms if term.frees}
    return [term for term in terms if term.fixed is None or term.place not in freed]


def estimable(
    terms: Iterable[Term], spanned: Mapping[Slot, Sequence[Floats]], strict: bool = False
) -> list[Term]:
    """Drop each coefficient that earlier ones span, with the columns that the base model estimates.

    A user's form cannot do without one of its own, so it keeps them unless `strict`.
    """
    terms = list(terms)
    bases = dict[frozenset[Slot], list[Floats]]()
    dropped = set[str]()
    free = [term for term in terms if term.fixed is None]
    by_key = {key: [t for t in free if t.key == key] for key in dict.fromkeys(t.key for t in free)}
    # A shared coefficient's column runs through all the slots that sharing links.
    linked = frozenset(t.slot for own in by_key.values() if len(own) > 1 for t in own)
    for key, own in by_key.items():
        slots = linked if own[0].slot in linked else frozenset([own[0].slot])
        zero = 0 * own[0].values

        def stacked(
            parts: Mapping[Slot, Floats], slots: frozenset[Slot] = slots, zero: Floats = zero
        ) -> Floats:
            return np.concatenate([parts.get(slot, zero) for slot in slots])

        if slots not in bases:
            bases[slots] = []
            for slot in slots:
                for column in (zero + 1, *spanned[slot]):
                    _extend(bases[slots], stacked({slot: column}))
        if not _extend(bases[slots], stacked({t.slot: slope(t) for t in own})):
            dropped |= {key} if strict or not own[0].form.own else set()
    return [term for term in terms if term.key not in dropped]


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
