"""The driver: gives a method its fits, from the journal or the workers, and repairs short ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import pluggy

from covstep.adapter.fitter import Confirmer, Fitter, Predictor, Request, Simulator, Stratifier
from covstep.data.digest import digest
from covstep.errors import SearchError
from covstep.rules.comparison import compare
from covstep.rules.effects import BASE, Model, Space
from covstep.rules.fit import Confirmation, Fit, Prediction
from covstep.rules.methods import run_method
from covstep.rules.reference import Stratum
from covstep.rules.settings import Rules
from covstep.rules.steps import Step, Trace
from covstep.running.codecs import PREDICTIONS, JournalCodec, dump_fit, load_fit
from covstep.running.journal import Journal
from covstep.running.known import KnownFits
from covstep.running.workers import Lost, Task, Workers

T = TypeVar("T")
_CHUNK = 25
"""Simulations in one task."""


def _predict(
    fitter: Fitter, effects: tuple[str, ...], fit: Fit, names: Sequence[str]
) -> Mapping[str, Prediction]:
    assert isinstance(fitter, Predictor)
    return fitter.predict(effects, fit, names)


def _strata(fitter: Fitter, effects: tuple[str, ...], fit: Fit) -> Mapping[str, Stratum]:
    return fitter.strata(effects, fit) if isinstance(fitter, Stratifier) else {}


def _confirm(
    fitter: Fitter, models: Sequence[tuple[tuple[str, ...], Fit]]
) -> Sequence[Confirmation]:
    return fitter.confirm(models) if isinstance(fitter, Confirmer) else ()


def _null_drops(fitter: Fitter, *arguments: Any) -> list[float | None]:
    assert isinstance(fitter, Simulator)
    return fitter.null_drops(*arguments)


class _Revised(Exception):
    """A fit that the method has already seen is no longer what it was."""


class Driver:
    """The `FitSource` that methods get their fits from."""

    def __init__(
        self,
        space: Space,
        workers: Workers,
        journal: Journal | None = None,
        observers: pluggy.HookRelay | None = None,
        retry_failed: bool = False,
        confirms: bool = False,
        predictions_at_once: int | None = None,
    ) -> None:
        """If it `confirms`, the fits that a method stands on are checked by a second engine.

        A task predicts a step's candidates `predictions_at_once`, or else all of them.
        """
        self._confirms = confirms
        self.space = space
        self.workers = workers
        self.journal = journal
        self._observers = observers
        self._retry_failed = retry_failed
        self._known = KnownFits(space.candidates)
        self._noted: set[str] = set()
        """The effects whose names this driver has written into the journal."""
        self._keys: dict[Model, str] = {}
        self._predictions_at_once = predictions_at_once
        self._predicted: dict[str, Mapping[str, Prediction]] = {}
        self._stratified: set[tuple[Model, float | None]] = set()
        self.used: dict[Model, Fit] = {}
        """The fits of the latest pass, in the order in which it asked for them."""
        self.new: set[Model] = set()
        """The models that were fitted by this driver, and below, those that came from the journal.
        """
        self.reused: set[Model] = set()
        self.revisions = 0
        """How many fits have been replaced or failed since they were first made."""
        self.simulations: dict[tuple[Model, Model], dict[int, float | None]] = {}
        """The null drops of the latest pass, by the two models and the replicate's number."""
        self._simulated: dict[str, list[float | None]] = {}

    def run(self, rules: Rules, on_step: Callable[[Step], None] = lambda step: None) -> Trace:
        """Runs the method until a pass ends with no fit revised."""

        def one_pass() -> Trace:
            trace = run_method(self.space, rules, self, on_step)
            self._confirm([fit.model for fit in (trace.base, *trace.visited, *trace.subsets)])
            return replace(trace, final=self._known[trace.final.model])

        return self.settled(one_pass)

    def _confirm(self, models: Sequence[Model]) -> None:
        """Has a second engine check these fits, all at once, which costs little more than one.

        A fit that is not confirmed has failed, and the pass begins again.
        """
        fits = [self._known[model] for model in dict.fromkeys(models)]
        fits = [fit for fit in fits if not fit.fault and not fit.confirmation]
        if not (self._confirms and fits):
            return
        task = _confirm, ([(self.space.whole(fit.model), fit) for fit in fits],)
        ((_, confirmations),) = self.workers.run([task])
        if isinstance(confirmations, Lost):
            raise SearchError(f"Cannot confirm the likelihoods: {confirmations.reason}.")
        self._confirms = bool(confirmations)
        for fit, confirmation in zip(fits, confirmations):
            checked = replace(
                fit,
                confirmation=confirmation,
                failure=confirmation.failure,
                transient=confirmation.transient,
            )
            self._store(fit.model, checked)
            self.used[fit.model] = checked
        if failed := [
            fit for fit, confirmation in zip(fits, confirmations) if confirmation.failure
        ]:
            self.revisions += len(failed)
            label = self.space.label(failed[0].model) or "the base model"
            raise _Revised(f"the likelihood of {label} was not confirmed")

    def settled(self, one_pass: Callable[[], T]) -> T:
        """Calls `one_pass`, and again whenever a fit that it has seen is revised."""
        while True:
            self.used = {}
            self.simulations = {}
            try:
                return one_pass()
            except _Revised as revised:
                if self._observers:
                    self._observers.covstep_search_restarted(reason=str(revised))

    def lost_any(self) -> bool:
        """Whether a fit was lost to a crash or a time limit, and so is worth another try."""
        return any(fit.transient for fit in self._known.values())

    def dropped_effects(self) -> list[str]:
        """The effects that were fitted in this folder, and that the plan no longer has."""
        noted = self.journal.all("effect", str) if self.journal else {}
        now = {digest(effect.definition) for effect in self.space.effects.values()}
        return sorted(
            name + " (with other settings)" * (name in self.space.effects)
            for definition, name in noted.items()
            if definition not in now
        )

    def key(self, model: Model) -> str:
        """The model's key in the journal.

        The folder's identity covers the rest: records, base model, controls and versions.
        """
        if model not in self._keys:
            effects = map(self.space.effects.__getitem__, model | self.space.forced)
            self._keys[model] = digest(sorted(effect.definition for effect in effects))
        return self._keys[model]

    def fits(self, models: Sequence[Model], parent: Fit | None) -> list[Fit]:
        arrivals = [model for model in dict.fromkeys(models) if model not in self.used]
        missing = [model for model in arrivals if not self._recall(model)]
        for model, fit in self._fit(dict.fromkeys(missing, parent)):
            self._store(model, fit)
        self._repair(arrivals, parent)
        self.used |= {model: self._known[model] for model in arrivals}
        return [self.used[model] for model in models]

    def with_strata(self, fit: Fit) -> Fit:
        model = fit.model
        known = self._known[fit.model]
        asked = model, known.loglik
        wanted = model | self.space.forced
        if asked not in self._stratified and not known.fault and not wanted <= known.strata.keys():
            self._stratified.add(asked)
            ((_, strata),) = self.workers.run([(_strata, (self.space.whole(model), known))])
            if isinstance(strata, Lost):
                raise SearchError(f"Cannot test {self.space.label(model)}: {strata.reason}.")
            if strata:
                self._store(model, replace(known, strata={**strata, **known.strata}))
                self.used[model] = self._known[model]
        return self._known[model]

    def predictions(self, parent: Fit, names: Sequence[str]) -> Mapping[str, Prediction]:
        size = self._predictions_at_once or len(names)
        effects = self.space.whole(parent.model)
        chunks = {}
        for first in range(0, len(names), size):
            chunk = names[first : first + size]
            definitions = [(name, self.space.effects[name].definition) for name in chunk]
            chunks[digest(self.key(parent.model), parent.loglik, definitions)] = chunk
        tasks = {
            key: (_predict, (effects, parent, chunk))
            for key, chunk in chunks.items()
            if key not in self._predicted
        }
        for key, found in zip(tasks, self.map("predicting", tasks, PREDICTIONS)):
            self._predicted[key] = {} if isinstance(found, Lost) else found
        return {name: guess for key in chunks for name, guess in self._predicted[key].items()}

    def null_drops(
        self, smaller: Fit, larger: Fit, seed: int, numbers: range
    ) -> list[float | None]:
        (added,) = larger.model - smaller.model
        effects = self.space.whole(smaller.model)
        stem = digest(self.key(smaller.model), self.key(larger.model), smaller.loglik, seed)
        chunks = {f"{stem}/{first}": range(first, first + _CHUNK) for first in numbers[::_CHUNK]}
        tasks = {
            key: (_null_drops, (effects, smaller, added, seed, chunk))
            for key, chunk in chunks.items()
            if key not in self._simulated
        }
        codec = JournalCodec[list[float | None]]("simulation", list, list)
        for key, found in zip(tasks, self.map(f"simulating {added}", tasks, codec)):
            self._simulated[key] = [None] * _CHUNK if isinstance(found, Lost) else found
        drops = [drop for key in chunks for drop in self._simulated[key]]
        self.simulations.setdefault((smaller.model, larger.model), {}).update(zip(numbers, drops))
        return drops

    def map(
        self, what: str, tasks: Mapping[str, Task[T]], codec: JournalCodec[T] | None
    ) -> list[T | Lost]:
        """Each task's result: from the journal by its key, or else from the workers."""
        journal = self.journal
        done = dict[str, T | Lost]()
        for key in tasks:
            if journal and codec and (kept := journal.get(codec.kind, key, codec.load)):
                done[key] = kept
        if (waiting := [key for key in tasks if key not in done]) and self._observers:
            self._observers.covstep_work_started(what=what, count=len(waiting))
        for index, found in self.workers.run([tasks[key] for key in waiting]):
            done[waiting[index]] = found
            if journal and codec and not isinstance(found, Lost) and (kept := codec.dump(found)):
                journal.put(codec.kind, {waiting[index]: kept})
            if self._observers:
                self._observers.covstep_work_finished(label=f"{what}: {len(done)} of {len(tasks)}")
        return [done[key] for key in tasks]

    def fit_alone(self, model: Model, parent: Fit | None) -> Fit:
        """Fits and confirms one model, outside any method.

        That may revise other fits, so whoever holds a trace must look at `revisions` afterwards.
        """
        self.used = {parent.model: self._known[parent.model]} if parent else {}
        with suppress(_Revised):
            self.fits([model], parent)
        with suppress(_Revised):
            self._confirm([model])
        return self._known[model]

    def _recall(self, model: Model) -> bool:
        """Whether the model's fit is known, after looking for it in the journal."""
        if model in self._known:
            return True
        stored = self.journal.get("fit", self.key(model), load_fit) if self.journal else None
        if stored is None or (stored.failure and self._retry_failed):
            return False
        self._known.add(replace(stored, model=model))
        self.reused.add(model)
        return True

    def _fit(
        self, parents: Mapping[Model, Fit | None], thorough: bool = False
    ) -> Iterator[tuple[Model, Fit]]:
        """Sends models to the workers, each with its parent, and yields their fits as they end.

        The caller must store each fit before it asks for the next.
        """
        if not parents:
            return
        models = list(parents)
        requests = [Request(self.space.whole(m), parents[m], thorough) for m in models]
        if self._observers:
            self._observers.covstep_work_started(what="fitting", count=len(models))
        done = 0
        for index, found in self.workers.fit(requests):
            fit = Fit.failed(found.reason, transient=True) if isinstance(found, Lost) else found
            model = models[index]
            self.new.add(model)
            yield model, replace(fit, model=model, failure=fit.fault)
            done += 1
            if self._observers:
                label = self.space.label(model) or "the base model"
                self._observers.covstep_fit_finished(label=label, fit=self._known[model])
        if done != len(models):
            raise SearchError(f"The adapter gave {done} fits for {len(models)} requests.")

    def _store(self, model: Model, fit: Fit) -> None:
        """Keeps a fit, and commits it to the journal unless it is worth another try."""
        if self.journal and not fit.transient:
            new = {digest(self.space.effects[n].definition): n for n in model - self._noted}
            self.journal.put("fit", {self.key(model): dump_fit(fit)}, effect=new)
            self._noted.update(new.values())
        self._known.add(fit)

    def _repair(self, arrivals: Sequence[Model], parent: Fit | None) -> None:
        """Refits each model that falls short of a nested one, from that one's optimum, once.

        What is still short then has failed.
        """
        nearby = parent.model if parent else BASE
        changed: list[Model] = []

        def note(smaller: Fit) -> str:
            name = self.space.label(smaller.model) or "the base model"
            return f"it fell short of its nested model ({name}), and was refitted from there"

        while short := self._known.shortfalls([*arrivals, *changed], self.used, nearby):
            untried = {m: s for m, s in short.items() if note(s) not in self._known[m].retries}
            for model, refit in self._fit(untried, thorough=True):
                old = self._known[model]
                better = not refit.fault and refit.deviance < old.deviance
                kept = refit if better else old
                retries = (*old.retries, note(untried[model]), *refit.retries)
                self._store(model, replace(kept, retries=retries, transient=refit.transient))
                changed += [model] if better else []
            if untried:
                continue
            # The method meets a short parent in its very next comparison, and says so there.
            failed = [model for model in short if not parent or model != parent.model]
            for model in failed:
                reason = compare(short[model], self._known[model]).reason
                nested = self.space.label(short[model].model) or "the base model"
                self._store(model, replace(self._known[model], failure=f"{reason} ({nested})"))
            changed += failed
            break
        self.revisions += len(changed)
        if revised := [model for model in changed if model in self.used]:
            raise _Revised(f"the fit of {self.space.label(revised[0])} was revised")
        self.used |= {model: self._known[model] for model in self.used.keys() & short.keys()}
