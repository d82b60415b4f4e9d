"""Real signals and real write failures."""

import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

import covstep
from support import EXAMPLES, alive, command, contents, wait_for

PLAN = EXAMPLES / "overlap/search.toml"
# A run that stops at its n-th stored fit and says so, until it is signalled or its input closes.
PAUSING = """
import sys, covstep, covstep.cli.commands, covstep.reporting.terminal
count = iter(range(int(sys.argv.pop(1)) - 1, -99, -1))
@covstep.hookimpl
def pause(self):
    if next(count) == 0:
        print("paused", flush=True)
        sys.stdin.read()
covstep.reporting.terminal.Terminal.covstep_fit_finished = pause
covstep.cli.commands.main()
"""
# Each run is a fork, to spare the imports. It dies at its n-th commit, flush, removal or rename.
DYING = """
import os, signal, sys, itertools, covstep.api, covstep.adapter.plugins
covstep.adapter.plugins.adapter("mixedlm")
def die_at(n):
    count = itertools.count(1)
    def watch(frame, event, function):
        if event == "c_call" and function.__qualname__ in WRITES and next(count) == n:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(watch)
WRITES = ("Connection.executemany", "fsync", "unlink", "replace")
class Announcer:
    @covstep.hookimpl
    def covstep_fit_finished(self):
        print(n, flush=True)
for n in range(1, 200, 3):
    if not (pid := os.fork()):
        die_at(n)
        covstep.run(sys.argv[1], f"{sys.argv[2]}/{n}", report=False, observers=[Announcer()])
        os._exit(0)
    if not os.waitpid(pid, 0)[1]:
        break
"""


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    return covstep.run(PLAN, out, report=False).new_fits, contents(out)


@pytest.fixture
def paused(tmp_path):
    def start(fits, *options):
        arguments = [fits, "run", PLAN, "--out", tmp_path, "--no-report", *options]
        run = subprocess.Popen(
            [sys.executable, "-c", PAUSING, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            text=True,
            start_new_session=True,
        )
        started.append(run)
        assert "paused\n" in iter(run.stdout.readline, "")
        return run, psutil.Process(run.pid).children(recursive=True)

    started = []
    yield start
    for run in started:
        run.kill()


def test_kill_9_at_any_write_loses_nothing_and_leaves_no_torn_file(undisturbed, tmp_path):
    total, expected = undisturbed
    announced = subprocess.check_output([sys.executable, "-c", DYING, PLAN, tmp_path], text=True)
    folders = sorted(tmp_path.iterdir(), key=lambda path: int(path.name))
    kept, partly_written = [], 0
    for out in folders:
        left = {name: text for name, text in contents(out).items() if name in expected}
        assert left == {name: expected[name] for name in left}
        assert "result.json" not in left or left == expected
        partly_written += 0 < len(left) < len(expected)
        kept.append(covstep.run(PLAN, out, report=False).reused_fits)
        assert contents(out) == expected
    assert kept == [announced.split().count(out.name) for out in folders]
    assert 0 == kept[0] < kept[2] < kept[-1] == total
    assert len(folders) > 10
    assert partly_written


def test_a_folder_in_use_is_refused_and_a_killed_run_leaves_no_lock_or_worker(paused, tmp_path):
    run, workers = paused(4, "--jobs", 2)
    with pytest.raises(covstep.InputError, match="in use"):
        covstep.run(PLAN, tmp_path)
    run.kill()
    run.wait()
    assert covstep.run(PLAN, tmp_path, report=False).reused_fits == 4
    assert len(workers) >= 2
    wait_for(lambda: not alive(workers))


def test_ctrl_c_stops_the_workers_and_says_how_to_resume(paused, undisturbed, tmp_path):
    run, workers = paused(3, "--jobs", 2)
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait() == 130
    message = run.stderr.read()
    assert f"covstep run {PLAN} --out {tmp_path}" in message
    assert "Traceback" not in message
    wait_for(lambda: not alive(workers))
    assert covstep.run(PLAN, tmp_path, report=False).reused_fits == 3
    assert contents(tmp_path) == undisturbed[1]


def test_killed_workers_are_replaced_and_change_nothing(paused, undisturbed, tmp_path):
    run, children = paused(2, "--jobs", 2)
    workers = [child for child in children if "tracker" not in " ".join(child.cmdline())]
    assert len(workers) == 2
    for worker in workers:
        assert worker.environ()["OPENBLAS_NUM_THREADS"] == "1"
        worker.kill()
    assert (run.communicate()[1], run.returncode) == ("", 0)
    assert contents(tmp_path) == undisturbed[1]


def test_a_write_that_fails_is_explained_and_the_run_resumes(undisturbed, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))

    done = command("run", PLAN, "--out", tmp_path, "--no-report", preexec_fn=limit)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "Cannot write" in done.stderr
    assert covstep.run(PLAN, tmp_path, report=False).reused_fits == done.stdout.count("fit: ") > 0
    assert contents(tmp_path) == undisturbed[1]


def test_a_full_disk_while_publishing_keeps_the_earlier_outputs(undisturbed, tmp_path):
    covstep.run(PLAN, tmp_path, report=False)
    (tmp_path / ".residuals.csv.covstep-partial").symlink_to("/dev/full")
    with pytest.raises(covstep.SearchError, match=r"residuals\.csv.*No space left"):
        covstep.run(PLAN, tmp_path, report=False)
    assert contents(tmp_path) == undisturbed[1]
