"""From a formula, its candidates and the data to a problem."""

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
from covstep_mixedlm.fitter import VERSIONS
from covstep_mixedlm.groupings import build
from covstep_shared.formula import study as shared
from covstep_shared.formula.candidates import read_candidates
from covstep_shared.formula.model import Formula, parse_formula

# Past either size a fit takes long enough to be worth a worker process.
SLOW_OUTSIDE, SLOW_INSIDE = 600, 200_000


class Settings(Section):
    """The keys of `[model]`."""

    formula: str | None = None
    statsmodels: Any = None
    subject: str | None = None
    family: str | None = None


def _read(study: Study) -> tuple[Settings, Formula, Table]:
    settings = Settings.parse(study.model, "[model]")
    if (settings.formula is None) == (settings.statsmodels is None):
        raise InputError('[model]: mixedlm needs one `formula`, such as "y ~ time + (1 | id)".')
    if settings.family not in (None, "gaussian"):
        raise InputError(f'[model]: the family {settings.family} needs backend = "glmmtmb".')
    if settings.formula is None:
        text, table = from_statsmodels.translate(settings.statsmodels, study)
    else:
        text, table = settings.formula, study.table()
    return settings, parse_formula(text, table), table


def outline(study: Study) -> Outline:
    return shared.outline(_read(study)[1])


def prepare(study: Study) -> Problem:
    settings, formula, table = _read(study)
    candidates = read_candidates(study, formula, table, "mixedlm")
    records, values = shared.read_records(study, table, formula, candidates, settings.subject)
    if settings.family is None:
        shared.refuse_binary(formula, values[formula.response])
    spec = build(formula, candidates, records, values)
    if settings.statsmodels is not None:
        from_statsmodels.refuse_other_design(settings.statsmodels, spec)
    outside = sum(g.total for g in spec.groupings[1:])
    return Problem(
        effects=shared.effects(spec, candidates, values),
        spec=spec,
        base_model=formula.text,
        estimation="maximum likelihood (not REML) as linear mixed models",
        records=records,
        identity={"base model": shared.identity(formula, values)},
        versions=VERSIONS,
        knows_strata=True,
        report_keys=("values", "difference"),
        slow=outside > SLOW_OUTSIDE or spec.groupings[0].levels > SLOW_INSIDE,
        units=shared.resampling_units(records),
    )
