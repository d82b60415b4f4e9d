"""The fixed effects of a formula and of all its candidates, on one set of records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from typing import Any, Self

import numpy as np
from scipy.linalg import lapack

from covstep.adapter import Column, Floats, InputError, Ints, Name, Records
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.design import Design
from covstep_shared.formula.model import Formula
from covstep_shared.formula.terms import Term
from covstep_shared.formula.values import Values, one_column

ALIASED = 1e-11
"""A column is aliased when earlier ones leave less than this share of its sum of squares."""
WITH_PARTNER = (
    "A term that is also in an interaction is shown where its partner is 0, or at its reference "
    "level."
)


@dataclass(frozen=True)
class Fixed:
    """The conditioned columns, and what they mean."""

    formula: Formula
    records: Records
    w: Floats
    """The conditioned columns, and last the response less its offsets and base fit."""
    a: Floats
    """The raw columns are w @ a; the last one is the response less its offsets."""
    response: Floats
    """On the scale of the linear predictor."""
    offset: Floats
    names: tuple[str, ...]
    ranges: tuple[float, ...]
    base: tuple[int, ...]
    columns: Mapping[str, tuple[int, ...]]
    candidates: Mapping[str, Candidate]
    references: Mapping[str, str]
    """By candidate, the reference levels of its factors."""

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
        """`more` are the fields of a subclass."""
        candidates = {candidate.name: candidate for candidate in declared}
        terms = [*formula.fixed, *(candidate.term for candidate in candidates.values())]
        design, offset = Design(terms, values, len(records), spare=1), np.zeros(len(records))
        base = [index for columns in design.add_all(formula.fixed, values) for index in columns]
        for variable in formula.offsets:
            offset += one_column(variable, records, "an offset")
        columns: dict[str, tuple[int, ...]] = {}
        for name in TopologicalSorter({c.name: c.lower for c in declared}).static_order():
            candidate, columns[name] = candidates[name], ()
            if (size := candidate.block.fixed) is None:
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
            ranges=tuple(design.ranges),
            base=tuple(base),
            columns=columns,
            candidates=candidates,
            references={name: _reference(c.term, values) for name, c in candidates.items()},
            **more,
        )

    def at(self, rows: Ints, units: Ints) -> Self:
        parts = {name: getattr(self, name)[rows] for name in ("w", "response", "offset")}
        return replace(self, records=self.records.resampled(rows, units), **parts)

    def chosen(self, effects: Sequence[str]) -> Ints:
        own = sorted(index for name in effects for index in self.columns[name])
        return np.array([*self.base, *own], dtype=np.intp)

    def places(self, effects: Iterable[str], columns: Ints) -> dict[str, list[int]]:
        """Where each effect's columns stand among a model's."""
        place = {column: index for index, column in enumerate(columns.tolist())}
        return {name: [place[c] for c in self.columns[name] if c in place] for name in effects}

    def turn(self, gram: Floats, columns: Ints) -> Floats:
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
        weights[:, columns] = np.linalg.inv(self.turn(gram, columns))
        return {self.names[column]: row for column, row in zip(columns, weights)}

    def equation(self, effects: Sequence[str]) -> str:
        terms = [self.candidates[name].in_r(self.records) for name in effects]
        return self.formula.in_r(self.records, terms)

    def interacts(self, effects: Sequence[str]) -> bool:
        return any(len(self.candidates[name].term) > 1 for name in effects)

    def contrasts(self, name: str, columns: Ints) -> dict[str, Floats]:
        """By label, weights on the raw coefficients: from a covariate's median to its 5th and 95th
        percentiles, from the reference to each level, or over the range of an interaction.
        """
        own = np.isin(columns, self.columns[name])
        candidate, reference = self.candidates[name], self.references[name]
        covariates = [self.records.columns[column] for column in candidate.columns]
        weights: dict[str, Floats] = {}
        if len(candidate.term) == len(covariates) == 1 and not (reference or covariates[0].levels):
            x = covariates[0].values
            if candidate.shown:
                return self._at_values(candidate, x, columns)
            ranks = [int(share * (len(x) - 1)) for share in (0.5, 0.05, 0.95)]
            middle, *ends = np.argpartition(x, ranks)[ranks]
            if x[ends[0]] == x[ends[1]]:
                ends = [x.argmin(), x.argmax()]
            for row in (row for row in ends if x[row] != x[middle] and own.any()):
                label = f"{candidate.columns[0]} = {x[row]:.4g} against {x[middle]:.4g}"
                label += "" if isinstance(candidate.term[0].tree, Name) else f", as {name}"
                weights[label] = own * ((self.w[row] - self.w[middle]) @ self.a[:, columns])
            return weights
        for index in columns[own]:
            span = self.ranges[index]
            label = self.names[index] + ("" if span == 1 else f", over a range of {span:.3g}")
            if len(candidate.term) == 1 and reference and () in self.formula.fixed:
                label += f" against {reference}"
            weights[label] = span * (columns == index)
        return weights

    def _at_values(self, candidate: Candidate, x: Floats, columns: Ints) -> dict[str, Floats]:
        """Against the median, with the centres and knots of the data."""
        name, middle = candidate.columns[0], float(np.median(x))
        more = Column(np.concatenate([x, [middle], candidate.shown]))
        found = (
            candidate.term[0].evaluate({name: more}, np.arange(len(more.values)) < len(x)).values
        )
        own, weights = np.isin(columns, self.columns[candidate.name]), {}
        found = found.reshape(len(found), -1)[len(x) :]
        for value, change in zip(candidate.shown, found[1:] - found[0]):
            if not np.isfinite(change).all():
                raise InputError(f"[report]: {candidate.name} is not defined at {value:g}.")
            if own.sum() == len(change) and change.any():
                weight = weights[f"{name} = {value:.4g} against {middle:.4g}"] = np.zeros(len(own))
                weight[own] = change
        return weights


def independent(gram: Floats, columns: Ints) -> Ints:
    """The columns that earlier ones do not span."""
    while len(columns):
        upper, failed = lapack.dpotrf(gram[columns][:, columns])
        pivots = upper.diagonal()[: failed - 1 if failed else None] ** 2
        aliased = [*np.flatnonzero(pivots < ALIASED), *([failed - 1] if failed else [])]
        if not aliased:
            break
        columns = np.delete(columns, aliased[0])
    return columns


def _reference(term: Term, values: Values) -> str:
    levels = (getattr(values[variable], "levels", None) for variable in term)
    return ", ".join(found[0] for found in levels if found)
