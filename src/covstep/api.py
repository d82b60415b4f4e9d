"""The functions that users call. The command line is a thin layer over these."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

import pandas as pd
from pydantic import BeforeValidator

from covstep.adapter import plugins
from covstep.analyses.analysis import Analysis, named
from covstep.analyses.result import REPORT, Result, load
from covstep.analyses.run_plan import run_plan
from covstep.data.json_columns import frame_of
from covstep.data.plan_files import read_plan, read_text
from covstep.errors import InputError, suggestion
from covstep.plan import DataSection, Plan, SearchSection, Section
from covstep.results.folder import Folder
from covstep.running.job import Options

Location = str | Path


class RunOptions(TypedDict, total=False):
    """The keywords that every way of running takes."""

    jobs: int | None
    scheduler: Any
    retry_failed: bool
    report: bool
    observers: Sequence[object]


def _as_list(given: Any) -> Any:
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def _name_or_block(given: Any) -> Any:
    if not isinstance(given, str | Mapping):
        raise ValueError(f"should be an effect's name or a block, not {given!r}.")
    return given


class _Arguments(Section):
    """Those of `search` that are no key of a plan."""

    candidates: Annotated[
        list[Annotated[Any, BeforeValidator(_name_or_block)]], BeforeValidator(_as_list)
    ]
    forced: Annotated[list[str], BeforeValidator(_as_list)]
    justified: Annotated[list[str], BeforeValidator(_as_list)]
    backend: str | None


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
    plan, frame, options = _as_plan(model, data, candidates, forced, justified, backend, **settings)
    return run_plan(plan, Path(), frame, out, Options(**options))


def _as_plan(
    model: object,
    data: pd.DataFrame | Location | None = None,
    candidates: Iterable[str | Mapping[str, Any]] = (),
    forced: Iterable[str] = (),
    justified: Iterable[str] = (),
    backend: str | None = None,
    **settings: Any,
) -> tuple[Plan, pd.DataFrame | None, dict[str, Any]]:
    """From the arguments of `search` to a plan, its data frame and the options of the run."""

    def take(keys: Iterable[str]) -> dict[str, Any]:
        return {key: settings.pop(key) for key in keys if key in settings}

    given = {"candidates": candidates, "forced": forced, "justified": justified}
    arguments = _Arguments.parse({**given, "backend": backend}, "search")
    # In a plan `report` is a table, and as an option it is true or false.
    report_table = settings.pop("report") if isinstance(settings.get("report"), Mapping) else {}
    options = take(RunOptions.__annotations__)
    tables = {"search": take(SearchSection.model_fields), "data": take(DataSection.model_fields)}
    tables |= {"forms": settings.pop("forms", {}), "report": report_table}
    known = [*RunOptions.__annotations__, *SearchSection.model_fields, *DataSection.model_fields]
    for key in settings:
        if (hint := suggestion(key, known, cutoff=0.8)).startswith("Did"):
            raise InputError(f"search: unknown key {key!r}. {hint}")
    if isinstance(data, str | Path):
        tables["data"]["path"] = data
        data = None
    elif data is not None and not isinstance(data, pd.DataFrame):
        raise InputError(f"data must be a pandas DataFrame or a path, not a {type(data).__name__}.")
    blocks = [{"effects": [c]} if isinstance(c, str) else c for c in arguments.candidates]
    blocks += [{"effects": [name], "forced": True} for name in arguments.forced]
    # An effect that is declared twice takes the earlier stage.
    stages = (block.get("stage") for block in blocks)
    stage = max((stage for stage in stages if isinstance(stage, int)), default=1)
    blocks += [
        {"effects": [name], "justified": True, "stage": stage} for name in arguments.justified
    ]
    section = plugins.model_section(model, backend, **settings)
    plan = Plan.parse({"model": section, "candidates": blocks, **tables}, "")
    return plan, data, options


def _from_file(
    path: Path, out: Location | None, options: Mapping[str, Any], analysis: Analysis | None = None
) -> Result:
    """Runs a TOML plan, or a JSON file that holds the arguments of `search`."""
    if path.suffix.lower() != ".json":
        return run_plan(read_plan(path), path.parent, None, out, Options(**options), analysis)
    try:
        call = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(call, dict) or not isinstance(call.get("model"), str):
        raise InputError(
            f"{path} does not hold the arguments of a search: `model` must be a formula or a path."
        )
    for key in call.keys() & {"out", "observers"}:
        raise InputError(f"{path}: `{key}` cannot be given in a file. Remove it.")
    if isinstance(call.get("data"), dict):
        call["data"] = frame_of(call["data"], path)
    if call["model"].lower().endswith(".rds"):
        call["model"] = (path.parent / call["model"]).resolve()
    plan, frame, own = _as_plan(**call)
    return run_plan(plan, path.parent, frame, out, Options(**{**options, **own}), analysis)


def _refuse_unknown(command: str, keys: Iterable[str], known: Collection[str]) -> None:
    for key in (key for key in keys if key not in known):
        raise InputError(f"{command}: unknown key {key!r}. {suggestion(key, known)}")


def run(plan: Location, out: Location | None = None, **options: Unpack[RunOptions]) -> Result:
    """Run a plan file. With `out`, write the outputs there, or resume the run that is there."""
    _refuse_unknown("run", options, RunOptions.__annotations__)
    return _from_file(Path(plan), out, options)


def analysis_function(name: str) -> Callable[..., Result]:
    """Makes `covstep.compare` and its like: `run`, with an analysis and its settings."""
    analysis = named(name)

    def function(plan: Location, out: Location | None = None, **given: Any) -> Result:
        _refuse_unknown(name, given, [*analysis.model_fields, *RunOptions.__annotations__])
        own = {key: given.pop(key) for key in analysis.model_fields if key in given}
        return _from_file(Path(plan), out, given, analysis.parse(own, name))

    function.__name__ = name
    function.__doc__ = analysis.__doc__
    function.__module__ = "covstep"
    function.__qualname__ = name
    return function


def report(folder: Location) -> Path:
    """Write a finished run's report.html again."""
    result = load(folder)
    target = Folder(Path(folder), [REPORT])
    try:
        target.publish({REPORT: result.html().encode()}, result.plan_digest)
    finally:
        target.close()
    return Path(folder) / REPORT
