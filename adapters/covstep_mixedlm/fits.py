"""From requests to fits: which go together, and what each reports."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from covstep.adapter import Basis, Fit, Floats, Ints, Request, SearchError, Stratum, digest
from covstep_mixedlm.numerics.batch import Batches
from covstep_mixedlm.numerics.deviance import Fitted, Models
from covstep_mixedlm.numerics.products import Products
from covstep_mixedlm.numerics.reml import RestrictedProfile
from covstep_mixedlm.spec import Spec
from covstep_mixedlm.summary import variances
from covstep_shared.formula.fixed import independent

TOLERANCE = 1e-4
"""In log likelihood."""
_SHARING = 8
"""So many models make it worth having their shared columns worked out once."""
_PERFECT = (
    "it fits the response perfectly, so its likelihood has no maximum. If there are hardly more "
    "records than random effects, simplify those"
)


class _Row(NamedTuple):
    """A request as the columns to fit. They depend on the request alone, not on its batch."""

    shared: tuple[int, ...]
    """The parent's columns, if the row begins with them, so that their work is shared."""
    row: list[int]
    """The columns, with blanks for those that it lacks, and last the response."""
    tested: dict[str, list[int]]
    """The effects that get a stratum, with their places in the row."""


class Fits:
    """Fits any models of one `Spec` from its cross-products."""

    def __init__(self, spec: Spec) -> None:
        products = Products(spec.w, spec.groupings)
        self._spec = spec
        self.batches = Batches(products)
        self.entries = products.entries
        self.gram = products.gram
        self.response = products.blank - 1
        """The response's column."""
        self._blank = products.blank
        self._aliased = len(independent(self.gram, np.arange(self.response))) < self.response
        """Whether some candidates' columns span another's."""
        self._padding = min(4, max([1, *map(len, spec.columns.values())]))
        """Rows grow from their parent's by multiples of this, with blanks."""
        forced = (one for one in spec.candidates.values() if one.block.forced)
        self._forced = {name for one in forced for name in (one.name, *one.lower)}
        self._a = np.pad(spec.a, (0, 1))
        self._basis = Basis(
            records=digest(spec.response, *(grouping.codes for grouping in spec.groupings)),
            likelihood="ML",
            random_effects=" + ".join(
                f"({' + '.join(g.terms[block])} | {g.name})"
                for g in spec.groupings
                for block in g.blocks
            ),
            observations=products.records,
        )

    def columns(self, effects: Sequence[str]) -> Ints:
        """The model's columns, less any that are aliased."""
        columns = self._spec.chosen(effects)
        return independent(self.gram, columns) if self._aliased else columns

    def fitted(self, columns: Ints, fit: Fit) -> Fitted:
        """The model with these columns, at the variances of `fit`."""
        return self.batches.fitted(np.append(columns, self.response), self.entries.join(fit.warm))

    def restricted(self, columns: Ints, fit: Fit) -> tuple[Fitted, tuple[str, ...]]:
        """The same model by REML, and its flags."""
        batches = Batches(self.batches.products, RestrictedProfile)
        row = np.append(columns, self.response)
        optima, sizes = batches.fit(
            Models(row[None]), self.entries.join(fit.warm)[None], batches.has_few_levels
        )
        if not math.isfinite(optima.deviance[0]):
            cause = next(iter(optima.failures[0]), "its likelihood has no maximum")
            raise SearchError(f"it cannot be fitted by REML: {cause}")
        return batches.fitted(row, optima.roots[0]), self._flags(sizes[0].tolist())

    def _row(self, effects: Sequence[str], before: set[str], parent: tuple[int, ...]) -> _Row:
        """The row for a model whose parent has the effects `before` and the columns `parent`."""
        columns = self.columns(effects).tolist()
        added = set(effects) - before
        have = set(columns)
        lost = len(parent) - len(have.intersection(parent))
        # A model that adds must keep all of its parent's columns to share them, for its strata.
        if self.batches.shares and lost <= (0 if added else len(parent) / 3):
            shared = parent
            row = [column if column in have else self._blank for column in parent]
            row += sorted(have.difference(parent))
        else:
            shared = ()
            row = columns
        # Padded so that most of a step's models are alike.
        row += [self._blank] * ((len(parent) - len(row)) % self._padding)
        # A model that adds one effect is for testing it. In a small study the others matter too.
        names = () if len(added) != 1 else effects if self.batches.has_few_levels else added
        tested = self._places(names, row)
        return _Row(shared, [*row, self.response], tested)

    def _places(self, effects: Collection[str], row: Sequence[int]) -> dict[str, list[int]]:
        """Where each effect's columns stand in the row, if it has any."""
        found = self._spec.places(effects, np.array(row)) if effects else {}
        return {name: places for name, places in found.items() if places}

    def of(self, requests: Sequence[Request]) -> Iterator[Fit]:
        """The requests' fits, in batches.

        Those are small where fits are slow, to be stored soon.
        """
        for _, group in groupby(requests, lambda request: (id(request.parent), request.thorough)):
            lead = (own := list(group))[0]
            start = self.entries.join(lead.parent.warm) if lead.parent else None
            wide = lead.thorough or self.batches.has_few_levels
            size = self.batches.at_once(len(self._spec.chosen(lead.effects)) + 1) ** 2
            size = max(size, _SHARING) if self.batches.shares else size
            for first in range(0, len(own), size):
                models = [request.effects for request in own[first : first + size]]
                yield from self.together(models, lead.parent, start, wide)

    def together(
        self, models: Sequence[Sequence[str]], parent: Fit | None, start: Floats | None, wide: bool
    ) -> list[Fit]:
        """Fits models of one parent from the root of Psi `start`, and if `wide` from others too."""
        before = self._forced.union(parent.model if parent else ())
        parent_columns = tuple(self.columns(list(before)).tolist())
        rows = [self._row(effects, before, parent_columns) for effects in models]
        alike: dict[tuple[int, int], list[int]] = {}
        for index, one in enumerate(rows):
            alike.setdefault((len(one.shared), len(one.row)), []).append(index)
        fits: dict[int, Fit] = {}
        for indices in alike.values():
            fits |= zip(indices, self._fit([rows[index] for index in indices], start, wide))
        return [fits[index] for index in range(len(models))]

    def _fit(self, rows: Sequence[_Row], start: Floats | None, wide: bool) -> Iterator[Fit]:
        """Fits rows of one length as one stack."""
        spec = self._spec
        entries = self.entries
        models = Models(np.array([one.row for one in rows]), np.array(rows[0].shared, np.intp))
        starts = None if start is None else start[None].repeat(len(rows), axis=0)
        optima, sizes = self.batches.fit(models, starts, wide)
        deviances = optima.deviance.tolist()
        last = optima.solution[:, -1:]

        tested = {
            (index, name): places
            for index, one in enumerate(rows)
            for name, places in one.tested.items()
            if math.isfinite(deviances[index])
        }
        wanted = [(index, places) for (index, _), places in tested.items()]
        strata: list[dict[str, Stratum]] = [{} for _ in rows]
        counted = self.batches.strata(models, optima.roots, wanted, start)
        for (index, name), own in zip(tested, counted):
            strata[index][name] = own

        values = self.coefficients(models.columns[:, :-1], optima.solution / last).tolist()
        roots = entries.split(optima.roots)
        components = variances(spec, roots, last[:, 0] ** -2 / len(spec.w))
        for index, (one, *warm) in enumerate(zip(rows, *(own.tolist() for own in roots))):
            retries = tuple(optima.failures[index])
            if not math.isfinite(deviances[index]):
                reason = _PERFECT if deviances[index] < 0 else retries[0]
                yield Fit.failed(reason, retries=retries, basis=self._basis)
                continue
            pairs = zip(one.row, values[index])
            fixed = {spec.names[column]: x for column, x in pairs if column != self._blank}
            yield Fit(
                -deviances[index] / 2,
                len(one.row) - one.row.count(self._blank) + entries.count,
                self._basis,
                TOLERANCE,
                estimates=fixed | components[index],
                flags=self._flags(sizes[index].tolist()),
                retries=retries,
                strata=strata[index],
                warm=warm,
            )

    def coefficients(self, rows: Ints, contrasts: Floats) -> Floats:
        """The fixed effects on the raw columns, by (model, column).

        `rows` are the models' columns, which may be blanks, and `contrasts` their (-b, 1) on the
        conditioned ones.
        """
        a = self._a.take(rows[:, :, None] * len(self._a) + rows[:, None])
        np.einsum("mii->mi", a)[blank := rows == self._blank] = 1
        for own, row, used in zip(a, rows, ~blank) if self._aliased else ():
            own[np.ix_(used, used)] = self._spec.raw_to_orthonormal(self.gram, row[used])
        wanted = self._a[rows, self.response] - contrasts[:, :-1]
        return np.asarray(np.linalg.solve(a, wanted[..., None])[..., 0])

    def _flags(self, sizes: Sequence[float]) -> tuple[str, ...]:
        """A flag for each grouping factor with a zero among `sizes`, the roots of Psi's
        eigenvalues.
        """
        if all(sizes):
            return ()
        return tuple(
            f"the covariance of the random effects by {grouping.name} is singular (a variance of "
            "zero, or a correlation of +-1)"
            for grouping, place in zip(self._spec.groupings, self.entries.factors)
            if not all(sizes[place])
        )

    def strata(self, effects: Sequence[str], fit: Fit) -> dict[str, Stratum]:
        columns = self.columns(effects)
        root = self.entries.join(fit.warm)
        places = self._places(effects, columns.tolist())
        model = np.append(columns, self.response)
        wanted = [(0, own) for own in places.values()]
        return dict(zip(places, self.batches.strata(Models(model[None]), root[None], wanted)))
