"""Fits: which columns count, where to start, and what to report."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from covstep.adapter import (
    Basis,
    Fit,
    Fitter,
    Floats,
    Ints,
    Prediction,
    Quadratic,
    Request,
    Summary,
    digest,
)
from covstep_mixedlm.groupings import build
from covstep_mixedlm.numerics.deviance import PerfectFit, Profile, System
from covstep_mixedlm.numerics.held_out import log_likelihoods
from covstep_mixedlm.numerics.newton import Entries, Frame, Stalled, minimise
from covstep_mixedlm.numerics.products import Products
from covstep_mixedlm.numerics.strata import strata
from covstep_mixedlm.spec import Spec
from covstep_mixedlm.summary import coefficients, summarise, variances
from covstep_mixedlm.variances import examine, simulate
from covstep_shared.formula.fixed import independent
from covstep_shared.formula.study import variables

VERSIONS = {"covstep mixedlm fitter": "2"}
"""Raised whenever the same request may give another fit, so that stored ones are not mixed in."""
TOLERANCE = 1e-4
"""In log likelihood."""
FEW_LEVELS = 30
"""With fewer levels than this the likelihood often has a second maximum."""


class MixedFitter:
    """Fits any model of one `Spec` from its cross-products."""

    def __init__(self, spec: Spec, tested: bool = True) -> None:
        """Fits that are not `tested` need no strata."""
        self._tested = tested
        self._spec, self._products = spec, Products(spec)
        self._entries = Entries(spec.groupings)
        self._response = spec.w.shape[1] - 1
        everything = np.arange(self._response)
        self._all_independent = len(independent(self._products.gram, everything)) == len(everything)
        self._rough = min(grouping.levels for grouping in spec.groupings) < FEW_LEVELS
        groupings = self._products.groupings
        self._basis = Basis(
            records=digest(spec.response, *(grouping.codes for grouping in groupings)),
            likelihood="ML",
            random_effects=" + ".join(
                f"({' + '.join(g.terms[block])} | {g.name})"
                for g in groupings
                for block in g.blocks
            ),
            observations=self._products.records,
        )

    def versions(self) -> Mapping[str, str]:
        return VERSIONS

    def close(self) -> None:
        pass

    def resample(self, rows: Ints, units: Ints) -> "MixedFitter":
        return MixedFitter(self._spec.take(rows, units))

    def learnt_from(self, rows: Ints) -> "MixedFitter":
        formula, candidates = self._spec.formula, list(self._spec.candidates.values())
        records = self._spec.records.learnt_from(rows)
        values = variables(formula, candidates, records)
        return MixedFitter(build(formula, candidates, records, values))

    def held_out(self, effects: tuple[str, ...], fit: Fit, other: Fitter, units: Ints) -> Floats:
        assert isinstance(other, MixedFitter)
        columns, theirs = self._columns(effects), other._spec
        profile = self._system(columns).at(_roots(fit))
        values, _ = coefficients(self._spec, self._products.gram, columns, profile)
        residuals = theirs.w @ (theirs.a[:, -1] - theirs.a[:, columns] @ values)
        return log_likelihoods(theirs.groupings, residuals, profile, units)

    def _columns(self, effects: Sequence[str]) -> Ints:
        columns = self._spec.chosen(effects)
        return columns if self._all_independent else independent(self._products.gram, columns)

    def _system(self, columns: Ints) -> System:
        return System(self._products, np.append(columns, self._response))

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        for request in requests:
            warm = [_roots(request.parent)] if request.parent else []
            yield self._fit(request.effects, warm, request.thorough or self._rough or not warm)

    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        return self._fit(effects, [self._random_start(seed)], wide=False)

    def _random_start(self, seed: int) -> list[Floats]:
        rng, entries = np.random.default_rng(seed), self._entries
        lower = np.zeros((entries.size, entries.size))
        lower[entries.i, entries.j] = rng.standard_normal(len(entries.i))
        return entries.split(np.exp(rng.standard_normal(entries.size))[:, None] * lower)

    def _other_starts(self) -> Iterator[list[Floats]]:
        for size in (1.0, 0.1, 6.0):
            yield self._entries.split(size * np.eye(self._entries.size))
        if self._entries.size > 1:
            yield from map(self._random_start, (101, 102))

    def _fit(self, effects: Sequence[str], starts: Sequence[list[Floats]], wide: bool) -> Fit:
        """A wide search tries several starts. A failure or a singular optimum makes it wide."""
        columns = self._columns(effects)
        system = self._system(columns)
        found: list[tuple[Profile, Frame]] = []
        retries: list[str] = []

        def attempt(roots: list[Floats]) -> None:
            try:
                found.append(minimise(system, self._entries, roots))
            except (Stalled, np.linalg.LinAlgError) as error:
                retries.append(str(error))

        try:
            for roots in starts:
                attempt(roots)
            if wide or not found or not found[0][1].sizes.all():
                for roots in self._other_starts():
                    attempt(roots)
        except PerfectFit:
            reason = "it fits the response perfectly, so its likelihood has no maximum"
            return Fit.failed(reason, basis=self._basis)
        if not found:
            return Fit.failed(retries[0], retries=tuple(retries), basis=self._basis)
        least = min(profile.deviance for profile, _ in found)
        profile, frame = next(pair for pair in found if pair[0].deviance <= least + 1e-6)
        return self._report(effects, columns, profile, frame, tuple(retries))

    def _report(
        self,
        effects: Sequence[str],
        columns: Ints,
        profile: Profile,
        frame: Frame,
        retries: tuple[str, ...],
    ) -> Fit:
        spec = self._spec
        values, _ = coefficients(spec, self._products.gram, columns, profile)
        estimates = dict(zip((spec.names[index] for index in columns), values.tolist()))
        estimates |= {name: value for name, _, value in variances(spec, profile)}
        flags = [
            f"the covariance of the random effects by {grouping.name} is singular (a variance of "
            "zero, or a correlation of +-1)"
            for grouping, place in zip(spec.groupings, self._entries.factors)
            if not frame.sizes[place].all()
        ]
        return Fit(
            -profile.deviance / 2,
            len(columns) + len(self._entries.i) + 1,
            self._basis,
            TOLERANCE,
            estimates=estimates,
            flags=tuple(flags),
            retries=retries,
            strata=strata(profile, self._entries, spec.places(effects, columns))
            if self._tested
            else {},
            warm=[root.tolist() for root in profile.roots],
        )

    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> dict[str, Prediction]:
        """A score test: the drop in deviance with Psi held where it is."""
        s = self._system(np.arange(self._response)).at(_roots(fit)).s

        def unexplained(columns: Ints) -> float:
            chosen = np.append(columns, self._response)
            return float(np.linalg.cholesky(s[chosen][:, chosen])[-1, -1])

        current, predictions = self._columns(effects), {}
        before = unexplained(current)
        for name in candidates:
            with suppress(np.linalg.LinAlgError):
                columns = self._columns((*effects, name))
                drop = 2 * self._products.records * np.log(before / unexplained(columns))
                predictions[name] = Prediction(max(0.0, float(drop)), len(columns) - len(current))
        return predictions

    def null_drops(
        self, effects: tuple[str, ...], fit: Fit, added: str, seed: int, numbers: Sequence[int]
    ) -> list[float | None]:
        """On responses simulated from `fit`."""
        profile, drops = self._system(self._columns(effects)).at(_roots(fit)), list[float | None]()
        narrow = self._spec.narrowed((*effects, added))
        for number in numbers:
            simulated = MixedFitter(
                simulate(narrow, profile, np.random.default_rng([seed, number])), False
            )
            (smaller,) = simulated.fit([Request(effects, fit)])
            (larger,) = simulated.fit(
                [Request((*effects, added), fit if smaller.fault else smaller)]
            )
            drops.append(
                None if smaller.fault or larger.fault else smaller.deviance - larger.deviance
            )
        return drops

    def examine(self, effects: tuple[str, ...], fit: Fit) -> list[str]:
        columns = self._columns(effects)
        return examine(self._spec, columns, self._system(columns).at(_roots(fit)))

    def summarise(self, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
        columns = self._columns(effects)
        profile = self._system(columns).at(_roots(fit))
        summary = summarise(self._spec, self._products.gram, effects, columns, profile, final)
        return replace(summary, quadratic=self._quadratic(columns, profile)) if final else summary

    def _quadratic(self, columns: Ints, profile: Profile) -> Quadratic:
        """With the variances held where they are."""
        spec = self._spec
        s = self._system(np.arange(self._response)).at(profile.roots).s / profile.sigma2
        weights = spec.weights(self._products.gram, columns, self._response)
        return Quadratic.profiled(s[:-1, :-1], s[-1, :-1], spec.columns, weights)


def _roots(fit: Fit) -> list[Floats]:
    return [np.array(root) for root in fit.warm]
