"""rxode2 as the solver, and nlmixr2 as the scorer, for one set of records. See R/engine.R."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from covstep.adapter import Basis, Column, Floats, Ints, digest
from covstep_nlmixr2 import cache
from covstep_nlmixr2.estimation import Estimation
from covstep_nlmixr2.model.events import padded
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.objective import Value
from covstep_nlmixr2.optimise.residuals import LOG_2PI
from covstep_nlmixr2.optimise.wiring import Unsolved
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import RError, RLost, Session

MOST_SUBJECTS = 250
"""In one call of rxode2, which reserves memory for their square."""
MOST_EVENTS = 16_000
"""In one call of nlmixr2, which reserves memory for their square."""
COMPILE_SECONDS = 3600.0


class Incompatible(Exception):
    """This nlmixr2 does not do what covstep relies on."""


@dataclass(frozen=True)
class Score:
    """nlmixr2's own account of one model at one x."""

    each: Floats
    """Each subject's OFV. NaN if it did not solve."""
    log_det: Floats
    basis: Basis

    @property
    def loglik(self) -> float:
        return -float(self.each.sum() + (self.basis.observations or 0) * LOG_2PI) / 2


@dataclass
class Compiler:
    """Calls that may compile the model, with the cache kept in step. It outlives any one R."""

    session: Session
    shape: Mapping[str, Any]
    """The source, the slots and each eta's number of copies."""
    code: Sequence[object]
    """What decides the compiled models: unlike the source, it has no initial values."""
    _done: dict[str, int] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.session, self.shape, self.code)

    def call(self, function: str, compiles: bool = False, **arguments: Any) -> Any:
        """A function compiles in its first call to each R, and in every call that `compiles`."""
        session = self.session
        if not compiles and session.pid and self._done.get(function) == session.starts:
            return session.call(function, **arguments)
        with session.limit(COMPILE_SECONDS):
            where = session.call("where")
            key, private = digest(self.code, where["r"]), Path(where["compiled"])
            cache.restore(key, private)
            try:
                found = session.call(function, **arguments)
            except (RError, RLost):
                cache.discard(key)
                raise
        cache.store(key, private)
        self._done[function] = session.starts
        return found


@dataclass(frozen=True)
class Engine:
    """The model's code on these records."""

    compiler: Compiler
    estimation: Estimation
    data: Mapping[str, Column]
    """The columns that the model reads, except ID."""
    subjects: Ints
    """By record, numbered from 0 in order of appearance."""
    _used: list[Floats] = field(default_factory=list, init=False)
    """The records as nlmixr2 read them. Asking is slow, and every call has the same data."""

    @property
    def session(self) -> Session:
        return self.compiler.session

    def take(self, rows: Ints, subjects: Ints) -> "Engine":
        data = {name: replace(c, values=c.values[rows]) for name, c in self.data.items()}
        return replace(self, data=data, subjects=subjects)

    def _call(self, function: str, **arguments: Any) -> Any:
        shape = self.compiler.shape
        return self.compiler.call(function, key=digest(shape), shape=shape, **arguments)

    def states(self) -> list[str]:
        return list(self._call("compile_solver")["states"])

    def settings(self) -> dict[str, Any]:
        """rxode2 takes its longest step from the data of a call, which must not decide a fit."""
        steps = np.diff(self.data["TIME"].values)[np.diff(self.subjects) == 0]
        given = self.estimation.settings
        longest = float(steps[steps >= 0].mean()) if (steps > 0).any() else 0.0
        return {**given, "rxControl": {"hmax": longest, **given.get("rxControl", {})}}

    def _frame(self, rows: Ints, owners: Ints, copies: int) -> dict[str, Column]:
        ids, tiled = (
            owners + (owners[-1] + 1.0) * np.arange(copies)[:, None] + 1,
            np.tile(rows, copies),
        )
        return {
            "ID": Column(ids.ravel()),
            **{n: replace(c, values=c.values[tiled]) for n, c in self.data.items()},
        }

    def solve(
        self, subjects: Ints, inputs: Floats, varying: Mapping[int, Floats]
    ) -> dict[str, Floats]:
        places = np.array_split(np.arange(len(subjects)), 1 + (len(subjects) - 1) // MOST_SUBJECTS)
        parts = [self._solve(subjects[own], inputs[..., own], varying) for own in places]
        return {name: np.hstack([part[name] for part in parts]) for name in parts[0]}

    def _solve(
        self, subjects: Ints, inputs: Floats, varying: Mapping[int, Floats]
    ) -> dict[str, Floats]:
        rows = np.flatnonzero(np.isin(self.subjects, subjects))
        owners = np.searchsorted(subjects, self.subjects[rows])
        data = self._frame(rows, owners, len(inputs) if varying else 1)
        for index, values in varying.items():
            data[f"covstepIn{index + 1}"] = Column(
                (inputs[:, index, owners] + values[:, rows]).ravel()
            )
        table = inputs.transpose(0, 2, 1).reshape(-1, inputs.shape[1])
        if not np.isfinite(table).all():
            raise Unsolved("a parameter is not finite")
        try:
            found = self._call(
                "solve_sets", settings=self.settings(), data=r_columns(data), inputs=table
            )
        except RError as error:
            raise Unsolved(f"rxode2 stopped: {error}") from None
        if len(found["f"]) != len(inputs) * (self.data["EVID"].values[rows] == 0).sum():
            raise Unsolved("rxode2 did not give one prediction for each observation")
        return {name: values.reshape(len(inputs), -1) for name, values in found.items()}

    def score(self, points: Sequence[tuple[Layout, Floats, Value]]) -> list[Score]:
        """Each at its own modes. No subject's score depends on what is scored beside it."""
        more = self.data["ADDL"].values.sum() if "ADDL" in self.data else 0
        size = max(1, int(MOST_EVENTS // (len(self.subjects) + 2 * more)))
        return [
            s for at in range(0, len(points), size) for s in self._score(points[at : at + size])
        ]

    def _score(self, points: Sequence[tuple[Layout, Floats, Value]]) -> list[Score]:
        population, rows = points[0][0].population, np.arange(len(self.subjects))
        linked = np.tril(
            population.spread(np.linalg.matrix_power(population.initial_omega != 0, 32))
        )
        data, blocks, units = self._frame(rows, self.subjects, len(points)), [], []
        for layout, x, value in points:
            root = np.linalg.cholesky(population.spread(population.omega(x)[0]))
            block = {f"covstepIn{i}": theta for i, theta in enumerate(layout.thetas(x), 1)}
            block |= {
                f"covstepRoot{i + 1}x{k + 1}": root[i, k] for i, k in zip(*np.nonzero(linked))
            }
            block |= {
                f"covstepIn{layout.wiring.slot_input(s) + 1}": v
                for s, v in layout.offsets(x).items()
            }
            blocks.append(block)
            units.append(np.linalg.solve(root, layout.etas(value.modes, value.prior)).T)
        data |= {
            name: Column(np.concatenate([np.broadcast_to(b[name], len(rows)) for b in blocks]))
            for name in blocks[0]
        }
        etas, method = np.vstack(units), {"est": self.estimation.name, "settings": self.settings()}
        data = padded(data)
        arguments = {
            "linked": linked.astype(float),
            "data": r_columns(data),
            "etas": etas,
            **method,
        }
        found = self._call("score", with_records=not self._used, **arguments)
        if not self._used:
            used = found["records"]
            used[:, 0] -= len(data["ID"].values) - len(points) * len(rows)
            self._used.append(used[used[:, 0] <= len(rows)])
        (records,), how = self._used, found["method"]
        _refuse_surprises(found, etas, len(points) * len(records))
        basis = Basis(
            records=digest(records),
            likelihood=f"{how['est']} interaction={how['interaction']:g} nAGQ={how['nAGQ']:g} "
            + digest(found["settings"])[:8],
            random_effects=population.structure(),
            observations=len(records),
        )
        with np.errstate(invalid="ignore"):
            log_det = np.linalg.slogdet(found["hessians"].reshape(-1, *linked.shape))[1]
        parts = (np.split(part, len(points)) for part in (found["ofv"][:, 0], log_det))
        return [Score(each, own, basis) for each, own in zip(*parts)]


def _refuse_surprises(found: Mapping[str, Any], etas: Floats, observations: int) -> None:
    """What another version of nlmixr2 might do otherwise, and no error would show."""
    if found["ofv"].shape != (len(etas), 1) or found["hessians"].size != etas.size * etas.shape[1]:
        raise Incompatible("it does not report each subject's objective and Hessian")
    solved = np.isfinite(found["ofv"][:, 0])
    if not np.allclose(found["etas"][solved], etas[solved], atol=1e-6):
        raise Incompatible("it does not evaluate at the etas that it is given")
    # The constant in its log likelihood shows how many records it used.
    total = found["ofv"].sum() + observations * LOG_2PI
    if solved.all() and not np.isclose(total, -2 * found["loglik"], rtol=1e-9, atol=1e-4):
        raise Incompatible("its log likelihood is not that of these subjects and records")
