"""A search's result as the files of a run folder, and back, for every format so far."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w
from pydantic import TypeAdapter, ValidationError

from covstep.data.digest import digest
from covstep.data.plan_files import read_text
from covstep.data.safe_csv import to_csv
from covstep.errors import InputError
from covstep.plan import used_keys
from covstep.results.folder import JOURNAL, RESULT
from covstep.results.search_result import FORMAT, Outcome, SearchResult
from covstep.results.tables import Schema, TableBuilder, Tables, read_csv
from covstep.rules.methods import METHODS
from covstep.running.journal import peek

REPLAY = "replay.toml"
_OUTCOME = TypeAdapter(Outcome)


def as_files(result: SearchResult) -> dict[str, bytes]:
    """By name, the content of every file of the run folder but the report."""
    files = {
        f"{name}.csv": result.files.get(f"{name}.csv") or to_csv(result.tables[name])
        for name in result.tables
    }
    files |= result.files
    summary = _OUTCOME.dump_python(result, mode="json")
    summary["fits"] = {"new": result.new_fits, "reused": result.reused_fits}
    summary["tables"] = sorted(result.tables)
    summary["text_columns"] = {
        name: [
            column for column, kind in result.tables.schemas.get(name, {}).items() if kind == "str"
        ]
        for name in summary["tables"]
    }
    summary["files"] = {name: digest(_as_written(name, files[name])) for name in sorted(files)}
    text = json.dumps(summary, indent=2, ensure_ascii=False) + "\n"
    return {**files, REPLAY: _replay_plan(result), RESULT: text.encode()}


def _as_written(name: str, content: bytes) -> bytes:
    """A file with its line ends as we wrote them. Git and mail programs change those."""
    return content.replace(b"\r\n", b"\n") if name.endswith((".csv", ".R")) else content


def _replay_plan(result: SearchResult) -> bytes:
    """The plan, resolved, for the `recorded` backend over the run's own tables."""

    def given(table: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if value}

    model = {"backend": "recorded", "file": "fits.csv"}
    if result.rules.shortcut:
        model["predictions"] = "predictions.csv"
    if "simulations" in result.tables:
        model["simulations"] = "simulations.csv"
    search = asdict(result.rules) | {"start": result.start, "exclusive": result.exclusive}
    if not search.pop("steered") and METHODS[result.rules.method].takes_steps:
        del search["criterion"]
    screened = result.rules.screen is not None
    blocks = [
        {
            "effects": [e.name],
            "requires": e.requires,
            "forced": e.forced,
            "justified": e.justified and screened,
            "stage": e.stage > 1 and not e.forced and e.stage,
            "subjects": e.subjects,
        }
        for e in result.effects
    ]
    search = {key: value for key, value in used_keys(search).items() if value or key == "seed"}
    plan = {
        "model": model,
        "search": search,
        "candidates": list(map(given, blocks)),
    }
    return tomli_w.dumps(plan).encode()


def table_builders(
    files: Mapping[str, bytes], schemas: Mapping[str, Schema], folder: Path = Path()
) -> dict[str, TableBuilder]:
    """For each CSV among the files, a function that reads it when it is first needed."""
    names = {name.removesuffix(".csv"): name for name in files if name.endswith(".csv")}
    return {
        table: partial(read_csv, files[name], schemas.get(table, {}), folder / name)
        for table, name in names.items()
    }


def read_result(folder: Path, schemas: Mapping[str, Schema]) -> SearchResult:
    """The result in a run folder, with each file checked against its digest.

    Every file is read now, so that a later run in the folder cannot get mixed in.
    """
    path = folder / RESULT
    if not path.is_file():
        raise InputError(f"{folder} holds no finished run: {RESULT} is missing.")
    try:
        summary = json.loads(read_text(path))
        if summary["format"] > FORMAT:
            raise InputError(f"{path} has format {summary['format']}, from a newer covstep.")
        outcome = _OUTCOME.validate_python(summary)
        counts = {"new_fits": summary["fits"]["new"], "reused_fits": summary["fits"]["reused"]}
        digests = (
            _format_1_digests(folder, summary) if outcome.format == 1 else dict(summary["files"])
        )
    except InputError:
        raise
    except (ValueError, ValidationError, KeyError, TypeError):
        raise InputError(f"{path} is not a result that covstep wrote.") from None
    files = {}
    damaged = {}
    for name, expected in digests.items():
        try:
            content = (folder / Path(name).name).read_bytes()
        except OSError as error:
            damaged[name] = f"cannot be read ({error.strerror})"
            continue
        if expected and expected not in (digest(content), digest(_as_written(name, content))):
            damaged[name] = "is not as this run wrote it"
        else:
            files[name] = content
    sources = table_builders(files, schemas, folder)
    for name in (name for name in damaged if name.endswith(".csv")):
        sources[name.removesuffix(".csv")] = partial(_refuse, folder / name, damaged[name])
    exports = {name: content for name, content in files.items() if name[:-4] not in schemas}
    return SearchResult(**vars(outcome), **counts, tables=Tables(sources, schemas), files=exports)


def has_answer(folder: Path, outcome: Outcome) -> bool:
    """Whether the result in the folder has this final model, at this likelihood."""
    try:
        stored = json.loads((folder / RESULT).read_bytes())
        same_fit = math.isclose(stored["loglik"], outcome.loglik, rel_tol=0, abs_tol=1e-3)
        return same_fit and bool(stored["selected"] == outcome.selected)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _refuse(path: Path, problem: str) -> pd.DataFrame:
    raise InputError(
        f"{path} {problem}. Move it away if it is there, and run the same command again: the "
        "journal holds every fit."
    )


def _format_1_digests(folder: Path, summary: Mapping[str, Any]) -> dict[str, str | None]:
    """The files' digests, which format 1 kept in the journal alone.

    Its result.json lists only some of its tables.
    """
    listed = [*summary["tables"], *(["method_effects"] if "methods" in summary["tables"] else [])]
    found: dict[str, str | None] = dict.fromkeys(f"{name}.csv" for name in listed)
    for name, plans in peek(folder / JOURNAL, "file").items():
        ours = [written for written, plan in plans.items() if plan == summary["plan_digest"]]
        if len(ours) == 1 and not name.endswith((".json", ".toml", ".html")):
            found[name] = ours[0]
    return found
