"""The fitter: starts and retries, and its optional abilities."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from covstep.adapter import (
    Fit,
    Fitter,
    Floats,
    Ints,
    Prediction,
    Request,
    Summary,
    progress,
)
from covstep_nlmixr2 import variances
from covstep_nlmixr2.export.summary import summarise
from covstep_nlmixr2.optimise.expansion import Expansion
from covstep_nlmixr2.optimise.fitting import Point, Surface, leap, minimise
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.residuals import LOG_2PI, SMALLEST_VARIANCE
from covstep_nlmixr2.optimise.starts import (
    Start,
    from_initial_values,
    from_parent,
    from_scattered,
    from_survey,
)
from covstep_nlmixr2.optimise.wiring import Unsolved
from covstep_nlmixr2.scoring import FAILURES, Attempts, Scorer
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.frames import r_columns

REVISION = "2"
"""Raised whenever the same request may give another fit, so that stored ones are not mixed in."""
UNSCORED_SECONDS = 5.0
"""A call of nlmixr2 costs little more for many optima than for one, but a kill would lose them."""
TRUSTED_DROP = 15.0


class Nlmixr2Fitter:
    """Optimises on expansions, and reports nlmixr2's likelihood at each optimum."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._session = spec, spec.engine.session
        self._scorer = Scorer(spec)
        self._timeout = self._scorer.timeout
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
        spec, own = other._spec, self._spec.layout(effects)
        kept = {term.key for term in own.terms}
        terms = [term for name in effects for term in spec.terms[name] if term.key in kept]
        layout = Layout(spec.wiring, spec.engine.subjects, terms)
        surface = spec.surface(layout)
        try:
            with self._session.limit(self._timeout(fit)), np.errstate(all="ignore"):
                point = surface.at(layout.adopt(own, own.resume(fit.warm)[0]))
                (score,) = other._scorer.score([(layout, point.x, point.value)])
        except FAILURES:
            return np.full(units.max() + 1, np.nan)
        return -(score.each + np.bincount(units[spec.observed]) * LOG_2PI) / 2

    def _surface(self, effects: Sequence[str]) -> Surface:
        return self._spec.surface(self._spec.layout(effects), self._memory)

    def warm_up(self) -> None:
        """Compile now, while another worker fits the base model. A fit will report any failure."""
        with suppress(*FAILURES), np.errstate(all="ignore"):
            surface = self._surface(())
            x, _ = from_initial_values(surface)
            point = surface.around(x, surface.layout.prior(x).mean[: surface.layout.wiring.random])
            self._scorer.score(
                [(surface.layout, x, replace(point.value, modes=np.nan_to_num(point.value.modes)))]
            )

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        waiting: list[Attempts] = []
        for number, request in enumerate(requests, 1):
            waiting.append(self._optimise(request, self._starts(request)))
            if number == len(requests) or sum(one.seconds for one in waiting) > UNSCORED_SECONDS:
                yield from self._scorer.fits(waiting)
                waiting = []

    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        starts = {"a scattered start": from_scattered(from_parent(fit), seed)}
        return self._scorer.fits([self._optimise(Request(effects, fit), starts)])[0]

    def _starts(self, request: Request) -> dict[str, Start]:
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
        """A user's form may have no slope at its null, and a worse optimum near its starts."""
        known = request.parent.warm["coefficients"] if request.parent else None
        terms = (term for name in request.effects for term in self._spec.terms[name])
        return known is not None and any(term.form.own and term.key not in known for term in terms)

    def _optimise(self, request: Request, starts: Mapping[str, Start]) -> Attempts:
        """Try the starts in order until one converges; if in doubt, until two do."""
        attempts, began = Attempts(request, self._surface(request.effects)), time.monotonic()
        surface, found = attempts.surface, list[Point]()
        constant = len(self._spec.observed) * LOG_2PI
        label = " + ".join(request.effects) or "the base model"

        def report(ofv: float) -> None:
            progress(f"{label}: -2 loglik {ofv + constant:.2f} so far")

        for name, start in starts.items():
            try:
                self._session.recycle_if_grown()
                with self._session.limit(self._timeout(request.parent)), np.errstate(all="ignore"):
                    x, modes = start(surface)
                    point = minimise(surface, x, modes, request.thorough or modes is None, report)
                if (point.value.at.s < math.log(SMALLEST_VARIANCE)).any():
                    raise Unsolved(
                        "a residual sd fell below 0.00012, where nlmixr2's likelihood is wrong "
                        "(give DV in a smaller unit, or add an additive error)"
                    )
                found.append(point)
            except FAILURES as error:
                attempts.note(f"from {name}", error)
            if len(found) > (request.thorough or self._is_new_form(request)):
                break
        attempts.best = min(found, key=lambda point: point.value.total, default=None)
        attempts.seconds = time.monotonic() - began
        return attempts

    def _from_saem(self, surface: Surface) -> tuple[Floats, None]:
        engine, population = self._spec.engine, surface.layout.population
        data = {"ID": engine.subjects + 1.0, **r_columns(engine.data)}
        etas = [eta.name for eta in population.etas]
        found = self._session.call("saem_estimates", source=self._spec.source, data=data, etas=etas)
        known = found["thetas"]
        thetas = [
            known.get(t.name, known.get(t.name.removeprefix("tv."))) for t in population.thetas
        ]
        return surface.layout.start(np.array(thetas), found["omega"]), None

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
                before, found = leap(surface, *surface.layout.resume(fit.warm))
                drop = max(0.0, before - found.value.total) if df else 0.0
                # The error is of third order in how far the modes move, and so grows with the drop.
                trusted = fit.route == "expansion" and drop < TRUSTED_DROP
                predictions[name] = Prediction(drop, df, 0.5 + drop / 10 if trusted else None)
        return predictions

    def null_drops(
        self, effects: tuple[str, ...], fit: Fit, added: str, seed: int, numbers: Sequence[int]
    ) -> list[float | None]:
        """With the covariate permuted between subjects. The smaller model's fit then stands."""
        spec, request, batch = self._spec, Request((*effects, added), fit), []
        for number in numbers:
            terms = variances.permuted(
                spec, spec.terms[added], np.random.default_rng([seed, number])
            )
            other = Nlmixr2Fitter(replace(spec, terms={**spec.terms, added: tuple(terms)}))
            other._memory = self._memory
            batch.append(other._optimise(request, other._starts(request)))
        return [
            None if one.fault else fit.deviance - one.deviance for one in self._scorer.fits(batch)
        ]

    def examine(self, effects: tuple[str, ...], fit: Fit) -> list[str]:
        surface = self._surface(effects)
        try:
            with self._session.limit(self._timeout(fit)), np.errstate(all="ignore"):
                return variances.examine(
                    surface.layout, surface.around(*surface.layout.resume(fit.warm))
                )
        except FAILURES as error:
            return [f"The base model's variances could not be checked: {error}."]

    def summarise(self, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
        failure = ""
        for _ in range(2):
            try:
                with (
                    self._session.limit(max(600.0, 5 * self._timeout(fit))),
                    np.errstate(all="ignore"),
                ):
                    return summarise(self._spec, self._surface(effects), fit, final)
            except FAILURES as error:
                failure = str(error)
        return Summary(failure=failure)
