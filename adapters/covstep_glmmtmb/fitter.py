"""Fits: where to start, when to try again, and what to report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from covstep.adapter import (
    Basis,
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
    SearchError,
    Simulator,
    Stratifier,
    Stratum,
    Summariser,
    Summary,
    Validator,
    digest,
)
from covstep_glmmtmb.judging import is_separated, overdispersion
from covstep_glmmtmb.spec import Spec, build
from covstep_glmmtmb.strata import Strata
from covstep_glmmtmb.summary import Optimum
from covstep_glmmtmb.tape import COLLAPSED, Tape, Unsolved, positive
from covstep_shared.formula.fixed import independent
from covstep_shared.formula.study import variables
from covstep_shared.r.session import RError, RLost

REVISION = "2"
"""Raised whenever the same request may give another fit, so that stored ones are not mixed in."""
TOLERANCE = 0.005
"""In log likelihood."""
_FAILURES = (Unsolved, RError, RLost, np.linalg.LinAlgError)
_SEPARATED = (
    "the effects separate the outcomes (some level or range has only one of them), so a "
    "coefficient has no finite estimate; its interval means nothing"
)
ABILITIES = (
    Summariser,
    Stratifier,
    Restarter,
    Predictor,
    Resampler,
    Validator,
    Simulator,
    Examiner,
)


class GlmmFitter:
    """Fits any model of one `Spec` on one tape."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._tape = Tape(spec)
        self._strata = Strata(spec)
        self._gram = spec.w.T @ spec.w / len(spec.w)
        self._alone: list[Tape] = []

    def versions(self) -> Mapping[str, str]:
        return {**self._spec.session.call("versions"), "covstep glmmtmb fitter": REVISION}

    def close(self) -> None:
        self._spec.session.close()

    def warm_up(self) -> None:
        with suppress(*_FAILURES):
            self._tape.value(self._tape.start, True)

    def resample(self, rows: Ints, units: Ints) -> "GlmmFitter":
        return GlmmFitter(self._spec.take(rows, units))

    def learnt_from(self, rows: Ints) -> "GlmmFitter":
        spec = self._spec
        candidates = list(spec.candidates.values())
        records = spec.records.learnt_from(rows)
        values = variables(spec.formula, candidates, records, spec.model.others())
        more = {"session": spec.session, "timeout": spec.timeout}
        return GlmmFitter(build(spec.model, candidates, records, values, **more))

    def _columns(self, effects: Sequence[str]) -> Ints:
        return independent(self._gram, self._spec.chosen(effects))

    def _free(self, columns: Ints) -> Ints:
        return np.append(columns, np.arange(len(self._tape.mean), self._tape.size))

    def _warm(self, fit: Fit, columns: Ints) -> Floats:
        names, rest = fit.warm
        x = np.array([*(names.get(name, 0.0) for name in self._spec.names), *rest])
        return self._nearest(x, columns)

    def _nearest(self, x: Floats, columns: Ints) -> Floats:
        """The nearest linear predictor that these columns give, and the other parameters."""
        mean = self._tape.mean
        gram = self._gram
        found = x.copy()
        if x[np.setdiff1d(mean, columns)].any():
            found[mean] = 0
            found[columns] = np.linalg.solve(
                gram[np.ix_(columns, columns)], gram[columns, :-1] @ x[mean]
            )
        return found

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        for request in requests:
            columns = self._columns(request.effects)
            parent = request.parent
            starts = {}
            if parent:
                near = self._warm(parent, self._tape.mean)
                starts["the parent's optimum"] = self._warm(parent, columns), near
            elif (given := self._spec.given) is not None:
                x = self._nearest((given - self._tape.shift) / self._tape.scale, columns)
                starts["the given fit"] = x, x
            starts["plain values"] = self._tape.start, self._tape.start
            starts |= {
                f"scattered start {n}": self._scattered(self._tape.start, columns, n)
                for n in (101, 102)
            }
            yield self._fit(request.effects, starts, request.thorough or not parent)

    def _scattered(self, x: Floats, columns: Ints, seed: int) -> tuple[Floats, Floats]:
        x = x.copy()
        free = self._free(columns)
        x[self._tape.sds] = np.maximum(x[self._tape.sds], -1.5)
        x[free] += np.random.default_rng(seed).normal(size=len(free)) * np.where(
            free < len(self._tape.mean), 0.1, 0.5
        )
        return x, x

    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        columns = self._columns(effects)
        start = self._scattered(self._warm(fit, columns), columns, seed)
        return self._fit(effects, {"a scattered start": start}, False)

    def _fit(
        self, effects: Sequence[str], starts: Mapping[str, tuple[Floats, Floats]], thorough: bool
    ) -> Fit:
        """A variance at zero has no slope to leave by, so such an optimum gets a second start."""
        spec = self._spec
        tape = self._tape
        columns = self._columns(effects)
        found = list[tuple[Floats, float]]()
        retries = []
        lost = False
        before = tape.evaluations
        for name, (start, near) in starts.items():
            try:
                spec.session.recycle_if_grown()
                with spec.session.limit(spec.timeout), np.errstate(all="ignore"):
                    x, deviance = tape.minimise(start, self._free(columns), near)
                    read = tape.call("basis", x)
                found.append((x, deviance))
            except _FAILURES as error:
                retries.append(f"from {name}, {error}")
                lost |= isinstance(error, RLost)
            if found and len(found) > (thorough or self._is_at_edge(found[0][0])):
                break
        if not found:
            return Fit.failed(retries[0], retries=tuple(retries), transient=lost)
        x, deviance = min(found, key=lambda pair: round(pair[1], 4))
        sd = np.exp(spec.dispersion.w @ x[tape.dispersion])
        if (
            spec.model.family == "gaussian"
            and max(*np.exp(x[tape.sds]), sd.max() * bool(len(tape.dispersion))) < 1e-5
        ):
            return Fit.failed("it fits the response perfectly, so its likelihood has no maximum")
        flags = [
            f"a variance of {block.label} is about zero"
            for block, own in zip(spec.blocks, tape.thetas)
            if x[own[: block.sds]].min() < COLLAPSED
        ]
        flags += [_SEPARATED] * is_separated(spec, columns, tape.natural(x)[columns])
        raw = np.linalg.solve(
            spec.raw_to_orthonormal(self._gram, columns), tape.natural(x)[columns]
        )
        names = [spec.names[column] for column in columns]
        return Fit(
            -deviance / 2,
            len(self._free(columns)),
            Basis(digest(read["records"]), read["likelihood"], read["random"], int(read["count"])),
            TOLERANCE,
            estimates=dict(zip(names, raw.tolist())),
            flags=tuple(flags),
            retries=tuple(retries),
            evaluations=tape.evaluations - before,
            warm=[dict(zip(names, x[columns].tolist())), x[len(tape.mean) :].tolist()],
        )

    def strata(self, effects: tuple[str, ...], fit: Fit) -> dict[str, Stratum]:
        columns = self._columns(effects)
        places = self._spec.places(effects, columns)
        try:
            return self._strata.of(columns, places, lambda: self._optimum(effects, fit).working())
        except _FAILURES as error:
            raise SearchError(f"Cannot count the df of a test: {error}. Run it again.") from None

    def _is_at_edge(self, x: Floats) -> bool:
        return bool(
            x[self._tape.sds].min() < COLLAPSED / 1.5 or np.abs(x[len(self._tape.mean) :]).max() > 6
        )

    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> dict[str, Prediction]:
        """A score test, with the variances held where they are."""
        x = self._warm(fit, self._tape.mean)
        found = {}
        with suppress(*_FAILURES):
            gradient = self._tape.value(x, True).gradient
            for name in candidates:
                own = self._columns((*effects, name))
                step = np.linalg.solve(positive(self._tape.hessian(x, own)), gradient[own])
                df = len(own) - len(self._columns(effects))
                found[name] = Prediction(float(gradient[own] @ step / 2) * (df > 0), df)
        return found

    def null_drops(
        self, effects: tuple[str, ...], fit: Fit, added: str, seed: int, numbers: Sequence[int]
    ) -> list[float | None]:
        """On responses simulated from `fit`."""
        x = self._warm(fit, self._tape.mean)
        drops = list[float | None]()
        for number in numbers:
            own = int(np.random.default_rng([seed, number]).integers(2**31 - 1))
            y = self._tape.call("simulated", x, seed=own)[: len(self._spec.y), 0]
            other = GlmmFitter(replace(self._spec, y=y))
            other._tape.shift = self._tape.shift
            (smaller,) = other.fit([Request(effects, fit)])
            (larger,) = other.fit([Request((*effects, added), fit if smaller.fault else smaller)])
            drops.append(
                None if smaller.fault or larger.fault else smaller.deviance - larger.deviance
            )
        return drops

    def held_out(self, effects: tuple[str, ...], fit: Fit, other: Fitter, units: Ints) -> Floats:
        """glmmTMB gives only a total, so each unit gets a tape."""
        assert isinstance(other, GlmmFitter)
        spec = self._spec
        columns = self._columns(effects)
        tape = self._tape
        natural = tape.natural(self._warm(fit, columns))
        raw = np.linalg.solve(spec.raw_to_orthonormal(self._gram, columns), natural[columns])
        natural[tape.mean] = spec.a[:-1, columns] @ raw
        members = (np.flatnonzero(units == unit) for unit in range(units.max() + 1))
        other._alone = other._alone or [Tape(other._spec.take(rows, 0 * rows)) for rows in members]
        try:
            with spec.session.limit(spec.timeout):
                values = [t.value((natural - t.shift) / t.scale, True) for t in other._alone]
        except _FAILURES:
            return np.full(len(other._alone), math.nan)
        return np.array([-value.total / 2 for value in values])

    def _optimum(self, effects: tuple[str, ...], fit: Fit) -> Optimum:
        columns = self._columns(effects)
        return Optimum(self._tape, self._gram, effects, columns, self._warm(fit, columns))

    def examine(self, effects: tuple[str, ...], fit: Fit) -> list[str]:
        pearson = self._optimum(effects, fit).residuals()["standardised"].to_numpy()
        return overdispersion(self._spec, pearson, fit.parameters or 0)

    def summarise(self, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
        try:
            with self._spec.session.limit(self._spec.timeout), np.errstate(all="ignore"):
                return self._optimum(effects, fit).summary(fit, self._strata, final)
        except _FAILURES as error:
            return Summary(failure=str(error))
