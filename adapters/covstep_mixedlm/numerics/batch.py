"""Many models of one set of cross-products, fitted together."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np

from covstep.adapter import Floats, Ints, Stratum
from covstep_mixedlm.numerics.deviance import Fitted, Local, Models, Profile
from covstep_mixedlm.numerics.newton import Newton, Optima
from covstep_mixedlm.numerics.products import Products
from covstep_mixedlm.numerics.steps import LAST_ERROR
from covstep_mixedlm.numerics.strata import SPENT, Tested, degrees, unshrunk
from covstep_mixedlm.numerics.variance import JointVariance, Variance

FEW_LEVELS = 30
"""With fewer levels than this the likelihood often has a second maximum."""
_CELLS = 2**18
"""Arrays of more numbers than this fall out of the processor's cache."""


def _variance(products: Products, roots: bytes) -> Variance:
    """V for a stack of roots, which come as bytes so that they can be a cache's key."""
    stack = np.frombuffer(roots).reshape(-1, products.entries.size, products.entries.size)
    return (JointVariance if products.outside else Variance)(products, stack)


class Batches:
    """Fits, and strata, of models that have equally many columns."""

    def __init__(self, products: Products, profile: type[Profile] = Profile) -> None:
        self._profile = profile
        self.products = products
        self.entries = products.entries
        self._fewest = min(grouping.levels for grouping in products.groupings)
        self.has_few_levels = self._fewest < FEW_LEVELS
        """Whether every fit needs several starts."""
        self.shares = not self.has_few_levels and not products.outside
        """Whether shared columns pay: starts are alike, and the columns are most of the work."""
        self._newton = Newton(self.entries)
        # A step's candidates all start from one Psi.
        self._variance = lru_cache(3)(partial(_variance, products))

    def at_once(self, width: int, shared: int = 0) -> int:
        """How many models of `width` columns to evaluate together, if `shared` are in common."""
        cells = (width - shared) * self.products.c[0].size + width**2 + 4 * self.products.outside**2
        return max(1, _CELLS // cells)

    def _profiles(self, models: Models, roots: Floats) -> Iterator[tuple[slice, Profile]]:
        """The models' profiles at their `roots`, in parts that fit the processor's cache."""
        alike = (roots == roots[0]).all()
        width = models.columns.shape[1]
        shared = len(models.shared) * alike
        # Each part does the shared work again, so where that is most of it they must not be small.
        size = max(self.at_once(width + 4, shared), 8 if 2 * shared > width else 1)
        for start in range(0, len(roots), size):
            part = slice(start, start + size)
            variance = self._variance((roots[0] if alike else roots[part]).tobytes())
            yield part, self._profile(variance, models.take(part))

    def fitted(self, columns: Ints, root: Floats) -> Fitted:
        """One model at one root of Psi. `columns` end with the response."""
        profile = self._profile(self._variance(root.tobytes()), Models(columns[None]))
        return Fitted(profile, self.entries.split(root))

    def _local(self, models: Models, which: Ints, roots: Floats) -> Local:
        """The deviance and its derivatives for the models `which`, each at its own root."""
        parts = [profile.derivatives() for _, profile in self._profiles(models.take(which), roots)]
        return Local(*(map(np.concatenate, zip(*parts)) if parts[1:] else parts[0]))

    @cached_property
    def _other_starts(self) -> Floats:
        """Further roots to start from, by (start, row, column)."""
        entries = self.entries
        starts = [size * np.eye(entries.size) for size in (1.0, 0.1, 6.0)]
        more = min(max(entries.count - 1, 2), 8 if self.has_few_levels else 2) * (entries.size > 1)
        starts += [entries.scattered(101 + number) for number in range(more)]
        # With hardly more records than random effects, there are narrow peaks at large variances.
        effects = sum(grouping.total for grouping in self.products.groupings)
        if self.has_few_levels and self.products.records < 1.5 * effects:
            starts += [entries.scattered(201 + number) * 7 ** (number % 3) for number in range(36)]
        return np.array(starts)

    def fit(self, models: Models, starts: Floats | None, wide: bool) -> tuple[Optima, Floats]:
        """The models' optima, and the roots of each Psi's eigenvalues by (model, effect).

        `starts` has one root for each model, or is None. A `wide` search tries other starts too. So
        does one that fails or ends singular. But if it began singular, that start was searched
        widely before, and one more from inside will do.
        """
        others = self._other_starts if wide or starts is None else None
        optima, sizes = self._minimise(models, starts, others)
        if starts is None or wide:
            return optima, sizes
        failed = optima.deviance == np.inf
        singular = ~sizes.all(axis=1)
        if not (failed | singular).any():
            return optima, sizes
        began_singular = ~failed & (self.entries.axes(starts)[1].min(axis=1) < 1e-9)
        for doubtful, count in (
            (singular & began_singular, 1),
            ((singular | failed) & ~began_singular, None),
        ):
            if len(which := np.flatnonzero(doubtful)):
                others = self._other_starts[:count]
                again, sizes[which] = self._minimise(
                    models.take(which), optima.roots[which], others
                )
                for whole, part in zip(optima[:3], again[:3]):
                    whole[which] = part
                for model, failures in zip(which, again.failures):
                    optima.failures[model] += failures
        return optima, sizes

    def _minimise(
        self, models: Models, starts: Floats | None, others: Floats | None
    ) -> tuple[Optima, Floats]:
        """Minimises each model from its own start and from all the `others`."""
        stack = [] if starts is None else [starts[:, None]]
        stack += [] if others is None else [others[None].repeat(len(models.columns), axis=0)]
        optima = self._newton.minimise(partial(self._local, models), np.concatenate(stack, axis=1))
        return optima, self._zero_small_variances(models, optima)

    def _zero_small_variances(self, models: Models, optima: Optima) -> Floats:
        """Sets to zero the variances that are on their way there, if that costs nothing.

        It changes the roots in `optima`, and gives the roots of their eigenvalues.
        """
        axes, sizes = self.entries.axes(optima.roots)
        for limit in (3e-2, 1e-3):
            if not len(which := np.flatnonzero(((sizes > 0) & (sizes < limit)).any(axis=1))):
                break
            zeroed = sizes[which] * (sizes[which] >= limit)
            roots = axes[which] * zeroed[:, None]
            profiles = self._profiles(models.take(which), roots)
            deviance = np.concatenate([profile.deviance for _, profile in profiles])
            is_no_worse = np.isfinite(deviance) & (
                deviance <= optima.deviance[which] + 2 * LAST_ERROR
            )
            sizes[which[is_no_worse]] = zeroed[is_no_worse]
            optima.roots[which[is_no_worse]] = roots[is_no_worse]
        return sizes

    def strata(
        self, models: Models, roots: Floats, effects: Sequence[Tested], start: Floats | None = None
    ) -> list[Stratum]:
        """The stratum of each of the `effects`, at its model's root.

        Where a large model's Psi has hardly left `start`, that stands in, to share the work. The
        limit on that keeps the change in a p-value of 0.05 to about a thousandth of itself.
        """
        if not effects:
            return []
        # Where the model is singular they stay as they are: with no df, so with no test.
        table = np.tile([1.0, 0.0], (len(effects), 1))
        owners = np.array([m for m, _ in effects])
        near = np.zeros(len(roots), dtype=bool)
        if (
            start is not None
            and not self.has_few_levels
            and self.at_once(models.columns.shape[1]) < 24
        ):
            near = self.entries.distances(roots, start[None]) < min(self._fewest / 1e4, 0.1)
            roots = np.where(near[:, None, None], start, roots)

        def count(which: Ints, roots: Floats) -> None:
            for own in filter(len, (which[near[which]], which[~near[which]])):
                for part, profile in self._profiles(models.take(own), roots[own]):
                    usable = np.flatnonzero(np.isfinite(profile.deviance)).tolist()
                    place = dict(zip(own[part][usable].tolist(), usable))
                    those = {i: (place[m], at) for i, (m, at) in enumerate(effects) if m in place}
                    table[list(those)] = degrees(profile, list(those.values()))

        count(np.unique(owners), roots)
        ratios = np.ones(len(roots))
        units, residual = table.T
        np.maximum.at(ratios, owners, units / np.maximum(residual, units / 3 + 1e-300))
        if len(spent := np.flatnonzero(ratios >= SPENT)):
            # Rounded, so that models which shared a Psi still do.
            ratios = np.where(near, (20 * ratios).round() / 20, ratios)
            count(spent, unshrunk(self.products, roots, np.maximum(ratios, SPENT)))
        return [Stratum(*pair) for pair in table.tolist()]
