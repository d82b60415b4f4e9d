"""What each effect does to the reference subject, as weights on a model's coefficients.

A covariate is moved through every term that holds it, with the other covariates held at their
reference. A variable that is made of several columns counts as a covariate of its own.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from covstep.adapter import Column, Floats, InputError, Ints
from covstep.adapter.toolkit import Expression, Name, unbracketed
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.fixed import Fixed
from covstep_shared.formula.values import evaluate

Subject = Mapping[Expression, Floats]
"""The variables that are not at their reference: their values, or a factor's indicators."""
Row = tuple[str, Floats]
"""A label, and weights on the raw coefficients."""


class Contrasts:
    """The forest plot's rows for one model."""

    def __init__(self, fixed: Fixed, columns: Ints) -> None:
        self._fixed = fixed
        self._records = fixed.records
        self._columns = columns
        self._products = [fixed.products[column] for column in columns]
        variables = dict.fromkeys(v for own in self._products for v, _ in own)
        self._indices = {variable: np.full(len(columns), -1) for variable in variables}
        """By variable and coefficient: the index of its level or column there, or -1."""
        for place, product in enumerate(self._products):
            for variable, index in product:
                self._indices[variable][place] = index
        self._reference = cache(self._find_reference)
        self._at_reference = cache(self._find_at_reference)

    def of(self, effects: Sequence[str]) -> Iterator[tuple[str, str, Floats]]:
        """Each row's effect, label and weights. Terms of one covariate share their rows."""
        candidates = [self._fixed.candidates[name] for name in effects]
        owners: dict[str, str] = {}
        for candidate in sorted(candidates, key=lambda candidate: candidate.block.forced):
            if len(candidate.term) == len(candidate.columns) == 1 and not self._is_factor(
                candidate.term[0]
            ):
                owners.setdefault(candidate.columns[0], candidate.name)
        for candidate in candidates:
            own = np.isin(self._columns, self._fixed.columns[candidate.name])
            if not own.any():
                continue
            if len(candidate.term) > 1:
                rows = [*self._coefficient_rows(own), *self._within_interaction(candidate)]
            elif self._is_factor(candidate.term[0]):
                rows = [row for row in self._level_rows(candidate.term[0], {}) if row[1][own].any()]
            elif len(candidate.columns) > 1:
                rows = list(self._coefficient_rows(own))
            elif owners[candidate.columns[0]] == candidate.name:
                rows = list(self._main_effect(candidate))
            else:
                rows = []
            yield from (
                (candidate.name, label, weights) for label, weights in rows if weights.any()
            )

    def labels(self) -> dict[str, str]:
        """The report's words on the reference subject, which matters only to interactions."""
        if all(len(product) < 2 for product in self._products):
            return {}
        products = (product for product in self._fixed.products if len(product) > 1)
        values = dict.fromkeys(self._described(v) for product in products for v, _ in product)
        return {"reference": f"The reference subject has {', '.join(values)}."}

    def _described(self, variable: Expression) -> str:
        """A variable's reference value, in words."""
        if len(variable.columns) > 1:
            levels = self._fixed.levels[variable]
            shown = levels[0] if levels else _shown(self._at_reference(variable)[0])
            return f"{variable.text} = {shown}"
        (name,) = variable.columns
        levels = self._records.columns[name].levels
        value = self._reference(name)
        return f"{name} = {levels[int(value)] if levels else _shown(value)}"

    def _is_factor(self, variable: Expression) -> bool:
        return self._fixed.levels[variable] is not None

    def _made_of(self, name: str) -> list[Expression]:
        """The model's variables that are functions of this column alone."""
        return [variable for variable in self._indices if variable.columns == (name,)]

    def _level_values(self, variable: Expression) -> Floats | None:
        """The column's value at each level, if the factor only relabels one column."""
        evaluated = evaluate(variable, self._records)
        if len(variable.columns) > 1 or not isinstance(evaluated, Column):
            return None
        x = self._records.columns[variable.columns[0]].values
        by_level = np.empty(len(evaluated.levels or ()))
        by_level[evaluated.codes] = x
        return by_level if (by_level[evaluated.codes] == x).all() else None

    def _find_reference(self, name: str) -> float:
        """A column's reference: a factor's first level, the lower of two values, or the median."""
        for variable in filter(self._is_factor, self._made_of(name)):
            if (values := self._level_values(variable)) is not None:
                return float(values[0])
        column = self._records.columns[name]
        if column.levels is not None or column.two_values():
            return float(column.values.min())
        if name in self._records.coded or self._records.likely_codes(name):
            return float(np.quantile(column.values, 0.5, method="lower"))
        return float(np.median(column.values))

    def _find_at_reference(self, variable: Expression) -> Floats:
        """A variable's columns for the reference subject."""
        if len(variable.columns) == 1:
            return self._at(variable, self._reference(variable.columns[0]))
        evaluated = evaluate(variable, self._records)
        if isinstance(evaluated, Column):
            return _indicators(0, len(evaluated.levels or ()))
        return np.asarray(np.median(evaluated, axis=0))

    def _at(self, variable: Expression, value: float) -> Floats:
        """A variable at one value of its column, with the centres and knots of the data."""
        (name,) = variable.columns
        levels = self._fixed.levels[variable]
        if isinstance(unbracketed(variable.tree), Name):
            return np.array([value]) if levels is None else _indicators(value, len(levels))
        column = self._records.columns[name]
        extended = Column(np.append(column.values, value), column.levels)
        evaluated = variable.evaluate(
            {name: extended}, np.arange(len(extended.values)) < len(column.values)
        )
        last = np.atleast_1d(evaluated.values[-1])
        if levels is not None and np.isfinite(last[0]):
            label = (evaluated.levels or ("FALSE", "TRUE"))[int(last[0])]
            last = 1.0 * (np.array(levels) == label) if label in levels else last * math.nan
        if not np.isfinite(last).all():
            raise InputError(f"[report]: {variable.text} is not defined at {value:g}.")
        return np.asarray(last)

    def _subject_with(self, name: str, value: float) -> Subject:
        """The subject who differs from the reference in this one column."""
        return {variable: self._at(variable, value) for variable in self._made_of(name)}

    def _difference(self, to: Subject, start: Subject, others: Subject) -> Floats:
        """The weights that take the subject `start` to `to`. Both are as `others` elsewhere."""
        moved = np.any([self._indices[variable] >= 0 for variable in to], axis=0)
        return self._row({**others, **to}, moved) - self._row({**others, **start}, moved)

    def _row(self, subject: Subject, wanted: NDArray[np.bool_]) -> Floats:
        """The subject's row of the raw design matrix, with 0 where it is not `wanted`."""
        row = wanted.astype(float)
        for variable, indices in self._indices.items():
            if (present := wanted & (indices >= 0)).any():
                values = subject[variable] if variable in subject else self._at_reference(variable)
                row[present] *= values[indices[present]]
        return row

    def _level_rows(self, variable: Expression, others: Subject) -> Iterator[Row]:
        """A row for each level against the first."""
        levels = self._fixed.levels[variable] or ()
        if (values := self._level_values(variable)) is None:
            subjects: list[Subject] = [{variable: row} for row in np.eye(len(levels))]
        else:
            subjects = [self._subject_with(variable.columns[0], value) for value in values]
        for level, subject in zip(levels[1:], subjects[1:]):
            label = f"{variable.text}[{level}] against {levels[0]}"
            yield label, self._difference(subject, subjects[0], others)

    def _main_effect(self, candidate: Candidate) -> Iterator[Row]:
        """The rows of a numeric covariate, which name its transform if it has one."""
        (name,) = candidate.columns
        (variable,) = candidate.term
        says_how = not isinstance(variable.tree, Name) and len(self._made_of(name)) == 1
        for label, weights in self._value_rows(name, {}):
            yield (
                label + f", as {candidate.name}" * (says_how and name not in self._fixed.shown),
                weights,
            )

    def _value_rows(self, name: str, others: Subject) -> Iterator[Row]:
        """The plan's values, or else the 5th and 95th percentiles, against the reference."""
        column = self._records.columns[name]
        reference = self._reference(name)
        if name in self._fixed.shown:
            values = list(self._fixed.shown[name])
        else:
            values = np.quantile(column.values, [0.05, 0.95], method="lower").tolist()
            if values[0] == values[1] or column.two_values():
                values = [column.values.min(), column.values.max()]
        numbers = column.numbers() if column.levels else None

        def shown(value: float) -> str:
            return _shown(value if numbers is None else numbers[column.values == value][0])

        start = self._subject_with(name, reference)
        for value in values:
            label = f"{name} = {shown(value)} against {shown(reference)}"
            yield label, self._difference(self._subject_with(name, value), start, others)

    def _coefficient_rows(self, own: NDArray[np.bool_]) -> Iterator[Row]:
        """A row for each of these coefficients, over the range of its numbers.

        Each includes its share of any higher interaction, at the reference.
        """
        for place in np.flatnonzero(own):
            column = self._columns[place]
            product = self._products[place]
            holding = np.all([self._indices[v] == index for v, index in product], axis=0)
            weights = self._row({v: np.ones(index + 1) for v, index in product}, holding)
            span = self._fixed.ranges[column]
            label = self._fixed.names[column] + f", over a range of {span:.3g}" * (span != 1)
            yield label, span * weights

    def _within_interaction(self, candidate: Candidate) -> Iterator[Row]:
        """One variable's contrasts at each of the plan's values of the other."""
        for moved, held in (
            (candidate.term, candidate.term[::-1]) if len(candidate.term) == 2 else ()
        ):
            name = held.columns[0]
            for value in self._fixed.shown.get(name, ()) if len(held.columns) == 1 else ():
                others = self._subject_with(name, value)
                if self._is_factor(moved):
                    rows = self._level_rows(moved, others)
                elif len(moved.columns) == 1:
                    rows = self._value_rows(moved.columns[0], others)
                else:
                    continue
                yield from ((f"{label}, at {name} = {_shown(value)}", w) for label, w in rows)


def _indicators(level: float, count: int) -> Floats:
    return np.asarray(np.arange(count) == level, dtype=float)


def _shown(value: float) -> str:
    return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
