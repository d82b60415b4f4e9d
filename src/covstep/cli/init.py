"""`covstep init`: a commented plan from a model's parameters and a file's columns."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w

from covstep.adapter import plugins
from covstep.adapter.hooks import Draft, Outline
from covstep.adapter.problem import Study
from covstep.data.codes import missing_codes, refuse_codes
from covstep.data.columns import Column, Floats, read_covariate, read_identifier, read_numbers
from covstep.data.records import MOST_CODES
from covstep.errors import InputError
from covstep.plan import DataSection

MOST_LEVELS = 20
_SEARCH = """\
method = "stepwise"  # or "forward", "backward", "scm", "best_subset"
enter = 0.05  # an effect enters when p is below this
stay = 0.05  # and stays while p is below this
# test = "chisq"  # if your analysis plan prescribes drops such as 3.84 and 6.63"""
_FLAG = re.compile(
    r"c|(\w*_)?(flag|flg|excl\w*|ignore|outlier|b[lq]{2}|l?loq|comments?)\d*(_\w*)?", re.IGNORECASE
)
_NUMBERING = re.compile(
    r"(row|rec|record|line|seq|obs|index)_?(id|no|nr|num|number)?|num|ref", re.IGNORECASE
)


def write_plan(
    file: Path | None,
    model: Path | str | None,
    out: Path,
    encoding: str,
    sheet: str | None,
    nonmem: Path | None,
    family: str | None,
) -> None:
    """Writes a plan. Unless a file says which, every plausible column is a candidate."""
    if out.exists():
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
    if family and not model:
        raise InputError("--family goes with --formula.")
    given = (
        plugins.model_section(model, None, **({"family": family} if family else {}))
        if model
        else {}
    )
    section = {key: value for key, value in given.items() if key != "backend"}
    options = DataSection(path=file, encoding=encoding, sheet=sheet)
    backend, draft, options = _draft(section, options, nonmem)
    backend = given.get("backend", backend)
    if not backend:
        raise InputError("Give a control stream, or the base model with --model or --formula.")
    section = {**section, **draft.tables.get("model", {})}
    options = options.model_copy(update=draft.tables.get("data", {}))

    def relative(keys: Mapping[str, object]) -> dict[str, object]:
        paths = {key: path for key, path in keys.items() if isinstance(path, Path)}
        return {
            **keys,
            **{k: Path(os.path.relpath(p, out.parent)).as_posix() for k, p in paths.items()},
        }

    proposal = None
    if "candidates" not in draft.tables:
        proposal = _propose(backend, Study(section, [], options), draft.unused)
    data_keys = relative(options.model_dump(exclude_defaults=True))
    lines = _lines(data_keys, relative({"backend": backend, **section}), draft, proposal)
    try:
        with out.open("x", encoding="utf-8") as written:
            written.write("\n".join(filter(None, lines)) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None


def _draft(
    section: Mapping[str, Any], options: DataSection, nonmem: Path | None
) -> tuple[str, Draft, DataSection]:
    """The backend and draft of whichever file is another tool's, and the `[data]` that is left."""
    no_file = options.model_copy(update={"path": None})
    files = [(nonmem, options), (options.path, no_file), (section.get("file"), options)]
    for file, left in files:
        # Beside a model, a file is its data unless it names a search.
        is_data = section and left is no_file and file and file.suffix.lower() != ".scm"
        is_own = file == section.get("file")
        if (
            file
            and not is_data
            and (found := plugins.draft(file, Study({} if is_own else section, [], left)))
        ):
            return *found, left
    return "", Draft({}), options


@dataclass(frozen=True)
class _Proposal:
    """The columns that may be covariates."""

    parameters: Sequence[str]
    covariates: list[str] = field(default_factory=list)
    codes: list[str] = field(default_factory=list)
    """Those of them that look like codes for groups."""
    left_out: dict[str, str] = field(default_factory=dict)
    """By each other column, why."""


def _toml(**keys: object) -> str:
    return tomli_w.dumps(keys).strip()


def _comment(text: str) -> str:
    return "# " + "".join(c if c.isprintable() else " " for c in text)


def _obstacle(column: Column, subjects: Column, outline: Outline) -> str:
    """Why a column is not proposed, or "". With gaps, the plan would not run as it stands."""
    gaps = np.isnan(column.values)
    if outline.carries:
        gaps &= ~np.isin(subjects.values, subjects.values[~gaps])
    if gaps.any():
        return f"{gaps.sum()} values are missing; to use it, choose `missing` above"
    if len(column.levels or ()) > min(MOST_LEVELS, max(2, len(subjects.levels or ()) // 2)):
        return f"it has {len(column.levels or ())} levels"
    return "it is constant" if np.nanmin(column.values) == np.nanmax(column.values) else ""


def _bookkeeping(name: str, column: Column, response: Floats | None) -> str:
    """Why a column is no covariate at all, or ""."""
    values = column.values
    known = ~np.isnan(column.values)
    if _FLAG.fullmatch(name):
        return "it looks like a flag; to leave out its rows, use `ignore`"
    if _NUMBERING.fullmatch(name) or ((np.diff(values) > 0).all() and not (values % 1).any()):
        return "it numbers the records"
    if column.levels is not None or response is None:
        return ""
    # Doses have a DV of 0, and often a 0 in its logarithm too.
    seen = known & (np.nan_to_num(response) != 0)
    ranks = pd.DataFrame({"own": values[seen], "response": response[seen]}).rank()
    if ranks["own"].nunique() > 5 and abs(ranks["own"].corr(ranks["response"])) > 0.999:
        return "it is a copy or a transform of the response"
    return ""


def _propose(backend: str, study: Study, unused: Sequence[str]) -> _Proposal:
    with study.cleanup:
        outline = plugins.adapter(backend).covstep_outline(study=study)
    if outline is None:
        raise InputError(f"The {backend} backend cannot propose a plan. Write one by hand.")
    if not (outline.table or study.data.path):
        raise InputError("Give the data file, or a control stream with --nonmem.")
    table = outline.table or study.table()
    taken = {index for name in (*outline.taken, *unused) for index in table.matches(name)}
    subjects = read_identifier(table, outline.subject)
    response = None
    if outline.response:
        with suppress(InputError):
            response = read_numbers(table, outline.response).values
    proposal = _Proposal(outline.parameters)
    for index, name in enumerate(table.names):
        if not name or index in taken:
            continue
        try:
            column = read_covariate(table, name, False, missing_codes(table, name, study.data))
            refuse_codes(table, name, column, study.data)
        except InputError as error:
            proposal.left_out[name] = str(error).removesuffix(".")
            continue
        if reason := _obstacle(column, subjects, outline) or _bookkeeping(name, column, response):
            proposal.left_out[name] = reason
            continue
        proposal.covariates.append(name)
        values = np.unique(column.values[~np.isnan(column.values)])
        if not column.levels and 2 < len(values) <= MOST_CODES and (values % 1 == 0).all():
            proposal.codes.append(name)
    return proposal


def _lines(
    data_keys: Mapping[str, object],
    model_keys: Mapping[str, object],
    draft: Draft,
    proposal: _Proposal | None,
) -> Iterator[str]:
    """The plan's text, a few lines at a time."""

    def remarks(table: str) -> Iterator[str]:
        return map(_comment, draft.remarks.get(table, ()))

    yield "# Paths are relative to this file. `covstep check` shows what it would do."
    yield from ("[data]", _toml(**data_keys), *remarks("data"))
    if proposal and (codes := ", ".join(proposal.codes)):
        yield _comment(f"These look like codes for groups; list those that are: {codes}")
    if "categorical" not in data_keys:
        yield "categorical = []  # text columns are categorical by themselves"
    if "missing" not in data_keys:
        yield 'missing = "stop"  # or "drop", "impute"'
    yield from ("\n[model]", _toml(**model_keys), *remarks("model"))
    yield from (
        "\n[search]",
        _toml(**draft.tables.get("search", {})) or _SEARCH,
        *remarks("search"),
    )
    for block in draft.tables.get("candidates", ()):
        yield f"\n[[candidates]]\n{_toml(**block)}"
    yield from remarks("candidates")
    if proposal:
        yield from _proposed(proposal)


def _proposed(proposal: _Proposal) -> Iterator[str]:
    block = ["[[candidates]]"]
    if proposal.parameters:
        block += _toml(parameters=list(proposal.parameters)).splitlines()
        block.append('# forms = ["power"]  # or "exponential", "linear", "hinge"')
    block.append(_toml(covariates=proposal.covariates))
    if proposal.covariates:
        yield "\n# Keep only what is plausible: each candidate is another chance of a false find."
        yield from block
    else:
        yield "\n# No column is proposed. To search one, even of the base model's, fill this in."
        yield from map(_comment, block)
    yield from (_comment(f"Left out: {name}: {why}.") for name, why in proposal.left_out.items())
