"""The data and the inputs of a search, as a reviewer wants them stated."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w

from covstep.adapter.problem import Problem
from covstep.data.findings import bases
from covstep.data.records import Records
from covstep.plan import Plan
from covstep.results.tables import Row

MOST_PAIRED = 200


def endpoints(problem: Problem) -> Iterator[Row]:
    if not (records := problem.records):
        return
    column, subjects = problem.endpoints, records.subjects.codes
    for index, name in enumerate((column and column.levels) or [""]):
        own = subjects[column.values == index] if column else subjects
        yield {"endpoint": name, "subjects": len(np.unique(own)), "observations": len(own)}


def by_subject(records: Records, names: Sequence[str]) -> Any:
    frames = []
    for name in names:
        values, levels = records.by_subject(name), records.columns[name].levels
        content = {"level": np.array(levels)[values.astype(int)]} if levels else {"value": values}
        frames.append(
            pd.DataFrame({"subject": records.subjects.levels, "covariate": name, **content})
        )
    return pd.concat(frames) if frames else []


def covariates(records: Records, names: Sequence[str]) -> Iterator[Row]:
    """Over subjects. One whose level changes counts in each that it has."""
    for name in names:
        row = {"covariate": name, "time_varying": records.varies_within_subjects(name)}
        if levels := records.columns[name].levels:
            counts = zip(levels, records.subjects_per_level(name))
            yield from (row | {"level": level, "subjects": count} for level, count in counts)
            continue
        each, values = records.by_subject(name), records.columns[name].values
        centre = {"mean": each.mean(), "sd": each.std(ddof=1), "median": np.median(each)}
        yield row | {"subjects": len(each), **centre, "min": values.min(), "max": values.max()}


def correlations(records: Records, names: Sequence[str]) -> Iterator[Row]:
    """Over records: Pearson's between numbers, and with a factor the first canonical one."""
    names = names[:MOST_PAIRED]
    spans = dict(zip(names, bases(records, names)))
    for first, second in combinations(names, 2):
        block = spans[first].T @ spans[second]
        if not (records.columns[first].levels or records.columns[second].levels):
            yield {"first": first, "second": second, "r": block[0, 0]}
        elif block.size:
            yield {"first": first, "second": second, "r": np.linalg.norm(block, 2)}


def plan_text(plan: Plan) -> str:
    """What was given, as TOML. An object from Python is named by its type."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: plain(part)
                for key, part in value.items()
                if part is not None and not _is_empty(part)
            }
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, Path):
            return value.as_posix()
        return value if isinstance(value, str | int | float) else f"<{type(value).__name__}>"

    given = plan.model_dump(exclude_unset=True, exclude={"model"})
    text = tomli_w.dumps(plain({"data": {}, "model": plan.model, **given}))
    # It gives each item of a list a line of its own.
    return re.sub(r",\n *", ", ", re.sub(r"(?<=\[)\n +|,\n *(?=\])", "", text))


def _is_empty(value: object) -> bool:
    return isinstance(value, dict) and not value
