"""The functions that users call. The command line is a thin layer over these."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import pandas as pd

from covstep import method_comparison, outputs, plugins, resampling
from covstep.errors import InputError, suggestion
from covstep.plan import DataSection, Plan, SearchSection, read_plan
from covstep.result import Result, load
from covstep.running.folder import Folder
from covstep.running.job import Options, checked, job

Location = str | Path


class RunOptions(TypedDict, total=False):
    jobs: int | None
    scheduler: Any
    retry_failed: bool
    report: bool
    observers: Sequence[object]


def search(
    model: object,
    data: pd.DataFrame | Location | None = None,
    candidates: Iterable[str | Mapping[str, Any]] = (),
    *,
    forced: Iterable[str] = (),
    justified: Iterable[str] = (),
    backend: str | None = None,
    out: Location | None = None,
    **settings: Any,
) -> Result:
    """Search for the covariates of `model`: anything that an adapter accepts.

    A candidate is an effect's name, or a mapping like a `[[candidates]]` block. `settings` are
    the keys of `[search]`, `[data]` and `[model]`, and the options of `run`. Nothing is written
    unless `out` is given.
    """

    def take(keys: Iterable[str]) -> dict[str, Any]:
        return {key: settings.pop(key) for key in keys if key in settings}

    def names(given: Iterable[Any]) -> list[Any]:
        return [given] if isinstance(given, str | Mapping) else list(given)

    options = Options(**take(RunOptions.__annotations__))
    tables = {"search": take(SearchSection.model_fields), "data": take(DataSection.model_fields)}
    known = [*RunOptions.__annotations__, *SearchSection.model_fields, *DataSection.model_fields]
    for key in settings:
        if (hint := suggestion(key, known, cutoff=0.8)).startswith("Did"):
            raise InputError(f"search: unknown key {key!r}. {hint}")
    if isinstance(data, str | Path):
        tables["data"]["path"], data = data, None
    elif data is not None and not isinstance(data, pd.DataFrame):
        raise InputError(f"data must be a pandas DataFrame or a path, not a {type(data).__name__}.")
    blocks = [{"effects": [c]} if isinstance(c, str) else c for c in names(candidates)]
    blocks += [{"effects": [name], "forced": True} for name in names(forced)]
    blocks += [{"effects": [name], "justified": True} for name in names(justified)]
    section = {**plugins.model_section(model, backend), **settings}
    plan = Plan.parse({"model": section, "candidates": blocks, **tables}, "")
    return _run(plan, Path(), data, out, options)


def run(plan: Location, out: Location | None = None, **options: Unpack[RunOptions]) -> Result:
    """Run a plan file. With `out`, write the outputs there, or resume the run that is there."""
    return _run(read_plan(Path(plan)), Path(plan).parent, None, out, Options(**options))


def _run(
    plan: Plan, folder: Path, frame: pd.DataFrame | None, out: Location | None, options: Options
) -> Result:
    with checked(plan, folder, frame) as study, job(study, out, outputs.RUN_FILES, options) as work:
        return outputs.publish(work, outputs.search(work))


def compare(plan: Location, out: Location | None = None, **options: Unpack[RunOptions]) -> Result:
    """Run the plan, and the other methods on the same fits. See `result.table("methods")`."""
    files, settings = (*outputs.RUN_FILES, *method_comparison.FILES), Options(**options)
    with (
        checked(read_plan(Path(plan)), Path(plan).parent) as study,
        job(study, out, files, settings) as work,
    ):
        return method_comparison.compare_methods(work)


def stability(
    plan: Location,
    out: Location | None = None,
    *,
    replicates: int = 200,
    seed: int = 1,
    stratify: str | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Run the plan, and again on resampled subjects. See `result.table("stability_effects")`."""
    resampling.check_counts(replicates, seed)
    files, settings = (*outputs.RUN_FILES, *resampling.FILES), Options(**options)
    with checked(read_plan(Path(plan)), Path(plan).parent, strata=stratify) as study:
        sampler = resampling.Sampler.of(study, seed, stratify)
        # Starting a worker costs about as much as twenty searches of a quick backend.
        width = replicates if study.problem.slow else replicates // 20
        with job(study, out, files, settings, width) as work:
            return resampling.stability(work, sampler, replicates, stratify)


def report(folder: Location) -> Path:
    """Write a finished run's report.html again."""
    result = load(folder)
    target = Folder(Path(folder), [outputs.REPORT])
    try:
        target.publish({outputs.REPORT: result.html().encode()}, result.plan_digest)
    finally:
        target.close()
    return Path(folder) / outputs.REPORT
