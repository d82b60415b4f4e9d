"""Fits: which columns count, where to start, and what to report."""

import math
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
    Stratum,
    Summary,
    digest,
)
from covstep_mixedlm.groupings import build
from covstep_mixedlm.numerics.batch import Batches
from covstep_mixedlm.numerics.deviance import Fitted
from covstep_mixedlm.numerics.products import Products
from covstep_mixedlm.spec import Spec
from covstep_mixedlm.summary import summarise, variances
from covstep_mixedlm.variances import examine, simulate
from covstep_shared.formula.fixed import independent
from covstep_shared.formula.study import variables

VERSIONS = {"covstep mixedlm fitter": "3"}
"""Raised whenever the same request may give another fit, so that stored ones are not mixed in."""
TOLERANCE = 1e-4
"""In log likelihood."""
_PERFECT = "it fits the response perfectly, so its likelihood has no maximum"


class MixedFitter:
    """Fits any model of one `Spec` from its cross-products."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._products, groupings = (
            spec,
            Products(spec.w, spec.groupings),
            spec.groupings,
        )
        self._batches, self._entries = Batches(self._products), self._products.entries
        self._response, self._gram = spec.w.shape[1] - 1, self._products.gram
        self._all_independent = (
            len(independent(self._gram, np.arange(self._response))) == self._response
        )
        self._granule = min(4, max([1, *map(len, spec.columns.values())]))
        self._forced = {name for name, one in spec.candidates.items() if one.block.forced}
        self._a = np.pad(spec.a, (0, 1))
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
        # Imported here: it takes longer than most searches.
        from covstep_mixedlm.numerics.held_out import log_likelihoods

        assert isinstance(other, MixedFitter)
        columns, theirs = self._columns(effects), other._spec
        fitted = self._fitted(columns, fit)
        values = self._coefficients([columns], columns[None], fitted.contrast[None])[0]
        residuals = theirs.w @ (theirs.a[:, -1] - theirs.a[:, columns] @ values)
        return log_likelihoods(theirs.groupings, residuals, fitted, units)

    def _columns(self, effects: Sequence[str]) -> Ints:
        columns = self._spec.chosen(effects)
        return columns if self._all_independent else independent(self._gram, columns)

    def _fitted(self, columns: Ints, fit: Fit) -> Fitted:
        return self._batches.fitted(
            np.append(columns, self._response), self._entries.join(fit.warm)
        )

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        """In batches, which are small where fits are slow, so that each is stored soon."""
        widest = len(self._spec.chosen(requests[0].effects)) + 1 if requests else 1
        size = self._batches.at_once(widest) ** 2
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            columns = [self._columns(request.effects) for request in batch]
            alike: dict[tuple[int, bool, int], list[int]] = {}
            for index, (request, own) in enumerate(zip(batch, columns)):
                key = self._width(len(own), request.parent), request.thorough, id(request.parent)
                alike.setdefault(key, []).append(index)
            fits: dict[int, Fit] = {}
            for (width, thorough, _), indices in alike.items():
                parent = batch[indices[0]].parent
                found = self._fit(
                    {batch[index].effects: columns[index] for index in indices},
                    width,
                    self._entries.join(parent.warm) if parent else None,
                    thorough or self._batches.rough,
                    parent.model if parent else frozenset(),
                )
                fits |= {index: found[batch[index].effects] for index in indices}
            yield from (fits[index] for index in range(len(batch)))

    def _width(self, count: int, parent: Fit | None) -> int:
        """Padded so that most of a step's models are alike, yet by the request alone."""
        before = (parent.parameters or 0) - self._entries.count - 1 if parent else count
        return count + (before - count) % self._granule

    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        columns, start = self._columns(effects), self._entries.scattered(seed)
        return self._fit({effects: columns}, len(columns), start, False, fit.model)[effects]

    def _fit(
        self,
        models: Mapping[tuple[str, ...], Ints],
        width: int,
        start: Floats | None,
        wide: bool,
        before: frozenset[str],
    ) -> dict[tuple[str, ...], Fit]:
        """A model that adds one effect to those `before` gets its stratum, for the test to come."""
        spec, entries, before = self._spec, self._entries, before | self._forced
        rows = np.full((len(models), width + 1), self._products.blank)
        rows[:, -1] = self._response
        for row, columns in zip(rows, models.values()):
            row[: len(columns)] = columns
        starts = None if start is None else start[None].repeat(len(rows), axis=0)
        found, sizes = self._batches.fit(rows, starts, wide)
        deviances, last = found.deviance.tolist(), found.solution[:, -1:]

        tested: dict[int, tuple[str, list[int]]] = {}
        for index, (effects, columns) in enumerate(models.items()):
            added = [name for name in effects if name not in before]
            wanted = len(added) == 1 and math.isfinite(deviances[index])
            if wanted and (places := spec.places(added, columns)[added[0]]):
                tested[index] = added[0], places
        which, where = list(tested), [places for _, places in tested.values()]
        strata = dict(zip(which, self._batches.strata(rows[which], found.roots[which], where)))

        values = self._coefficients(list(models.values()), rows[:, :-1], found.solution / last)
        components = variances(spec, entries.split(found.roots), last[:, 0] ** -2 / len(spec.w))
        warm = zip(*(roots.tolist() for roots in entries.split(found.roots)))
        fits = {}
        for index, ((effects, columns), own, roots) in enumerate(
            zip(models.items(), components, warm)
        ):
            retries = tuple(found.failures[index])
            if not math.isfinite(deviances[index]):
                reason = _PERFECT if deviances[index] < 0 else retries[0]
                fits[effects] = Fit.failed(reason, retries=retries, basis=self._basis)
                continue
            names = map(spec.names.__getitem__, columns.tolist())
            fits[effects] = Fit(
                -deviances[index] / 2,
                len(columns) + entries.count + 1,
                self._basis,
                TOLERANCE,
                estimates=dict(zip(names, values[index].tolist())) | own,
                flags=self._flags(sizes[index].tolist()),
                retries=retries,
                strata={tested[index][0]: strata[index]} if index in tested else {},
                warm=list(roots),
            )
        return fits

    def _coefficients(self, models: Sequence[Ints], rows: Ints, contrasts: Floats) -> Floats:
        """The fixed effects on the raw columns. `rows` are the `models`, padded."""
        a = self._a.take(rows[:, :, None] * len(self._a) + rows[:, None])
        np.einsum("mii->mi", a)[rows == self._products.blank] = 1
        for own, columns in zip(a, () if self._all_independent else models):
            own[: len(columns), : len(columns)] = self._spec.turn(self._gram, columns)
        wanted = self._a[rows, self._response] - contrasts[:, :-1]
        return np.asarray(np.linalg.solve(a, wanted[..., None])[..., 0])

    def _flags(self, sizes: Sequence[float]) -> tuple[str, ...]:
        if all(sizes):
            return ()
        return tuple(
            f"the covariance of the random effects by {grouping.name} is singular (a variance of "
            "zero, or a correlation of +-1)"
            for grouping, place in zip(self._spec.groupings, self._entries.factors)
            if not all(sizes[place])
        )

    def strata(self, effects: tuple[str, ...], fit: Fit) -> dict[str, Stratum]:
        columns, root = self._columns(effects), self._entries.join(fit.warm)
        places = self._spec.places([name for name in effects if name not in fit.strata], columns)
        places = {name: own for name, own in places.items() if own}
        row = np.append(columns, self._response)
        return dict(zip(places, self._batches.strata(row[None], root[None], [*places.values()])))

    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> dict[str, Prediction]:
        """A score test: the drop in deviance with Psi held where it is."""
        s = self._fitted(np.arange(self._response), fit).s

        def unexplained(columns: Ints) -> float:
            chosen = np.append(columns, self._response)
            return float(np.linalg.cholesky(s[np.ix_(chosen, chosen)])[-1, -1])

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
        """On responses simulated from `fit`, which are fitted together as further columns."""
        spec, entries, start = self._spec, self._entries, self._entries.join(fit.warm)
        kept = spec.chosen((*effects, added))
        seeds = (np.random.default_rng([seed, number]) for number in numbers)
        responses = [simulate(spec.groupings, entries.split(start), rng) for rng in seeds]
        batches = Batches(Products(np.column_stack([spec.w[:, kept], *responses]), spec.groupings))
        starts, deviances = start[None].repeat(len(numbers), axis=0), []
        for model in (effects, (*effects, added)):
            shared = np.searchsorted(kept, self._columns(model))
            rows = np.array([[*shared, len(kept) + index] for index in range(len(numbers))])
            found, _ = batches.fit(rows, starts, batches.rough)
            deviances.append(found.deviance.tolist())
            starts = np.where(np.isfinite(found.deviance)[:, None, None], found.roots, starts)
        # The last digits of the cross-products depend on which responses came together.
        return [round(a - b, 5) if math.isfinite(a - b) else None for a, b in zip(*deviances)]

    def examine(self, effects: tuple[str, ...], fit: Fit) -> list[str]:
        columns = self._columns(effects)
        return examine(self._spec, columns, self._fitted(columns, fit))

    def summarise(self, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
        columns = self._columns(effects)
        fitted = self._fitted(columns, fit)
        values = self._coefficients([columns], columns[None], fitted.contrast[None])[0]
        summary = summarise(self._spec, self._gram, effects, columns, values, fitted, final)
        if not final:
            return summary
        # With the variances held where they are.
        s = self._fitted(np.arange(self._response), fit).s / fitted.sigma2
        weights = self._spec.weights(self._gram, columns, self._response)
        quadratic = Quadratic.profiled(s[:-1, :-1], s[-1, :-1], self._spec.columns, weights)
        return replace(summary, quadratic=quadratic)
