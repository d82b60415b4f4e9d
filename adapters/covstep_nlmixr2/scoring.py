"""nlmixr2's own objective at covstep's estimates and etas. See R/scorer.R."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covstep.adapter import Column, Fit, Floats
from covstep_nlmixr2.engine import Engine
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.residuals import LOG_2PI
from covstep_nlmixr2.solve.arranging import arranged, padded
from covstep_nlmixr2.solve.rxode2 import tiled
from covstep_nlmixr2.solve.values import input_name
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import RError

MOST_EVENTS = 16_000
"""In one call of nlmixr2, which reserves memory for their square."""
FEW_EVENTS = 4_000
"""Doses and records that nlmixr2 evaluates in about the time that it takes to compile."""


@dataclass(frozen=True)
class Optimum:
    """One fitted model."""

    layout: Layout
    x: Floats
    etas: Floats
    """In the model's own units, by eta and subject."""

    @classmethod
    def of(cls, layout: Layout, fit: Fit) -> "Optimum":
        x, modes = layout.warm_start(fit.warm)
        return cls(layout, x, layout.etas(modes, layout.prior(x)))

    def run_in(self, engine: Engine) -> Floats:
        return engine.run_in(*self.layout.plain_inputs(self.x, self.etas[None]))


@dataclass(frozen=True)
class Score:
    """nlmixr2's objective by subject. NaN where it could not evaluate one."""

    each: Floats
    """The OFV."""
    log_det: Floats
    """Its part log|H omega|."""


def scores(engine: Engine, optima: Sequence[Optimum]) -> list[Score]:
    """Scores several models in few calls of nlmixr2, each as a block of subjects.

    No subject's score depends on what is scored beside it.
    """
    run_in = np.array([optimum.run_in(engine) for optimum in optima]).max(axis=0)
    events = len(engine.subjects) + 2 * (engine.regimen.additional + run_in).sum()
    size = max(1, int(MOST_EVENTS // events))
    batches = (optima[first : first + size] for first in range(0, len(optima), size))
    return [score for batch in batches for score in _scores(engine, batch, run_in)]


def _parameters(optimum: Optimum, root: Floats, linked: Floats) -> dict[str, Any]:
    """A model's thetas, slots and Cholesky root of omega, as the columns that R/scorer.R reads."""
    layout = optimum.layout
    x = optimum.x
    columns: dict[str, Any] = {input_name(i): theta for i, theta in enumerate(layout.thetas(x))}
    columns |= {f"covstepRoot{i + 1}x{k + 1}": root[i, k] for i, k in zip(*np.nonzero(linked))}
    slots = {input_name(layout.wiring.slot_input(s)): v for s, v in layout.offsets(x).items()}
    return columns | slots


def _scores(engine: Engine, optima: Sequence[Optimum], run_in: Floats) -> list[Score]:
    """One call of nlmixr2. It is given standard normal etas."""
    population = optima[0].layout.population
    count = len(engine.subjects)
    linked = np.tril(population.with_occasions(population.in_block))
    omegas = [population.with_occasions(population.omega(optimum.x)[0]) for optimum in optima]
    roots = np.linalg.cholesky(omegas)
    blocks = [_parameters(optimum, root, linked) for optimum, root in zip(optima, roots)]
    etas = np.vstack([np.linalg.solve(root, o.etas).T for o, root in zip(optima, roots)])

    ids = np.cumsum(np.tile(engine.regimen.first, len(optima))) - 1
    data = {"ID": Column(ids.astype(float) + 1), **tiled(engine.data, len(optima))}
    for name in blocks[0]:
        data[name] = Column(np.concatenate([np.broadcast_to(b[name], count) for b in blocks]))
    records = padded(arranged(data, ids, engine.program, np.tile(run_in, len(optima))))
    scored = engine.compiler.call_on_shape(
        "score",
        linked=linked.astype(float),
        data=r_columns(records.columns),
        etas=etas,
        est=engine.estimation.name,
        settings=engine.estimation.for_nlmixr2(engine.settings()),
    )
    _refuse_surprises(scored, etas, len(optima) * int((engine.regimen.evid == 0).sum()))
    with np.errstate(invalid="ignore"):
        log_det = np.linalg.slogdet(scored["hessians"].reshape(-1, *linked.shape))[1]
    parts = (np.split(part, len(optima)) for part in (scored["ofv"][:, 0], log_det))
    return [Score(each, own) for each, own in zip(*parts)]


def _refuse_surprises(scored: Mapping[str, Any], etas: Floats, observations: int) -> None:
    """Refuses what another version of nlmixr2 might do otherwise, with no error of its own."""
    if (
        scored["ofv"].shape != (len(etas), 1)
        or scored["hessians"].size != etas.size * etas.shape[1]
    ):
        raise RError("it does not report each subject's objective and Hessian")
    solved = np.isfinite(scored["ofv"][:, 0])
    if not np.allclose(scored["etas"][solved], etas[solved], atol=1e-6):
        raise RError("it does not evaluate at the etas that it is given")
    # The constant in its log likelihood shows how many records it used.
    total = scored["ofv"].sum() + observations * LOG_2PI
    if solved.all() and not np.isclose(total, -2 * scored["loglik"], rtol=1e-9, atol=1e-4):
        raise RError("its log likelihood is not that of these subjects and records")
