"""Names and columns for the model that is handed back. Nothing from the data is ever code."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter import Column, Floats, to_csv
from covstep_nlmixr2.events import RESERVED
from covstep_nlmixr2.population import Population
from covstep_nlmixr2.spec import Spec, r_columns
from covstep_nlmixr2.terms import Term, multiplies, positive_range

# Names that R, rxode2, its symbolic engine or nlmixr2's tables give a meaning of their own.
_SPECIAL = frozenset(
    "t time dose podo tlast tad tafd tfirst dosenum ytype method duration rate pi e i f s "
    "n o q inf nan na null true false if else for in while repeat function next break "
    "ifelse print printf exp log sqrt abs min max sum prod gamma beta lag alag lead first "
    "last diff eta theta newind mixest mixnum mixunif pred ipred res ires wres iwres cwres "
    "cpred cres npde lambda yj hi low dvid depot central eulergamma catalan goldenratio".split()
)


class Export:
    """The analysis data under names that nlmixr2 takes for plain covariates."""

    def __init__(
        self, spec: Spec, terms: Sequence[Term], coefficients: Mapping[str, float]
    ) -> None:
        self._spec = spec
        self._taken = {name.lower() for name in (*spec.symbols, *spec.data, *RESERVED)} | _SPECIAL
        subjects = spec.records.subjects
        numeric = subjects.numbers()
        whole = numeric is not None and np.all(numeric == numeric.astype(np.int32))
        self.columns = {"ID": Column(numeric) if numeric is not None and whole else subjects}
        self.columns |= spec.data
        self.row_column = self._fresh("SOURCE_ROW")
        self.columns[self.row_column] = Column(spec.records.row_numbers.astype(float))
        self.meanings: dict[str, str] = {}
        self._aliases: dict[str, str] = {}
        self.terms = [self._for_r(term, terms, coefficients[term.key]) for term in terms]

    def _fresh(self, wish: str) -> str:
        plain = unicodedata.normalize("NFKD", wish).encode("ascii", "ignore").decode()
        name = re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")[:40]
        if not re.match(r"(?!rx|nlmixr|M_)[A-Za-z]", name) or name.lower() in self._taken:
            name = f"cov_{name}"
        while name.lower() in self._taken:
            name += "x"
        self._taken.add(name.lower())
        return name

    def _column(self, meaning: str, wish: str, column: Column) -> str:
        if meaning not in self._aliases:
            name = self._aliases[meaning] = self._fresh(wish)
            self.columns[name] = column
            if name != meaning:
                self.meanings[name] = meaning
        return self._aliases[meaning]

    def _for_r(self, term: Term, all_terms: Sequence[Term], value: float) -> dict[str, Any]:
        covariate = term.covariate
        numbers = self._spec.records.columns[covariate].numbers()
        level = None
        if numbers is None:
            wish = f"{covariate}_{term.level}"
            column = self._column(
                f"1 where {covariate} is {term.level}", wish, Column(term.column())
            )
        else:
            in_base = covariate in self._spec.data
            column = covariate if in_base else self._column(covariate, covariate, Column(numbers))
            level = None if term.level is None else float(term.level)
        lower, upper = -math.inf, math.inf
        alone = sum(other.group == term.group for other in all_terms) == 1
        if multiplies(term, self._spec.slots[term.parameter]) and alone:
            lower, upper = positive_range(term.column())
        suffix = "_hinge" if term.form == "hinge" else "" if level is None else f"_{term.level}"
        return {
            "parameter": term.parameter,
            "form": term.form,
            "group": term.group,
            "column": column,
            "reference": float(term.reference),
            "level": level,
            "theta": self._fresh(f"{term.parameter}_{column}{suffix}"),
            "value": value,
            "lower": lower,
            "upper": upper,
            "fixed": term.fixed is not None,
        }

    def source(self, population: Population, u: Floats) -> str:
        """The user's model with these terms, and these estimates as initial values."""
        spec = self._spec
        arguments = {"estimates": population.for_r(u), "terms": self.terms, "slots": spec.r_slots()}
        return str(spec.session.call("plain_source", source=spec.source, **arguments))

    def r_data(self) -> dict[str, Any]:
        return r_columns(self.columns)

    def csv(self) -> bytes:
        return to_csv(pd.DataFrame(self.r_data()).convert_dtypes())

    def model_file(self, source: str, control: str) -> bytes:
        comments = [
            "The selected model, with its estimates as initial values. To evaluate it:",
            '  model <- source("final_model.R")$value',
            '  data <- read.csv("analysis_data.csv")',
            f'  nlmixr2(model, data, "{self._spec.estimation}", {control})',
            *(f"Column {name}: {meaning}" for name, meaning in self.meanings.items()),
        ]
        # ascii() keeps a line break in a user's text from ending the comment.
        header = "".join(f"# {ascii(line)[1:-1]}\n" for line in comments)
        body = source.replace("function () \n{", "function() {", 1)
        return f"{header}final_model <- {body}\n".encode()
