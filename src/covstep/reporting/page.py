"""report.html, and the short form that a notebook shows."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from covstep.reporting.chapter import Chapter, present
from covstep.reporting.methods_text import intervals_text, methods_paragraph
from covstep.reporting.numbers import (
    format_ends,
    format_interval,
    format_number,
    format_p,
    format_test,
)
from covstep.reporting.parameters import condition_number, in_natural_units
from covstep.results.record import LEADING, Record


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("covstep.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": format_number, "p": format_p, "test": format_test}
    environment.filters["strongest"] = lambda rows, n: sorted(rows, key=lambda p: -abs(p["r"]))[:n]
    environment.globals |= {"leading": LEADING, "interval": format_interval, "ends": format_ends}
    return environment


def _rows(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _estimates(result: Record) -> list[dict[Any, Any]]:
    """The final model's rows, each beside the base model's row of the same name."""
    table = result.table("estimates")
    base = {row["name"]: row for row in _rows(table[table["model"] == "base"])}
    rows = _rows(result.estimates)
    resampled = (
        _rows(result.tables["stability_estimates"])
        if "stability_estimates" in result.tables
        else []
    )
    bootstrap = {row["name"]: row for row in resampled}
    for row in rows:
        row["natural"] = in_natural_units(row, bootstrap.get(row["name"]))
        row["base"] = before = base.get(row["name"])
        row["before"] = before and in_natural_units(before, None)
        measured = row["kind"] == "variance" and before and before["value"] and result.selected
        row["explained"] = 1 - row["value"] / before["value"] if before and measured else None
    return rows


def notebook(result: Record) -> str:
    return _templates().get_template("answer.html").render(r=result, estimates=_estimates(result))


def page(result: Record, chapters: Sequence[Chapter]) -> str:
    from covstep.reporting.figures import as_data_url, figures

    drawn = figures(result, chapters)
    return (
        _templates()
        .get_template("report.html")
        .render(
            r=result,
            rows=lambda name: _rows(result.table(name)),
            estimates=_estimates(result),
            figures={name: as_data_url(figure) for name, figure in drawn.items()},
            steps=[_rows(rows) for _, rows in result.comparisons.groupby("step")],
            chapters=[
                chapter.template for chapter in present(chapters, result) if chapter.template
            ],
            paragraph=methods_paragraph(result),
            condition=condition_number(result),
            intervals=intervals_text(result),
        )
    )
