"""The fitter: starts and retries, and its optional abilities."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from covstep.adapter import (
    Column,
    Confirmation,
    Confirmer,
    Examiner,
    Fit,
    Fitter,
    Floats,
    Ints,
    Prediction,
    Predictor,
    Request,
    Resampler,
    Restarter,
    Simulator,
    Summariser,
    Summary,
    Validator,
    progress,
)
from covstep_nlmixr2 import variances
from covstep_nlmixr2.confirming import confirmations
from covstep_nlmixr2.export.summary import summarise
from covstep_nlmixr2.judging import fit_of, tolerance_at
from covstep_nlmixr2.optimise.expansion import Expansion
from covstep_nlmixr2.optimise.fitting import minimise, step_from_parent
from covstep_nlmixr2.optimise.residuals import LOG_2PI
from covstep_nlmixr2.optimise.starts import (
    Start,
    from_initial_values,
    from_parent,
    from_scattered,
    from_survey,
)
from covstep_nlmixr2.optimise.surface import Point, Surface
from covstep_nlmixr2.scoring import Optimum, scores
from covstep_nlmixr2.solve.arranging import arranged, padded
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.attempts import FAILURES, try_starts
from covstep_shared.r.frames import r_columns

REVISION = "4"
"""Raised whenever the same request may give another fit, so that stored ones are not mixed in."""
TRUSTED_DROP = 15.0
"""A predicted drop in OFV beyond this has no known error."""
ABILITIES = (Summariser, Confirmer, Restarter, Predictor, Resampler, Validator, Simulator, Examiner)


class Nlmixr2Fitter:
    """Maximises covstep's own likelihood, which nlmixr2 confirms where a decision rests on it."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._session = spec.engine.session
        self._timeout = spec.time_limit
        self._memory: dict[str, Expansion] = {}

    def versions(self) -> Mapping[str, str]:
        return {**self._session.call("versions"), "covstep nlmixr2 fitter": REVISION}

    def close(self) -> None:
        self._session.close()

    def resample(self, rows: Ints, units: Ints) -> "Nlmixr2Fitter":
        return Nlmixr2Fitter(self._spec.take(rows, units))

    def learnt_from(self, rows: Ints) -> "Nlmixr2Fitter":
        return Nlmixr2Fitter(self._spec.learnt_from(rows))

    def held_out(self, effects: tuple[str, ...], fit: Fit, other: Fitter, units: Ints) -> Floats:
        assert isinstance(other, Nlmixr2Fitter)
        spec = other._spec
        own = self._spec.layout(effects)
        layout = spec.layout_like(own)
        surface = spec.surface(layout)
        try:
            with self._session.limit(self._timeout(fit)), np.errstate(all="ignore"):
                point = surface.at(layout.translated(own, own.warm_start(fit.warm)[0]))
        except FAILURES:
            return np.full(units.max() + 1, np.nan)
        return -(point.value.each + np.bincount(spec.predictor.observations.subjects) * LOG_2PI) / 2

    def _surface(self, effects: Sequence[str]) -> Surface:
        return self._spec.surface(self._spec.layout(effects), self._memory)

    def warm_up(self) -> None:
        """Compile now, while another worker fits the base model. A fit will report any failure."""
        with suppress(*FAILURES), np.errstate(all="ignore"):
            spec = self._spec.of_subjects(np.arange(2))
            surface = spec.surface(spec.layout(()))
            x, _ = from_initial_values(surface)
            etas = np.zeros((surface.layout.wiring.eta_count, len(surface.everyone)))
            scores(spec.engine, [Optimum(surface.layout, x, etas)])

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        return (self._fit(request, self._starts(request)) for request in requests)

    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        starts = {"a scattered start": from_scattered(from_parent(fit), seed)}
        return self._fit(Request(effects, fit), starts)

    def confirm(self, models: Sequence[tuple[tuple[str, ...], Fit]]) -> list[Confirmation]:
        with np.errstate(all="ignore"):
            return confirmations(self._spec, models)

    def _starts(self, request: Request) -> dict[str, Start]:
        """By name, the starts for a request, in the order in which they are tried."""
        starts: dict[str, Start] = {}
        if request.parent and self._is_new_form(request):
            starts["its form's starts"] = from_parent(request.parent, with_starts=True)
        if request.parent:
            starts["the parent's optimum"] = from_parent(request.parent)
        elif self._spec.engine.estimation.start_with_saem:
            starts["SAEM's estimates"] = self._from_saem
        centre = from_parent(request.parent) if request.parent else from_initial_values
        starts["the initial values"] = from_initial_values
        if not request.parent:
            starts["the best of many points around them"] = from_survey
        return starts | {f"scattered start {seed}": from_scattered(centre, seed) for seed in (1, 2)}

    def _is_new_form(self, request: Request) -> bool:
        """Whether the request adds a user's form, which needs two starts.

        Such a form may have no slope at its null, and a worse optimum near its own starts.
        """
        known = request.parent.warm["coefficients"] if request.parent else None
        terms = (term for name in request.effects for term in self._spec.terms[name])
        return known is not None and any(term.form.own and term.key not in known for term in terms)

    def _fit(self, request: Request, starts: Mapping[str, Start]) -> Fit:
        """The best fit from the first start that converges, or if in doubt the first two."""
        surface = self._surface(request.effects)
        began = time.monotonic()
        constant = len(self._spec.observed) * LOG_2PI
        label = " + ".join(request.effects) or "the base model"

        def report(ofv: float) -> None:
            self._session.check_limit()
            progress(f"{label}: -2 loglik {ofv + constant:.2f} so far")

        def optimum_from(start: Start) -> tuple[Point, float]:
            x, modes = start(surface)
            point = minimise(surface, x, modes, request.thorough or modes is None, report)
            return point, tolerance_at(self._spec, surface.layout, point)

        in_doubt = request.thorough or self._is_new_form(request)
        seconds = self._timeout(request.parent)
        attempts = try_starts(self._session, seconds, starts, optimum_from, lambda _: in_doubt)
        return fit_of(self._spec, surface, request.parent, attempts, time.monotonic() - began)

    def _from_saem(self, surface: Surface) -> tuple[Floats, None]:
        """Starts from a run of nlmixr2's SAEM on the base model."""
        engine = self._spec.engine
        population = surface.layout.population
        columns = {"ID": Column(engine.subjects.astype(float) + 1), **engine.data}
        records = arranged(columns, engine.subjects, engine.program, np.zeros(len(engine.subjects)))
        data = r_columns(padded(records).columns)
        etas = [eta.name for eta in population.etas]
        saem = self._session.call("saem_estimates", source=self._spec.source, data=data, etas=etas)
        by_name = saem["thetas"]
        thetas = [
            by_name.get(t.name, by_name.get(t.name.removeprefix("tv."))) for t in population.thetas
        ]
        return surface.layout.start(np.array(thetas), saem["omega"]), None

    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> dict[str, Prediction]:
        """The drop on the parent's expansion. Most candidates need no new solve for it."""
        predictions = {}
        for name in (n for n in candidates if not any(t.form.own for t in self._spec.terms[n])):
            with (
                suppress(*FAILURES),
                self._session.limit(self._timeout(fit)),
                np.errstate(all="ignore"),
            ):
                surface = self._surface((*effects, name))
                df = len(surface.layout.names) - (fit.parameters or 0)
                before, best = step_from_parent(surface, *surface.layout.warm_start(fit.warm))
                drop = max(0.0, before - best.value.total) if df else 0.0
                # The error is of third order in how far the modes move, and so grows with the drop.
                trusted = fit.route == "expansion" and drop < TRUSTED_DROP
                predictions[name] = Prediction(drop, df, 0.5 + drop / 10 if trusted else None)
        return predictions

    def null_drops(
        self, effects: tuple[str, ...], fit: Fit, added: str, seed: int, numbers: Sequence[int]
    ) -> list[float | None]:
        """The drops with the covariate permuted between subjects, which leaves `fit` as it is."""
        spec = self._spec
        request = Request((*effects, added), fit)
        batch = list[Fit]()
        for number in numbers:
            terms = variances.permuted(
                spec, spec.terms[added], np.random.default_rng([seed, number])
            )
            other = Nlmixr2Fitter(replace(spec, terms={**spec.terms, added: tuple(terms)}))
            other._memory = self._memory
            batch += other.fit([request])
        return [None if one.fault else fit.deviance - one.deviance for one in batch]

    def examine(self, effects: tuple[str, ...], fit: Fit) -> list[str]:
        surface = self._surface(effects)
        try:
            with self._session.limit(self._timeout(fit)), np.errstate(all="ignore"):
                return variances.examine(
                    surface.layout, surface.around(*surface.layout.warm_start(fit.warm))
                )
        except FAILURES as error:
            return [f"The base model's variances could not be checked: {error}."]

    def summarise(self, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
        for _ in range(2):
            try:
                with (
                    self._session.limit(max(600.0, 5 * self._timeout(fit))),
                    np.errstate(all="ignore"),
                ):
                    summary = summarise(self._spec, self._surface(effects), fit, final)
            except FAILURES as error:
                summary = Summary(failure=str(error))
            # An R that was lost gets one more try.
            if self._session.pid or not summary.failure:
                break
        return summary
