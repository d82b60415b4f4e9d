"""The data and the inputs of a search, as a reviewer wants them stated."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w

from covstep.adapter.problem import Problem
from covstep.data.findings import correlations
from covstep.data.records import Records
from covstep.plan import Plan
from covstep.results.tables import Row

MOST_PAIRED = 200


def endpoints(problem: Problem) -> Iterator[Row]:
    """The rows of endpoints.csv: how many subjects and observations each has."""
    if not (records := problem.records):
        return
    column = problem.endpoints
    subjects = records.subjects.codes
    for index, name in enumerate((column and column.levels) or [""]):
        own = subjects[column.values == index] if column else subjects
        yield {"endpoint": name, "subjects": len(np.unique(own)), "observations": len(own)}


def by_subject(records: Records, names: Sequence[str]) -> pd.DataFrame:
    """subjects.csv: each subject's median or commonest level of each covariate."""
    subjects = np.array(records.subjects.levels, dtype=object)
    values = np.array([records.by_subject(name) for name in names]).reshape(-1, len(subjects))
    labels = np.full(values.shape, "", dtype=object)
    for own, row, name in zip(values, labels, names):
        if levels := records.columns[name].levels:
            row[:] = np.array(levels, dtype=object)[own.astype(int)]
            own[:] = np.nan
    return pd.DataFrame(
        {
            "subject": np.tile(subjects, len(names)),
            "covariate": np.array(names, dtype=object).repeat(len(subjects)),
            "value": values.ravel(),
            "level": labels.ravel(),
        }
    )


def covariates(records: Records, names: Sequence[str]) -> Iterator[Row]:
    """The rows of covariates.csv, over subjects. One whose level changes counts in each."""
    for name in names:
        row = {"covariate": name, "time_varying": records.varies_within_subjects(name)}
        if levels := records.columns[name].levels:
            counts = zip(levels, records.subjects_per_level(name))
            yield from (row | {"level": level, "subjects": count} for level, count in counts)
            continue
        each = records.by_subject(name)
        values = records.columns[name].values
        centre = {"mean": each.mean(), "sd": each.std(ddof=1), "median": np.median(each)}
        yield row | {"subjects": len(each), **centre, "min": values.min(), "max": values.max()}


def pairs(records: Records, names: Sequence[str]) -> pd.DataFrame:
    """correlations.csv: each pair of covariates' correlation over records."""
    shown = np.array(names[:MOST_PAIRED], dtype=object)
    first, second = np.triu_indices(len(shown), 1)
    r = correlations(records, list(shown))[first, second]
    return pd.DataFrame({"first": shown[first], "second": shown[second], "r": r}).dropna()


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
