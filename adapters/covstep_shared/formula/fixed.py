"""The fixed effects of a formula and of all its candidates, on one set of records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from typing import Any, Self

import numpy as np
from scipy.linalg import lapack

from covstep.adapter import Floats, Ints, Records
from covstep.adapter.toolkit import Expression
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.design import Design, Product
from covstep_shared.formula.model import Formula
from covstep_shared.formula.values import Values, one_column

ALIASED = 1e-11
"""A column is aliased when earlier ones leave less than this share of its sum of squares."""


@dataclass(frozen=True)
class Fixed:
    """The fixed effects' design: the conditioned columns of design.py, and what they mean."""

    formula: Formula
    records: Records
    w: Floats
    """By (record, column): the conditioned columns, and last the response less its offsets and base
    fit.
    """
    a: Floats
    """The raw columns are w @ a; the last one is the response less its offsets."""
    response: Floats
    """On the scale of the linear predictor."""
    offset: Floats
    names: tuple[str, ...]
    """By column, like `products` and `ranges`. See `Design`."""
    products: tuple[Product, ...]
    ranges: tuple[float, ...]
    base: tuple[int, ...]
    """The base model's columns."""
    columns: Mapping[str, tuple[int, ...]]
    """Each candidate's columns."""
    candidates: Mapping[str, Candidate]
    levels: Mapping[Expression, tuple[str, ...] | None]
    """By variable, its levels, or None if it is no factor."""
    shown: Mapping[str, tuple[float, ...]] = field(default_factory=dict, kw_only=True)
    """By covariate, the values at which the plan wants it shown."""

    @classmethod
    def of(
        cls,
        formula: Formula,
        declared: Sequence[Candidate],
        records: Records,
        values: Values,
        response: Floats,
        **more: Any,
    ) -> Self:
        """Builds the columns of the formula and of every candidate.

        `more` are a subclass's fields.
        """
        candidates = {candidate.name: candidate for candidate in declared}
        terms = [*formula.fixed, *(candidate.term for candidate in candidates.values())]
        design = Design(terms, values, len(records), spare=1)
        offset = np.zeros(len(records))
        in_base = dict(zip(formula.fixed, design.add_all(formula.fixed, values)))
        base = [index for columns in in_base.values() for index in columns]
        for variable in formula.offsets:
            offset += one_column(variable, records, "an offset")
        columns: dict[str, tuple[int, ...]] = {}
        for name in TopologicalSorter({c.name: c.lower for c in declared}).static_order():
            candidate = candidates[name]
            columns[name] = ()
            if candidate.term in in_base:
                columns[name] = tuple(in_base[candidate.term])
            elif (size := candidate.block.fixed) is None:
                context = {*base, *(i for other in candidate.lower for i in columns[other])}
                columns[name] = tuple(design.add(candidate.term, values, sorted(context)))
            else:
                parts = [one_column(variable, records, "`fixed`") for variable in candidate.term]
                offset += size * np.prod(parts, axis=0)
        last = len(design.names)
        design.finish(response - offset, len(base))
        return cls(
            formula=formula,
            records=records,
            w=design.w[:, : last + 1],
            a=design.a[: last + 1, : last + 1],
            response=response,
            offset=offset,
            names=tuple(design.names),
            products=tuple(design.products),
            ranges=tuple(design.ranges),
            base=tuple(base),
            columns=columns,
            candidates=candidates,
            levels={variable: getattr(own, "levels", None) for variable, own in values.items()},
            **more,
        )

    def at(self, rows: Ints, units: Ints) -> Self:
        """The design on the records at `rows`, which now belong to `units`."""
        parts = {name: getattr(self, name)[rows] for name in ("w", "response", "offset")}
        return replace(self, records=self.records.resampled(rows, units), **parts)

    def chosen(self, effects: Sequence[str]) -> Ints:
        """The columns of the model with these effects, aliased ones included."""
        own = (index for name in effects for index in self.columns[name])
        return np.array(sorted({*self.base, *own}), dtype=np.intp)

    def places(self, effects: Iterable[str], columns: Ints) -> dict[str, list[int]]:
        """Where each effect's columns stand among a model's."""
        place = {column: index for index, column in enumerate(columns.tolist())}
        return {name: [place[c] for c in self.columns[name] if c in place] for name in effects}

    def raw_to_orthonormal(self, gram: Floats, columns: Ints) -> Floats:
        """The matrix that turns a model's coefficients on the raw columns into ones on W."""
        a = self.a[columns][:, columns]
        leans_on = np.flatnonzero(self.a[:, columns].any(axis=1))
        if len(dropped := np.setdiff1d(leans_on, columns) if len(leans_on) > len(columns) else ()):
            # A kept column was conditioned on one that this model drops as aliased.
            spanned = np.linalg.solve(gram[columns][:, columns], gram[columns][:, dropped])
            a = a + spanned @ self.a[dropped][:, columns]
        return np.asarray(a)

    def weights(self, gram: Floats, columns: Ints, width: int) -> dict[str, Floats]:
        """By raw coefficient, how it changes with those of all of W."""
        weights = np.zeros((len(columns), width))
        weights[:, columns] = np.linalg.inv(self.raw_to_orthonormal(gram, columns))
        return {self.names[column]: row for column, row in zip(columns, weights)}

    def equation(self, effects: Sequence[str]) -> str:
        """The formula of the model with these effects, as R would take it."""
        added = (self.candidates[name] for name in effects)
        terms = [one.in_r(self.records) for one in added if one.term not in self.formula.fixed]
        return self.formula.in_r(self.records, terms)

    def reference(self, name: str) -> str:
        """The reference levels of a candidate's factors."""
        levels = (self.levels[variable] for variable in self.candidates[name].term)
        return ", ".join(found[0] for found in levels if found)


def independent(gram: Floats, columns: Ints) -> Ints:
    """The columns that earlier ones do not span, by Cholesky's pivots of their `gram` matrix."""
    while len(columns):
        upper, failed = lapack.dpotrf(gram[columns][:, columns])
        pivots = upper.diagonal()[: failed - 1 if failed else None] ** 2
        aliased = [*np.flatnonzero(pivots < ALIASED), *([failed - 1] if failed else [])]
        if not aliased:
            break
        columns = np.delete(columns, aliased[0])
    return columns
