"""The fitter, with all its optional abilities."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from covstep.adapter import (
    Examiner,
    Fit,
    Fitter,
    Floats,
    Ints,
    Prediction,
    Predictor,
    Quadratic,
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
)
from covstep_mixedlm.fits import Fits
from covstep_mixedlm.groupings import build
from covstep_mixedlm.numerics.batch import Batches
from covstep_mixedlm.numerics.deviance import Models
from covstep_mixedlm.numerics.products import Products
from covstep_mixedlm.spec import Spec
from covstep_mixedlm.summary import summarise
from covstep_mixedlm.variances import examine, robust, simulate
from covstep_shared.formula.study import variables

VERSIONS = {"covstep mixedlm fitter": "3"}
"""Raised whenever the same request may give another fit, so that stored ones are not mixed in."""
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


class MixedFitter:
    """Fits any model of one `Spec`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._fits = Fits(spec)
        self._columns = self._fits.columns
        self._fitted = self._fits.fitted
        self._all_columns = np.arange(self._fits.response)

    def versions(self) -> Mapping[str, str]:
        return VERSIONS

    def close(self) -> None:
        if self._spec.lme4:
            self._spec.lme4.session.close()

    def resample(self, rows: Ints, units: Ints) -> "MixedFitter":
        return MixedFitter(self._spec.take(rows, units))

    def learnt_from(self, rows: Ints) -> "MixedFitter":
        formula = self._spec.formula
        candidates = list(self._spec.candidates.values())
        records = self._spec.records.learnt_from(rows)
        values = variables(formula, candidates, records)
        return MixedFitter(build(formula, candidates, records, values))

    def held_out(self, effects: tuple[str, ...], fit: Fit, other: Fitter, units: Ints) -> Floats:
        # Imported here: it takes longer than most searches.
        from covstep_mixedlm.numerics.held_out import log_likelihoods

        assert isinstance(other, MixedFitter)
        columns = self._columns(effects)
        theirs = other._spec
        fitted = self._fitted(columns, fit)
        values = self._fits.coefficients(columns[None], fitted.contrast[None])[0]
        residuals = theirs.w @ (theirs.a[:, -1] - theirs.a[:, columns] @ values)
        return log_likelihoods(theirs.groupings, residuals, fitted, units)

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        return self._fits.of(requests)

    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        return self._fits.together([effects], fit, self._fits.entries.scattered(seed), False)[0]

    def strata(self, effects: tuple[str, ...], fit: Fit) -> dict[str, Stratum]:
        return self._fits.strata(effects, fit)

    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> dict[str, Prediction]:
        """A score test: the drop in deviance with Psi held where it is."""
        s = self._fitted(self._all_columns, fit).s

        def unexplained(columns: Ints) -> float:
            chosen = np.append(columns, self._fits.response)
            return float(np.linalg.cholesky(s[np.ix_(chosen, chosen)])[-1, -1])

        current = self._columns(effects)
        predictions = {}
        before = unexplained(current)
        for name in candidates:
            with suppress(np.linalg.LinAlgError):
                columns = self._columns((*effects, name))
                drop = 2 * len(self._spec.w) * np.log(before / unexplained(columns))
                predictions[name] = Prediction(max(0.0, float(drop)), len(columns) - len(current))
        return predictions

    def null_drops(
        self, effects: tuple[str, ...], fit: Fit, added: str, seed: int, numbers: Sequence[int]
    ) -> list[float | None]:
        """The drops on responses simulated from `fit`: a parametric bootstrap.

        The responses are fitted together, as further columns.
        """
        spec = self._spec
        entries = self._fits.entries
        start = self._fits.entries.join(fit.warm)
        kept = spec.chosen((*effects, added))
        seeds = (np.random.default_rng([seed, number]) for number in numbers)
        responses = [simulate(spec.groupings, entries.split(start), rng) for rng in seeds]
        batches = Batches(Products(np.column_stack([spec.w[:, kept], *responses]), spec.groupings))
        starts = start[None].repeat(len(numbers), axis=0)
        deviances = []
        for model in (effects, (*effects, added)):
            shared = np.searchsorted(kept, self._columns(model))
            rows = np.array([[*shared, len(kept) + index] for index in range(len(numbers))])
            optima, _ = batches.fit(Models(rows), starts, batches.has_few_levels)
            deviances.append(optima.deviance.tolist())
            starts = np.where(np.isfinite(optima.deviance)[:, None, None], optima.roots, starts)
        # The last digits of the cross-products depend on which responses came together.
        return [round(a - b, 5) if math.isfinite(a - b) else None for a, b in zip(*deviances)]

    def examine(self, effects: tuple[str, ...], fit: Fit) -> list[str]:
        columns = self._columns(effects)
        return examine(self._spec, columns, self._fitted(columns, fit))

    def summarise(self, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
        columns = self._columns(effects)
        try:
            reported, flags = self._fits.restricted(columns, fit)
        except SearchError as error:
            return Summary(equations=(self._spec.equation(effects),), failure=str(error))
        values = self._fits.coefficients(columns[None], reported.contrast[None])[0]
        summary = summarise(self._spec, self._fits.gram, effects, columns, values, reported, final)
        more = tuple(f"by REML {flag}" for flag in flags if flag not in fit.flags)
        summary = replace(summary, flags=(*summary.flags, *more))
        if not final:
            return summary
        fitted = self._fitted(columns, fit)
        summary = replace(summary, robust=robust(self._spec, effects, columns, fitted))
        if lme4 := self._spec.lme4:
            # Imported here: only these searches have R.
            from covstep_mixedlm.final_fit import with_final_fit

            at = fitted
            if lme4.by_reml:
                (root,) = reported.profile.variance.roots
                at = self._fits.batches.fitted(np.append(columns, self._fits.response), root)
            summary = with_final_fit(summary, self._spec, lme4, at)
        # With the variances held where they are.
        s = self._fitted(self._all_columns, fit).s / fitted.sigma2
        weights = self._spec.weights(self._fits.gram, columns, self._fits.response)
        quadratic = Quadratic.profiled(s[:-1, :-1], s[-1, :-1], self._spec.columns, weights)
        return replace(summary, quadratic=quadratic)
