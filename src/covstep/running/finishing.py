"""After the last step: the base and final models in full, and refits from scattered starts."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from covstep.adapter.fitter import Fitter, Restarter, Summariser
from covstep.adapter.summary import Contrast, Estimate, Summary
from covstep.data.digest import digest
from covstep.rules.fit import Fit
from covstep.rules.quadratic import Quadratic
from covstep.rules.steps import Trace
from covstep.running.driver import JournalCodec, dump_fit, load_fit
from covstep.running.job import Job
from covstep.running.workers import Lost, Task

SEEDS = (1, 2)
_REVISION = 2
"""Raised whenever the same fit gets another summary, so that stored ones are not used."""
_FRAMES = ("random_effects", "residuals", "covariance")
_PLAIN = TypeAdapter(
    tuple[tuple[str, ...], tuple[Estimate, ...], tuple[Contrast, ...], tuple[str, ...]]
)


@dataclass(frozen=True)
class Finish:
    """What is worked out for the base and final models alone."""

    base: Summary
    final: Summary
    scattered: tuple[Fit, ...]


def _summarise(fitter: Fitter, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
    return fitter.summarise(effects, fit, final) if isinstance(fitter, Summariser) else Summary()


def _scatter(fitter: Fitter, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit | None:
    return fitter.fit_scattered(effects, fit, seed) if isinstance(fitter, Restarter) else None


def _each(job: Job, what: str, parts: Sequence[tuple[str, Any, Fit, object]]) -> list[Any]:
    tasks: dict[str, Task[Any]] = {
        digest(_REVISION, label, job.driver.key(fit.model), fit.loglik): (
            function,
            (job.prepared.space.whole(fit.model), fit, detail),
        )
        for label, function, fit, detail in parts
    }
    codec = JournalCodec("finish", _dump, _load) if job.prepared.problem.slow else None
    return job.driver.map(what, tasks, codec)


def _or_failure(found: Summary | Lost) -> Summary:
    return Summary(failure=found.reason) if isinstance(found, Lost) else found


def summary_of(job: Job, fit: Fit) -> Summary:
    return _or_failure(
        *_each(
            job, "estimating", [(f"model of {job.prepared.plan_digest}", _summarise, fit, False)]
        )
    )


def finish(job: Job, trace: Trace) -> Finish:
    # The longest goes first, so that other workers can do the rest meanwhile. Its quadratic
    # covers every candidate, so it is kept by the plan.
    label = f"final model of {job.prepared.plan_digest}"
    parts: list[tuple[str, Any, Fit, object]] = [(label, _summarise, trace.final, True)]
    parts += [(f"scattered start {seed}", _scatter, trace.final, seed) for seed in SEEDS]
    if trace.final.model:
        parts.append(("base model", _summarise, trace.base, False))
    found = _each(job, "checking the final model", parts)
    refits = (Fit.failed(f.reason) if isinstance(f, Lost) else f for f in found[1 : 1 + len(SEEDS)])
    base = found[-1 if trace.final.model else 0]
    return Finish(_or_failure(base), _or_failure(found[0]), tuple(filter(None, refits)))


def _dump(found: Summary | Fit | None) -> Any:
    if isinstance(found, Fit):
        return None if found.transient else {"fit": dump_fit(found)}
    if found is None or found.failure or not found.estimates:
        return None
    frames = {name: getattr(found, name) for name in _FRAMES}
    return {
        "plain": _PLAIN.dump_python(
            (found.equations, found.estimates, found.contrasts, found.flags)
        ),
        "frames": {name: f.to_dict("list") for name, f in frames.items() if f is not None},
        "files": {name: base64.b64encode(data).decode() for name, data in found.files.items()},
        "quadratic": found.quadratic and found.quadratic.as_lists(),
        "maps": {"labels": dict(found.labels), "robust": dict(found.robust)},
    }


def _load(stored: Any) -> Any:
    if "fit" in stored:
        return load_fit(stored["fit"])
    equations, estimates, contrasts, flags = _PLAIN.validate_python(stored["plain"])
    frames: dict[str, Any] = {name: pd.DataFrame(cells) for name, cells in stored["frames"].items()}
    if "covariance" in frames:
        frames["covariance"].index = frames["covariance"].columns
    files = {name: base64.b64decode(text) for name, text in stored["files"].items()}
    return Summary(
        equations,
        estimates,
        contrasts,
        flags=flags,
        files=files,
        quadratic=Quadratic.from_lists(*lists) if (lists := stored.get("quadratic")) else None,
        **stored.get("maps", {}),
        **frames,
    )
