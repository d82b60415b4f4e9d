"""Read the user's model in R, check it against the data, and define the problem."""

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from covstep.adapter import (
    Column,
    Floats,
    InputError,
    Ints,
    Outline,
    Problem,
    Records,
    Section,
    Study,
    Table,
    digest,
    listing,
    select_records,
    suggestion,
)
from covstep_nlmixr2 import estimation
from covstep_nlmixr2.engine import Compiler, Engine
from covstep_nlmixr2.fitter import REVISION
from covstep_nlmixr2.model import effects, events
from covstep_nlmixr2.model.terms import Slot, Term
from covstep_nlmixr2.optimise.population import Eta, Theta
from covstep_nlmixr2.optimise.residuals import Endpoint
from covstep_nlmixr2.optimise.wiring import Unsolved, Wiring, find_wiring
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.frames import from_r_columns, r_columns
from covstep_shared.r.session import RError, RLost, Session

HOW_TO_GET_R = (
    "Create the R environment from covstep's environment.yml (conda-forge) and run covstep in it, "
    "or install R with nlmixr2 and then covstep's extra `nlmixr2`."
)
# These are about the initial values, which the fit will leave, and not about the data.
_ABOUT_SOLVING = re.compile(r"solv|lsoda|toleran", re.IGNORECASE)


class Settings(Section):
    """The keys of `[model]`."""

    file: Path | None = None
    r_object: Any = None
    estimation: str | None = None
    control: dict[str, Any] = Field(default_factory=dict)
    timeout: Annotated[float, Field(gt=0)] | None = None


def _describe(study: Study) -> tuple[Settings, Session, dict[str, Any], Table]:
    settings = Settings.parse(study.model, "[model]")
    if settings.r_object is not None:
        settings.refuse("an R object", "file")
        path = Path(study.cleanup.enter_context(tempfile.TemporaryDirectory())) / "model.rds"
        sys.modules["rpy2.rinterface"].baseenv["saveRDS"](settings.r_object, str(path))
    elif settings.file is None:
        raise InputError("[model]: nlmixr2 needs `file`: an .R model, or an .rds model or fit.")
    elif not (path := study.folder / settings.file).is_file():
        raise InputError(f"There is no file {path}. Paths in a plan are relative to the plan.")
    session = Session("covstep_nlmixr2")
    study.cleanup.callback(session.close)
    try:
        session.call("versions")
    except (RError, RLost) as error:
        raise InputError(f"nlmixr2 cannot start: {error}. {HOW_TO_GET_R}") from None
    try:
        model = session.call("describe", path=str(path.resolve()))
    except (RError, RLost) as error:
        raise InputError(f"{settings.file or 'The R object'} cannot be used: {error}.") from None
    model["parameters"] = model["parameters"] or {}
    own = from_r_columns(model["fit"]["data"]) if model["fit"] else None
    return settings, session, model, study.table(own)


def outline(study: Study) -> Outline:
    _, _, model, _ = _describe(study)
    with_eta = [name for name, has_eta in model["parameters"].items() if has_eta]
    taken = [*events.RESERVED, *model["covariates"], *model["occasions"]]
    return Outline(taken, "ID", with_eta or list(model["parameters"]), carries=True)


def prepare(study: Study) -> Problem:
    wanted = effects.wishes(study.candidates)
    settings, session, model, table = _describe(study)
    method = estimation.choose(settings.estimation, settings.control, model, session)
    for name in (wish.parameter for wish in wanted if wish.parameter not in model["parameters"]):
        raise InputError(
            f"The model has no parameter {name!r}. {suggestion(name, model['parameters'])}"
        )
    records, data = _records(study, table, model, wanted, session)
    estimation.check_interpolation(method, records, [wish.covariate for wish in wanted])

    source, for_r = model["source"], r_columns(data)
    parameters = {
        n: _parameter(session, source, n, for_r) for n in dict.fromkeys(w.parameter for w in wanted)
    }
    resolved = effects.resolve(wanted, records, parameters)
    terms = {name: own for _, name, _, _, own in resolved}
    # In a fixed order, so that the compiled model does not depend on how the plan is arranged.
    slots = sorted(
        {term.slot for own in terms.values() for term in own}, key=lambda s: (s.parameter, s.way)
    )
    spanned = {slot: _spanned(session, source, slot, for_r) for slot in slots}
    population = session.call(
        "describe_population", source=source, slots=[slot.for_r() for slot in slots]
    )
    etas = []
    for number, eta in enumerate((Eta(**given) for given in population["etas"]), 1):
        if eta.occasion:
            levels, codes = np.unique(data[eta.occasion].values, return_inverse=True)
            data[f"covstepOccasion{number}"], eta = (
                Column(codes + 1.0),
                replace(eta, copies=len(levels)),
            )
        etas.append(eta)
    shape = {
        "source": source,
        "slots": [s.for_r() for s in slots],
        "copies": {e.name: e.copies for e in etas},
    }
    code = [model["code"], shape["slots"], shape["copies"], model["versions"]]
    subjects = pd.factorize(records.subjects.codes)[0]
    engine = Engine(Compiler(session, shape, code), method, data, subjects)

    thetas = [Theta(**given) for given in population["thetas"]]
    try:
        events.refuse_other_compartments(table.source, records, engine.states())
        at_rest = np.pad([t.start for t in thetas], (0, sum(e.copies for e in etas) + len(slots)))
        first = engine.solve(
            np.arange(subjects[-1] + 1), np.tile(at_rest[:, None], (1, 1, subjects[-1] + 1)), {}
        )
        warnings = tuple(text for text in session.warnings if not _ABOUT_SOLVING.search(text))
        with np.errstate(all="ignore"):
            wiring = find_wiring(engine, subjects[-1] + 1, thetas, etas, population["omega"], slots)
    except (Unsolved, RError, RLost) as error:
        raise InputError(f"The model cannot be run on {table.source}: {error}.") from None
    _refuse_miswired(wiring, [term for own in terms.values() for term in own])
    adds_sds = method.settings.get("addProp", "combined2")
    endpoints = [
        Endpoint(**{**end, "adds_sds": end["adds_sds"].replace("default", adds_sds) == "combined1"})
        for end in population["endpoints"]
    ]
    endpoint_of = _endpoints(table.source, records, data, endpoints, first["endpoint"][0])
    symbols = frozenset(model["symbols"])
    spec = Spec(
        source,
        symbols,
        settings.timeout,
        records,
        engine,
        wiring,
        endpoints,
        endpoint_of,
        terms,
        spanned,
        warnings,
    )
    return Problem(
        effects=tuple(effects.declare(*one, spanned) for one in resolved),
        spec=spec,
        base_model="\n".join(model["code"]),
        estimation=method.description,
        records=records,
        identity={
            "base model": digest(source),
            "controls": digest(
                method.name, method.settings, method.start_with_saem, method.covariance
            ),
            "set of dosing columns": digest([name for name in data if name in events.RESERVED]),
        },
        versions={**model["versions"], "covstep nlmixr2 fitter": REVISION},
        notes=(*method.notes, *(f"rxode2 warns: {text}" for text in warnings)),
        slow=True,
        batch=8,
        shares_process=True,
        exports=("final_model.R", "final_fit.rds", "analysis_data.csv"),
        units=subjects,
    )


def _records(
    study: Study,
    table: Table,
    model: Mapping[str, Any],
    wanted: Sequence[effects.Wish],
    session: Session,
) -> tuple[Records, dict[str, Column]]:
    """The analysis set, and those of its columns that the model reads."""
    in_base = [
        n for n in (*model["covariates"], *model["occasions"]) if n.upper() not in events.RESERVED
    ]
    candidates = [wish.covariate for wish in wanted]
    given = events.read_events(table, [*in_base, *candidates], study.data)
    records = select_records(
        table,
        study.data,
        groups=["ID"],
        covariates=[*in_base, *candidates],
        events=given,
        categorical=[w.covariate for w in wanted if w.by_name and w.forms == ("factor",)],
        strata=study.strata,
    )
    records = events.checked_events(table, records)
    data = events.explicit(records.columns, given)
    data |= {name: _base_covariate(name, records, model["text_covariates"]) for name in in_base}
    if found := session.call("outside_domain", source=model["source"], data=r_columns(data)):
        rows = records.row_numbers[np.array(found["rows"]) - 1]
        raise InputError(
            f"The model's {found['code']} is undefined in rows {listing(rows)} of {table.source}. "
            "Correct the covariate, or add its value to `missing_codes` if it means missing."
        )
    return records, data


def _parameter(session: Session, source: str, name: str, data: Any) -> effects.Parameter:
    try:
        found = session.call("describe_parameter", source=source, name=name, data=data)
    except RError as error:
        raise InputError(f"The parameter {name} cannot carry an effect: {error}.") from None
    sizes = {found["other"]: found["size"], found["factor"]: 1.0}
    return effects.Parameter(*(Slot(name, found[k], sizes[found[k]]) for k in ("factor", "other")))


def _spanned(session: Session, source: str, slot: Slot, data: Any) -> list[Floats]:
    try:
        found = session.call(
            "spanned_columns", source=source, slot=slot.for_r(), size=slot.size, data=data
        )
    except RError:
        # The definition uses something that only the solver knows.
        return []
    return [column[:, 0] for column in found if np.isfinite(column).all()]


def _refuse_miswired(wiring: Wiring, terms: Sequence[Term]) -> None:
    if {direction.carrier for direction in wiring.directions[: wiring.random]} <= wiring.idle:
        raise InputError(
            "No prediction depends on any random effect. Check that the data has its doses in a "
            "column named AMT, and that the model's endpoint is the variable that was measured."
        )
    homes = {slot: direction for direction in wiring.directions for slot in direction.slots}
    first: dict[object, Term] = {}
    for term in terms:
        if wiring.slot_input(term.slot) in wiring.idle:
            raise InputError(
                f"No prediction depends on {term.slot.parameter}, so {term.effect} could only seem "
                "to have no effect. Name the parameter that the model uses."
            )
        other = first.setdefault((homes[term.slot], term.covariate.casefold()), term)
        if other.slot.parameter != term.slot.parameter:
            raise InputError(
                f"{other.slot.parameter} and {term.slot.parameter} are one parameter, so "
                f"{other.effect} and {term.effect} declare one effect twice. Keep one of the names."
            )


def _endpoints(
    source: str,
    records: Records,
    data: Mapping[str, Column],
    endpoints: Sequence[Endpoint],
    numbers: Floats,
) -> Ints:
    """By record, the index of the endpoint that rxode2 takes it for."""
    rows, found = np.flatnonzero(data["EVID"].values == 0), np.zeros(len(records), dtype=np.intp)
    if len(endpoints) > 1:
        if len(lost := records.row_numbers[rows[~(numbers > 0)]]):
            raise InputError(
                f"{source}: rows {listing(lost)} belong to none of the model's endpoints "
                f"({listing(end.name for end in endpoints)}). Check their DVID or CMT."
            )
        found[rows] = numbers - 1
    for number, end in enumerate(endpoints):
        own = rows[found[rows] == number]
        y, is_log = data["DV"].values[own], end.transform in ("lnorm", "boxCox")
        with np.errstate(all="ignore"):
            outside = ~np.isfinite(end.transformed(y, 0.5)[0]) | (is_log & (y <= 0))
        if outside.any():
            raise InputError(
                f"{source}: DV in rows {listing(records.row_numbers[own[outside]])} lies outside "
                f"the range of {end.transform}. Empty it, or mark it as censored at its limit."
            )
    return found


def _base_covariate(name: str, records: Records, compared_with_text: list[str]) -> Column:
    column = records.columns[name]
    if name in compared_with_text:
        if column.levels is None:
            raise InputError(f"The model compares {name} with text, but the column holds numbers.")
        return column
    if (numbers := column.numbers()) is None:
        raise InputError(
            f"The model computes with {name}, which holds text ({listing(column.levels or ())}); "
            "nlmixr2 would use arbitrary level codes. Recode it as numbers, or compare it with "
            "text in the model."
        )
    return Column(numbers)
