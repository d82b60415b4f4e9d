"""From a formula or a saved fit, its candidates and the data to a problem."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from covstep.adapter import (
    Column,
    InputError,
    Outline,
    Problem,
    Section,
    Study,
    Table,
    digest,
    listing,
    suggestion,
)
from covstep.adapter.toolkit import Expression, parse
from covstep_glmmtmb.families import FAMILIES
from covstep_glmmtmb.fitter import ABILITIES, REVISION
from covstep_glmmtmb.given import check
from covstep_glmmtmb.spec import Model, Side, build
from covstep_shared.formula import study as shared
from covstep_shared.formula.candidates import read_candidates
from covstep_shared.formula.model import parse_formula
from covstep_shared.formula.refit import data_for_refit
from covstep_shared.formula.saved import SavedFit, read_saved
from covstep_shared.formula.starting import split_candidates
from covstep_shared.formula.terms import Terms
from covstep_shared.formula.values import Values
from covstep_shared.r.session import Session, started

HOW_TO_GET_R = (
    "Create the R environment from covstep's environment.yml (conda-forge) and run covstep in it, "
    "or install R with glmmTMB and then covstep's extra `glmmtmb`."
)
SLOW_RECORDS = 2000
"""With fewer, a whole search takes less than starting another R."""
_OTHER_APPROXIMATION = (
    "glmer approximates this likelihood in another way than glmmTMB, so the two differ. The "
    "records, the fixed effects and the random terms were checked to be the given fit's."
)


class Settings(Section):
    """The keys of `[model]`."""

    formula: str | None = None
    file: Path | None = None
    family: str | None = None
    link: str | None = None
    weights: str | None = None
    dispersion: str | None = None
    zero_inflation: str | None = None
    subject: str | None = None
    timeout: Annotated[float, Field(gt=0)] = 3600.0


def _read(study: Study) -> tuple[Settings, Session, dict[str, str], Table, SavedFit | None]:
    """Starts R, and gives the settings, the session, its versions, the data and any saved fit."""
    settings = Settings.parse(study.model, "[model]")
    if (settings.formula is None) == (settings.file is None):
        raise InputError("[model]: glmmtmb needs either a `formula`, or a `file` with a saved fit.")
    packages = "covstep_shared.formula", "covstep_glmmtmb"
    session, versions = started(study, "glmmTMB", HOW_TO_GET_R, *packages)
    if not settings.file:
        return settings, session, versions, study.table(), None
    settings.refuse("a saved fit", "family", "link", "weights", "dispersion", "zero_inflation")
    saved = read_saved(study, settings.file, session)
    return settings.model_copy(update=saved.model), session, versions, saved.table, saved


def _model(settings: Settings, table: Table) -> Model:
    name = settings.family or "gaussian"
    if name not in FAMILIES:
        raise InputError(f"[model]: there is no family {name!r}. {suggestion(name, FAMILIES)}")
    family = FAMILIES[name]
    if (link := settings.link or family.links[0]) not in family.links:
        raise InputError(f"[model]: the links of {name} are {listing(family.links)}, not {link}.")
    if not family.dispersion:
        settings.refuse(f"the family {name}", "dispersion")
    dispersion = _side(settings.dispersion or ("1" if family.dispersion else "0"), table)
    if family.dispersion and not dispersion.terms and name != "gaussian":
        raise InputError('[model]: only the gaussian family can have dispersion = "~ 0".')
    return Model(
        parse_formula(settings.formula or "", table, general=True),
        name,
        link,
        Expression.bind(parse(settings.weights), table) if settings.weights else None,
        dispersion,
        _side(settings.zero_inflation or "0", table),
    )


def _side(text: str, table: Table) -> Side:
    """The formula of `dispersion` or `zero_inflation`."""
    right = text.strip().removeprefix("~")
    if "|" in right or (terms := Terms(parse(right), table)).offsets:
        raise InputError(f"[model]: {text} can have neither random effects nor offsets.")
    return Side(right.strip(), terms.with_intercept())


def outline(study: Study) -> Outline:
    settings, _, _, table, _ = _read(study)
    model = _model(settings, table)
    return shared.outline(model.formula, model.others())


def _notes(model: Model, values: Values) -> Iterator[str]:
    """Notes on what the model assumes about the order of a factor's levels."""
    if isinstance(found := values[model.formula.response], Column) and found.levels:
        yield f"{model.formula.response.text}: the event is {found.levels[-1]}."
    for block in (block for block in model.formula.random if block.structure == "ar1"):
        visits: Any = values[block.terms[0][0]]
        times = Column(np.arange(len(visits.levels), dtype=float), visits.levels).numbers()
        if times is None or np.ptp(np.diff(times)) > 1e-6 * np.ptp(times):
            order = listing(visits.levels, 30)
            yield f"ar1() takes these for equally spaced, in this order: {order}."


def prepare(study: Study) -> Problem:
    settings, session, versions, table, saved = _read(study)
    model = _model(settings, table)
    built = partial(build, session=session, timeout=settings.timeout)
    declared = read_candidates(study, model.formula, table, "glmmtmb")
    records, values = shared.read_records(
        study, table, model.formula, declared, settings.subject, model.others()
    )
    estimates = None
    if saved:
        own = shared.records_as_fitted(study, saved.own_table, model.formula, model.others())
        estimates = check(saved.given, built(model, [], *own), by_lme4=saved.kind != "glmmTMB")
    formula, candidates, notes = split_candidates(model.formula, declared, values, len(records))
    if saved and saved.kind == "glmerMod" and saved.given.loglik is None:
        notes.append(_OTHER_APPROXIMATION)
    model = replace(model, formula=formula)
    data = data_for_refit(table, records, whole=bool(saved))
    spec = built(
        model, candidates, records, values, shown=shared.shown_values(study, records), data=data
    )
    if estimates:
        spec = replace(spec, given=estimates.parameters(spec))
    if settings.family is None:
        shared.refuse_binary(formula, spec.y)
    sides = (model.dispersion.terms, model.inflation.terms, [tuple(model.others())])
    rest = [[list(map(shared.definition, terms)), shared.kinds(terms, values)] for terms in sides]
    shown = {key: getattr(settings, key) for key in ("weights", "dispersion", "zero_inflation")}
    return Problem(
        effects=shared.effects(spec, candidates, values),
        spec=spec,
        base_model="\n".join(
            [formula.text, f"family: {model.family}, link: {model.link}"]
            + [f"{key}: {text}" for key, text in shown.items() if text]
        ),
        estimation="maximum likelihood (the Laplace approximation) with glmmTMB's likelihood",
        records=records,
        identity={
            "base model": digest(
                shared.identity(formula, values),
                [model.family, model.link, *rest, *(block.structure for block in spec.blocks)],
                spec.trials,
            )
        },
        versions={**versions, "covstep glmmtmb fitter": REVISION},
        notes=(*notes, *shared.idle_notes(spec), *_notes(model, values)),
        slow=len(records) > SLOW_RECORDS,
        shares_process=True,
        batch=8,
        knows_strata=True,
        abilities=ABILITIES,
        report_keys=("values", "ratio" if model.link in ("log", "logit") else "difference"),
        provenance={"R": session.call("r_version")},
        exports=("final_fit.rds",),
        units=shared.resampling_units(records),
    )
