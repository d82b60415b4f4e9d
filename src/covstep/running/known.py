"""The fits that a driver holds, and which of them fall short of a model nested in them."""

from collections.abc import Container, Iterator, Sequence

from covstep.rules.comparison import compare
from covstep.rules.effects import BASE, Model
from covstep.rules.fit import Fit


class KnownFits(dict[Model, Fit]):
    """The latest fit of each model."""

    def __init__(self, candidates: Sequence[str]) -> None:
        # A model is also kept as a bit mask, whose neighbours are far quicker to look up.
        self._bit = {name: 1 << place for place, name in enumerate(candidates)}
        self._by_mask: dict[int, Model] = {}

    def add(self, fit: Fit) -> None:
        self[fit.model] = fit
        self._by_mask[self._mask(fit.model)] = fit.model

    def _mask(self, model: Model) -> int:
        return sum(map(self._bit.__getitem__, model))

    def _neighbours(self, model: Model) -> Iterator[Model]:
        """The known models, other than the base, that have one effect more or fewer."""
        flipped = map(self._mask(model).__xor__, self._bit.values())
        return filter(None, map(self._by_mask.get, flipped))

    def shortfalls(
        self, arrivals: Sequence[Model], earlier: Container[Model], parent: Model
    ) -> dict[Model, Fit]:
        """Each model that fits worse than one nested in it, with the best such smaller fit.

        Each of the `arrivals` is held against its neighbours, the base and its `parent`, if those
        are arrivals too or among the `earlier` models. Other fits in the journal must not count,
        or a resumed run would differ from an unbroken one.
        """
        arrived = set(arrivals)
        best_nested: dict[Model, Fit] = {}
        for model in arrivals:
            for other in (*self._neighbours(model), BASE, parent):
                if other not in earlier and other not in arrived:
                    continue
                if other < model:
                    smaller, larger = self[other], self[model]
                elif model < other:
                    smaller, larger = self[model], self[other]
                else:
                    continue
                is_lower = (larger.loglik or 0) < (smaller.loglik or 0)
                if is_lower and compare(smaller, larger).inverted:
                    rival = best_nested.get(larger.model, smaller)
                    best_nested[larger.model] = min(rival, smaller, key=lambda fit: fit.deviance)
        return best_nested
