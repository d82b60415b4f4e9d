"""Choosing the solver for a model, and trying it on the user's records before any fit."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covstep.adapter import Column, Floats, InputError, Ints, Records, listing
from covstep_nlmixr2.agreement import Agreement, agreement
from covstep_nlmixr2.compiler import Compiler
from covstep_nlmixr2.effects.terms import Slot, Term
from covstep_nlmixr2.engine import Engine, Method
from covstep_nlmixr2.estimation import Estimation
from covstep_nlmixr2.model.regimen import changes_within
from covstep_nlmixr2.optimise.population import Eta, Theta
from covstep_nlmixr2.scoring import FEW_EVENTS
from covstep_nlmixr2.solve import runge_kutta
from covstep_nlmixr2.solve.program import TIME, Program
from covstep_nlmixr2.solve.steps import longest_step, rates_jump
from covstep_nlmixr2.solve.values import input_name
from covstep_shared.r.session import Session

_OTHER_DOSING = {
    "addlKeepsCov": False, "addlDropSs": True, "ssAtDoseTime": True, "ss2cancelAllPending": False,
}  # fmt: skip
"""Settings of rxControl() that give records another meaning, with their defaults."""

_MOST_VARYING = 100
"""Subjects who are tried with the candidates that change, which rxode2 is ten times slower for."""


@dataclass(frozen=True)
class Started:
    """An engine that is known to run."""

    engine: Engine
    endpoint_numbers: Floats
    """By observation, as rxode2 reads CMT and DVID."""
    warnings: tuple[str, ...]
    """rxode2's."""
    seconds: float
    """How long rxode2 took to solve the study once."""
    description: str
    """Which solver it uses, and why, for the report."""
    notes: tuple[str, ...] = ()
    rxode2_misses: bool = False


@dataclass(frozen=True)
class Inputs:
    """What a model is given. Its inputs are the thetas, then the etas, and then the slots."""

    thetas: Sequence[Theta]
    etas: Sequence[Eta]
    omega: Floats
    slots: Sequence[Slot]

    @property
    def count(self) -> int:
        return len(self.thetas) + sum(eta.copies for eta in self.etas) + len(self.slots)

    def trial(self, subjects: Ints, terms: Sequence[Term]) -> tuple[Floats, dict[int, Floats]]:
        """A set of inputs to try the solvers on, as the two arguments of `Engine.solve`.

        It has the initial thetas, small etas, and a little of each covariate that changes.
        """
        sds = np.repeat(np.sqrt(self.omega.diagonal()), [eta.copies for eta in self.etas])
        inputs = np.zeros((1, self.count, subjects[-1] + 1))
        inputs[0, : len(self.thetas)] = [[theta.start] for theta in self.thetas]
        etas = np.random.default_rng(0).uniform(-0.3, 0.3, (len(sds), inputs.shape[2]))
        inputs[0, len(self.thetas) : len(self.thetas) + len(sds)] = etas * sds[:, None]
        varying: dict[int, Floats] = {}
        first = np.diff(subjects, prepend=-1) != 0
        for term in (t for t in terms if changes_within([t.values], first).any()):
            index = self.count - len(self.slots) + self.slots.index(term.slot)
            share = (term.values - term.values.min()) / np.ptp(term.values)
            varying[index] = (varying.get(index, 0) + 0.1 * term.slot.size * share[None]) / 2
        return inputs, varying


def start(
    session: Session,
    model: Mapping[str, Any],
    method: Estimation,
    records: Records,
    data: Mapping[str, Column],
    inputs: Inputs,
    terms: Sequence[Term],
) -> Started:
    """Solves the model once on rxode2, and chooses covstep's own solver if the two agree."""
    shape = {
        "source": model["source"],
        "slots": [slot.for_r() for slot in inputs.slots],
        "copies": {eta.name: eta.copies for eta in inputs.etas},
    }
    subjects = np.cumsum(np.diff(records.subjects.codes, prepend=-1) != 0) - 1
    identity = [model["code"], model["versions"]]
    engine, obstacle = engine_for(session, shape, identity, method, data, subjects, inputs.count)
    _refuse_what_rxode2_misses(engine, records, inputs.count)
    everyone = np.arange(subjects[-1] + 1)
    trial, varying = inputs.trial(subjects, terms)
    etas = map(input_name, range(len(inputs.thetas), inputs.count - len(inputs.slots)))
    method = replace(method, has_eta_in_doses=not engine.program.dosing.reads.isdisjoint(etas))
    values = engine.values(everyone, trial, varying)
    regimen = engine.regimen
    if (step := longest_step(engine.program, values)) < engine.usual_step:
        method = replace(method, longest_step=float(f"{step:.2g}"))
    engine = replace(engine, estimation=method, is_tight=rates_jump(engine.program, values))

    began = time.monotonic()
    outputs = _by_rxode2(engine, trial, {})
    seconds = time.monotonic() - began
    warnings = tuple(session.warnings)
    endpoints = outputs["endpoint"][0]
    if "CMT" in outputs:
        cmt = np.zeros(len(subjects))
        cmt[regimen.evid == 0] = outputs["CMT"][0]
        engine = replace(engine, cmt=cmt)
    own = replace(engine, method=own_method(engine.program))
    verdict = Agreement(obstacle) if obstacle else agreement(own, trial, {}, outputs)
    if varying and not verdict.fault:
        verdict = verdict.beside(_agreement_with_varying(own, trial, varying))
    if verdict.fault:
        return Started(engine, endpoints, warnings, seconds, f"rxode2, since {verdict.fault}")

    notes = []
    if verdict.rxode2_misses:
        labels = np.array(records.subjects.labels())[regimen.first][list(verdict.rxode2_misses)]
        notes.append(
            f"rxode2 does not give the exact solver's amounts for subjects {listing(labels)}. "
            "Giving their doses one by one bears out the exact solver, which is used."
        )
    description = f"{own.method.value}; checked against rxode2 on these records"
    return Started(own, endpoints, warnings, seconds, description, tuple(notes), bool(notes))


def own_method(program: Program) -> Method:
    return Method.EXACT if program.is_linear else Method.RUNGE_KUTTA


def _by_rxode2(engine: Engine, inputs: Floats, varying: dict[int, Floats]) -> dict[str, Floats]:
    """Every subject's outputs. No differences are taken, so the usual tolerance will do."""
    plain = replace(engine, method=Method.RXODE2, is_tight=False)
    return plain.solve(np.arange(inputs.shape[2]), inputs, varying)


def _agreement_with_varying(
    engine: Engine, inputs: Floats, varying: dict[int, Floats]
) -> Agreement:
    """The check once more on the first subjects, with a little of each candidate that changes."""
    rows = np.flatnonzero(engine.subjects < _MOST_VARYING)
    part = engine.take(rows, engine.subjects[rows])
    inputs = inputs[..., :_MOST_VARYING]
    varying = {index: added[:, rows] for index, added in varying.items()}
    return agreement(part, inputs, varying, _by_rxode2(part, inputs, varying))


def engine_for(
    session: Session,
    shape: Mapping[str, Any],
    identity: Sequence[object],
    method: Estimation,
    data: Mapping[str, Column],
    subjects: Ints,
    inputs: int,
) -> tuple[Engine, str]:
    """An engine on rxode2, and why covstep's own solvers cannot take the model, if they cannot."""
    tree = session.call("solver_tree", shape=shape)
    program = Program(**tree)
    engine = Engine(Compiler(session, {}, ()), method, program, data, subjects)
    in_doses = next(_dosing_obstacles(engine, inputs), "")
    obstacle = in_doses or next(_ode_obstacles(engine, inputs), "")
    # rxode2 is left to itself only with boluses, where rounding decides nothing.
    regimen = engine.regimen
    is_delicate = program.has_lag or regimen.is_infusion.any() or (regimen.steady == 2).any()
    is_delicate |= np.isin(
        regimen.compartment[regimen.additional > 0], program.observed_compartments
    ).any()
    more = {
        "explicit": bool(program.states and is_delicate and not in_doses),
        "probes": {} if obstacle else program.probes,
    }
    # Each steady state is dozens of doses.
    optimises = bool(
        obstacle or regimen.steady.any() or regimen.events_by_subject.sum() > FEW_EVENTS
    )
    compiler = Compiler(session, {**shape, **more}, [identity, tree, more], optimises)
    return replace(engine, compiler=compiler), obstacle


def _given(engine: Engine, inputs: int) -> list[str]:
    """The names that the records and the inputs supply."""
    return [*engine.covariates, *map(input_name, range(inputs))]


def _ode_obstacles(engine: Engine, inputs: int) -> Iterator[str]:
    """Why only rxode2 can solve the equations."""
    yield from engine.program.obstacles(_given(engine, inputs))
    if not engine.program.is_linear:
        yield from runge_kutta.obstacles(engine.program, engine.regimen)
        if "method" in engine.estimation.settings.get("rxControl", {}):
            yield "rxControl names a method"


def _dosing_obstacles(engine: Engine, inputs: int) -> Iterator[str]:
    """Why only rxode2 can say when each dose arrives, and how large it is."""
    yield from engine.program.dosing_obstacles(_given(engine, inputs))
    if not engine.regimen.is_plain:
        yield "its records have an EVID above 4, or switch off a compartment"
    first = engine.regimen.first
    control = engine.estimation.settings.get("rxControl", {})
    changing = changes_within(list(engine.covariates.values()), first).any()
    if changing and engine.estimation.interpolation not in ("locf", "nocb"):
        yield "its covariates change between records"
    yield from (
        f"{n} is set" for n, usual in _OTHER_DOSING.items() if control.get(n, usual) != usual
    )


def _refuse_what_rxode2_misses(engine: Engine, records: Records, inputs: int) -> None:
    """Refuses dosing that only rxode2 could solve here, and that it is known to get wrong."""
    regimen = engine.regimen
    program = engine.program

    def refuse(rows: Any, problem: str, advice: str) -> None:
        if rows.any():
            raise InputError(f"Rows {listing(records.row_numbers[rows])} {problem}. {advice}.")

    if program.dosing.reads & {"AMT", "amt", "Amt"}:
        raise InputError(
            "f(), alag(), rate() or dur() reads AMT, which has no value there in rxode2. Copy the "
            "dose to a column such as DOSE, and read that."
        )
    earlier = "Write the earlier doses out, with ADDL"
    if program.derivatives.reads & {*TIME, "tafd()", "tafd0()"}:
        refuse(regimen.steady > 0, "have SS, but the model's rates change with time", earlier)
    if not (left_to_rxode2 := next(_dosing_obstacles(engine, inputs), "")):
        return
    where = f"which rxode2 gets wrong, and this model needs it since {left_to_rxode2}"
    unusual = (regimen.steady == 2) | (
        (regimen.steady > 0) & (regimen.amount == 0) & program.has_lag
    )
    refuse(unusual, f"have a kind of steady state {where}", earlier)
    if any(f"f({state})" in program.written for state in program.states):
        problem = f"are infusions within another of the same RATE, {where}"
        refuse(regimen.nested_infusions, problem, "Change one RATE by a millionth")
    if program.has_lag and len(np.unique(regimen.compartment[regimen.is_dose])) > 1:
        advice = "Give the model no lag, or no such feature"
        refuse(regimen.is_infusion, f"are infusions beside a lagged compartment, {where}", advice)
