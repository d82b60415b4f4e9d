"""The estimate of the time left, on a clock that the test moves."""

import queue

import pytest

from covstep.reporting import forecast
from covstep.reporting.forecast import Forecast, forecasting, in_words
from covstep.results.rows import StepTable
from covstep.running.finishing import FINISHING


def test_the_time_left_follows_the_pace_of_the_work():
    now = 0
    watch = Forecast(lambda: now)
    assert watch.line() == "checking the model and the data; 0 s so far, time left not yet known"
    watch.covstep_search_started(candidates=10, summary_seconds=30)
    watch.covstep_work_started("fitting", 1)
    now = 10
    watch.covstep_fit_progressed("slowly")
    # Ten candidates at a fifth of the base model's time so far, and the summary.
    assert watch.line() == "fitting, 0 of 1 done (slowly); 10 s so far, at least 50 s left"
    watch.covstep_fit_finished()
    watch.covstep_base_examined()

    watch.covstep_work_started("fitting", 10)
    for now in (13, 16):  # noqa: B007
        watch.covstep_fit_finished()
    assert watch.seconds_left() == 8 * 3 + 30
    now = 40
    rows = tuple({"statistic": drop, "critical_drop": 6} for drop in (30, 20, 9, 7, 1))
    watch.covstep_step_finished(StepTable(1, "forward", 0.01, (*rows, {})))
    watch.covstep_work_started("fitting", 9)
    now = 44
    watch.covstep_fit_finished()
    assert watch.seconds_left() == 8 * 4 + 2 * 30 + 30

    watch.covstep_work_started(FINISHING, 4)
    now = 54
    assert watch.time_left() == "about 20 s left"
    now = 144
    assert watch.time_left() == "about 50 s left"


@pytest.mark.parametrize(("seconds", "words"), [(0.2, "1 s"), (610, "10 min"), (9000, "2.5 h")])
def test_a_time_in_words(seconds, words):
    assert in_words(seconds) == words


def test_lines_come_while_the_run_is_silent_and_stop_when_it_ends(monkeypatch):
    monkeypatch.setattr(forecast, "FIRST_LINE_SECONDS", 0)
    lines = queue.Queue()
    with forecasting(lambda watch: lines.put(watch.line()), 0.001) as watch:
        assert all("so far" in lines.get(timeout=60) for _ in range(3))
        watch.covstep_search_finished()
        assert watch.stopped.is_set()
