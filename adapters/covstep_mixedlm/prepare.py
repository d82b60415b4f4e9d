"""From a formula or a fit, its candidates and the data to a problem."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from covstep.adapter import (
    InputError,
    Outline,
    Problem,
    Section,
    Study,
    Table,
)
from covstep_mixedlm import from_statsmodels
from covstep_mixedlm.fitter import ABILITIES, VERSIONS
from covstep_mixedlm.given import check
from covstep_mixedlm.groupings import build
from covstep_mixedlm.spec import Lme4
from covstep_shared.formula import study as shared
from covstep_shared.formula.candidates import read_candidates
from covstep_shared.formula.given import GivenFit
from covstep_shared.formula.model import Formula, parse_formula
from covstep_shared.formula.refit import data_for_refit
from covstep_shared.formula.starting import split_candidates

# Past either size a fit takes long enough to be worth a worker process.
SLOW_OUTSIDE = 600
SLOW_INSIDE = 200_000


class Settings(Section):
    """The keys of `[model]`."""

    formula: str | None = None
    file: Path | None = None
    statsmodels: Any = None
    subject: str | None = None
    family: str | None = None


@dataclass(frozen=True)
class _Base:
    """The base model, however it was given."""

    settings: Settings
    formula: Formula
    table: Table
    given: GivenFit | None = None
    own_table: Table | None = None
    """The given fit's records."""
    lme4: Lme4 | None = None


def _read(study: Study) -> _Base:
    settings = Settings.parse(study.model, "[model]")
    if sum(key is not None for key in (settings.formula, settings.file, settings.statsmodels)) != 1:
        raise InputError(
            '[model]: mixedlm needs one `formula`, such as "y ~ time + (1 | id)", or a `file` with '
            "a fit of lmer."
        )
    if settings.family not in (None, "gaussian"):
        raise InputError(f'[model]: the family {settings.family} needs backend = "glmmtmb".')
    if settings.file:
        return _from_lmer(study, settings, settings.file)
    if settings.formula is not None:
        table = study.table()
        return _Base(settings, parse_formula(settings.formula, table), table)
    text, own, given = from_statsmodels.translate(settings.statsmodels, study)
    table = study.shaped(own)
    return _Base(settings, parse_formula(text, table), table, given, own)


def _from_lmer(study: Study, settings: Settings, file: Path) -> _Base:
    # Imported here: no other search of this backend needs R.
    from covstep_shared.formula.saved import read_saved
    from covstep_shared.r.session import Session, obstacle

    if cause := obstacle():
        raise InputError(f"Reading {file} needs R with lme4, but {cause}. Or give the formula.")
    session = Session("covstep_shared.formula", "covstep_mixedlm")
    study.cleanup.callback(session.close)
    saved = read_saved(study, file, session)
    if not saved.kind.startswith("lmerMod"):
        raise InputError(f'A fit of class {saved.kind} needs backend = "glmmtmb".')
    formula = parse_formula(saved.model["formula"] or "", saved.table)
    lme4 = Lme4(session, saved.by_reml, saved.kind == "lmerModLmerTest", {})
    settings = settings.model_copy(update={"family": "gaussian"})
    return _Base(settings, formula, saved.table, saved.given, saved.own_table, lme4)


def outline(study: Study) -> Outline:
    return shared.outline(_read(study).formula)


def prepare(study: Study) -> Problem:
    base = _read(study)
    settings = base.settings
    table = base.table
    declared = read_candidates(study, base.formula, table, "mixedlm")
    records, values = shared.read_records(study, table, base.formula, declared, settings.subject)
    if settings.family is None:
        shared.refuse_binary(base.formula, values[base.formula.response])
    if base.given and base.own_table:
        own = shared.records_as_fitted(study, base.own_table, base.formula)
        check(base.given, build(base.formula, [], *own))
    formula, candidates, notes = split_candidates(base.formula, declared, values, len(records))
    spec = build(formula, candidates, records, values)
    lme4 = base.lme4 and replace(base.lme4, data=data_for_refit(table, records, whole=True))
    spec = replace(spec, shown=shared.shown_values(study, records), lme4=lme4)
    outside = sum(g.total for g in spec.groupings[1:])
    return Problem(
        effects=shared.effects(spec, candidates, values),
        spec=spec,
        base_model=formula.text,
        estimation="maximum likelihood (not REML) as linear mixed models",
        records=records,
        identity={"base model": shared.identity(formula, values)},
        versions=VERSIONS,
        notes=(*notes, *shared.idle_notes(spec)),
        exports=("final_fit.rds",) if lme4 else (),
        knows_strata=True,
        abilities=ABILITIES,
        report_keys=("values", "difference"),
        slow=outside > SLOW_OUTSIDE or spec.groupings[0].levels > SLOW_INSIDE,
        units=shared.resampling_units(records),
    )
