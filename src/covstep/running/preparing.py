"""A plan that its adapter and the rules have both accepted."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from covstep.adapter import plugins
from covstep.adapter.problem import Problem, Study
from covstep.data.digest import digest
from covstep.data.findings import Finding, findings
from covstep.data.plan_files import checksums, inputs
from covstep.errors import InputError, suggestion
from covstep.plan import Plan, band_scale
from covstep.rules.effects import Effect, Space
from covstep.rules.methods import METHODS, check_rules
from covstep.rules.settings import Rules
from covstep.running.abilities import needs_of, refuse_missing
from covstep.running.workers import one_thread

_NO_STRATA = (
    "Tests are against chi-square, since the fits do not say how many independent units they have. "
    "In a small study it lets in too many null effects."
)


@dataclass(frozen=True)
class PreparedSearch:
    """A plan, the problem that its adapter made of it, and the models that may be visited."""

    plan: Plan
    problem: Problem
    space: Space
    rules: Rules
    inputs: dict[str, str]
    """The checksums of its files, as they were when they were read."""

    @property
    def backend(self) -> str:
        return str(self.plan.model["backend"])

    @cached_property
    def findings(self) -> list[Finding]:
        records = self.problem.records
        return findings(records, self.space.effects.values()) if records else []

    @property
    def notes(self) -> tuple[str, ...]:
        """What was done to the user's input."""
        return (*(self.problem.records.notes if self.problem.records else ()), *self.problem.notes)

    @cached_property
    def identity(self) -> dict[str, str]:
        """What every fit in one folder must share, by the names that a refusal uses."""
        problem = self.problem
        identity = {"backend": self.backend, **problem.identity}
        identity |= {f"{name} version": version for name, version in problem.versions.items()}
        if records := problem.records:
            identity["set of records"] = records.subjects.digest()
            identity |= {f"column {name}": c.digest() for name, c in records.columns.items()}
        return identity

    @cached_property
    def fingerprint(self) -> str:
        """Two plans with the same fingerprint give the same result."""
        effects = [
            (e.name, e.definition, sorted(e.requires), e.forced, e.justified)
            + ((e.stage, e.subjects) if e.stage > 1 or e.subjects else ())
            for e in self.space.effects.values()
        ]
        start = sorted(self.space.start)
        return digest(self.identity, effects, self.space.groups, start, self.rules.signature())

    @cached_property
    def plan_digest(self) -> str:
        """The fingerprint, extended by the `[report]` keys that change how a result is shown."""
        shown = self.plan.report.model_dump(exclude_defaults=True)
        if (regimen := self.plan.report.regimen) and regimen.steady_state:
            shown["doses"] = regimen.count
        return digest(self.fingerprint, shown) if shown else self.fingerprint


def _check_report(plan: Plan, problem: Problem) -> None:
    """Refuses what `[report]` asks for and this backend or these covariates cannot give."""
    report = plan.report
    records = problem.records
    backend = plan.model["backend"]
    report.refuse(backend, *sorted({"values", "quantities", "regimen"} - set(problem.report_keys)))
    if report.band and (scale := band_scale(report.band)) not in problem.report_keys:
        raise InputError(f"[report]: `band` is for a {scale}, and this model has no such contrast.")
    covariates = {name for effect in problem.effects for name in effect.covariates}
    numeric = [name for name in covariates if records and not records.columns[name].levels]
    for name in report.values:
        if name.casefold() not in map(str.casefold, numeric):
            hint = suggestion(name, sorted(numeric))
            raise InputError(
                f"[report]: `values` names {name}, which is no numeric candidate. {hint}"
            )


def _with_subject_counts(problem: Problem, rules: Rules) -> Iterator[Effect]:
    """The effects, each with the sample size that bic_subjects uses for it.

    That is the number of subjects, if its covariates are constant within them.
    """
    records = problem.records
    counts = rules.criterion == "bic_subjects"
    if any(effect.subjects for effect in problem.effects) and (records or not counts):
        raise InputError(
            '`subjects` serves criterion = "bic_subjects" on recorded fits. Remove it.'
        )
    for effect in problem.effects:
        if counts and records and not any(map(records.varies_within_subjects, effect.covariates)):
            effect = replace(effect, subjects=len(records.subjects.levels or ()))
        yield effect


@contextmanager
def prepare_search(
    plan: Plan, folder: Path, frame: pd.DataFrame | None = None, stratify_by: str | None = None
) -> Iterator[PreparedSearch]:
    """Everything that can be refused is refused here, before any fit."""
    model = dict(plan.model)
    hooks = plugins.adapter(model.pop("backend"))
    study = Study(
        model,
        plan.candidates,
        plan.data,
        folder,
        frame,
        stratify_by,
        forms=plan.forms,
        report=plan.report,
    )
    with study.cleanup, one_thread():
        problem: Problem = hooks.covstep_prepare(study=study)
        rules = plan.search.rules()
        space = Space(
            _with_subject_counts(problem, rules), plan.search.exclusive, plan.search.start
        )
        check_rules(space, rules)
        _check_report(plan, problem)
        if problem.abilities is not None:
            refuse_missing(plan.model["backend"], needs_of(plan), problem.abilities)
        if rules.test == "auto" and not problem.knows_strata:
            rules = replace(rules, test="chisq")
            if METHODS[rules.method].takes_steps or rules.screen:
                problem = replace(problem, notes=(*problem.notes, _NO_STRATA))
        yield PreparedSearch(
            plan, problem, space, rules, checksums([*inputs(plan, folder), *problem.files])
        )
