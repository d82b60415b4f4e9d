"""Running a job's search, and making its outcome and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
import scipy

from covstep.adapter.fitter import Examiner, Fitter
from covstep.results import describing, rows
from covstep.results.adjusted import Adjuster
from covstep.results.intervals import plain_estimate
from covstep.results.search_result import DeclaredEffect, Outcome
from covstep.results.tables import TableBuilder
from covstep.rules.effects import BASE, Model
from covstep.rules.fit import Fit
from covstep.rules.replay import FinishedSearch
from covstep.rules.steps import Step, Trace
from covstep.running.finishing import Finish, finish
from covstep.running.job import Job
from covstep.running.preparing import PreparedSearch
from covstep.running.workers import Lost
from covstep.version import __version__


@dataclass(frozen=True)
class Search:
    """One pass of the plan's method, with its final model finished. Analyses start from it."""

    prepared: PreparedSearch
    trace: Trace
    steps: list[rows.StepTable]
    fits: list[Fit]
    finish: Finish
    faults: Sequence[str]
    """What is wrong with the base model's variances."""
    simulations: Mapping[tuple[Model, Model], Mapping[int, float | None]]
    earlier: Sequence[str]
    """The effects that earlier plans in the run folder tested, and this one lacks."""

    @classmethod
    def run(cls, job: Job) -> "Search":
        """Examines the base model, runs the method, and finishes the final model."""
        steps: list[rows.StepTable] = []

        def on_step(step: Step) -> None:
            steps[step.number - 1 :] = [rows.step_table(step, job.prepared.space)]
            job.observers.covstep_step_finished(step=steps[-1])

        driver = job.driver
        faults = _variance_faults(job)
        trace = driver.run(job.prepared.rules, on_step)
        base, final = map(driver.with_strata, (trace.base, trace.final))
        trace = replace(trace, base=base, final=final)
        fits = list(driver.used.values())
        simulations = driver.simulations
        return cls(
            job.prepared,
            trace,
            steps[: len(trace.steps)],
            fits,
            finish(job, trace),
            faults,
            simulations,
            driver.dropped_effects(),
        )

    @cached_property
    def adjuster(self) -> Adjuster:
        prepared = self.prepared
        final = self.finish.final
        finished = None
        if final.quadratic:
            quadratic = final.quadratic.given(prepared.space.forced)
            finished = FinishedSearch(prepared.space, prepared.rules, self.trace, quadratic)
        return Adjuster(final, self.trace.final, finished, prepared.plan.report)

    def outcome(self) -> Outcome:
        """The content of result.json, before any diagnostics."""
        prepared = self.prepared
        trace = self.trace
        space = prepared.space
        records = prepared.problem.records
        return Outcome(
            selected=space.ordered(trace.final.model),
            loglik=-trace.final.deviance / 2,
            path=list(trace.path),
            complete=trace.complete,
            records=trace.base.basis.observations,
            subjects=len(records.subjects.levels or ()) if records else None,
            subject_column=records.subject if records else "",
            stopped=trace.stopped,
            forced=space.ordered(space.forced),
            base_loglik=-trace.base.deviance / 2,
            path_logliks=[-fit.deviance / 2 for fit in trace.visited],
            equations=list(self.finish.final.equations),
            diagnostics=[],
            notes=list(prepared.notes),
            backend=prepared.backend,
            base_model=prepared.problem.base_model,
            estimation=prepared.problem.estimation,
            rules=prepared.rules,
            start=space.ordered(space.start),
            exclusive=[list(group) for group in space.groups],
            effects=declared(prepared),
            versions={
                "covstep": __version__,
                **{library.__name__: library.__version__ for library in (np, scipy, pd)},
                **prepared.problem.versions,
            },
            digests={
                k: v for k, v in prepared.identity.items() if not k.endswith(("version", "backend"))
            },
            plan_digest=prepared.plan_digest,
            base_equations=list(self.finish.base.equations) if space.forced else [],
            earlier=list(self.earlier),
            band=prepared.plan.report.band,
            intervals=prepared.plan.report.intervals,
            ofv_offset=prepared.problem.ofv_offset,
            plan=describing.plan_text(prepared.plan),
            provenance=dict(prepared.problem.provenance),
            inputs=prepared.inputs,
            labels=dict(self.finish.final.labels),
        )

    def tables(self) -> dict[str, TableBuilder]:
        """By name, a function that builds each table that this search has."""
        prepared = self.prepared
        trace = self.trace
        final = self.finish.final
        models = {"base": self.finish.base, "final": final}
        builders: dict[str, TableBuilder] = {
            "comparisons": lambda: [row for step in self.steps for row in step.rows],
            "fits": lambda: list(rows.fit_rows(self.fits, prepared.space)),
        }
        if trace.subsets:
            builders["subsets"] = lambda: list(rows.subset_rows(trace, prepared.space))
        if prepared.rules.shortcut:
            builders["predictions"] = lambda: list(rows.prediction_rows(trace, prepared.space))
        if self.simulations:
            builders["simulations"] = lambda: list(
                rows.simulation_rows(self.simulations, prepared.space)
            )
        if final.estimates:
            builders["estimates"] = lambda: [
                *(
                    {"model": "base"} | plain_estimate(e, trace.base)
                    for e in self.finish.base.estimates
                ),
                *({"model": "final"} | row for row in self.adjuster.estimates()),
            ]
        if final.contrasts:
            builders["contrasts"] = self.adjuster.contrasts
        if (covariance := final.covariance) is not None:
            builders["covariance"] = lambda: covariance.reset_index(names="of estimate")
        if final.residuals is not None:
            builders["residuals"] = lambda: final.residuals
        if final.random_effects is not None and prepared.problem.records:
            frames = {
                n: m.random_effects for n, m in models.items() if m.random_effects is not None
            }
            builders["random_effects"] = lambda: pd.concat(
                f.assign(model=n) for n, f in frames.items()
            )
        if records := prepared.problem.records:
            names = [
                *dict.fromkeys(n for e in prepared.space.effects.values() for n in e.covariates)
            ]
            builders["subjects"] = partial(describing.by_subject, records, names)
            builders["endpoints"] = lambda: list(describing.endpoints(prepared.problem))
            builders["covariates"] = lambda: list(describing.covariates(records, names))
            builders["correlations"] = partial(describing.pairs, records, names)
        return builders


def _examine(fitter: Fitter, effects: tuple[str, ...], fit: Fit) -> Sequence[str]:
    return fitter.examine(effects, fit) if isinstance(fitter, Examiner) else ()


def _variance_faults(job: Job) -> Sequence[str]:
    """Fits and examines the model that the user gave, with any candidates that it holds."""
    space = job.prepared.space
    fit = job.driver.fit_alone(BASE, None)
    if space.given and not fit.fault:
        fit = job.driver.fit_alone(space.given, fit)
    if fit.fault:
        return ()
    ((_, found),) = job.driver.workers.run([(_examine, (space.whole(fit.model), fit))])
    faults = () if isinstance(found, Lost) else found
    job.observers.covstep_base_examined(faults=faults)
    return faults


def declared(prepared: PreparedSearch) -> list[DeclaredEffect]:
    space = prepared.space
    return [
        DeclaredEffect(
            name,
            effect.df,
            effect.reference,
            space.ordered(effect.requires),
            name in space.forced,
            effect.justified,
            list(effect.covariates),
            effect.stage,
            effect.subjects,
            effect.fixed,
        )
        for name, effect in space.effects.items()
    ]
