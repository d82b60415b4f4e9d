"""Names and columns for the model that is handed back. Nothing from the data is ever code."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covstep.adapter import Column, Floats, Records
from covstep_nlmixr2.effects.terms import Term, positive_range
from covstep_nlmixr2.model.events import RESERVED, SPECIAL
from covstep_nlmixr2.model.regimen import changes_within
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.spec import Spec


class Export:
    """The analysis data under names that nlmixr2 takes for plain covariates."""

    def __init__(
        self, spec: Spec, terms: Sequence[Term], coefficients: Mapping[str, float]
    ) -> None:
        self._spec = spec
        self._taken = {
            name.lower() for name in (*spec.symbols, *spec.engine.data, *RESERVED)
        } | SPECIAL
        subjects = spec.engine_records.subjects
        numeric = subjects.numbers()
        whole = numeric is not None and np.all(numeric == numeric.astype(np.int32))
        self.columns = {"ID": Column(numeric) if numeric is not None and whole else subjects}
        self.columns |= {n: c for n, c in spec.engine.data.items() if not n.startswith("covstep")}
        self.row_column = self._unused_name("SOURCE_ROW")
        self.columns[self.row_column] = Column(spec.engine_records.row_numbers.astype(float))
        self.meanings: dict[str, str] = {}
        """By column, what it stands for, if its name does not say."""
        self._aliases: dict[str, str] = {}
        self.thetas: dict[str, str] = {}
        """By each coefficient's key, its name in the model."""
        self.terms = [self._for_r(term, terms, coefficients[term.key]) for term in terms]
        for term, entry in zip(terms, self.terms):
            if (own := term.form.own) and (given := term.declared):
                thetas = {
                    t.coefficient or "": self.thetas[t.key]
                    for t in terms
                    if t.effect == term.effect
                }
                entry |= {"factor": own.in_r(thetas), "lower": given.lower, "upper": given.upper}

    def _unused_name(self, preferred: str) -> str:
        """A plain name like `preferred` that means nothing else in the model."""
        plain = unicodedata.normalize("NFKD", preferred).encode("ascii", "ignore").decode()
        name = re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")[:40]
        if not re.match(r"(?!rx|nlmixr|M_)[A-Za-z]", name) or name.lower() in self._taken:
            name = f"cov_{name}"
        while name.lower() in self._taken:
            name += "x"
        self._taken.add(name.lower())
        return name

    def _column(self, meaning: str, preferred: str, column: Column) -> str:
        """The name of the column with this `meaning`, which is added if it is new."""
        if meaning not in self._aliases:
            name = self._aliases[meaning] = self._unused_name(preferred)
            self.columns[name] = column
            if name != meaning:
                self.meanings[name] = meaning
        return self._aliases[meaning]

    def _for_r(self, term: Term, all_terms: Sequence[Term], value: float) -> dict[str, Any]:
        """A term as `with_effects` in R/plain.R takes it. Names its column and its theta."""
        covariate = term.covariate
        numbers = self._spec.engine_records.columns[covariate].numbers()
        level = None
        if numbers is None:
            preferred = f"{covariate}_{term.level}"
            column = self._column(
                f"1 where {covariate} is {term.level}", preferred, Column(term.column())
            )
        else:
            in_base = covariate in self._spec.engine.data
            column = covariate if in_base else self._column(covariate, covariate, Column(numbers))
            level = None if term.level is None else float(term.level)
        lower = -math.inf
        upper = math.inf
        alone = sum(other.group == term.group for other in all_terms) == 1
        if term.one_plus and alone:
            lower, upper = positive_range(term.column())
        if term.key not in self.thetas:
            part = term.form.name if term.form.extends else None if level is None else term.level
            owners = (other.slot.parameter for other in all_terms if other.key == term.key)
            words = filter(None, [*owners, column, term.coefficient or part])
            self.thetas[term.key] = self._unused_name("_".join(words))
        return {
            "slot": term.slot.for_r(),
            # A text level has become a column of 0 and 1.
            "code": "t * x" if numbers is None else term.form.term,
            "factor": term.form.factor,
            "group": term.group,
            "column": column,
            "reference": float(term.reference) if level is None else level,
            "theta": self.thetas[term.key],
            "value": value,
            "lower": lower,
            "upper": upper,
            "fixed": term.fixed is not None,
        }

    def covariates(self, terms: Sequence[Term], records: Records) -> dict[str, Column]:
        """The model's covariate columns for other `records`."""
        columns = {name: read(records) for name, read in self._spec.readers.items()}
        for term, entry in zip(terms, self.terms):
            column = records.columns[term.covariate]
            numbers = column.numbers()
            columns[entry["column"]] = Column(
                term.column(column.values) if numbers is None else numbers
            )
        return columns

    def arguments(self, layout: Layout, x: Floats, as_given: bool) -> dict[str, Any]:
        """For R: the user's model, these terms, and these estimates as initial values.

        If `as_given`, it keeps its linCmt() where nlmixr2 gets that right.
        """
        spec = self._spec
        population = layout.population
        estimates = {
            "thetas": dict(
                zip((theta.name for theta in population.thetas), layout.thetas(x).tolist())
            ),
            "omega": population.omega(x)[0],
            "etas": [eta.name for eta in population.etas],
        }
        source = (
            spec.lincmt.source if as_given and spec.lincmt and self.keeps_lincmt else spec.source
        )
        return {"source": source, "estimates": estimates, "terms": self.terms}

    @property
    def keeps_lincmt(self) -> bool:
        """linCmt() carries a changing covariate backward, whatever it is told."""
        first = self._spec.engine.regimen.first
        others = (*RESERVED, self.row_column)
        values = [column.values for name, column in self.columns.items() if name not in others]
        is_safe = bool(self._spec.lincmt and self._spec.lincmt.is_safe)
        return is_safe and not changes_within(values, first).any()
