"""For which values of one estimate would the search have chosen the same model?

The data are moved along the one direction that changes that estimate and nothing that is
independent of it, and the rules are replayed on the quadratic likelihoods. Each test between two
models that were really fitted is offset to its real value, so unmoved data repeat the real search.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from covstep.rules.best_subset import criterion
from covstep.rules.effects import Model, Space
from covstep.rules.fit import Fit
from covstep.rules.methods import Trace
from covstep.rules.quadratic import Floats, Quadratic
from covstep.rules.replay import Ints, Replay
from covstep.rules.truncated import Spans, spans_where
from covstep.rules.walk import Rules

LONG = 600
"""A search of more fits is replayed from its final model less the effect, with RIVALS others."""
RIVALS, RIVAL_MODELS = 12, 200
_NEAR, _ABOUT_ZERO = (-3.5, -2.0, -1.0, 1.0, 2.0, 3.5), (-7.0, -3.5, 0.0, 3.5, 7.0)


@dataclass(frozen=True)
class Selection:
    """A finished search, with the likelihood about its final model."""

    space: Space
    rules: Rules
    trace: Trace
    fits: Mapping[Model, Fit]
    quadratic: Quadratic

    def spans(self, aims: Sequence[tuple[str, Floats]]) -> list[tuple[Spans, float] | None]:
        """For each effect and weights on the coefficients, the spans in standard errors from the
        estimate, and that error. None where the search cannot be replayed.
        """
        quadratic, count = self.quadratic, len(aims)
        columns = [quadratic.score, *(weight for _, weight in aims), quadratic.information]
        whitened, _ = quadratic.whitened(self.trace.final.model, np.column_stack(columns))
        weights = whitened[:, 1 : count + 1]
        errors = np.linalg.norm(weights, axis=0)
        moves = whitened.T @ weights / np.where(errors > 0, errors, np.nan)
        moved = _Moved(self, [effect for effect, _ in aims], moves[count + 1 :])
        far = (
            [point - z for point in _ABOUT_ZERO if abs(point - z) > 4] for z in moves[0].tolist()
        )
        found = spans_where(moved.agree, [[*_NEAR, *points] for points in far])
        return [
            (spans, error) if spans and error > 0 and index not in moved.broken else None
            for index, (spans, error) in enumerate(zip(found, errors.tolist()))
        ]

    @property
    def _is_long(self) -> bool:
        return len(self.fits) > LONG and self.rules.method != "best_subset"

    def start(self, effect: str) -> Model:
        space, final = self.space, self.trace.final.model
        if not self._is_long:
            return space.start
        return space.closure(space.without(final, [effect]) | (space.start & final))

    def narrowed(self) -> Space:
        """For a long search: the final model's effects, and those that came nearest to it."""
        space, final = self.space, self.trace.final.model
        if not self._is_long:
            return space
        nearest = dict.fromkeys(space.candidates, 0.0)
        for row in (row for step in self.trace.steps for row in step.comparisons):
            nearest[row.effect] = min(nearest.get(row.effect, 0), row.test.log_p if row.test else 0)
        rivals = sorted((name for name in space.candidates if name not in final), key=nearest.get)  # type: ignore[arg-type]
        kept = space.closure([*final, *rivals[:RIVALS]]) | space.forced
        return Space(
            (space.effects[name] for name in space.ordered(kept)),
            ([name for name in group if name in kept] for group in space.groups),
            space.ordered(final),
        )

    def rival_models(self) -> list[Model]:
        """For best subset: the best models that were fitted, and the final one's neighbours."""
        space, final, base = self.space, self.trace.final.model, self.trace.base
        if self.rules.method != "best_subset":
            return []
        usable = (fit for fit in self.fits.values() if not fit.fault)
        best = sorted(usable, key=lambda fit: criterion(fit, self.rules.criterion, base))
        fewer = [final, *(space.without(final, [name]) for name in space.ordered(final))]
        more = (model | {name} for model in fewer for name in space.eligible(model))
        return list(dict.fromkeys([*(fit.model for fit in best[:RIVAL_MODELS]), *fewer, *more]))

    @cached_property
    def relations(self) -> dict[str, object]:
        """Whichever form an effect has. Forms often tie, and to hold the tie's winner fixed would
        leave nothing to say about the effect's size.
        """
        effects = self.space.effects.items()
        return {
            name: (e.group, e.covariates) if e.group and e.target else name for name, e in effects
        }


class _Moved:
    """The likelihoods of data that have been moved along any of some directions."""

    def __init__(self, selection: Selection, effects: Sequence[str], directions: Floats) -> None:
        self._selection, self._final, rules = selection, selection.trace.final, selection.rules
        self._vectors = np.column_stack([selection.quadratic.score, np.nan_to_num(directions)])
        fits = (*selection.fits.values(), self._final)
        self._strata = {name: stratum for fit in fits for name, stratum in fit.strata.items()}
        known = self._final.strata
        units = {name: known[name].units if name in known else 1e12 for name in self._final.model}
        self._units, self._finer = np.array([units[name] for name in effects]), defaultdict(list)
        for index, own in enumerate(self._units):
            self._finer[frozenset(name for name in units if units[name] > 2 * own)].append(index)
        self._starts = list(map(cache(selection.start), effects))
        self._gain, self._terms = cache(self._find_gain), cache(self._find_terms)
        rules = replace(rules, shortcut=False, test="chisq" if rules.test == "chisq" else "auto")
        self._replay = Replay(selection.narrowed(), rules, self._blank, selection.rival_models())
        self.broken: set[int] = set()
        """The directions that met a model whose quadratic has no maximum."""

    def _find_gain(self, model: Model) -> tuple[Floats, int]:
        """By direction, its drop from the base model as a polynomial in the shift; and its rank."""
        whitened, rank = self._selection.quadratic.whitened(model, self._vectors)
        gain = np.empty((3, whitened.shape[1]))
        gain[1], gain[2] = 2 * whitened[:, 0] @ whitened, np.vecdot(whitened.T, whitened.T)
        gain[0] = gain[2, 0]
        return gain[:, 1:], rank

    def _find_terms(self, model: Model) -> Floats:
        """By direction: polynomials for what it leaves out at the effect's own level and at finer
        ones, and its real deviance less the quadratic's, if it was fitted.
        """
        terms, real = np.empty((7, len(self._units))), self._selection.fits.get(model)
        for finer, directions in self._finer.items():
            terms[3:6, directions] = self._gain(model | finer)[0][:, directions]
        terms[:3] = self._gain(self._final.model)[0] - terms[3:6]
        terms[3:6] -= self._gain(model)[0]
        deviance = real.deviance if real and not real.fault else math.nan
        terms[6] = deviance - _absorbed(terms[0], self._units) - terms[3]
        return terms

    def _blank(self, model: Model) -> Fit:
        real, base = self._selection.fits.get(model), self._selection.trace.base
        if real and real.fault:
            return real
        count = real.parameters if real else (base.parameters or 0) + self._gain(model)[1]
        strata = self._strata | real.strata if real else self._strata
        return Fit(0.0, count, base.basis, math.inf, model=model, strata=strata)

    def agree(self, directions: Ints, shifts: Floats) -> list[bool]:
        def changes(parent: Model, models: Sequence[Model], versions: Ints) -> Floats:
            own, s = directions[versions], shifts[versions]
            terms = np.array([self._terms(model) for model in (parent, *models)]).take(own, 2)
            left, rest = (terms[:, 0:6:3] + s * (terms[:, 1:6:3] + s * terms[:, 2:6:3])).swapaxes(
                0, 1
            )
            deviances, offsets = (
                _absorbed(left, self._units[own]) + rest,
                terms[1:, 6] - terms[0, 6],
            )
            if math.isnan(deviances.sum()):
                self.broken.update(own.tolist())
                deviances[:] = 0
            return np.asarray(
                deviances[1:] - deviances[0] + np.where(offsets == offsets, offsets, 0)
            )

        def relations(model: Model) -> set[object]:
            return {self._selection.relations[name] for name in model}

        finals = self._replay.finals([self._starts[own] for own in directions.tolist()], changes)
        wanted = relations(self._final.model)
        same = {model: model is not None and relations(model) == wanted for model in set(finals)}
        return [same[model] for model in finals]


def _absorbed(left: Floats, units: Floats) -> Floats:
    """What a model leaves out at the effect's own level goes into the variance there."""
    return np.asarray(units * np.log1p(np.maximum(left, 0) / units) + np.minimum(left, 0))
