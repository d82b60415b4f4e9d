"""What is shown of tables too long to read. The CSV files are always whole."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import pandas as pd

R = TypeVar("R", bound=Mapping[Any, Any])
MOST_LEVELS = 20
EACH_END = 4
MOST_TESTS = 25
NEAREST = 12
_NOTABLE = ("added", "removed", "undecided")


def records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """A table's rows as dicts, with None for what is missing."""
    cells = table.to_numpy(dtype=object, copy=True)
    cells[pd.isna(cells)] = None
    names = list(table.columns)
    return [dict(zip(names, row)) for row in cells.tolist()]


def extremes(
    rows: Sequence[R], file: str, of: str = "effect", by: str = "value"
) -> tuple[list[R], str]:
    """The rows, with only the lowest and highest of a factor that has many levels.

    Also gives a sentence that says so. Rows are grouped by the column `of`, and ranked `by`
    another.
    """
    groups = defaultdict(list)
    hidden = set[int]()
    sentences = []
    for index, row in enumerate(rows):
        groups[row[of]].append(index)
    for name, own in groups.items():
        if name and len(own) > MOST_LEVELS:
            hidden.update(sorted(own, key=lambda i: rows[i][by] or 0)[EACH_END:-EACH_END])
            sentences.append(
                f"Of {len(own)} rows for {name}, the {EACH_END} lowest and {EACH_END} highest are "
                f"shown; {file} has them all."
            )
    return [row for index, row in enumerate(rows) if index not in hidden], " ".join(sentences)


def nearest(step: Sequence[R]) -> list[R]:
    """Of a long step, the tests that came nearest to moving, and any that are undecided."""
    if len(step) <= MOST_TESTS:
        return list(step)

    def margin(row: R) -> float:
        if row.get("level"):
            return float(row["log10_p"])
        return float((row.get("critical_drop") or 0) - row["statistic"])

    decided = [row for row in step if row.get("statistic") is not None]
    decided.sort(key=margin, reverse=step[0]["direction"] == "backward")
    near = set(map(id, decided[:NEAREST]))
    return [row for row in step if id(row) in near or row["decision"] in _NOTABLE]
