"""After the last step: the base and final models in full, and refits from scattered starts."""

import base64
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pluggy
from pydantic import TypeAdapter

from covstep.digest import digest
from covstep.fitter import Contrast, Estimate, Fitter, Restarter, Summariser, Summary
from covstep.rules.fit import Fit
from covstep.rules.methods import Trace
from covstep.running.driver import Driver, dump_fit, load_fit
from covstep.running.workers import Lost, Remote, Task

SEEDS = (1, 2)
_FRAMES = ("random_effects", "residuals")
_PLAIN = TypeAdapter(
    tuple[tuple[str, ...], tuple[Estimate, ...], tuple[Contrast, ...], tuple[str, ...]]
)


@dataclass(frozen=True)
class Finish:
    base: Summary
    final: Summary
    scattered: tuple[Fit, ...]


def _summarise(fitter: Fitter, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary | None:
    return fitter.summarise(effects, fit, final) if isinstance(fitter, Summariser) else None


def _scatter(fitter: Fitter, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit | None:
    return fitter.fit_scattered(effects, fit, seed) if isinstance(fitter, Restarter) else None


def finish(driver: Driver, trace: Trace, observers: pluggy.HookRelay, remember: bool) -> Finish:
    """With `remember`, finished parts are journalled like fits."""
    final, whole = trace.final, driver.space.whole
    tasks: dict[str, Task[Any]] = {
        f"scattered start {seed}": (_scatter, (whole(final.model), final, seed)) for seed in SEEDS
    }
    tasks["final model"] = _summarise, (whole(final.model), final, True)
    if final.model:
        tasks["base model"] = _summarise, (whole(trace.base.model), trace.base, False)

    journal = driver.journal if remember else None
    keys = {
        label: digest(label, driver.key(fit.model), fit.loglik)
        for label, (_, (_, fit, _)) in tasks.items()
    }
    stored = {label: journal.get("finish", key) for label, key in keys.items()} if journal else {}
    done = {label: _load(value) for label, value in stored.items() if value}
    waiting = [label for label in tasks if label not in done]
    if isinstance(driver.workers, Remote):
        # The longest goes first. Alone it goes late, as it can cost a fitter its warm state.
        waiting.sort(key=lambda label: label != "final model")
    if waiting:
        observers.covstep_work_started(what="checking the final model", count=len(waiting))
        for index, found in driver.workers.run([tasks[label] for label in waiting]):
            label = waiting[index]
            if isinstance(found, Lost):
                is_fit = label.startswith("scattered")
                found = Fit.failed(found.reason) if is_fit else Summary(flags=(found.reason,))
            elif journal and (value := _dump(found)):
                journal.put("finish", {keys[label]: value})
            done[label] = found
            observers.covstep_work_finished(label=label)

    summary = done["final model"] or Summary()
    base = done.get("base model") or (Summary() if final.model else replace(summary, files={}))
    return Finish(base, summary, tuple(filter(None, (done[f"scattered start {s}"] for s in SEEDS))))


def _dump(found: Summary | Fit | None) -> Any:
    """None for what a resumed run should try again."""
    if isinstance(found, Fit):
        return None if found.transient else {"fit": dump_fit(found)}
    if found is None or not found.equations:
        return None
    plain = found.equations, found.estimates, found.contrasts, found.flags
    frames = {name: getattr(found, name) for name in _FRAMES}
    return {
        "plain": _PLAIN.dump_python(plain),
        "frames": {name: f.to_dict("list") for name, f in frames.items() if f is not None},
        "files": {name: base64.b64encode(data).decode() for name, data in found.files.items()},
    }


def _load(stored: Any) -> Any:
    if "fit" in stored:
        return load_fit(stored["fit"])
    equations, estimates, contrasts, flags = _PLAIN.validate_python(stored["plain"])
    frames = {name: pd.DataFrame(columns) for name, columns in stored["frames"].items()}
    files = {name: base64.b64decode(text) for name, text in stored["files"].items()}
    return Summary(equations, estimates, contrasts, flags=flags, files=files, **frames)
