"""Read the user's model in R, check it against the data, and define the problem."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from covstep.adapter import (
    Column,
    DataSection,
    Floats,
    InputError,
    Outline,
    Problem,
    ReportSection,
    Study,
    digest,
    suggestion,
)
from covstep.adapter.toolkit import limit_candidates
from covstep_nlmixr2 import estimation, given, starting
from covstep_nlmixr2.base_model import BaseModel, as_nonmem_ran_it, read_base_model
from covstep_nlmixr2.effects import requests
from covstep_nlmixr2.effects.parameter import Parameter
from covstep_nlmixr2.effects.quantity import Quantity
from covstep_nlmixr2.effects.terms import Slot, Term
from covstep_nlmixr2.fitter import ABILITIES, REVISION
from covstep_nlmixr2.model import dataset, events, times
from covstep_nlmixr2.model.regimen import Regimen
from covstep_nlmixr2.model.repeats import folded
from covstep_nlmixr2.nonmem import is_stream
from covstep_nlmixr2.optimise.population import Eta, Theta
from covstep_nlmixr2.optimise.residuals import LOG_2PI, Endpoint
from covstep_nlmixr2.optimise.wiring import Wiring, find_wiring
from covstep_nlmixr2.scoring import MOST_EVENTS
from covstep_nlmixr2.spec import LinCmt, Spec
from covstep_shared.r.attempts import Unsolved
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import RError, RLost, Session

if TYPE_CHECKING:
    from covstep_nlmixr2.nonmem.run import Run

# These are about the initial values, which the fit will leave, and not about the data.
_ABOUT_SOLVING = re.compile(r"solv|lsoda|toleran|negative times|only 'NA'", re.IGNORECASE)
_WHICH_ENDPOINT = (
    " With several endpoints, give each observation a DVID, or end each endpoint's line with the "
    "compartment that its CMT stands for, as in `cp ~ add(sd) | central`."
)
MOST_NODES = 1000
_SOLVES_IN_FINAL_FIT = 14
"""About what nlmixr2 takes for final_fit.rds, in solves of the study."""


def outline(study: Study) -> Outline:
    """The base model's columns and parameters, for `covstep init`."""
    if is_stream(file := study.model.get("file", "")):
        from covstep_nlmixr2.nonmem.run import read_run

        return read_run(study, study.file(file), None, accepts_difference=True).outline()
    model = read_base_model(study).described
    with_eta = [name for name, has_eta in model["parameters"].items() if has_eta]
    taken = [*events.RESERVED, *times.DATES, *model["covariates"], *model["occasions"]]
    return Outline(taken, "ID", with_eta or list(model["parameters"]), True, "DV")


def prepare(study: Study) -> Problem:
    """Reads the model and the records, resolves the effects, and tries the model once."""
    blocks = study.candidates
    limit_candidates(sum(len(b.parameters) * len(b.covariates) + len(b.effects) for b in blocks))
    base = read_base_model(study)
    problem = _problem(study, base)
    return _of_run(study, base, problem) if base.run else problem


def _of_run(study: Study, base: BaseModel, problem: Problem) -> Problem:
    """The problem of a control stream, held against NONMEM's results if there are any."""
    from covstep_nlmixr2 import given_run
    from covstep_nlmixr2.nonmem.writing import DATA_FILE, STREAM_FILE

    run = base.run
    assert run
    notes = list(run.translation.notes)
    if not run.method.is_conditional or base.settings.estimation != run.method.estimation:
        notes.append(f"The plan's `estimation` takes the place of {run.method.description}.")
    if not (verdict := given_run.unchecked(run)):
        spec = problem.spec if _is_as_nonmem_ran_it(study, run) else _as_nonmem_ran_it(base, run)
        verdict = given_run.check(run, spec, base.settings.accept_difference)
    elif not base.settings.accept_difference:
        run.refuse_change_in_lag(
            run.translation.changes_in_lag, "The stream makes the bioavailability"
        )
    return replace(
        problem,
        base_model=re.sub(r"^function \(\) \n\{", "function() {", problem.spec.source),
        notes=(verdict, *notes, *problem.notes),
        exports=(*problem.exports, STREAM_FILE, DATA_FILE),
        files=run.files,
    )


def _is_as_nonmem_ran_it(study: Study, run: "Run") -> bool:
    """Whether the plan leaves NONMEM's rows and method as they were."""
    assert run.results
    data = study.data
    changes_rows = data.derive or data.ignore or data.missing == "drop"
    changes_method = study.model.keys() & {"estimation", "control"}
    return (
        not (changes_rows or changes_method)
        and run.results.method.description == run.method.description
    )


def _as_nonmem_ran_it(base: BaseModel, run: "Run") -> Spec:
    """The base model once more, with nothing of the plan in it."""
    bare = Study({}, [], DataSection(missing_codes=[]))
    spec: Spec = _problem(bare, as_nonmem_ran_it(base, run.without_plan())).spec
    return spec


def _problem(study: Study, base: BaseModel) -> Problem:
    settings = base.settings
    session = base.session
    model = dict(base.described)
    table = base.table
    run = base.run
    wanted = requests.read(study.candidates, study.forms)
    method = estimation.choose(settings.estimation, settings.control, model, session)
    translated = None
    if run:
        # NONMEM's names have no case.
        wanted = [replace(r, parameters=tuple(map(str.upper, r.parameters))) for r in wanted]
        study = replace(study, data=run.options(study.data, [r.covariate for r in wanted]))
        translated = run.made_columns
    targets = {name: base.parameter(name) for request in wanted for name in request.parameters}
    records, data = dataset.read_records(study, table, model, wanted, session, translated)
    if run and not settings.accept_difference:
        for name, covariate in ((n, r.covariate) for r in wanted for n in r.parameters):
            run.refuse_unseen_changes(targets[name], covariate, records)
    estimation.check_interpolation(method, records, [request.covariate for request in wanted])

    events.refuse_other_compartments(table.source, records, data, model["states"])
    regimen = Regimen.read(data, records.subjects.codes, model["states"])
    dosing_columns = [name for name in data if name in events.RESERVED]
    rows, data = folded(data, regimen, (records.columns[name] for name in records.covariates))
    engine_records = records.take(rows)
    if regimen.adds_steady_infusion:
        model["source"] = session.call("with_zero_lags", source=model["source"])
    source = model["source"]
    for_r = r_columns(data)
    parameters = {
        name: _parameter(session, source, name, own, for_r, wanted) for name, own in targets.items()
    }
    resolved = [one.take(rows) for one in requests.resolve(wanted, records, parameters)]
    terms = {one.name: one.terms for one in resolved}
    # In a fixed order, so that the compiled model does not depend on how the plan is arranged.
    slots = sorted(
        {term.slot for own in terms.values() for term in own}, key=lambda s: (s.parameter, s.way)
    )
    spanned = {slot: _spanned(session, source, slot, for_r) for slot in slots}
    population = session.call(
        "describe_population", source=source, slots=[slot.for_r() for slot in slots]
    )
    thetas = [
        Theta(**t, in_dose_timing=t["name"].removeprefix("tv.") in model["in_dose_timing"])
        for t in population["thetas"]
    ]
    etas = [
        Eta(**eta, in_dose_timing=eta["name"] in model["in_dose_timing"])
        for eta in population["etas"]
    ]
    if run:
        thetas, etas = run.labelled(thetas, etas)
    etas, occasions = dataset.by_occasion(etas, data)
    every_term = [term for own in terms.values() for term in own]
    lincmt, data = _lincmt(model, method, data)
    inputs = starting.Inputs(thetas, etas, population["omega"], slots)
    try:
        with np.errstate(all="ignore"):
            started = starting.start(
                session, model, method, engine_records, data | occasions, inputs, every_term
            )
            engine = started.engine
            subjects = started.engine.subjects
            wiring = find_wiring(engine, subjects[-1] + 1, thetas, etas, inputs.omega, slots)
    except (Unsolved, RError, RLost) as error:
        advice = _WHICH_ENDPOINT if "'dvid'->'cmt'" in str(error) else ""
        raise InputError(f"The model cannot be run on {table.source}: {error}.{advice}") from None
    warnings = tuple(text for text in started.warnings if not _ABOUT_SOLVING.search(text))
    _refuse_miswired(wiring, every_term)
    if method.nodes**wiring.eta_count > MOST_NODES:
        raise InputError(
            f"[model.control]: nAGQ = {method.nodes} for each of {wiring.eta_count} etas makes "
            f'more than {MOST_NODES:,} nodes. Lower it, or use estimation = "laplace".'
        )
    adds_sds = method.settings.get("addProp", "combined2")
    endpoints = [
        Endpoint(**{**end, "adds_sds": end["adds_sds"].replace("default", adds_sds) == "combined1"})
        for end in population["endpoints"]
    ]
    endpoint_of = dataset.endpoint_indices(
        table.source, engine_records, data, endpoints, started.endpoint_numbers
    )
    follows_etas = any(end.follows_model({theta.name for theta in thetas}) for end in endpoints)
    wiring = replace(wiring, typical_variance=follows_etas and not method.interaction)
    symbols = frozenset([*model["symbols"], "concentration"])
    observes = np.full(len(records), np.nan)
    is_observed = data["EVID"].values == 0
    observes[rows[is_observed]] = endpoint_of[is_observed]
    quantities = _quantities(study.report, model, model["states"], terms)
    if run:
        run.refuse_row_items([name for one in quantities for name in one.variables], study.report)
    spec = Spec(
        source=source,
        symbols=symbols,
        timeout=settings.timeout,
        records=records,
        rows=rows,
        engine=engine,
        wiring=wiring,
        endpoints=endpoints,
        endpoint_of=endpoint_of,
        observes=run.observes(records)
        if run
        else Column(observes, tuple(e.name for e in endpoints)),
        terms=terms,
        spanned=spanned,
        readers=dataset.readers(model),
        base_covariates=(*model["covariates"], *model["occasions"]),
        report=study.report,
        quantities=quantities,
        parameter_of=population["parameter_of"],
        warnings=warnings,
        lincmt=lincmt,
        rxode2_misses=started.rxode2_misses,
        original=run.original if run else None,
    )
    return Problem(
        effects=tuple(one.declare(spanned) for one in resolved),
        spec=spec,
        base_model="\n".join(model["code"]),
        estimation=method.description,
        records=records,
        identity={
            "base model": digest(source),
            "controls": digest(
                method.name, method.settings, method.start_with_saem, method.covariance
            ),
            "set of dosing columns": digest(dosing_columns),
        },
        versions={**model["versions"], "covstep nlmixr2 fitter": REVISION},
        notes=(
            *method.notes,
            *started.notes,
            *(given.check(study, model, spec, table) if model["fit"] else ()),
            *dict.fromkeys(doubt for one in resolved for doubt in one.doubts),
            *(f"rxode2 warns: {text}" for text in warnings),
        ),
        slow=True,
        summary_seconds=_SOLVES_IN_FINAL_FIT * started.seconds,
        # In a large study a worker would wait long for the end of another's batch.
        batch=8 if regimen.events_by_subject.sum() <= MOST_EVENTS else 1,
        knows_strata=True,
        shares_process=True,
        exports=("final_model.R", "final_fit.rds", "analysis_data.csv"),
        units=np.cumsum(regimen.first) - 1,
        endpoints=spec.observes,
        abilities=ABILITIES,
        report_keys=("values", "quantities", "regimen", "ratio", "difference"),
        provenance={
            "R": session.call("r_version"),
            "Solver": started.description,
            "Controls of the likelihood": session.call(
                "controls_used", est=method.name, settings=engine.settings()
            ),
        },
        ofv_offset=len(spec.observed) * LOG_2PI,
    )


def _lincmt(
    model: Mapping[str, Any], method: estimation.Estimation, data: dict[str, Column]
) -> tuple[LinCmt | None, dict[str, Column]]:
    """The model's linCmt(), if it has one, and the data as its ODEs need them."""
    if not (lincmt := model["lincmt"]):
        return None, data
    # There nlmixr2 can lose a lag, a bioavailability, a dose beside an ODE, or under FOCE the etas.
    is_safe = lincmt["plain"] and method.interaction
    is_safe &= "SS" not in data or not data["SS"].values.any()
    if "CMT" in data and (peripherals := len(model["states"]) - lincmt["numbered"]):
        is_safe &= not (data["CMT"].levels or (data["CMT"].values > lincmt["numbered"]).any())
        data = data | {"CMT": events.renumbered(data, lincmt["numbered"], peripherals)}
    return LinCmt(lincmt["source"], bool(is_safe)), data


def _quantities(
    report: ReportSection,
    model: dict[str, Any],
    states: Sequence[str],
    terms: Mapping[str, Sequence[Term]],
) -> tuple[Quantity, ...]:
    """The quantities of `[report]`, checked against the model."""
    found = tuple(
        Quantity.read(q, model["parameters"], model["variables"]) for q in report.quantities
    )
    if any(quantity.needs_regimen for quantity in found) != (report.regimen is not None):
        raise InputError(
            "[report]: auc(), max() and min() go with a `regimen`. Give both, or neither."
        )
    if (name := report.regimen and report.regimen.compartment) and name not in states:
        raise InputError(
            f"[report]: the model has no compartment {name!r}. {suggestion(name, states)}"
        )
    for term in (term for own in terms.values() for term in own if term.form.needs_positive):
        if min(report.values_of(term.covariate), default=1) <= 0:
            raise InputError(f"[report]: {term.effect} needs `values` above 0.")
    return found


def _parameter(
    session: Session,
    source: str,
    name: str,
    own: str,
    data: Any,
    wanted: Sequence[requests.EffectRequest],
) -> Parameter:
    """The plan calls it `name`, and the model `own`."""
    try:
        found = session.call("describe_parameter", source=source, name=own, data=data)
    except RError as error:
        raise InputError(f"The parameter {name} cannot carry an effect: {error}.") from None
    blocks = (request.block for request in wanted if name in request.parameters)
    return Parameter(own, found, any(b.fixed is not None and not b.scale for b in blocks))


def _spanned(session: Session, source: str, slot: Slot, data: Any) -> list[Floats]:
    """The columns that the base model's thetas already estimate in a slot, each by record."""
    try:
        found = session.call(
            "spanned_columns", source=source, slot=slot.for_r(), size=slot.size, data=data
        )
    except RError:
        # The definition uses something that only the solver knows.
        return []
    return [column[:, 0] for column in found if np.isfinite(column).all()]


def _refuse_miswired(wiring: Wiring, terms: Sequence[Term]) -> None:
    """Refuses etas or effects that reach no prediction, and one effect under two names."""
    if {
        direction.moved_input for direction in wiring.directions[: wiring.eta_count]
    } <= wiring.unused_inputs:
        raise InputError(
            "No prediction depends on any random effect. Check that the data has its doses in a "
            "column named AMT, and that the model's endpoint is the variable that was measured."
        )
    direction_of = {slot: direction for direction in wiring.directions for slot in direction.slots}
    first: dict[object, Term] = {}
    for term in terms:
        if wiring.slot_input(term.slot) in wiring.unused_inputs:
            raise InputError(
                f"No prediction depends on {term.slot.parameter}, so {term.effect} could only seem "
                "to have no effect. Name the parameter that the model uses, and check that no "
                "covariate makes it 0."
            )
        other = first.setdefault((direction_of[term.slot], term.covariate.casefold()), term)
        if other.slot.parameter != term.slot.parameter:
            raise InputError(
                f"{other.slot.parameter} and {term.slot.parameter} are one parameter, so "
                f"{other.effect} and {term.effect} declare one effect twice. Keep one of the names."
            )
