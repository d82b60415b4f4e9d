"""report.html, and the short form that a notebook shows."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from covstep.reporting.abridging import extremes, nearest, records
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
from covstep.results.search_result import LEADING, SearchResult

MOST_PAIRS = 15
"""So many of the most correlated pairs of covariates are shown."""
MOST_TESTS = 1000
"""Past so many tests, long steps are abridged."""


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
    environment.filters |= {"extremes": extremes, "nearest": nearest}
    environment.globals |= {"leading": LEADING, "interval": format_interval, "ends": format_ends}
    return environment


def _estimates(result: SearchResult) -> list[dict[Any, Any]]:
    """The final model's rows, each beside the base model's row of the same name."""
    table = result.table("estimates")
    base = {row["name"]: row for row in records(table[table["model"] == "base"])}
    rows = records(result.estimates)
    resampled = (
        records(result.tables["stability_estimates"])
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


def notebook(result: SearchResult) -> str:
    return _templates().get_template("answer.html").render(r=result, estimates=_estimates(result))


def page(result: SearchResult, chapters: Sequence[Chapter]) -> str:
    from covstep.reporting.figures import as_data_url, figures
    from covstep.reporting.model_figures import MOST_PANELS, MOST_POINTS
    from covstep.reporting.style import MOST_ROWS

    drawn = figures(result, chapters)
    tests = records(result.comparisons)
    pairs = result.table("correlations")
    return (
        _templates()
        .get_template("report.html")
        .render(
            r=result,
            most={"panels": MOST_PANELS, "points": MOST_POINTS, "rows": MOST_ROWS},
            rows=cache(lambda name: records(result.table(name))),
            pairs=records(pairs.iloc[(-pairs["r"].abs()).argsort(kind="stable")[:MOST_PAIRS]]),
            estimates=_estimates(result),
            figures={name: as_data_url(figure) for name, figure in drawn.items()},
            steps=[list(step) for _, step in groupby(tests, itemgetter("step"))],
            long=len(tests) > MOST_TESTS,
            chapters=[
                chapter.template for chapter in present(chapters, result) if chapter.template
            ],
            paragraph=methods_paragraph(result),
            condition=condition_number(result),
            intervals=intervals_text(result),
        )
    )
