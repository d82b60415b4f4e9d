"""From a finished pass to a `Result`, and from there to the run folder."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy
import tomli_w

from covstep import tables
from covstep.data.records import Records
from covstep.diagnostics import better_optimum, diagnose
from covstep.result import Declared, Result, reader
from covstep.rules.comparison import Step
from covstep.rules.methods import Trace
from covstep.running.finishing import Finish, finish
from covstep.running.job import Checked, Job
from covstep.version import __version__

REPORT = "report.html"
_RUN_TABLES = [name for name in tables.SCHEMAS if not name.startswith(("methods", "stability"))]
RUN_FILES = ("result.json", "replay.toml", REPORT, *(f"{name}.csv" for name in _RUN_TABLES))


def search(job: Job) -> Result:
    """Run the plan's method, and finish its final model."""
    study, driver = job.study, job.driver
    rows: list[tables.StepTable] = []

    def on_step(step: Step) -> None:
        rows[step.number - 1 :] = [tables.step_table(step, study.space)]
        job.observers.covstep_step_finished(step=rows[-1])

    trace = driver.run(study.rules, on_step)
    fits = list(driver.used.values())
    finished = finish(driver, trace, job.observers, remember=study.problem.slow)
    space, records = study.space, study.problem.records
    sources: dict[str, Callable[[], Any]] = {
        "comparisons": lambda: [row for step in rows[: len(trace.steps)] for row in step.rows],
        "fits": lambda: list(tables.fit_rows(fits, space)),
        **_optional_tables(study, trace, finished),
    }
    return Result(
        selected=space.ordered(trace.final.model),
        loglik=-trace.final.deviance / 2,
        path=list(trace.path),
        complete=trace.complete and not better_optimum(trace, finished),
        records=trace.base.basis.observations,
        subjects=len(records.subjects.levels or ()) if records else None,
        subject_column=records.subject if records else "",
        stopped=trace.stopped,
        forced=space.ordered(space.forced),
        base_loglik=-trace.base.deviance / 2,
        path_logliks=[-fit.deviance / 2 for fit in trace.visited],
        equations=list(finished.final.equations),
        diagnostics=diagnose(space, study.rules, trace, fits, finished, records),
        notes=list(study.notes),
        backend=study.backend,
        base_model=study.problem.base_model,
        estimation=study.problem.estimation,
        rules=study.rules,
        start=space.ordered(space.start),
        exclusive=[list(group) for group in space.groups],
        effects=declared(study),
        versions={
            "covstep": __version__,
            **{library.__name__: library.__version__ for library in (np, scipy, pd)},
            **study.problem.versions,
        },
        digests={k: v for k, v in study.identity.items() if not k.endswith(("version", "backend"))},
        plan_digest=study.fingerprint,
        new_fits=len(driver.new),
        reused_fits=len(driver.reused - driver.new),
        sources=sources,
        files=finished.final.files,
    )


def declared(study: Checked) -> list[Declared]:
    space = study.space
    return [
        Declared(
            name,
            effect.df,
            effect.reference,
            space.ordered(effect.requires),
            name in space.forced,
            effect.justified,
            list(effect.covariates),
        )
        for name, effect in space.effects.items()
    ]


def _optional_tables(
    study: Checked, trace: Trace, finished: Finish
) -> dict[str, Callable[[], Any]]:
    models = {"base": finished.base, "final": finished.final}
    final, sources = finished.final, dict[str, Callable[[], Any]]()
    if trace.subsets:
        sources["subsets"] = lambda: list(tables.subset_rows(trace, study.space))
    if study.rules.shortcut:
        sources["predictions"] = lambda: list(tables.prediction_rows(trace, study.space))
    if final.estimates:
        sources["estimates"] = lambda: [
            {"model": name, **asdict(e)} for name, model in models.items() for e in model.estimates
        ]
    if final.contrasts:
        sources["contrasts"] = lambda: list(map(asdict, final.contrasts))
    if final.residuals is not None:
        sources["residuals"] = lambda: final.residuals
    if final.random_effects is not None and study.problem.records:
        frames = {n: m.random_effects for n, m in models.items() if m.random_effects is not None}
        sources["random_effects"] = lambda: pd.concat(f.assign(model=n) for n, f in frames.items())
        names = dict.fromkeys(n for e in study.space.effects.values() for n in e.covariates)
        sources["subjects"] = partial(_subjects, study.problem.records, list(names))
    return sources


def _subjects(records: Records, names: list[str]) -> Any:
    frames = []
    for name in names:
        values, levels = records.by_subject(name), records.columns[name].levels
        content = {"level": np.array(levels)[values.astype(int)]} if levels else {"value": values}
        frames.append(
            pd.DataFrame({"subject": records.subjects.levels, "covariate": name, **content})
        )
    return pd.concat(frames) if frames else []


def replay_plan(result: Result) -> bytes:
    """The plan, resolved, for the `recorded` backend over the run's own tables."""
    model = {"backend": "recorded", "file": "fits.csv"}
    if result.rules.shortcut:
        model["predictions"] = "predictions.csv"
    search = asdict(result.rules) | {"start": result.start, "exclusive": result.exclusive}
    blocks = [
        {"effects": [e.name], "requires": e.requires, "forced": e.forced, "justified": e.justified}
        for e in result.effects
    ]
    plan = {"model": model, "search": _set(search), "candidates": list(map(_set, blocks))}
    return tomli_w.dumps(plan).encode()


def _set(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value}


def publish(job: Job, result: Result) -> Result:
    """Write the outputs, and tell the observers."""
    result = replace(result, sources={**_companions(job, result), **result.sources})
    if job.folder:
        job.folder.publish(
            {**result.as_files(), "replay.toml": replay_plan(result)},
            result.plan_digest,
            obsolete=[REPORT],
        )
        # After the rest, so that no fault in drawing can cost the result.
        if job.options.report:
            job.folder.publish({REPORT: result.html().encode()}, result.plan_digest)
    job.observers.covstep_search_finished(result=result)
    return result


def _companions(job: Job, result: Result) -> dict[str, Callable[[], Any]]:
    """Tables from an earlier `compare` or `stability` of this very plan stay in the report."""
    if not job.folder:
        return {}
    paths = {name: job.folder.path / f"{name}.csv" for name in tables.SCHEMAS}
    return {
        name: reader(path, name)
        for name, path in paths.items()
        if name not in _RUN_TABLES and job.folder.describes(path.name, result.plan_digest)
    }
