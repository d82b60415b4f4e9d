"""How long a run still has to go, from the pace of its work so far."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from covstep.adapter.hooks import hookimpl
from covstep.results.rows import StepTable
from covstep.running.finishing import FINISHING

FIRST_LINE_SECONDS = 3.0
_WARM_SHARE = 0.2
"""About what a fit from its parent's optimum costs, as a share of the base model's."""


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@dataclass
class _Batch:
    """Tasks of one kind that were started together. Times are the clock's."""

    what: str
    count: int
    began: float
    latest: float
    """When a task last ended."""
    done: int = 0
    detail: str = ""
    expected: float = 0.0
    """Its seconds, if its tasks are too unlike for their pace to tell."""


class Forecast:
    """The observer that estimates the time left.

    That is the rest of this batch at its own pace, the steps that are likely to follow, and the
    final model's summary. Of the effects that passed in a forward step, about half go on to enter.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = self._step_began = clock()
        self._batch: _Batch | None = None
        self._candidates = 0
        self._summary_seconds = 0.0
        """What is expected of the final model's summary, until it is under way."""
        self._base_seconds: float | None = None
        self._step_seconds = 0.0
        """How long the latest step took."""
        self._steps_to_come: int | None = None
        """After the one that is under way. None until a step has ended."""
        self.stopped = threading.Event()

    @hookimpl
    def covstep_search_started(self, candidates: int, summary_seconds: float) -> None:
        self._candidates = candidates
        self._summary_seconds = summary_seconds

    @hookimpl
    def covstep_work_started(self, what: str, count: int) -> None:
        self._batch = _Batch(what, count, self._clock(), self._clock())
        if what == FINISHING:
            self._batch.expected = self._summary_seconds
            self._summary_seconds = 0.0
            self._steps_to_come = 0

    @hookimpl
    def covstep_fit_progressed(self, text: str) -> None:
        if self._batch:
            self._batch.detail = text

    @hookimpl
    def covstep_work_finished(self) -> None:
        if batch := self._batch:
            batch.done += 1
            batch.latest = self._clock()
            batch.detail = ""
            if self._base_seconds is None:
                self._base_seconds = (batch.latest - batch.began) / batch.done

    @hookimpl
    def covstep_fit_finished(self) -> None:
        self.covstep_work_finished()

    @hookimpl
    def covstep_base_examined(self) -> None:
        self._step_began = self._clock()

    @hookimpl
    def covstep_step_finished(self, step: StepTable) -> None:
        now = self._clock()
        is_forward = step.direction == "forward"
        self._step_seconds = now - self._step_began
        self._step_began = now
        tested = (row for row in step.rows if row.get("critical_drop") is not None)
        passing = sum(row["statistic"] > row["critical_drop"] for row in tested)
        self._steps_to_come = passing // 2 if is_forward else 0

    @hookimpl
    def covstep_search_finished(self) -> None:
        self.stopped.set()

    def seconds_left(self) -> float | None:
        """None before any work has begun."""
        if not (batch := self._batch):
            return None
        now = self._clock()
        if self._base_seconds is None:
            return (now - batch.began) * self._candidates * _WARM_SHARE + self._summary_seconds
        each = self._base_seconds * _WARM_SHARE
        if batch.done:
            each = (batch.latest - batch.began) / batch.done
        end = batch.latest + (batch.count - batch.done) * each
        if batch.expected:
            end = batch.began + batch.expected
        # A task that is overdue is given half as long again.
        in_batch = max(end - now, (now - batch.latest) / 2)
        return in_batch + (self._steps_to_come or 0) * self._step_seconds + self._summary_seconds

    def time_left(self) -> str:
        """The estimate in words. Before the first step has ended it is only a lower bound."""
        if (seconds := self.seconds_left()) is None:
            return "time left not yet known"
        return f"{'at least' if self._steps_to_come is None else 'about'} {in_words(seconds)} left"

    def line(self) -> str:
        """What the run is doing, for how long it has run, and the time left."""
        batch = self._batch
        if batch is None:
            doing = "checking the model and the data"
        elif batch.done == batch.count:
            doing = "checking the results"
        else:
            doing = f"{batch.what}, {batch.done} of {batch.count} done"
            doing += f" ({batch.detail})" if batch.detail else ""
        return f"{doing}; {in_words(self._clock() - self._began)} so far, {self.time_left()}"


@contextmanager
def forecasting(show: Callable[[Forecast], None], seconds_apart: float) -> Iterator[Forecast]:
    """Calls `show` at intervals until the run ends. It has a thread, since a task can be silent."""
    forecast = Forecast()

    def repeat() -> None:
        wait = FIRST_LINE_SECONDS
        while not forecast.stopped.wait(wait):
            show(forecast)
            wait = seconds_apart

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield forecast
    finally:
        forecast.stopped.set()
        thread.join()
