"""A model on one set of records, and the solver that gives its predictions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from covstep.adapter import Column, Floats, Ints
from covstep_nlmixr2.compiler import Compiler
from covstep_nlmixr2.estimation import Estimation
from covstep_nlmixr2.model.events import RESERVED
from covstep_nlmixr2.model.regimen import Regimen
from covstep_nlmixr2.solve.exact import predictions
from covstep_nlmixr2.solve.program import Program
from covstep_nlmixr2.solve.rxode2 import MOST_SUBJECTS, Rxode2
from covstep_nlmixr2.solve.values import Values
from covstep_shared.r.session import Session

_MOST_NUMBERS = 2_000_000
"""In one array of the exact solver."""


@dataclass(frozen=True)
class Engine:
    """The model's code on these records."""

    compiler: Compiler
    estimation: Estimation
    program: Program
    data: Mapping[str, Column]
    """The columns that the model reads, except ID."""
    subjects: Ints
    """By record, numbered from 0 in order of appearance."""
    exact: bool = False
    """Whether it is solved in closed form. If not, rxode2 solves it."""
    cmt: Floats | None = None
    """By record, what rxode2 makes of an observation's CMT and DVID, if the model reads that."""
    rates_jump: bool = False
    """Whether an ODE changes all at once between doses, by a covariate or a comparison."""

    @property
    def session(self) -> Session:
        return self.compiler.session

    @cached_property
    def regimen(self) -> Regimen:
        return Regimen.read(self.data, self.subjects, self.program.states)

    @cached_property
    def covariates(self) -> dict[str, Floats]:
        """By record, each column that the model reads and that is not about dosing."""
        found = {name: c.values for name, c in self.data.items() if name not in RESERVED}
        return found if self.cmt is None else found | {"CMT": self.cmt}

    def take(self, rows: Ints, subjects: Ints) -> "Engine":
        """The engine on the records at `rows`, which now belong to `subjects`."""
        cmt = None if self.cmt is None else self.cmt[rows]
        return replace(self, data=self._columns(rows), subjects=subjects, cmt=cmt)

    def _columns(self, rows: Ints) -> dict[str, Column]:
        return {name: replace(c, values=c.values[rows]) for name, c in self.data.items()}

    def _rows(self, subjects: Ints) -> Ints:
        return np.flatnonzero(np.isin(self.subjects, subjects))

    @property
    def usual_step(self) -> float:
        """The mean time between records, which rxode2 takes for its longest step.

        It is fixed here, since the subjects that happen to share a call must not decide a fit.
        """
        steps = np.diff(self.data["TIME"].values)[np.diff(self.subjects) == 0]
        return float(steps[steps >= 0].mean()) if (steps > 0).any() else 0.0

    def settings(self) -> dict[str, Any]:
        """The user's controls, with the ODE solver's longest step."""
        given = self.estimation.settings
        longest = self.estimation.longest_step or self.usual_step
        return {**given, "rxControl": {"hmax": longest, **given.get("rxControl", {})}}

    def values(self, subjects: Ints, inputs: Floats, varying: Mapping[int, Floats]) -> Values:
        """What the model reads on the records of `subjects`.

        `inputs` is for those subjects alone, and `varying` for every record.
        """
        rows = self._rows(subjects)
        owners = np.searchsorted(subjects, self.subjects[rows])
        return Values(
            replace(self.regimen.take(rows), subjects=owners),
            {name: values[rows] for name, values in self.covariates.items()},
            inputs,
            {index: values[:, rows] for index, values in varying.items() if values[:, rows].any()},
            self.estimation.interpolation == "nocb",
        )

    def solve(
        self, subjects: Ints, inputs: Floats, varying: Mapping[int, Floats]
    ) -> dict[str, Floats]:
        """The model's outputs, each by (set, observation). See `Solver` in optimise/wiring.py."""
        parts = [
            predictions(self.program, values) if self.exact else self._rxode2(own).outputs(values)
            for own, values in self._batches(subjects, inputs, varying)
        ]
        return {name: np.hstack([part[name] for part in parts]) for name in parts[0]}

    def run_in(self, inputs: Floats, varying: Mapping[int, Floats]) -> Floats:
        """By record, the doses that nlmixr2 is given in place of a steady state."""
        batches = replace(self, exact=False)._batches(np.arange(inputs.shape[2]), inputs, varying)
        return np.concatenate([self._rxode2(own).run_in(values) for own, values in batches])

    def _batches(
        self, subjects: Ints, inputs: Floats, varying: Mapping[int, Floats]
    ) -> Iterator[tuple[Ints, Values]]:
        """The subjects and their values, as many at a time as memory allows."""
        most = MOST_SUBJECTS
        if self.exact:
            records_each = len(self.subjects) / (self.subjects[-1] + 1)
            numbers = len(inputs) * records_each * max(1, len(self.program.needed_states)) ** 2
            most = max(1, int(_MOST_NUMBERS / numbers))
        for own in np.array_split(np.arange(len(subjects)), 1 + (len(subjects) - 1) // most):
            yield subjects[own], self.values(subjects[own], inputs[..., own], varying)

    def _rxode2(self, subjects: Ints) -> Rxode2:
        data = self._columns(self._rows(subjects))
        return Rxode2(self.compiler, self.settings(), self.program, data, self.rates_jump)
