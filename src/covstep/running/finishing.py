"""After the last step: the base and final models in full, and refits from scattered starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from covstep.adapter.fitter import Fitter, Restarter, Summariser
from covstep.adapter.summary import Summary
from covstep.data.digest import digest
from covstep.rules.fit import Fit
from covstep.rules.steps import Trace
from covstep.running.codecs import JournalCodec, dump_fit, dump_summary, load_fit, load_summary
from covstep.running.job import Job
from covstep.running.workers import Lost, Task

FINISHING = "checking the final model"
"""What observers are told that this work is."""
SEEDS = (1, 2)
_REVISION = 2
"""Raised whenever the same fit gets another summary, so that stored ones are not used."""


@dataclass(frozen=True)
class Finish:
    """What is worked out for the base and final models alone."""

    base: Summary
    final: Summary
    scattered: tuple[Fit, ...]


class _Piece(NamedTuple):
    """One task on one fit."""

    label: str
    """With the fit, what the result is stored under."""
    function: Callable[..., Any]
    fit: Fit
    argument: object


def _summarise(fitter: Fitter, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
    return fitter.summarise(effects, fit, final) if isinstance(fitter, Summariser) else Summary()


def _scatter(fitter: Fitter, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit | None:
    return fitter.fit_scattered(effects, fit, seed) if isinstance(fitter, Restarter) else None


def _run(job: Job, what: str, pieces: Sequence[_Piece]) -> list[Any]:
    """Each piece's result, from the journal or the workers. `what` is shown as progress."""
    tasks: dict[str, Task[Any]] = {}
    for label, function, fit, argument in pieces:
        key = digest(_REVISION, label, job.driver.key(fit.model), fit.loglik)
        tasks[key] = function, (job.prepared.space.whole(fit.model), fit, argument)
    codec = JournalCodec[Any]("finish", _dump, _load) if job.prepared.problem.slow else None
    return job.driver.map(what, tasks, codec)


def _or_failure(found: Summary | Lost) -> Summary:
    return Summary(failure=found.reason) if isinstance(found, Lost) else found


def summary_of(job: Job, fit: Fit) -> Summary:
    """The estimates of any one model, without exported files."""
    piece = _Piece(f"model of {job.prepared.plan_digest}", _summarise, fit, False)
    (summary,) = _run(job, "estimating", [piece])
    return _or_failure(summary)


def finish(job: Job, trace: Trace) -> Finish:
    """Summarises the final and base models, and refits the final one from scattered starts."""
    # The longest goes first, so that other workers can do the rest meanwhile. Its quadratic
    # covers every candidate, so it is kept by the plan.
    pieces = [_Piece(f"final model of {job.prepared.plan_digest}", _summarise, trace.final, True)]
    pieces += [_Piece(f"scattered start {seed}", _scatter, trace.final, seed) for seed in SEEDS]
    if trace.final.model:
        pieces.append(_Piece("base model", _summarise, trace.base, False))
    results = _run(job, FINISHING, pieces)
    final = results[0]
    base = results[-1] if trace.final.model else final
    scattered = results[1 : 1 + len(SEEDS)]
    refits = (Fit.failed(fit.reason) if isinstance(fit, Lost) else fit for fit in scattered)
    return Finish(_or_failure(base), _or_failure(final), tuple(filter(None, refits)))


def _dump(found: Summary | Fit | None) -> Any:
    """None for what a resumed run should work out again."""
    if isinstance(found, Fit):
        return None if found.transient else {"fit": dump_fit(found)}
    if found is None or found.failure or not found.estimates:
        return None
    return dump_summary(found)


def _load(stored: Any) -> Summary | Fit:
    return load_fit(stored["fit"]) if "fit" in stored else load_summary(stored)
