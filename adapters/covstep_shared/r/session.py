"""One R subprocess: started when needed, timed, killed from outside, and replaced."""

import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import psutil

from covstep.adapter import Backend, InputError, SearchError, Study

# R's model packages free little, so a process that has grown by this much is replaced.
GROWTH_BYTES = 200 * 2**20
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class RError(Exception):
    """R raised an error, and lives on."""


class RLost(Exception):
    """R crashed, quit or ran out of time."""


def _environment() -> dict[str, str]:
    """The environment for R. Unless one is chosen, the R beside this Python comes first."""
    environment = dict(os.environ)
    beside = Path(sys.executable).parent
    if chosen := environment.get("COVSTEP_R_HOME"):
        return _with_chosen_r(environment, Path(chosen), beside)
    if not shutil.which("R", path=beside):
        return environment
    environment["PATH"] = f"{beside}{os.pathsep}{environment.get('PATH', '')}"
    if not Path(environment.get("R_HOME", beside)).is_relative_to(beside.parent):
        # Another R started us, and its settings would point ours at its libraries.
        foreign = ("R_", "LD_LIBRARY_PATH")
        environment = {k: v for k, v in environment.items() if not k.startswith(foreign)}
    # Otherwise rpy2 starts R once more, only to ask.
    home = beside.parent / "lib/R"
    return {"R_HOME": str(home), **environment} if home.is_dir() else environment


def _with_chosen_r(environment: dict[str, str], home: Path, beside: Path) -> dict[str, str]:
    """The environment for the R at `home`, as when the R package has called us."""
    first = {"PATH": home / "bin"}
    if not home.is_relative_to(beside.parent):
        # rpy2 may have been built for another R, which its ABI mode does not mind.
        environment["RPY2_CFFI_MODE"] = "ABI"
        if (home.parent.parent / "conda-meta").is_dir():
            # Otherwise this Python loads the system's C++ library first, which is too old for it.
            first["LD_LIBRARY_PATH"] = home.parent
    for name, folder in first.items():
        environment[name] = os.pathsep.join(filter(None, [str(folder), environment.get(name)]))
    return environment | {"R_HOME": str(home)}


def obstacle() -> str:
    """Why R cannot be started here. Empty if it can."""
    if find_spec("rpy2") is None:
        return "rpy2 is not installed"
    if not shutil.which("R", path=_environment().get("PATH")) and "R_HOME" not in os.environ:
        return "R is not on PATH"
    return ""


class Session:
    """Calls the functions that folders of .R files define."""

    def __init__(self, *packages: str) -> None:
        """The files are in the folder R of each of these Python packages."""
        self._packages = packages
        self.warnings: list[str] = []
        """R's warnings in the last call."""
        self.starts = 0
        """How many times R has been started."""
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.Queue[Any] = queue.Queue()
        self._scratch: Path | None = None
        self._deadline: float | None = None
        self._initial_bytes = 0
        self._closed = False

    def __reduce__(self) -> tuple[type["Session"], tuple[str, ...]]:
        """A copy sent to a worker starts its own R."""
        return Session, self._packages

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def call(self, function: str, **arguments: Any) -> Any:
        """Calls an R function, and starts R first if need be. See worker.py for the conversions."""
        pipe = (self._process or self._start()).stdin
        assert pipe is not None
        wait = None if self._deadline is None else max(0.0, self._deadline - time.monotonic())
        try:
            pickle.dump((function, arguments), pipe)
            pipe.flush()
            reply = self._replies.get(timeout=wait)
        except queue.Empty:
            self._discard()
            raise RLost("it passed its time limit") from None
        except (OSError, ValueError):
            reply = None
        except BaseException:
            self._discard()
            raise
        if reply is None:
            message = self._last_log_line()
            self._discard()
            raise RLost(f"R ended unexpectedly ({message})")
        self.warnings = [" ".join(text.split()) for text in reply["warnings"]]
        if "error" in reply:
            raise RError(" ".join(reply["error"].split()))
        return reply["value"]

    @contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """Gives the calls in the block `seconds` in all, after which R is killed.

        The clock of a limit around this one stands still meanwhile.
        """
        began = time.monotonic()
        outer = self._deadline
        self._deadline = began + seconds
        try:
            yield
        finally:
            self._deadline = outer and outer + time.monotonic() - began

    def check_limit(self) -> None:
        """Raises as `call` would if time is up, for long work that makes no call to R."""
        if self._closed:
            raise SearchError("The search was stopped.")
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise RLost("it passed its time limit")

    def recycle_if_grown(self) -> None:
        """Stops an R that has grown too large. The next call starts another."""
        if self._process is None:
            return
        with suppress(psutil.Error):
            size = psutil.Process(self._process.pid).memory_info().rss
            self._initial_bytes = self._initial_bytes or size
            if size > self._initial_bytes + max(GROWTH_BYTES, self._initial_bytes // 3):
                # The scratch folder stays, and with it the compiled models.
                self._kill()

    def restart(self) -> None:
        """The next call gets a new R, in an empty folder."""
        self._discard()

    def close(self) -> None:
        self._closed = True
        self._discard()

    def _start(self) -> "subprocess.Popen[bytes]":
        if self._closed:
            raise SearchError("The search was stopped.")
        self._scratch = scratch = self._scratch or Path(tempfile.mkdtemp(prefix="covstep-r-"))
        scripts = [str(files(package) / "R") for package in self._packages]
        self.starts += 1
        environment = {
            **_environment(),
            **dict.fromkeys(_THREAD_LIMITS, "1"),
            # From its small default heap, R grows only by many slow collections.
            "R_NSIZE": "5M",
            "R_VSIZE": "128M",
            "TMPDIR": str(scratch),
        }
        with (scratch / "log").open("wb") as log:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    str(Path(__file__).with_name("worker.py")),
                    str(scratch),
                    *scripts,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                # R would swallow Ctrl-C. The parent gets it, and kills R.
                start_new_session=True,
            )
        self._process = process
        self._replies = queue.Queue()
        threading.Thread(target=_relay, args=(process.stdout, self._replies), daemon=True).start()
        return process

    def _last_log_line(self) -> str:
        with suppress(OSError):
            log = (self._scratch / "log").read_text(errors="replace") if self._scratch else ""
            if lines := [line.strip() for line in log.splitlines() if line.strip()]:
                return lines[-1][-200:]
        return "it left no message"

    def _kill(self) -> None:
        process = self._process
        self._process = None
        self._initial_bytes = 0
        if process is None:
            return
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()
        with suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()

    def _discard(self) -> None:
        """Kills R and removes its folder, where it may have left a lock or half a library."""
        self._kill()
        scratch = self._scratch
        self._scratch = None
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)


def started(
    study: Study, engine: str, advice: str, *packages: str
) -> tuple[Session, dict[str, str]]:
    """A session that lasts as long as the study, and the versions of its R packages."""
    session = Session(*packages)
    study.cleanup.callback(session.close)
    try:
        return session, session.call("versions")
    except (RError, RLost) as error:
        raise InputError(f"{engine} cannot start: {error}. {advice}") from None


def probe(package: str, summary: str, advice: str, thorough: bool) -> Backend:
    """Whether a backend that needs R can run. If `thorough`, its packages are loaded to see."""
    if (cause := obstacle()) or not thorough:
        return Backend(summary, cause and f"{cause}. {advice}")
    with closing(Session(package)) as session:
        try:
            found = session.call("versions")
        except (RError, RLost) as error:
            return Backend(summary, f"{error}. {advice}")
    return Backend(f"{summary}; " + ", ".join(" ".join(pair) for pair in found.items()))


def _relay(pipe: IO[bytes], replies: "queue.Queue[Any]") -> None:
    """Moves R's replies to a queue, which can be waited on with a timeout. None ends them."""
    with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(pipe))
    replies.put(None)
