"""The likelihood of every model at once, to second order about the final one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from covstep.rules.effects import Model

Floats = NDArray[np.float64]
_RIDGE, _ALIASED = 1e-11, 1e-9


@dataclass(frozen=True)
class Quadratic:
    """loglik(b) = score @ b - b @ information @ b / 2, over the coefficients of all effects."""

    information: Floats
    score: Floats
    columns: Mapping[str, Sequence[int]]
    """By effect, its coefficients."""
    weights: Mapping[str, Floats]
    """By the name of each estimate that belongs to an effect, how it changes with b."""

    @classmethod
    def profiled(
        cls,
        information: Floats,
        score: Floats,
        columns: Mapping[str, Sequence[int]],
        weights: Mapping[str, Floats],
        scale: bool = True,
    ) -> "Quadratic":
        """From all parameters. Those that belong to no effect are maximised out."""
        kept = sorted({index for indices in columns.values() for index in indices})
        own = np.array(kept, dtype=np.intp)
        rest = np.setdiff1d(np.arange(len(score)), own)
        size = np.sqrt(np.where(scale & (information.diagonal() > 0), information.diagonal(), 1.0))
        scaled, place = information / size / size[:, None], {c: i for i, c in enumerate(kept)}
        inverse = np.linalg.pinv(scaled[np.ix_(rest, rest)], rcond=1e-12, hermitian=True)
        share = scaled[np.ix_(own, rest)] @ inverse
        return cls(
            scaled[np.ix_(own, own)] - share @ scaled[np.ix_(rest, own)],
            (score / size)[own] - share @ (score / size)[rest],
            {name: [place[c] for c in indices] for name, indices in columns.items()},
            {name: (weight / size)[own] for name, weight in weights.items()},
        )

    def given(self, forced: Model) -> "Quadratic":
        """With the effects that every model has maximised out too."""
        columns = {name: own for name, own in self.columns.items() if name not in forced}
        found = self.profiled(self.information, self.score, columns, self.weights, scale=False)
        return found if forced else self

    def as_lists(self) -> list[Any]:
        weights = {name: weight.tolist() for name, weight in self.weights.items()}
        return [self.information.tolist(), self.score.tolist(), dict(self.columns), weights]

    @classmethod
    def from_lists(cls, information: Any, score: Any, columns: Any, weights: Any) -> "Quadratic":
        arrays = {name: np.array(weight) for name, weight in weights.items()}
        return cls(np.array(information), np.array(score), columns, arrays)

    def indices(self, model: Model) -> list[int]:
        return sorted({index for name in model for index in self.columns[name]})

    def whitened(self, model: Model, vectors: Floats) -> tuple[Floats, int]:
        """Columns whose products are v' inv(information) w within `model`, and its rank.

        They are NaN where the information is not positive.
        """
        if not (own := self.indices(model)):
            return vectors[:0], 0
        block = self.information.take(own, 0).take(own, 1)
        block.flat[:: len(own) + 1] += _RIDGE
        upper, failed = lapack.dpotrf(block.T)
        if failed:
            return np.full((1, vectors.shape[1]), np.nan), len(own)
        rank = int(np.count_nonzero(upper.diagonal() > _ALIASED**0.5))
        return lapack.dtrtrs(upper, vectors.take(own, 0), trans=1)[0], rank

    def aliased(self, model: Model) -> set[str]:
        """The effects of `model` that others of it, or the base model, partly stand in for."""
        own = np.array(self.indices(model), dtype=np.intp)
        sizes, directions = np.linalg.eigh(self.information[own][:, own])
        caught = set(own[(directions[:, sizes < _ALIASED] ** 2).sum(axis=1) > 1e-6].tolist())
        return {name for name in model if caught.intersection(self.columns[name])}
