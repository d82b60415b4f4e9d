"""Every column that any model of the search can use, built and conditioned once.

Each term's raw columns X are made orthonormal to each other and to the terms that are always in
the model with it: X = W A, with A upper triangular. Any legal model then spans the same space in W
as in X, whatever the scale or offset of the covariates.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from covstep.adapter import Column, Floats, InputError, Ints
from covstep.adapter.toolkit import Expression
from covstep_shared.formula.terms import Term, term_text
from covstep_shared.formula.values import Values

MAX_COLUMNS = 2000
MAX_CELLS = 500_000_000
_BLOCK = 32
"""So many of a wide term's columns are conditioned at once."""
_BLOCK_CELLS = 4_000_000
"""Or fewer, if they would hold more numbers than this."""
Product = tuple[tuple[Expression, int], ...]
"""What a column multiplies: each variable, with the index of its level or of its own column."""


def width(term: Term, values: Values) -> int:
    """How many columns a term has, with every level of its factors."""
    parts = (values[factor] for factor in term)
    return math.prod(len(v.levels or ()) if isinstance(v, Column) else v.shape[1] for v in parts)


@dataclass(frozen=True)
class RawColumn:
    """One column of a term, in the user's units."""

    name: str
    product: Product
    values: Floats
    numeric: Floats | None
    """The product of its numeric variables, without the indicators."""
    variation: float
    """The share of its size that is variation, and not just the mean of those variables."""


def contrasted(terms: Sequence[Term], values: Values) -> list[set[Expression]]:
    """In each term, the factors that R codes without their reference level.

    Those are the ones without which the term lies within an earlier term, or is empty. With no
    intercept, the first of them keeps all its levels.
    """
    by_term = []
    for index, term in enumerate(terms):
        earlier = [set(), *map(set, terms[:index] if len(term) > 1 else ())]
        factors = (variable for variable in term if isinstance(values[variable], Column))
        by_term.append({f for f in factors if any(set(term) - {f} <= other for other in earlier)})
    order = list(dict.fromkeys(variable for term in terms for variable in term))
    if () not in terms and (first := next(filter(None, by_term), None)):
        first.remove(min(first, key=order.index))
    return by_term


def raw_columns(
    term: Term, values: Values, records: int, contrasts: Collection[Expression], alone: bool
) -> Iterator[RawColumn]:
    """The term's columns for every level, those of a reference level last unless it is `alone`.

    Where lower terms span those they drop out, which leaves treatment coding.
    """
    choices = []
    for factor in term:
        indices = range(factor in contrasts, width((factor,), values))
        choices.append(
            [(i, isinstance(values[factor], Column) and i == 0 and not alone) for i in indices]
        )
    for choice in sorted(product(*choices), key=lambda picks: sum(ref for _, ref in picks)):
        names = []
        column = np.ones(records)
        numeric = None
        variation = 1.0
        for factor, (index, _) in zip(term, choice):
            value = values[factor]
            if isinstance(value, Column):
                names.append(f"{factor.text}[{(value.levels or ())[index]}]")
                column *= value.values == index
            else:
                names.append(factor.text + (f"[{index + 1}]" if value.shape[1] > 1 else ""))
                x = value[:, index]
                numeric = x if numeric is None else numeric * x
                variation *= math.sqrt(x.var() / (x @ x / records or 1))
        column = column if numeric is None else column * numeric
        parts = tuple((factor, index) for factor, (index, _) in zip(term, choice))
        yield RawColumn(":".join(names) or "(Intercept)", parts, column, numeric, variation)


class Design:
    """The matrices W and A, grown term by term."""

    def __init__(self, terms: Sequence[Term], values: Values, records: int, spare: int = 0) -> None:
        """Reserves room for these terms, and for `spare` more columns."""
        sizes = [width(term, values) for term in terms]
        most = sum(sizes) + spare
        if most > MAX_COLUMNS or most * records > MAX_CELLS:
            raise InputError(
                f"The terms need {most:,} columns of {records:,} records; the limits are "
                f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. The widest term is "
                f"{term_text(terms[int(np.argmax(sizes))])}."
            )
        self.w = np.empty((records, most), order="F")
        """By (record, column). Each column has a mean square of 1."""
        self.a = np.zeros((most, most))
        self.names: list[str] = []
        self.products: list[Product] = []
        self.ranges: list[float] = []
        """By raw column, the 5th to 95th percentile range of an interaction's numeric part."""
        self._context: tuple[bytes | None, Floats, Floats] = None, self.w, self.a
        """The latest context's key, columns and inverse cross-products. Most terms share it."""

    def add_all(self, terms: Sequence[Term], values: Values) -> list[list[int]]:
        """Adds the terms of one formula as R would code them, and gives each one's columns."""
        return [
            self.add(term, values, range(len(self.names)), contrasts)
            for term, contrasts in zip(terms, contrasted(terms, values))
        ]

    def add(
        self,
        term: Term,
        values: Values,
        context: Sequence[int],
        contrasts: Collection[Expression] = (),
    ) -> list[int]:
        """Appends what the term adds to the columns in `context`, and gives the new columns.

        This is Gram-Schmidt in blocks, so that wide terms use matrix products.
        """
        records = len(self.w)
        start = len(self.names)
        known = np.array(context, dtype=np.intp)
        if self._context[0] != (key := known.tobytes()):
            context_columns = self.columns(known)
            pseudo_inverse = np.linalg.pinv(
                context_columns.T @ context_columns, 1e-11, hermitian=True
            )
            self._context = key, context_columns, np.asarray(pseudo_inverse, dtype=float)
        _, context_columns, inverse = self._context
        columns = raw_columns(term, values, records, contrasts, alone=not len(known))
        while block := list(islice(columns, max(1, min(_BLOCK, _BLOCK_CELLS // records)))):
            first = len(self.names)
            residuals = np.array([raw.values for raw in block])
            sizes = np.sqrt(np.vecdot(residuals, residuals))
            coordinates = np.zeros((len(block), len(self.a)))
            # A first pass leaves rounding error of the size of what it removed, such as an offset.
            for _ in range(2):
                on_context = residuals @ context_columns @ inverse
                residuals -= on_context @ context_columns.T
                coordinates[:, known] += on_context
                self._project(residuals, coordinates, slice(start, first))
                if (np.vecdot(residuals, residuals) > (sizes / 10) ** 2).all():
                    break
            for raw, residual, size, own in zip(block, residuals, sizes.tolist(), coordinates):
                end = len(self.names)
                for _ in range(2):
                    self._project(residual, own, slice(first, end))
                norm = math.sqrt(residual @ residual)
                if norm > size * max(1e-7 * raw.variation, 1e-13):
                    own[end] = norm / math.sqrt(records)
                    self.w[:, end] = residual / own[end]
                    self.a[:, end] = own
                    self.names.append(raw.name)
                    self.products.append(raw.product)
                    self.ranges.append(
                        1.0 if raw.numeric is None or len(term) < 2 else _range(raw.numeric)
                    )
        return list(range(start, len(self.names)))

    def _project(self, residuals: Floats, coordinates: Floats, own: slice) -> None:
        """Move to `coordinates` what some orthonormal columns explain of `residuals`."""
        if own.start < own.stop:
            inner = residuals @ self.w[:, own] / len(self.w)
            residuals -= inner @ self.w[:, own].T
            coordinates[..., own] += inner

    def finish(self, response: Floats, base: int) -> None:
        """Append the response less its fit on the first `base` columns. Its scale is kept."""
        end = len(self.names)
        rest = response.astype(float)
        for _ in range(2):
            self._project(rest, self.a[:, end], slice(0, base))
        exact = np.linalg.norm(rest) <= 1e-14 * np.linalg.norm(response)
        self.w[:, end] = 0.0 if exact else rest
        self.a[end, end] = 1.0

    def columns(self, indices: Ints) -> Floats:
        """These columns of W, in ascending order. A view if they are its first, to save a copy."""
        if len(indices) and indices[-1] == len(indices) - 1:
            return self.w[:, : len(indices)]
        return self.w[:, indices]


def _range(values: Floats) -> float:
    low, high = np.percentile(values, [5, 95])
    return float(high - low) or float(np.ptp(values))
