"""Read the user's model in R, check it against the data, and define the problem."""

import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from covstep.adapter import (
    Column,
    InputError,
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
from covstep_nlmixr2 import effects, estimation
from covstep_nlmixr2.events import RESERVED, check_events, observed_subjects, read_events
from covstep_nlmixr2.fitter import REVISION
from covstep_nlmixr2.session import HOW_TO_GET_R, RError, RLost, Session
from covstep_nlmixr2.spec import Spec, r_columns
from covstep_nlmixr2.terms import Slot


class Settings(Section):
    file: Path | None = None
    r_object: Any = None
    estimation: str | None = None
    control: dict[str, Any] = Field(default_factory=dict)
    timeout: Annotated[float, Field(gt=0)] | None = None


def _describe(study: Study) -> tuple[Settings, Session, dict[str, Any], Table]:
    settings = Settings.parse(study.model, "[model]")
    if settings.r_object is not None:
        path = Path(study.cleanup.enter_context(tempfile.TemporaryDirectory())) / "model.rds"
        sys.modules["rpy2.rinterface"].baseenv["saveRDS"](settings.r_object, str(path))
    elif settings.file is None:
        raise InputError("[model]: nlmixr2 needs `file`: an .R model, or an .rds model or fit.")
    elif not (path := study.folder / settings.file).is_file():
        raise InputError(f"There is no file {path}. Paths in a plan are relative to the plan.")
    session = Session()
    study.cleanup.callback(session.close)
    try:
        session.call("versions")
    except RLost as error:
        raise InputError(f"nlmixr2 cannot start: {error}. {HOW_TO_GET_R}") from None
    try:
        model = session.call("describe", path=str(path.resolve()))
    except (RError, RLost) as error:
        raise InputError(f"{settings.file or 'The R object'} cannot be used: {error}.") from None
    model["parameters"] = model["parameters"] or {}
    own = pd.DataFrame(model["fit"]["data"]) if model["fit"] else None
    return settings, session, model, study.table(own)


def outline(study: Study) -> Outline:
    _, _, model, _ = _describe(study)
    usable = {name: p for name, p in model["parameters"].items() if not p["refusal"]}
    with_eta = [name for name, parameter in usable.items() if parameter["has_eta"]]
    taken = [*RESERVED, *model["covariates"], *model["occasions"]]
    return Outline(taken, "ID", with_eta or list(usable), carries=True)


def prepare(study: Study) -> Problem:
    wanted = effects.wishes(study.candidates)
    settings, session, model, table = _describe(study)
    method = estimation.choose(settings.estimation, settings.control, model, session)
    parameters = {w.parameter: _parameter(w.parameter, model["parameters"]) for w in wanted}

    in_base = [*model["covariates"], *model["occasions"]]
    from_events = [name for name in in_base if name.upper() in RESERVED]
    in_base = [name for name in in_base if name not in from_events]
    candidates = [wish.covariate for wish in wanted]
    events = read_events(table, [*in_base, *candidates])
    records = select_records(
        table,
        study.data,
        groups=["ID"],
        covariates=[*in_base, *candidates],
        events=events,
        categorical=[w.covariate for w in wanted if w.by_name and w.forms == ("factor",)],
        strata=study.strata,
    )
    notes = [*method.notes, *check_events(table.source, records)]
    records = observed_subjects(records)
    data = {name: _event(name, records, table.source) for name in events}
    data |= {name: _base_covariate(name, records, model["text_covariates"]) for name in in_base}
    if found := session.call("outside_domain", source=model["source"], data=r_columns(data)):
        rows = records.row_numbers[np.array(found["rows"]) - 1]
        raise InputError(
            f"The model's {found['code']} is undefined in rows {listing(rows)} of {table.source}. "
            "Correct the covariate, or add its value to `missing_codes` if it means missing."
        )
    estimation.check_interpolation(method, records, candidates)

    slots = {
        name: _slot(session, model["source"], name, f"covstepSlot{number}", parameter, data)
        for number, (name, parameter) in enumerate(parameters.items(), 1)
    }
    declared, terms = effects.declare(wanted, records, slots)
    subjects = pd.factorize(records.subjects.codes)[0]
    spec = Spec(
        source=model["source"],
        estimation=method.name,
        settings=method.settings,
        start_with_saem=method.start_with_saem,
        timeout=settings.timeout,
        symbols=frozenset(model["symbols"]),
        records=records,
        subjects=subjects,
        data=data,
        slots=slots,
        terms=terms,
        session=session,
    )
    return Problem(
        effects=tuple(declared),
        spec=spec,
        base_model="\n".join(model["code"]),
        estimation=method.description,
        records=records,
        identity={
            "base model": digest(model["source"]),
            "controls": digest(method.name, method.settings, method.start_with_saem),
            "set of dosing columns": digest(list(events)),
        },
        versions={**model["versions"], "covstep nlmixr2 fitter": REVISION},
        notes=tuple(notes),
        slow=True,
        exports=("final_model.R", "final_fit.rds", "analysis_data.csv"),
        units=subjects,
    )


def _parameter(name: str, known: Mapping[str, Any]) -> Any:
    if name not in known:
        raise InputError(f"The model has no parameter {name!r}. {suggestion(name, known)}")
    if reason := known[name]["refusal"]:
        raise InputError(f"The parameter {name} cannot carry an effect: {reason}.")
    return known[name]


def _event(name: str, records: Records, source: str) -> Column:
    column = records.columns[name]
    if column.levels and len(lost := records.row_numbers[np.isnan(column.values)]):
        raise InputError(f"{source}: {name} is missing in rows {listing(lost)}. Fill it in.")
    return column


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


def _slot(
    session: Session,
    source: str,
    name: str,
    column: str,
    parameter: Mapping[str, Any],
    data: Mapping[str, Column],
) -> Slot:
    slot = Slot(column, parameter["scale"])
    arguments = {"source": source, "name": name, "slot": slot.for_r(), "data": r_columns(data)}
    try:
        found = session.call("slot_equivalents", **arguments)
    except RError:
        # The definition uses something that only the solver knows. The slot is probed on its own.
        return slot
    slot = replace(slot, size=found["size"] if found["size"] > 1e-5 else 1.0)
    for term, equivalent in dict(found["terms"]).items():
        values = np.atleast_1d(equivalent["column"])
        if not np.isfinite(values).all():
            continue
        scales = np.allclose(values * equivalent["at"], 1, rtol=0, atol=1e-6)
        shifts = np.allclose(values, 1, rtol=0, atol=1e-6)
        if equivalent["is_eta"]:
            slot = replace(slot, eta=term) if shifts else slot
        elif scales or shifts:
            slot = replace(slot, anchor=term, anchor_scales=scales)
        else:
            slot = replace(slot, spanned=(*slot.spanned, values))
    return slot
