"""Fits: where to start, when to try again, and what to report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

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
from covstep_glmmtmb.tape import COLLAPSED, PERFECT, Tape, with_positive_eigenvalues
from covstep_shared.formula.fixed import independent
from covstep_shared.formula.study import variables
from covstep_shared.r.attempts import FAILURES, try_starts

REVISION = "3"
"""Raised whenever the same request may give another fit, so that stored ones are not mixed in."""
TOLERANCE = 0.005
"""In log likelihood."""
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


class _Start(NamedTuple):
    x: Floats
    hessian_at: Floats


class _Minimum(NamedTuple):
    x: Floats
    deviance: float
    basis: Basis


class GlmmFitter:
    """Fits any model of one `Spec` on one tape."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._tape = Tape(spec)
        self._strata = Strata(spec)
        self._gram = spec.w.T @ spec.w / len(spec.w)
        self._unit_tapes: list[Tape] = []
        """For `held_out`, a tape for each unit."""

    def versions(self) -> Mapping[str, str]:
        return {**self._spec.session.call("versions"), "covstep glmmtmb fitter": REVISION}

    def close(self) -> None:
        self._spec.session.close()

    def warm_up(self) -> None:
        with suppress(*FAILURES):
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
        """The model's columns, less any that are aliased."""
        return independent(self._gram, self._spec.chosen(effects))

    def _free(self, columns: Ints) -> Ints:
        """The coordinates that a model with these columns estimates."""
        return np.append(columns, np.arange(len(self._tape.mean), self._tape.size))

    def _warm(self, fit: Fit, columns: Ints) -> Floats:
        """A fit's optimum as a start for the model with these columns."""
        names, rest = fit.warm
        x = np.array([*(names.get(name, 0.0) for name in self._spec.names), *rest])
        return self._nearest(x, columns)

    def _nearest(self, x: Floats, columns: Ints) -> Floats:
        """x with its linear predictor replaced by the nearest that these columns give."""
        mean = self._tape.mean
        gram = self._gram
        nearest = x.copy()
        if x[np.setdiff1d(mean, columns)].any():
            nearest[mean] = 0
            nearest[columns] = np.linalg.solve(
                gram[np.ix_(columns, columns)], gram[columns, :-1] @ x[mean]
            )
        return nearest

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        for request in requests:
            thorough = request.thorough or not request.parent
            yield self._fit(request.effects, self._starts(request), thorough)

    def _starts(self, request: Request) -> dict[str, _Start]:
        """By name, the starts for a request, in the order in which they are tried."""
        tape = self._tape
        columns = self._columns(request.effects)
        starts = {}
        if parent := request.parent:
            optimum = self._warm(parent, tape.mean)
            starts["the parent's optimum"] = _Start(self._warm(parent, columns), optimum)
        elif (given := self._spec.given) is not None:
            x = self._nearest((given - tape.shift) / tape.scale, columns)
            starts["the given fit"] = _Start(x, x)
        starts["plain values"] = _Start(tape.start, tape.start)
        for seed in (101, 102):
            starts[f"scattered start {seed}"] = self._scattered(tape.start, columns, seed)
        return starts

    def _scattered(self, x: Floats, columns: Ints, seed: int) -> _Start:
        """A random start around x, with no variance near zero."""
        x = x.copy()
        free = self._free(columns)
        x[self._tape.sds] = np.maximum(x[self._tape.sds], -1.5)
        spread = np.where(free < len(self._tape.mean), 0.1, 0.5)
        x[free] += np.random.default_rng(seed).normal(size=len(free)) * spread
        return _Start(x, x)

    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        columns = self._columns(effects)
        start = self._scattered(self._warm(fit, columns), columns, seed)
        return self._fit(effects, {"a scattered start": start}, False)

    def _fit(self, effects: Sequence[str], starts: Mapping[str, _Start], thorough: bool) -> Fit:
        """The best fit from the first start that converges, or if in doubt the first two."""
        spec = self._spec
        tape = self._tape
        columns = self._columns(effects)
        evaluations = tape.evaluations

        def minimise(start: _Start) -> _Minimum:
            x, deviance = tape.minimise(start.x, self._free(columns), start.hessian_at)
            read = tape.call("basis", x)
            records = digest(read["records"])
            basis = Basis(records, read["likelihood"], read["random"], int(read["count"]))
            return _Minimum(x, deviance, basis)

        def needs_second(minimum: _Minimum) -> bool:
            # A variance at zero has no slope to leave by.
            return thorough or self._is_at_edge(minimum.x)

        attempts = try_starts(spec.session, spec.timeout, starts, minimise, needs_second)
        if not attempts.optima:
            return attempts.failed()
        x, deviance, basis = min(attempts.optima, key=lambda minimum: round(minimum.deviance, 4))
        if self._is_perfect(x):
            return Fit.failed("it fits the response perfectly, so its likelihood has no maximum")

        coefficients = tape.natural(x)[columns]
        flags = list(self._singular(x))
        if is_separated(spec, columns, coefficients):
            flags.append(_SEPARATED)
        raw = np.linalg.solve(spec.raw_to_orthonormal(self._gram, columns), coefficients)
        names = [spec.names[column] for column in columns]
        return Fit(
            -deviance / 2,
            len(self._free(columns)),
            basis,
            TOLERANCE,
            estimates=dict(zip(names, raw.tolist())),
            flags=tuple(flags),
            retries=attempts.retries,
            evaluations=tape.evaluations - evaluations,
            warm=[dict(zip(names, x[columns].tolist())), x[len(tape.mean) :].tolist()],
        )

    def _singular(self, x: Floats) -> Iterator[str]:
        """A flag for each random term whose covariance matrix is singular, or nearly so."""
        for block, theta in zip(self._spec.blocks, self._tape.thetas):
            sds, correlations = np.split(x[theta], [block.sds])
            collapsed = sds.min() < COLLAPSED
            if collapsed and not len(correlations):
                yield f"a variance of {block.label} is about zero"
            elif collapsed or (np.abs(correlations) > PERFECT).any():
                yield (
                    f"the covariance of {block.label} is singular (a variance of about zero, or a "
                    "correlation of about +-1)"
                )

    def _is_perfect(self, x: Floats) -> bool:
        """Whether a normal model has no variance left, random or residual."""
        tape = self._tape
        if self._spec.model.family != "gaussian":
            return False
        sds = list(np.exp(x[tape.sds]))
        if len(tape.dispersion):
            sds.append(np.exp(self._spec.dispersion.w @ x[tape.dispersion]).max())
        return bool(max(sds) < 1e-5)

    def strata(self, effects: tuple[str, ...], fit: Fit) -> dict[str, Stratum]:
        columns = self._columns(effects)
        places = self._spec.places(effects, columns)
        try:
            return self._strata.of(columns, places, lambda: self._optimum(effects, fit).working())
        except FAILURES as error:
            raise SearchError(f"Cannot count the df of a test: {error}. Run it again.") from None

    def _is_at_edge(self, x: Floats) -> bool:
        """Whether a variance is near zero, or a parameter other than the mean's is far out."""
        return bool(
            x[self._tape.sds].min() < COLLAPSED / 1.5 or np.abs(x[len(self._tape.mean) :]).max() > 6
        )

    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> dict[str, Prediction]:
        """A score test, with the variances held where they are."""
        x = self._warm(fit, self._tape.mean)
        predictions = {}
        with suppress(*FAILURES):
            gradient = self._tape.value(x, True).gradient
            for name in candidates:
                columns = self._columns((*effects, name))
                step = np.linalg.solve(
                    with_positive_eigenvalues(self._tape.hessian(x, columns)), gradient[columns]
                )
                df = len(columns) - len(self._columns(effects))
                predictions[name] = Prediction(float(gradient[columns] @ step / 2) * (df > 0), df)
        return predictions

    def null_drops(
        self, effects: tuple[str, ...], fit: Fit, added: str, seed: int, numbers: Sequence[int]
    ) -> list[float | None]:
        """The drops on responses simulated from `fit`: a parametric bootstrap."""
        x = self._warm(fit, self._tape.mean)
        drops = list[float | None]()
        for number in numbers:
            r_seed = int(np.random.default_rng([seed, number]).integers(2**31 - 1))
            y = self._tape.call("simulated", x, seed=r_seed)[: len(self._spec.y), 0]
            other = GlmmFitter(replace(self._spec, y=y))
            other._tape.shift = self._tape.shift
            (smaller,) = other.fit([Request(effects, fit)])
            (larger,) = other.fit([Request((*effects, added), fit if smaller.fault else smaller)])
            drops.append(
                None if smaller.fault or larger.fault else smaller.deviance - larger.deviance
            )
        return drops

    def held_out(self, effects: tuple[str, ...], fit: Fit, other: Fitter, units: Ints) -> Floats:
        """Each unit's log likelihood. glmmTMB gives only a total, so each unit gets a tape."""
        assert isinstance(other, GlmmFitter)
        spec = self._spec
        columns = self._columns(effects)
        tape = self._tape
        natural = tape.natural(self._warm(fit, columns))
        raw = np.linalg.solve(spec.raw_to_orthonormal(self._gram, columns), natural[columns])
        natural[tape.mean] = spec.a[:-1, columns] @ raw
        members = (np.flatnonzero(units == unit) for unit in range(units.max() + 1))
        other._unit_tapes = other._unit_tapes or [
            Tape(other._spec.take(rows, 0 * rows)) for rows in members
        ]
        try:
            with spec.session.limit(spec.timeout):
                values = [t.value((natural - t.shift) / t.scale, True) for t in other._unit_tapes]
        except FAILURES:
            return np.full(len(other._unit_tapes), math.nan)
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
        except FAILURES as error:
            return Summary(failure=str(error))
