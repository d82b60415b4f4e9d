"""Predictions from rxode2. See R/solver.R."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covstep.adapter import Column, Floats, Ints, cores
from covstep_nlmixr2.compiler import Compiler
from covstep_nlmixr2.model.regimen import Mask, changes_within
from covstep_nlmixr2.solve.arranging import arranged, needs_run_in
from covstep_nlmixr2.solve.explicit import explicit
from covstep_nlmixr2.solve.program import Program
from covstep_nlmixr2.solve.run_in import settled_run_in
from covstep_nlmixr2.solve.values import Values, input_name
from covstep_shared.r.attempts import Unsolved
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import RError

MOST_SUBJECTS = 250
"""In one call of rxode2, which reserves memory for their square."""
_RTOL = 1e-7
"""The solver's relative tolerance. It is tight, since second differences are taken."""
_TIGHT_RTOL = 1e-10
"""Where a rate jumps, the solver's error is like noise, which differences magnify."""

_WORTH_THREADS = 4000
"""Doses and records in one call."""
_MOST_DOSES = 4096


def tiled(data: Mapping[str, Column], copies: int) -> dict[str, Column]:
    """The records, repeated `copies` times."""
    return {name: replace(c, values=np.tile(c.values, copies)) for name, c in data.items()}


@dataclass(frozen=True)
class Rxode2:
    """Solves one model on some records."""

    compiler: Compiler
    settings: Mapping[str, Any]
    program: Program
    data: Mapping[str, Column]
    is_tight: bool

    @property
    def _is_explicit(self) -> bool:
        """Whether rxode2 is given every dose spelt out, by explicit.py."""
        return bool(self.compiler.shape["explicit"])

    def outputs(self, values: Values) -> dict[str, Floats]:
        """The model's outputs, each by (set, observation)."""
        if not np.isfinite(values.inputs).all():
            raise Unsolved("a parameter is not finite")
        needed = values.regimen.steady > 0 if self._is_explicit else self._at_risk(values)
        return self._solved(values, self._run_in(values, needed))

    def run_in(self, values: Values) -> Floats:
        """By record, how many doses to put in place of a steady state that rxode2 could miss."""
        at_risk = self._at_risk(values)
        needed = (values.regimen.steady > 0) & at_risk.any() if self._is_explicit else at_risk
        return np.asarray(self._run_in(values, needed) * at_risk)

    def _at_risk(self, values: Values) -> Mask:
        """The steady-state records that rxode2 could get wrong."""
        columns = [*values.covariates.values(), *values.varying.values()]
        changing = changes_within(columns, values.regimen.first)
        return needs_run_in(values.regimen, self.program, changing)

    def _run_in(self, values: Values, needed: Mask) -> Floats:
        """By record, how many doses reach the steady states that are `needed`."""
        doses, unsettled = settled_run_in(
            lambda *both: np.vstack(list(self._solved(*both).values())), values, needed, _MOST_DOSES
        )
        if unsettled.any():
            raise Unsolved(f"{_MOST_DOSES} doses do not reach a steady state")
        return doses

    def _solved(self, values: Values, run_in: Floats) -> dict[str, Floats]:
        """The outputs, with `run_in` doses in place of steady states."""
        regimen = values.regimen
        if not self._is_explicit:
            return self._call(values, *self._arranged(values, run_in))
        records = explicit(self.program, self.data, values, run_in)
        impossible = records.impossible[:, regimen.subjects[regimen.evid == 0]]
        found = self._call(values, records.columns, records.subjects)
        return {
            name: own if name in ("endpoint", "CMT") else np.where(impossible, np.nan, own)
            for name, own in found.items()
        }

    def _arranged(self, values: Values, run_in: Floats) -> tuple[dict[str, Column], Ints]:
        """The records with each period as a subject of its own, and each period's real subject."""
        regimen = values.regimen
        is_observed = np.bincount(regimen.periods, regimen.evid == 0) > 0
        rows = np.flatnonzero(is_observed[regimen.periods])
        begins = (regimen.first | regimen.resets)[rows]
        # Sets share their records, unless an input is among the columns.
        copies = len(values.inputs) if values.varying else 1
        kept = {name: replace(c, values=c.values[rows]) for name, c in self.data.items()}
        columns = tiled(kept, copies)
        for index, added in values.varying.items():
            whole = values.inputs[:, index, regimen.subjects] + added
            columns[input_name(index)] = Column(whole[:, rows].ravel())
        ids = np.cumsum(np.tile(begins, copies)) - 1
        columns["ID"] = Column(ids.astype(float) + 1)
        records = arranged(columns, ids, self.program, np.tile(run_in[rows], copies))
        return records.columns, regimen.subjects[rows[begins]]

    def _call(self, values: Values, data: Mapping[str, Column], owners: Ints) -> dict[str, Floats]:
        """One call of rxSolve(). `owners` is the real subject behind each ID of `data`."""
        sets = len(values.inputs)
        inputs = values.inputs[..., owners].transpose(0, 2, 1)
        try:
            found = self.compiler.call_on_shape(
                "solve_sets",
                settings=self.settings,
                data=r_columns(data),
                inputs=inputs.reshape(-1, inputs.shape[2]),
                rtol=_TIGHT_RTOL if self.is_tight else _RTOL,
                cores=cores() if values.regimen.events_by_subject.sum() > _WORTH_THREADS else 1,
            )
        except RError as error:
            raise Unsolved(f"rxode2 stopped: {error}") from None
        if {len(own) for own in found.values()} != {sets * (values.regimen.evid == 0).sum()}:
            raise Unsolved("rxode2 did not give one prediction for each observation")
        return {name: output.reshape(sets, -1) for name, output in found.items()}
