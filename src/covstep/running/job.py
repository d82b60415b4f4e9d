"""A checked plan with its journal and workers, ready to be searched in one or several ways."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import pluggy

from covstep.adapter.fitter import abilities_of
from covstep.adapter.progress import listening
from covstep.errors import InputError, SearchError
from covstep.running.abilities import Needs, refuse_missing
from covstep.running.driver import Driver
from covstep.running.journal import Journal
from covstep.running.preparing import PreparedSearch
from covstep.running.workers import Host, Lost, Workers


@dataclass(frozen=True)
class Options:
    """How a run is carried out. None of it changes the result."""

    jobs: int | None = None
    scheduler: Any = None
    """A dask scheduler's address, or a dask client."""
    retry_failed: bool = False
    report: bool = True
    observers: Sequence[object] = ()

    def __post_init__(self) -> None:
        if self.jobs is not None and not (isinstance(self.jobs, Integral) and self.jobs >= 1):
            raise InputError(f"jobs must be a whole number, at least 1, not {self.jobs!r}.")
        for name in ("retry_failed", "report"):
            if (value := getattr(self, name)) not in (True, False):
                raise InputError(f"{name} must be true or false, not {value!r}.")
        if isinstance(self.scheduler, int | float | list | dict):
            raise InputError(f"scheduler must be an address or a client, not {self.scheduler!r}.")
        if self.jobs is not None and self.scheduler is not None:
            raise InputError(
                "A scheduler brings its own workers. Give jobs or scheduler, not both."
            )
        if self.scheduler is not None and find_spec("distributed") is None:
            raise InputError("A scheduler needs dask. Install covstep's extra `cluster`.")


@dataclass(frozen=True)
class Job:
    """What a search or an analysis works with."""

    prepared: PreparedSearch
    driver: Driver
    observers: pluggy.HookRelay
    options: Options

    def require(self, needs: Needs) -> None:
        """Refuse what the backend cannot do. One that declares no abilities is asked for them."""
        abilities = self.prepared.problem.abilities
        if abilities is None and needs:
            ((_, found),) = self.driver.workers.run([(abilities_of, ())])
            if isinstance(found, Lost):
                raise SearchError(f"Cannot open the backend: {found.reason}.")
            abilities = found
        refuse_missing(self.prepared.backend, needs, abilities or ())


@contextmanager
def job(
    prepared: PreparedSearch,
    journal: Journal | None,
    observers: pluggy.HookRelay,
    options: Options,
    width: int,
) -> Iterator[Job]:
    """Opens the workers and the driver for the length of the block.

    `width` is how many tasks that are slow for any backend could run at once.
    """
    problem = prepared.problem
    with ExitStack() as stack:
        size = f"{problem.observations:,} observations, " if problem.records else ""
        observers.covstep_search_started(
            title=f"{prepared.backend}: {size}{len(prepared.space.candidates)} candidate effects",
            notes=[*prepared.notes, *(found.text for found in prepared.findings if found.matters)],
            candidates=len(prepared.space.candidates),
            summary_seconds=problem.summary_seconds,
        )
        width = max(width, len(prepared.space.candidates) if problem.slow else 1)
        host = Host(prepared.backend, problem)
        stack.callback(host.close)
        stack.enter_context(listening(lambda text: observers.covstep_fit_progressed(text=text)))
        workers = _workers(stack, host, options, width) if problem.splits else host
        journal = journal if problem.journalled else None
        driver = Driver(
            prepared.space,
            workers,
            journal,
            observers,
            options.retry_failed,
            confirms=True,
            predictions_at_once=min(problem.batch, 3) if problem.slow else None,
        )
        yield Job(prepared, driver, observers, options)


def _workers(stack: ExitStack, host: Host, options: Options, width: int) -> Workers:
    """A cluster if one is given, local processes if they would help, and else this process."""
    if options.scheduler is not None:
        from covstep.running.cluster import cluster

        return stack.enter_context(cluster(host, options.scheduler))
    if (options.jobs or width) > 1:
        from loky import cpu_count

        from covstep.running.local_pool import local_pool

        if (jobs := options.jobs or min(cpu_count(), width)) > 1:
            return stack.enter_context(local_pool(host, jobs))
    return host
