"""Many models of one set of cross-products, fitted together."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np

from covstep.adapter import Floats, Ints, Stratum
from covstep_mixedlm.numerics.deviance import Fitted, Local, Profile
from covstep_mixedlm.numerics.newton import Newton, Optima
from covstep_mixedlm.numerics.products import Products
from covstep_mixedlm.numerics.strata import SPENT, degrees, unshrunk
from covstep_mixedlm.numerics.variance import JointVariance, Variance

FEW_LEVELS = 30
"""With fewer levels than this the likelihood often has a second maximum."""
_CELLS = 2**18
"""Arrays of more numbers than this fall out of the processor's cache."""


def _variance(products: Products, roots: bytes) -> Variance:
    stack = np.frombuffer(roots).reshape(-1, products.entries.size, products.entries.size)
    return (JointVariance if products.outside else Variance)(products, stack)


class Batches:
    """A model is a row of `columns`, with its response last. Rows are padded with blanks."""

    def __init__(self, products: Products) -> None:
        self.products, self.entries = products, products.entries
        self.rough = min(grouping.levels for grouping in products.groupings) < FEW_LEVELS
        self._newton = Newton(self.entries)
        # A step's candidates all start from one Psi, and each one's strata use its last.
        self._variance = lru_cache(3)(partial(_variance, products))

    def at_once(self, width: int) -> int:
        """How many models to evaluate together."""
        cells = width * (self.products.c[0].size + width) + 4 * self.products.outside**2
        return max(1, _CELLS // cells)

    def _profiles(self, columns: Ints, roots: Floats) -> Iterator[tuple[slice, Profile]]:
        size, shared = self.at_once(columns.shape[1]), (roots == roots[0]).all()
        for start in range(0, len(columns), size):
            part = slice(start, start + size)
            variance = self._variance((roots[0] if shared else roots[part]).tobytes())
            yield part, Profile(variance, columns[part])

    def fitted(self, columns: Ints, root: Floats) -> Fitted:
        profile = Profile(self._variance(root.tobytes()), columns[None])
        return Fitted(profile, self.entries.split(root))

    def _local(self, columns: Ints, models: Ints, roots: Floats) -> Local:
        found = [profile.derivatives() for _, profile in self._profiles(columns[models], roots)]
        return Local(*(map(np.concatenate, zip(*found)) if found[1:] else found[0]))

    @cached_property
    def _other_starts(self) -> Floats:
        entries = self.entries
        starts = [size * np.eye(entries.size) for size in (1.0, 0.1, 6.0)]
        more = (
            0 if entries.size == 1 else 2 if not self.rough else min(max(entries.count - 1, 2), 8)
        )
        return np.array(starts + [entries.scattered(101 + number) for number in range(more)])

    def fit(self, columns: Ints, starts: Floats | None, wide: bool) -> tuple[Optima, Floats]:
        """The optima, and the roots of their eigenvalues. Each model has one start, or none.

        A wide search tries other starts too. A failure or a singular optimum makes it wide.
        """
        stack = [] if starts is None else [starts[:, None]]
        if wide := wide or starts is None:
            stack.append(self._other_starts[None].repeat(len(columns), axis=0))
        found = self._newton.minimise(partial(self._local, columns), np.concatenate(stack, axis=1))
        sizes = self._snap(columns, found)
        doubtful = (found.deviance == np.inf) | ~sizes.all(axis=1)
        if not wide and doubtful.any():
            again, sizes[doubtful] = self.fit(columns[doubtful], found.roots[doubtful], wide=True)
            for whole, part in zip(found[:3], again[:3]):
                whole[doubtful] = part
            for model, failures in zip(np.flatnonzero(doubtful), again.failures):
                found.failures[model] += failures
        return found, sizes

    def _snap(self, columns: Ints, found: Optima) -> Floats:
        """Set to zero the variances that are on their way there, where that costs nothing."""
        axes, sizes = self.entries.axes(found.roots)
        for limit in (3e-2, 1e-3):
            models = np.flatnonzero(((sizes > 0) & (sizes < limit)).any(axis=1))
            if not len(models):
                break
            snapped = sizes[models] * (sizes[models] >= limit)
            roots = axes[models] * snapped[:, None]
            profiles = self._profiles(columns[models], roots)
            deviance = np.concatenate([profile.deviance for _, profile in profiles])
            free = np.abs(deviance - found.deviance[models]) <= 1e-6
            sizes[models[free]], found.roots[models[free]] = snapped[free], roots[free]
        return sizes

    def strata(
        self, columns: Ints, roots: Floats, places: Sequence[Sequence[int]]
    ) -> list[Stratum]:
        """Of one effect in each model, or of many in one. `places` are their columns in it."""

        def at(columns: Ints, roots: Floats, places: Sequence[Sequence[int]]) -> Floats:
            parts = self._profiles(columns, roots)
            many = len(columns) > 1
            return np.concatenate([degrees(p, places[own] if many else places) for own, p in parts])

        if not places:
            return []
        found = at(columns, roots, places)
        ratios = found[:, 0] / np.maximum(found[:, 1], found[:, 0] / 3 + 1e-300)
        if len(spent := np.flatnonzero(ratios >= SPENT)):
            models = spent % len(columns)
            grown = unshrunk(self.products, roots[models], ratios[spent])
            found[spent] = at(columns[models], grown, [places[effect] for effect in spent.tolist()])
        return [Stratum(*pair) for pair in found.tolist()]
