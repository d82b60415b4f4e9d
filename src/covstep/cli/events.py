"""A run as JSON, one event a line, for programs that start the command. See docs/from-r.md."""

import json
import math
from collections.abc import Sequence
from typing import Any

from covstep.adapter.hooks import hookimpl
from covstep.reporting.chapter import Chapter
from covstep.reporting.forecast import Forecast
from covstep.reporting.terminal import Terminal, print_line
from covstep.results.rows import StepTable
from covstep.results.search_result import SearchResult
from covstep.rules.fit import Fit


def emit(event: str, **content: Any) -> None:
    print_line(json.dumps({"event": event, **content}))


class Events(Terminal):
    """All that the terminal would show comes as `text`, beside events with the values."""

    def __init__(self, chapters: Sequence[Chapter]) -> None:
        super().__init__(chapters, live=False)

    def write(self, text: str) -> None:
        emit("text", text=text)

    def show_progress(self, forecast: Forecast) -> None:
        emit("progress", seconds_left=forecast.seconds_left())
        super().show_progress(forecast)

    @hookimpl
    def covstep_work_started(self, what: str, count: int) -> None:
        emit("work_started", what=what, count=count)

    @hookimpl
    def covstep_work_finished(self, label: str) -> None:
        emit("work_finished", label=label)

    @hookimpl
    def covstep_fit_finished(self, label: str, fit: Fit) -> None:
        emit("fit_finished", label=label, loglik=_finite(fit.loglik), failure=fit.failure)

    @hookimpl
    def covstep_search_restarted(self, reason: str) -> None:
        emit("restarted", reason=reason)
        super().covstep_search_restarted(reason)

    @hookimpl
    def covstep_step_finished(self, step: StepTable) -> None:
        emit("step", rows=[{key: _finite(v) for key, v in row.items()} for row in step.rows])
        super().covstep_step_finished(step)

    @hookimpl
    def covstep_search_finished(self, result: SearchResult) -> None:
        emit("finished", selected=result.selected, complete=result.complete)
        super().covstep_search_finished(result)


def _finite(value: Any) -> Any:
    """None for NaN and infinity, which JSON cannot hold."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
