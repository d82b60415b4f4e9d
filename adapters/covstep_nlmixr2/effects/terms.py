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
from covstep.adapter.toolkit import Coefficient
from covstep_nlmixr2.effects.forms import Form
from covstep_shared.gram_schmidt import GramSchmidt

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
        """Whether its effects are factors on the parameter. Otherwise they are added."""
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
        """What the coefficient is a coefficient of.

        It is the same for a fixed coefficient and for the free one that replaces it.
        """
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
        """Whether it enters as a factor 1 + t x, which must be kept positive."""
        return self.slot.multiplies and self.form.one_plus

    @property
    def declared(self) -> Coefficient | None:
        """In a user's form, the start, bounds and null that the plan gives this coefficient."""
        own = self.form.own
        return own.given.coefficients[self.coefficient or ""] if own else None

    def column(self, values: Floats | None = None) -> Floats:
        """What the coefficient multiplies, by record or at the given covariate `values`."""
        return self.form.column(self.values if values is None else values, self.reference)

    def on(self, records: Records) -> "Term":
        """The same term on other records, centred on their median if it was on its own."""
        reference = records.typical(self.covariate) if self.centred else self.reference
        return replace(self, values=records.columns[self.covariate].values, reference=reference)

    def take(self, rows: Ints) -> "Term":
        return replace(self, values=self.values[rows])


def grouped(terms: Iterable[Term]) -> list[list[Term]]:
    """The terms, in lists that each make one factor."""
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
    """What one group adds to its slot, and the derivative by each of its coefficients.

    `columns` and the derivatives are by (term, record or subject).
    """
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
    return np.asarray(own.log(term.values, term.reference, own.trial_values)[1][place])


def unfixed(terms: Sequence[Term]) -> list[Term]:
    """The terms, without the fixed ones that free ones replace."""
    freed = {term.place for term in terms if term.frees}
    return [term for term in terms if term.fixed is None or term.place not in freed]


def estimable(
    terms: Iterable[Term], spanned: Mapping[Slot, Sequence[Floats]], strict: bool = False
) -> list[Term]:
    """Drops each coefficient that is aliased with earlier ones, or with the base model's own.

    `spanned` has the columns that the base model estimates. A user's form cannot do without any of
    its coefficients, so it keeps them unless `strict`.
    """
    terms = list(terms)
    by_key: dict[str, list[Term]] = {}
    for term in terms:
        if term.fixed is None:
            by_key.setdefault(term.key, []).append(term)
    # A shared coefficient's column runs through all the slots that sharing links.
    linked = frozenset(
        term.slot for shared in by_key.values() if len(shared) > 1 for term in shared
    )
    bases: dict[frozenset[Slot], GramSchmidt] = {}
    dropped = set[str]()
    for key, shared in by_key.items():
        first = shared[0]
        slots = linked if first.slot in linked else frozenset([first.slot])
        if slots not in bases:
            # `spanned` comes from finite differences, so the tolerance cannot be near rounding.
            bases[slots] = GramSchmidt(tolerance=1e-12)
            for slot in slots:
                for column in (np.ones(len(first.values)), *spanned[slot]):
                    bases[slots].add(_stacked({slot: column}, slots))
        coordinates = bases[slots].add(_stacked({term.slot: slope(term) for term in shared}, slots))
        is_new = coordinates[-1].any()
        if not is_new and (strict or not first.form.own):
            dropped.add(key)
    return [term for term in terms if term.key not in dropped]


def _stacked(columns: Mapping[Slot, Floats], slots: Iterable[Slot]) -> Floats:
    """One column through all the `slots`, with zeros for those that `columns` lacks."""
    zeros = np.zeros_like(next(iter(columns.values())))
    return np.concatenate([columns.get(slot, zeros) for slot in slots])
