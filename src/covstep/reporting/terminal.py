"""Progress and results in a terminal. Redirected, it is plain lines."""

import os
import re
import sys
import threading
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self

from covstep.adapter.hooks import hookimpl
from covstep.reporting.abridging import extremes, nearest, records
from covstep.reporting.chapter import Chapter, Grid, present
from covstep.reporting.forecast import Forecast
from covstep.reporting.numbers import format_ends, format_number, format_p, format_test
from covstep.results.rows import StepTable
from covstep.results.search_result import LEADING, SearchResult
from covstep.rules.fit import Fit

_PROGRESS_SECONDS = 20
"""Between lines of progress in a log."""
_PRINTING = threading.Lock()
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_NUMERIC = re.compile(r"|[-+]?[\d.,]+(e[-+]?\d+)?%?")


def _printable(text: str) -> str:
    """Control characters in a user's text would steer the terminal."""
    return _CONTROLS.sub("?", text)


def print_line(text: str) -> None:
    try:
        with _PRINTING:
            print(text, flush=True)
    except BrokenPipeError:
        # Whoever was reading has left. The search is worth more than its log.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Terminal:
    """The observer that shows a run."""

    def __init__(self, chapters: Sequence[Chapter] = (), live: bool = True) -> None:
        self._chapters = chapters
        self._live = None
        if live and sys.stdout.isatty():
            from covstep.reporting.live import Live

            self._live = Live()
        self.seconds_apart = 1 if self._live else _PROGRESS_SECONDS
        """How often `show_progress` should be called."""

    def __enter__(self) -> Self:
        if self._live:
            self._live.progress.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._live:
            self._live.progress.stop()

    def say(self, text: str, style: str | None = None) -> None:
        if self._live:
            self._live.say(_printable(text), style)
            return
        self.write(_printable(text))

    def write(self, text: str) -> None:
        print_line(text)

    def table(self, header: Sequence[str], body: Iterable[Sequence[str]]) -> None:
        rows = list(body)
        columns = list(zip(header, *rows))
        right = [all(map(_NUMERIC.fullmatch, column[1:])) for column in columns]
        if self._live:
            self._live.table(header, [list(map(_printable, row)) for row in rows], right)
            return
        widths = [max(map(len, column)) for column in columns]
        line = "".join(f"  {{:{'<>'[side]}{width}}}" for side, width in zip(right, widths))
        self.say("\n".join(line.format(*row).rstrip() for row in (header, *rows)))

    def _advance(self, by: int, **changes: Any) -> None:
        if self._live:
            self._live.progress.update(self._live.task, advance=by, **changes)

    def show_progress(self, forecast: Forecast) -> None:
        if self._live:
            self._advance(0, left=forecast.time_left())
        else:
            self.say(f"progress: {forecast.line()}")

    @hookimpl
    def covstep_search_started(self, title: str, notes: Sequence[str]) -> None:
        self.say(title, "bold")
        for note in notes:
            self.say(f"note: {note}")

    @hookimpl
    def covstep_work_started(self, what: str, count: int) -> None:
        if self._live:
            self._live.progress.reset(
                self._live.task, total=count, description=what, left="", detail=""
            )

    @hookimpl
    def covstep_work_finished(self, label: str) -> None:
        self._advance(1)

    @hookimpl
    def covstep_fit_progressed(self, text: str) -> None:
        self._advance(0, detail=_printable(text)[-60:])

    @hookimpl
    def covstep_fit_finished(self, label: str, fit: Fit) -> None:
        outcome = f"failed: {fit.failure}" if fit.failure else f"-2 loglik {fit.deviance:.3f}"
        self._advance(1)
        if not self._live:
            self.say(f"fit: {label}: {outcome}")

    @hookimpl
    def covstep_base_examined(self, faults: Sequence[str]) -> None:
        for fault in faults:
            self.say(f"attention: {fault}", "yellow")

    @hookimpl
    def covstep_search_restarted(self, reason: str) -> None:
        self.say(f"\nDeciding again from the top, as {reason}.", "yellow")

    @hookimpl
    def covstep_step_finished(self, step: StepTable) -> None:
        level = f", level {step.level:g}" if step.level else ""
        level += f", stage {stage}" if (stage := step.rows[0]["stage"]) else ""
        self.say(f"\nStep {step.number}: {step.direction}{level}", "bold")
        # A screen gets what can be read, and a log gets all.
        rows = nearest(step.rows) if self._live else list(step.rows)
        rows.sort(key=lambda row: row.get("log10_p", 1))
        self.table(
            ["effect", "df", "drop in -2 loglik", "needs", "test", "p", "decision"],
            (
                [
                    row["effect"],
                    format_number(row.get("df"), "d"),
                    format_number(row.get("statistic"), ".2f"),
                    format_number(row.get("critical_drop"), ".2f"),
                    format_test(row),
                    format_p(row.get("log10_p")),
                    row["decision"] if row.get("df") else f"{row['decision']}: {row['reason']}",
                ]
                for row in rows
            ),
        )
        if hidden := len(step.rows) - len(rows):
            self.say(f"  {hidden} more are in comparisons.csv.", "dim")

    @hookimpl
    def covstep_search_finished(self, result: SearchResult) -> None:
        self._subsets(result)
        for found in result.diagnostics:
            if found.kind in LEADING:
                self.say(f"\nattention: {found.message}", "bold yellow")
        self.say(f"\nSelected: {', '.join(result.selected) or 'no effect'}", "bold")
        if result.forced:
            self.say(f"Forced: {', '.join(result.forced)}")
        state = "Complete" if result.complete else "NOT complete"
        self.say(
            f"-2 loglik {-2 * result.loglik:.3f} (base model {-2 * result.base_loglik:.3f}); "
            f"{result.new_fits} new fits, {result.reused_fits} reused.\n{state}: {result.stopped}."
        )
        if result.equations:
            self.say("\n" + "\n".join(f"  {line}" for line in result.equations) + "\n")
        estimates, omitted = extremes(records(result.estimates), "estimates.csv")
        if estimates:
            self.table(
                ["parameter", "kind", "estimate", "median-unbiased", "SE", "95% interval", ""],
                (
                    [
                        row["name"],
                        row["kind"],
                        format_number(row["value"]),
                        format_number(row["median_unbiased"]),
                        format_number(row["se"], ".3g"),
                        format_ends(row["low"], row["high"]),
                        row["interval"],
                    ]
                    for row in estimates
                ),
            )
        for remark in filter(None, [omitted, result.labels.get("standard errors")]):
            self.say(f"  {remark}")
        for chapter in present(self._chapters, result):
            for block in chapter.lines(result):
                if isinstance(block, Grid):
                    self.table(block.header, block.rows)
                else:
                    self.say(block.text, block.style)

    def _subsets(self, result: SearchResult) -> None:
        if len(result.subsets):
            self.say("\nBest model of each size", "bold")
            self.table(
                ["size", "loglik", "AIC", "BIC", "effects"],
                (
                    [str(size), *(format_number(x, ".2f") for x in numbers), effects]
                    for size, effects, *numbers in result.subsets.to_numpy()
                ),
            )
