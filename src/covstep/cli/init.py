"""`covstep init`: a commented plan from a model's parameters and a file's columns."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from covstep.adapter import plugins
from covstep.adapter.hooks import Outline
from covstep.adapter.problem import Study
from covstep.cli.nonmem import ControlStream
from covstep.data.codes import missing_codes, refuse_codes
from covstep.data.columns import Column, Floats, read_covariate, read_identifier, read_numbers
from covstep.data.records import MOST_CODES
from covstep.data.table import Table
from covstep.errors import InputError
from covstep.plan import DataSection

MOST_LEVELS = 20
_FLAG = re.compile(
    r"c|(\w*_)?(flag|flg|excl\w*|ignore|outlier|b[lq]{2}|l?loq|comments?)\d*(_\w*)?", re.IGNORECASE
)
_NUMBERING = re.compile(
    r"(row|rec|record|line|seq|obs|index)_?(id|no|nr|num|number)?|num|ref", re.IGNORECASE
)


def write_plan(
    data: Path | None,
    model: object,
    out: Path,
    encoding: str,
    sheet: str | None,
    nonmem: Path | None,
    family: str | None,
) -> None:
    """Writes a plan for the model, with every plausible column as a candidate."""
    if out.exists():
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
    section = dict(plugins.model_section(model, None, **({"family": family} if family else {})))
    backend = section.pop("backend")
    options = DataSection(path=data, encoding=encoding, sheet=sheet)
    stream = ControlStream(nonmem or Path())
    if nonmem:
        options.refuse("--nonmem", "sheet")
        options = stream.section(data, encoding)
    study = Study(section, [], options)
    with study.cleanup:
        outline = plugins.adapter(backend).covstep_outline(study=study)
    if outline is None:
        raise InputError(f"The {backend} backend cannot propose a plan. Write one by hand.")

    def relative(value: object) -> object:
        return (
            Path(os.path.relpath(value, out.parent)).as_posix()
            if isinstance(value, Path)
            else value
        )

    model_keys = {"backend": backend, **{key: relative(value) for key, value in section.items()}}
    given = options.model_dump(exclude_defaults=True) | {"path": relative(options.path)}
    text = "\n".join(_lines(study.table(), options, outline, given, model_keys, stream)) + "\n"
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None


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


def _lines(
    table: Table,
    options: DataSection,
    outline: Outline,
    data_keys: dict[str, object],
    model_keys: dict[str, object],
    stream: ControlStream,
) -> Iterator[str]:
    """The plan's text, a few lines at a time."""
    taken = {index for name in (*outline.taken, *stream.dropped) for index in table.matches(name)}
    subjects = read_identifier(table, outline.subject)
    response = None
    if outline.response:
        with suppress(InputError):
            response = read_numbers(table, outline.response).values
    proposed = []
    left_out = {}
    codes = []
    for index, name in enumerate(table.names):
        if not name or index in taken:
            continue
        try:
            column = read_covariate(table, name, False, missing_codes(table, name, options))
            refuse_codes(table, name, column, options)
        except InputError as error:
            left_out[name] = str(error).removesuffix(".")
            continue
        if reason := _obstacle(column, subjects, outline) or _bookkeeping(name, column, response):
            left_out[name] = reason
            continue
        proposed.append(name)
        values = np.unique(column.values[~np.isnan(column.values)])
        if not column.levels and 2 < len(values) <= MOST_CODES and (values % 1 == 0).all():
            codes.append(name)
    if not proposed:
        reasons = "".join(f" {name}: {reason}." for name, reason in left_out.items())
        raise InputError(f"{table.source} has no column to propose as a candidate.{reasons}")

    yield "# Paths are relative to this file. `covstep check` shows what it would do."
    yield f"[data]\n{_toml(**data_keys)}"
    yield from map(_comment, stream.remarks)
    if codes:
        yield _comment(f"These look like codes for groups; list those that are: {', '.join(codes)}")
    yield "categorical = []  # text columns are categorical by themselves"
    yield 'missing = "stop"  # or "drop", "impute"'
    yield f"\n[model]\n{_toml(**model_keys)}"
    yield '\n[search]\nmethod = "stepwise"  # or "forward", "backward", "scm", "best_subset"'
    yield "enter = 0.05  # an effect enters when p is below this"
    yield "stay = 0.05  # and stays while p is below this"
    yield '# test = "chisq"  # if your analysis plan prescribes drops such as 3.84 and 6.63'
    yield "\n# Keep only what is plausible: each candidate is another chance of a false find."
    yield "[[candidates]]"
    if outline.parameters:
        yield _toml(parameters=list(outline.parameters))
        yield '# forms = ["power"]  # or "exponential", "linear", "hinge"'
    yield _toml(covariates=proposed)
    yield from (_comment(f"Left out: {name}: {reason}.") for name, reason in left_out.items())
