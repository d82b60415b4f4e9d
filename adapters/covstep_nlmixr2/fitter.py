"""Fits: starts, retries, time limits and the evidence that goes with each result."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from covstep.adapter import Fit, Floats, Ints, Prediction, Request, Summary
from covstep_nlmixr2.export import Export
from covstep_nlmixr2.final_model import summarise
from covstep_nlmixr2.likelihood import Likelihood
from covstep_nlmixr2.optimiser import expected_gain, minimise
from covstep_nlmixr2.session import RError, RLost
from covstep_nlmixr2.spec import Spec
from covstep_nlmixr2.surface import Point, Surface, Unsolved

REVISION = "1"
"""Raised whenever the same request may give another fit, so that stored ones are not mixed in."""
TOLERANCE = 0.025
"""In log likelihood."""
BASE_TIMEOUT = 12 * 3600.0

Start = Callable[[Surface], tuple[Floats, Floats]]


class Nlmixr2Fitter:
    def __init__(self, spec: Spec, verified: bool = False) -> None:
        self._spec, self._session, self._verified = spec, spec.session, verified
        self._likelihood: Likelihood | None = None
        # Compile now, while another worker fits the base model. The first fit reports any failure.
        with suppress(RError, RLost):
            self._ready()

    def _ready(self) -> Likelihood:
        with self._session.limit(BASE_TIMEOUT):
            self._likelihood = self._likelihood or Likelihood(self._spec)
            self._likelihood.load()
        return self._likelihood

    def versions(self) -> Mapping[str, str]:
        return {**self._session.call("versions"), "covstep nlmixr2 fitter": REVISION}

    def close(self) -> None:
        self._session.close()

    def resample(self, rows: Ints, units: Ints) -> "Nlmixr2Fitter":
        return Nlmixr2Fitter(self._spec.take(rows, units), verified=True)

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        for request in requests:
            yield self._best_of(request, self._starts(request))

    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        start = _scattered(_from_parent(fit), seed)
        return self._best_of(Request(effects, fit), {"a scattered start": start})

    def _starts(self, request: Request) -> dict[str, Start]:
        starts: dict[str, Start] = {}
        if request.parent:
            starts["the parent's optimum"] = _from_parent(request.parent)
        elif self._spec.start_with_saem:
            starts["SAEM's estimates"] = self._from_saem
        centre = next(iter(starts.values())) if request.parent else _from_initial_values
        starts["the initial values"] = _from_initial_values
        if not request.parent:
            starts["the best of many points around them"] = _from_wide_survey
        return starts | {f"scattered start {seed}": _scattered(centre, seed) for seed in (1, 2)}

    def _best_of(self, request: Request, starts: Mapping[str, Start]) -> Fit:
        """Try the starts in order until one converges; when thorough, until two do."""
        retries: list[str] = []
        done: list[tuple[Surface, Point, float]] = []
        lost = False
        spent = self._likelihood.evaluations if self._likelihood else 0
        for name, start in starts.items():
            try:
                self._session.recycle_if_grown()
                likelihood, began = self._ready(), time.monotonic()
                # Wider probes see through a noisy objective that stalled the attempt before.
                step = 0.03 if retries else 0.01
                surface = Surface(likelihood, self._spec.terms_of(request.effects))
                with self._session.limit(self._timeout(request.parent)):
                    point = minimise(surface, *start(surface), step)
                    done.append((surface, point, time.monotonic() - began))
                    if len(done) > request.thorough or name == list(starts)[-1]:
                        return self._report(request, done, retries, spent)
            except (Unsolved, RError, RLost, np.linalg.LinAlgError) as error:
                retries.append(f"from {name}, {error}")
                lost |= isinstance(error, RLost)
                done = done[: request.thorough]
        if done:
            with suppress(RError, RLost):
                return self._report(request, done, retries, spent)
        return Fit.failed(retries[0], retries=tuple(retries), transient=lost)

    def _timeout(self, parent: Fit | None) -> float:
        if self._spec.timeout:
            return self._spec.timeout
        return max(120.0, 20 * float(parent.warm["base_seconds"])) if parent else BASE_TIMEOUT

    def _report(
        self,
        request: Request,
        done: Sequence[tuple[Surface, Point, float]],
        retries: Sequence[str],
        spent: int,
    ) -> Fit:
        surface, point, seconds = min(done, key=lambda attempt: attempt[1].value)
        likelihood, u = surface.likelihood, point.x[: surface.size]
        loglik, basis = likelihood.read_back(u, surface.offsets(point.x)[0], point.etas)
        if not (request.parent or self._verified) and (fault := self._verify(surface, point.x)):
            return Fit.failed(fault)
        population, coefficients = likelihood.population, surface.coefficients(point.x)
        thetas, omega = population.decode(u)
        etas = population.eta_names
        return Fit(
            loglik,
            len(point.x),
            basis,
            TOLERANCE,
            estimates={
                **dict(zip(population.theta_names, thetas.tolist())),
                **coefficients,
                **dict(zip(etas, np.diag(omega).tolist())),
                **{
                    f"({etas[j]},{etas[i]})": float(omega[i, j])
                    for i, j in population.covariances()
                },
            },
            flags=tuple(_flags(surface, point)),
            retries=tuple(retries),
            evaluations=likelihood.evaluations - spent,
            warm={
                "u": u.tolist(),
                "coefficients": coefficients,
                "etas": point.etas.tolist(),
                "base_seconds": request.parent.warm["base_seconds"] if request.parent else seconds,
            },
        )

    def _verify(self, surface: Surface, x: Floats) -> str:
        """With every candidate at zero, the model with slots must be the user's base model."""
        cold = surface.at(x, surface.likelihood.no_etas())
        u, spec = x[: surface.size], self._spec
        ours, _ = surface.likelihood.read_back(u, surface.offsets(x)[0], cold.etas)
        export = Export(spec, surface.terms, surface.coefficients(x))
        with self._session.limit(BASE_TIMEOUT):
            theirs = self._session.call(
                "plain_loglik",
                source=export.source(surface.likelihood.population, u),
                data=export.r_data(),
                est=spec.estimation,
                settings=spec.settings,
                etas=cold.etas,
            )
        if abs(ours - theirs) <= TOLERANCE:
            return ""
        return (
            f"with every candidate at zero the search's model has log likelihood {ours:.3f}, but "
            f"the untouched model has {theirs:.3f} at the same estimates"
        )

    def _from_saem(self, surface: Surface) -> tuple[Floats, Floats]:
        population = surface.likelihood.population
        found = self._session.call(
            "saem_estimates",
            source=self._spec.source,
            data=self._spec.r_data(),
            etas=population.eta_names,
        )
        names = population.theta_names
        thetas = [found["thetas"].get(n, found["thetas"].get(n.removeprefix("tv."))) for n in names]
        return _from_values(surface, np.array(thetas), found["omega"])

    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> dict[str, Prediction]:
        predictions = {}
        for name in candidates:
            with suppress(Unsolved, RError, RLost, np.linalg.LinAlgError):
                surface = Surface(self._ready(), self._spec.terms_of((*effects, name)))
                df = len(surface.names) - (fit.parameters or 0)
                with self._session.limit(self._timeout(fit)):
                    gain = expected_gain(surface, *_from_parent(fit)(surface)) if df else 0.0
                predictions[name] = Prediction(gain, df)
        return predictions

    def summarise(self, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
        try:
            likelihood = self._likelihood or self._ready()
        except (RError, RLost) as error:
            return Summary(flags=(f"nlmixr2 could not be started for the summary: {error}",))
        limit = max(600.0, 5 * self._timeout(fit))
        return summarise(likelihood, self._spec.terms_of(effects), fit, final, limit)


def _from_parent(parent: Fit) -> Start:
    def start(surface: Surface) -> tuple[Floats, Floats]:
        warm = parent.warm
        return surface.pack(np.array(warm["u"]), warm["coefficients"]), np.array(warm["etas"])

    return start


def _from_initial_values(surface: Surface) -> tuple[Floats, Floats]:
    population = surface.likelihood.population
    return _from_values(surface, population.initial_thetas, population.initial_omega)


def _from_values(surface: Surface, thetas: Floats, omega: Floats) -> tuple[Floats, Floats]:
    """These suit the user's model. Fixed effects must not move the typical subject off them."""
    likelihood, thetas = surface.likelihood, thetas.copy()
    population = likelihood.population
    offsets, _ = surface.offsets(surface.pack(population.encode(thetas, omega), {}))
    for name, slot in surface.slots.items():
        if slot.anchor:
            at = population.theta_names.index(slot.anchor)
            shift = offsets[name][likelihood.first_rows].mean()
            thetas[at] = thetas[at] / np.exp(shift) if slot.anchor_scales else thetas[at] - shift
    return surface.pack(population.encode(thetas, omega), {}), likelihood.no_etas()


def _from_wide_survey(surface: Surface) -> tuple[Floats, Floats]:
    """Poor initial values can put predictions where nlmixr2 cannot evaluate or descend."""
    x, etas = _from_initial_values(surface)
    rng, best = np.random.default_rng(0), surface.at(x, etas)
    for spread in np.linspace(1.0, 0.3, 60):
        moved = best.x + spread * rng.standard_normal(len(x)) * (np.arange(len(x)) < surface.size)
        trial = surface.at(_inside(surface, best.x, moved), etas)
        best = min(best, trial, key=lambda point: point.value)
    return best.x, etas


def _inside(surface: Surface, x: Floats, moved: Floats) -> Floats:
    """At most half way from `x` to each bound."""
    return np.asarray(np.clip(moved, (x + surface.lower) / 2, (x + surface.upper) / 2))


def _scattered(centre: Start, seed: int) -> Start:
    def start(surface: Surface) -> tuple[Floats, Floats]:
        x, etas = centre(surface)
        # Coefficients are per standard deviation of the covariate, where 0.1 is a large effect.
        spread = np.where(np.arange(len(x)) < surface.size, 0.4, 0.1)
        moved = x + spread * np.random.default_rng(seed).standard_normal(len(x))
        return _inside(surface, x, moved), np.zeros_like(etas)

    return start


def _flags(surface: Surface, point: Point) -> Iterator[str]:
    coordinates = surface.likelihood.population.coordinates
    for index, name in enumerate(surface.names):
        if point.x[index] <= surface.lower[index] + 1e-6:
            collapsed = index < surface.size and coordinates[index].is_variance
            yield f"{name} collapsed to zero" if collapsed else f"{name} is at its lower bound"
        elif point.x[index] >= surface.upper[index] - 1e-6:
            yield f"{name} is at its upper bound"
