"""Where tasks run. A task is a plain function whose first argument is an open fitter."""

import math
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, as_completed
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol, TypeVar

from threadpoolctl import ThreadpoolController

from covstep.adapter.fitter import Fitter, Request
from covstep.adapter.plugins import adapter
from covstep.adapter.problem import Problem
from covstep.adapter.spare_cores import lending
from covstep.errors import InputError, listing
from covstep.rules.fit import Fit
from covstep.version import __version__

T = TypeVar("T")
Task = tuple[Callable[..., T], tuple[Any, ...]]


@dataclass(frozen=True)
class Lost:
    """In place of a task's result, when it killed every worker that took it."""

    reason: str = "its worker process died, and so did the one that tried again"


class Workers(Protocol):
    """This process, local processes or a cluster."""

    def run(self, tasks: Sequence[Task[T]]) -> Iterator[tuple[int, T | Lost]]:
        """Each task's index and result, as they finish."""

    def fit(self, requests: Sequence[Request]) -> Iterator[tuple[int, Fit | Lost]]: ...


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()


def one_thread() -> AbstractContextManager[Any]:
    """BLAS threads would fight the other workers, and change the last digits of a sum."""
    limit: AbstractContextManager[Any] = _thread_pools().limit(limits=1)
    return limit


@dataclass(frozen=True)
class InlineWorker:
    """One open fitter, in this thread."""

    fitter: Fitter

    def run(self, tasks: Sequence[Task[T]]) -> Iterator[tuple[int, T | Lost]]:
        for index, (function, arguments) in enumerate(tasks):
            yield index, function(self.fitter, *arguments)

    def fit(self, requests: Sequence[Request]) -> Iterator[tuple[int, Fit | Lost]]:
        return enumerate(self.fitter.fit(requests))


class Host:
    """A problem's fitters in one process: opened when first needed, one per busy thread."""

    def __init__(self, backend: str, problem: Problem, version: str = __version__) -> None:
        self._backend = backend
        self.problem = problem
        self._version = version
        self._idle: list[Fitter] = []
        self._opened: list[Fitter] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Host"], tuple[str, Problem, str]]:
        return Host, (self._backend, self.problem, self._version)

    @contextmanager
    def fitter(self) -> Iterator[Fitter]:
        with self._lock:
            fitter = self._idle.pop() if self._idle else None
        fitter = fitter or self._open()
        try:
            yield fitter
        finally:
            self._idle.append(fitter)

    def _open(self) -> Fitter:
        """Opens a fitter, and refuses one that differs from what the problem says."""
        _refuse_other_versions({"covstep": self._version}, {"covstep": __version__})
        fitter: Fitter = adapter(self._backend).covstep_open(problem=self.problem)
        self._opened.append(fitter)
        _refuse_other_versions(self.problem.versions, fitter.versions())
        _refuse_missing_methods(self._backend, self.problem, fitter)
        return fitter

    def close(self) -> None:
        while self._opened:
            self._opened.pop().close()

    def run(self, tasks: Sequence[Task[T]]) -> Iterator[tuple[int, T | Lost]]:
        if tasks:
            with self.fitter() as fitter:
                yield from InlineWorker(fitter).run(tasks)

    def fit(self, requests: Sequence[Request]) -> Iterator[tuple[int, Fit | Lost]]:
        with self.fitter() as fitter:
            yield from InlineWorker(fitter).fit(requests)


def _refuse_other_versions(wanted: Mapping[str, str], found: Mapping[str, str]) -> None:
    for name, version in wanted.items():
        if found.get(name) != version:
            raise InputError(
                f"A worker on {socket.gethostname()} has {name} {found.get(name)}, but the search "
                f"uses {version}. Their fits cannot be compared. Install the same version on both."
            )


def _refuse_missing_methods(backend: str, problem: Problem, fitter: Fitter) -> None:
    """Refuses a fitter that lacks a method of an ability which its backend declares."""
    for ability in problem.abilities or ():
        if not isinstance(fitter, ability):
            lacking = [
                name for name in dir(ability) if name[0] != "_" and not hasattr(fitter, name)
            ]
            raise InputError(
                f"The backend {backend} declares {ability.__name__}, but its fitter has no method "
                f"{listing(lacking)}. Correct the adapter."
            )


HOSTS: dict[str, Host] = {}
"""In a worker process: the searches that it serves, by token."""


def perform(
    token: str, function: Callable[..., T], arguments: tuple[Any, ...], cores: int = 1
) -> T:
    """Runs one task in a worker process, on a fitter of the search with this `token`."""
    with HOSTS[token].fitter() as fitter, one_thread(), lending(cores):
        return function(fitter, *arguments)


def warm_up(fitter: Fitter) -> None:
    getattr(fitter, "warm_up", lambda: None)()


def _fit_all(fitter: Fitter, requests: Sequence[Request]) -> list[Fit]:
    return list(fitter.fit(requests))


@dataclass(frozen=True)
class Remote:
    """Workers behind an executor, each of which already holds the host for `token`."""

    executor: Executor
    token: str
    deaths: tuple[type[BaseException], ...]
    """The errors by which the executor says that a worker has died."""
    count: int
    """Of workers."""
    batch: int
    is_local: bool = False
    """Whether they share a machine, so that a task can use the cores of idle ones."""

    def run(self, tasks: Sequence[Task[T]]) -> Iterator[tuple[int, T | Lost]]:
        # The last tasks may be left running alone. So may the first of a few, which is the longest.
        may_run_alone = {*range(len(tasks))[-self.count :]}
        if len(tasks) <= 2 * self.count:
            may_run_alone = {0}
        futures: dict[Future[Any], int] = {}
        for index, (function, arguments) in enumerate(tasks):
            cores = self.count if self.is_local and index in may_run_alone else 1
            futures[self.executor.submit(perform, self.token, function, arguments, cores)] = index
        try:
            for future in as_completed(futures):
                try:
                    yield futures[future], future.result()
                except self.deaths:
                    yield futures[future], Lost()
        finally:
            for future in futures:
                future.cancel()

    def fit(self, requests: Sequence[Request]) -> Iterator[tuple[int, Fit | Lost]]:
        """Fits in equal batches, dealt in turn, since neighbouring candidates cost alike.

        A batch that kills its worker is tried again one request at a time.
        """
        rounds = math.ceil(len(requests) / (self.count * self.batch))
        count = min(len(requests), rounds * self.count)
        batches = [range(first, len(requests), count) for first in range(count)]
        for number, fits in self.run([(_fit_all, ([requests[i] for i in b],)) for b in batches]):
            batch = batches[number]
            if not isinstance(fits, Lost):
                yield from zip(batch, fits)
            elif len(batch) == 1:
                yield batch[0], fits
            else:
                alone = replace(self, batch=1).fit([requests[i] for i in batch])
                yield from ((batch[index], fit) for index, fit in alone)
