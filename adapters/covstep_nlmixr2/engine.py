"""A model on one set of records, and the solver that gives its predictions."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from covstep.adapter import Column, Floats, Ints, cores
from covstep_nlmixr2.compiler import Compiler
from covstep_nlmixr2.estimation import Estimation
from covstep_nlmixr2.model.events import RESERVED
from covstep_nlmixr2.model.regimen import Regimen
from covstep_nlmixr2.solve import exact, runge_kutta
from covstep_nlmixr2.solve.program import TIME, Program
from covstep_nlmixr2.solve.rxode2 import MOST_SUBJECTS, Rxode2
from covstep_nlmixr2.solve.values import Values
from covstep_shared.r.session import Session

_MOST_NUMBERS = 2_000_000
"""In one array of covstep's own solvers."""


class Method(Enum):
    """How a model is solved. The value is what the report says."""

    EXACT = "exact, for linear compartments"
    RUNGE_KUTTA = "Runge-Kutta of order 8"
    RXODE2 = "rxode2"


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
    method: Method = Method.RXODE2
    cmt: Floats | None = None
    """By record, what rxode2 makes of an observation's CMT and DVID, if the model reads that."""
    is_tight: bool = False
    """Whether rxode2 gets its tightest tolerance, as it must where a rate jumps between doses."""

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

        def solved(batch: Ints) -> dict[str, Floats]:
            values = self.values(subjects[batch], inputs[..., batch], varying)
            if self.method is Method.RXODE2:
                return self._rxode2(subjects[batch]).outputs(values)
            with np.errstate(all="ignore"):
                return values.predictions(self.program, self.amounts)

        batches = self._batches(len(subjects), len(inputs))
        if self.method is Method.EXACT and cores() > 1 < len(batches):
            # NumPy releases the interpreter's lock, so threads are enough.
            with ThreadPoolExecutor(cores()) as threads:
                parts = list(threads.map(solved, batches))
        else:
            parts = list(map(solved, batches))
        outputs = {name: np.hstack([part[name] for part in parts]) for name in parts[0]}
        if self.method is Method.RUNGE_KUTTA:
            self._fill_from_rxode2(outputs, subjects, inputs, varying)
        return outputs

    def amounts(self, values: Values) -> Floats:
        """By (compartment, set, observation), from covstep's own solver."""
        if self.method is Method.EXACT:
            return exact.amounts(self.program, values)
        control = self.settings()["rxControl"]
        # Only a rate that reads the time can hold a pulse that a long step would miss.
        longest = control["hmax"] if self.program.derivatives.reads & TIME else 0
        tolerance = min(runge_kutta.TOLERANCE, 30 * control.get("rtol", 1))
        return runge_kutta.amounts(self.program, values, longest or np.inf, tolerance)

    def _fill_from_rxode2(
        self,
        outputs: dict[str, Floats],
        subjects: Ints,
        inputs: Floats,
        varying: Mapping[int, Floats],
    ) -> None:
        """Has rxode2 solve the subjects whose `outputs` are missing, as for being stiff."""
        rows = self._rows(subjects)
        owners = self.subjects[rows[self.regimen.evid[rows] == 0]]
        is_missing = np.isnan(next(iter(outputs.values()))).any(axis=0)
        if len(missing := np.unique(owners[is_missing])):
            theirs = inputs[..., np.searchsorted(subjects, missing)]
            # The stencil is narrow, as suits the other subjects.
            rxode2 = replace(self, method=Method.RXODE2, is_tight=True)
            found = rxode2.solve(missing, theirs, varying)
            for name, output in outputs.items():
                output[:, np.isin(owners, missing)] = found[name]

    def run_in(self, inputs: Floats, varying: Mapping[int, Floats]) -> Floats:
        """By record, the doses that nlmixr2 is given in place of a steady state."""
        batches = replace(self, method=Method.RXODE2)._batches(inputs.shape[2], len(inputs))
        parts = (self._rxode2(b).run_in(self.values(b, inputs[..., b], varying)) for b in batches)
        return np.concatenate(list(parts))

    def _batches(self, subjects: int, sets: int) -> list[Ints]:
        """Divides so many subjects into batches that memory allows."""
        if self.method is Method.RXODE2:
            most = MOST_SUBJECTS
        elif self.method is Method.EXACT:
            records_each = len(self.subjects) / (self.subjects[-1] + 1)
            numbers = sets * records_each * max(1, len(self.program.needed_states)) ** 2
            most = max(1, int(_MOST_NUMBERS / numbers))
        else:
            most = max(1, int(_MOST_NUMBERS / (sets * self.regimen.events_by_subject.mean())))
        return np.array_split(np.arange(subjects), 1 + (subjects - 1) // most)

    def _rxode2(self, subjects: Ints) -> Rxode2:
        data = self._columns(self._rows(subjects))
        return Rxode2(self.compiler, self.settings(), self.program, data, self.is_tight)
