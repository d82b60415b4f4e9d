"""From a job to the record of its search."""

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
from covstep.results.search_result import Declared, Outcome
from covstep.results.tables import TableBuilder
from covstep.rules.effects import BASE, Model
from covstep.rules.fit import Fit
from covstep.rules.replay import Finished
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
    """Of the base model's variances."""
    simulations: Mapping[tuple[Model, Model], Mapping[int, float | None]]
    earlier: Sequence[str]

    @classmethod
    def run(cls, job: Job) -> "Search":
        steps: list[rows.StepTable] = []

        def on_step(step: Step) -> None:
            steps[step.number - 1 :] = [rows.step_table(step, job.prepared.space)]
            job.observers.covstep_step_finished(step=steps[-1])

        driver = job.driver
        faults = _examined(job)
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
            driver.earlier(),
        )

    @cached_property
    def adjuster(self) -> Adjuster:
        prepared = self.prepared
        final = self.finish.final
        finished = None
        if final.quadratic:
            quadratic = final.quadratic.given(prepared.space.forced)
            finished = Finished(prepared.space, prepared.rules, self.trace, quadratic)
        return Adjuster(final, self.trace.final, finished, prepared.plan.report)

    def outcome(self) -> Outcome:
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
        prepared = self.prepared
        trace = self.trace
        final = self.finish.final
        models = {"base": self.finish.base, "final": final}
        sources: dict[str, TableBuilder] = {
            "comparisons": lambda: [row for step in self.steps for row in step.rows],
            "fits": lambda: list(rows.fit_rows(self.fits, prepared.space)),
        }
        if trace.subsets:
            sources["subsets"] = lambda: list(rows.subset_rows(trace, prepared.space))
        if prepared.rules.shortcut:
            sources["predictions"] = lambda: list(rows.prediction_rows(trace, prepared.space))
        if self.simulations:
            sources["simulations"] = lambda: list(
                rows.simulation_rows(self.simulations, prepared.space)
            )
        if final.estimates:
            sources["estimates"] = lambda: [
                *(
                    {"model": "base"} | plain_estimate(e, trace.base)
                    for e in self.finish.base.estimates
                ),
                *({"model": "final"} | row for row in self.adjuster.estimates()),
            ]
        if final.contrasts:
            sources["contrasts"] = self.adjuster.contrasts
        if (covariance := final.covariance) is not None:
            sources["covariance"] = lambda: covariance.reset_index(names="of estimate")
        if final.residuals is not None:
            sources["residuals"] = lambda: final.residuals
        if final.random_effects is not None and prepared.problem.records:
            frames = {
                n: m.random_effects for n, m in models.items() if m.random_effects is not None
            }
            sources["random_effects"] = lambda: pd.concat(
                f.assign(model=n) for n, f in frames.items()
            )
        if records := prepared.problem.records:
            names = [
                *dict.fromkeys(n for e in prepared.space.effects.values() for n in e.covariates)
            ]
            sources["subjects"] = partial(describing.by_subject, records, names)
            sources["endpoints"] = lambda: list(describing.endpoints(prepared.problem))
            sources["covariates"] = lambda: list(describing.covariates(records, names))
            sources["correlations"] = partial(describing.pairs, records, names)
        return sources


def _examine(fitter: Fitter, effects: tuple[str, ...], fit: Fit) -> Sequence[str]:
    return fitter.examine(effects, fit) if isinstance(fitter, Examiner) else ()


def _examined(job: Job) -> Sequence[str]:
    """The model that the user gave is examined, with any candidates that it holds."""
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


def declared(prepared: PreparedSearch) -> list[Declared]:
    space = prepared.space
    return [
        Declared(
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
