"""Worker processes on this machine."""

import contextvars
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from loky import BrokenProcessPool, ProcessPoolExecutor

from covstep.adapter.spare_cores import lending
from covstep.running.workers import HOSTS, Host, Remote, perform, warm_up

_TOKEN = "local"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# loky would replace a worker that has grown by 300 MB, which any large study makes it do.
_ENVIRONMENT = _ONE_THREAD | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}


def _initialise_worker(host: Host, parent: int) -> None:
    HOSTS[_TOKEN] = host
    # Ctrl-C reaches the whole process group; the parent decides what becomes of us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """Ends this process when its parent has gone, so that nothing outlives a killed run."""
    with suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _close_host() -> None:
    HOSTS.pop(_TOKEN).close()


class _ProcessWorker:
    """One process in a pool of its own, so that its death costs no other worker's task.

    loky starts it without importing the user's script again, which multiprocessing would do.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._start()

    def _start(self) -> None:
        self.pool = ProcessPoolExecutor(
            1, initializer=_initialise_worker, initargs=(self._host, os.getpid()), env=_ENVIRONMENT
        )
        self.pid = self.pool.submit(os.getpid)
        self.busy = self.pool.submit(perform, _TOKEN, warm_up, ())

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.busy = self.pool.submit(function, *arguments)
        return self.busy.result()

    def replace(self) -> None:
        self.pool.shutdown(wait=False, kill_workers=True)
        self._start()

    def stop(self) -> None:
        with suppress(BrokenProcessPool, TimeoutError, psutil.Error):
            if self.busy.done():
                self.pool.submit(_close_host).result(timeout=5)
            else:
                # Only the worker: its own children then notice, tidy up and leave.
                process = psutil.Process(self.pid.result(timeout=3))
                children = process.children()
                process.kill()
                psutil.wait_procs(children, timeout=2)
        self.pool.shutdown(kill_workers=True)


class _MainWorker:
    """This process as a worker. A slow backend has often warmed up here, in checking the model."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._context = contextvars.copy_context()

    def call(
        self, _: object, token: str, function: Callable[..., Any], arguments: Any, cores: int
    ) -> Any:
        def perform_here() -> Any:
            with self._host.fitter() as fitter, lending(cores):
                return function(fitter, *arguments)

        return self._context.run(perform_here)

    def replace(self) -> None:
        pass

    def stop(self) -> None:
        """Closing the fitter ends its task."""
        self._host.close()


class _LocalExecutor(ThreadPoolExecutor):
    """Runs each task on a free worker, and once more on a new one if that one dies."""

    def __init__(self, host: Host, jobs: int) -> None:
        super().__init__(jobs)
        self._workers: list[_MainWorker | _ProcessWorker] = (
            [_MainWorker(host)] if host.problem.shares_process else []
        )
        self._workers += [_ProcessWorker(host) for _ in range(jobs - len(self._workers))]
        self._free: queue.LifoQueue[_MainWorker | _ProcessWorker] = queue.LifoQueue()
        self._stopping = False
        self._replacing = threading.Lock()
        # The seat that worked last is the warmest, so it works next.
        for worker in reversed(self._workers):
            self._free.put(worker)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._call, fn, *args)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        worker = self._free.get()
        try:
            for last in (False, True):
                try:
                    return worker.call(function, *arguments)
                except BrokenProcessPool:
                    with self._replacing:
                        if self._stopping:
                            raise
                        worker.replace()
                    if last:
                        raise
        finally:
            self._free.put(worker)

    def stop(self) -> None:
        with self._replacing:
            self._stopping = True
        self.shutdown(wait=False, cancel_futures=True)
        with ThreadPoolExecutor(len(self._workers)) as together:
            list(together.map(lambda worker: worker.stop(), self._workers))


@contextmanager
def local_pool(host: Host, jobs: int) -> Iterator[Remote]:
    executor = _LocalExecutor(host, jobs)
    try:
        yield Remote(
            executor, _TOKEN, (BrokenProcessPool,), jobs, host.problem.batch, is_local=True
        )
    finally:
        executor.stop()
