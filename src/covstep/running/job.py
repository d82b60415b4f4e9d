"""A checked plan, with its folder and workers, ready to be searched in one or several ways."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
import pluggy

from covstep import plugins
from covstep.data.findings import Finding, findings
from covstep.digest import digest
from covstep.errors import InputError
from covstep.fitter import Problem, Study
from covstep.plan import Plan
from covstep.rules.effects import Space
from covstep.rules.methods import check_rules
from covstep.rules.walk import Rules
from covstep.running.driver import Driver
from covstep.running.folder import Folder
from covstep.running.workers import Host, Workers, one_thread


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
        if self.jobs is not None and self.jobs < 1:
            raise InputError(f"jobs must be at least 1, not {self.jobs}.")
        if self.scheduler is not None and find_spec("distributed") is None:
            raise InputError("A scheduler needs dask. Install covstep's extra `cluster`.")


@dataclass(frozen=True)
class Checked:
    plan: Plan
    problem: Problem
    space: Space
    rules: Rules

    @property
    def backend(self) -> str:
        return str(self.plan.model["backend"])

    @cached_property
    def findings(self) -> list[Finding]:
        records = self.problem.records
        return findings(records, self.space.effects.values()) if records else []

    @property
    def notes(self) -> tuple[str, ...]:
        """What was done to the user's input."""
        return (*(self.problem.records.notes if self.problem.records else ()), *self.problem.notes)

    @cached_property
    def identity(self) -> dict[str, str]:
        """What every fit in one folder must share, by the names that a refusal uses."""
        problem = self.problem
        identity = {"backend": self.backend, **problem.identity}
        identity |= {f"{name} version": version for name, version in problem.versions.items()}
        if records := problem.records:
            identity["set of records"] = records.subjects.digest()
            identity |= {f"column {name}": c.digest() for name, c in records.columns.items()}
        return identity

    @cached_property
    def fingerprint(self) -> str:
        """Two plans with the same fingerprint give the same result."""
        effects = [
            (e.name, e.definition, sorted(e.requires), e.forced, e.justified)
            for e in self.space.effects.values()
        ]
        start = sorted(self.space.start)
        return digest(self.identity, effects, self.space.groups, start, repr(self.rules))


@contextmanager
def checked(
    plan: Plan, folder: Path, frame: pd.DataFrame | None = None, strata: str | None = None
) -> Iterator[Checked]:
    """Everything that can be refused is refused here, before any fit."""
    model = dict(plan.model)
    hooks = plugins.adapter(model.pop("backend"))
    study = Study(model, plan.candidates, plan.data, folder, frame, strata)
    with study.cleanup, one_thread():
        problem: Problem = hooks.covstep_prepare(study=study)
        space = Space(problem.effects, plan.search.exclusive, plan.search.start)
        rules = plan.search.rules()
        check_rules(space, rules)
        yield Checked(plan, problem, space, rules)


@dataclass(frozen=True)
class Job:
    study: Checked
    driver: Driver
    folder: Folder | None
    observers: pluggy.HookRelay
    options: Options


@contextmanager
def job(
    study: Checked, out: str | Path | None, files: Iterable[str], options: Options, width: int = 0
) -> Iterator[Job]:
    """`width` is how many tasks that are slow for any backend could run at once."""
    problem = study.problem
    with ExitStack() as stack:
        folder = None
        if out is not None:
            folder = Folder(Path(out), [*files, *problem.exports], durable=problem.slow)
            stack.callback(folder.close)
            folder.claim(study.identity if problem.journalled else {"backend": study.backend})
        observers = plugins.observers(options.observers)
        size = f"{len(problem.records):,} records, " if problem.records else ""
        observers.covstep_search_started(
            title=f"{study.backend}: {size}{len(study.space.candidates)} candidate effects",
            notes=[*study.notes, *(found.text for found in study.findings if found.matters)],
        )
        width = max(width, len(study.space.candidates) if problem.slow else 1)
        host = Host(study.backend, problem)
        stack.callback(host.close)
        workers = _workers(stack, host, options, width) if problem.splits else host
        journal = folder.journal if folder and problem.journalled else None
        driver = Driver(study.space, workers, journal, observers, options.retry_failed)
        yield Job(study, driver, folder, observers, options)


def _workers(stack: ExitStack, host: Host, options: Options, width: int) -> Workers:
    if options.scheduler is not None:
        from covstep.running.cluster import cluster

        return stack.enter_context(cluster(host, options.scheduler))
    if (options.jobs or width) > 1:
        from loky import cpu_count

        from covstep.running.local_pool import local_pool

        if (jobs := options.jobs or min(cpu_count(), width)) > 1:
            return stack.enter_context(local_pool(host, jobs))
    return host
