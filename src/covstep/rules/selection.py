"""For which values of one estimate would the search have chosen the same model?

The data are moved along the one direction that changes that estimate and nothing that is
independent of it, and the rules are replayed on the quadratic likelihoods. Each test between two
models that were really fitted is offset to its real value, so unmoved data repeat the real search.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from covstep.errors import InputError, SearchError
from covstep.rules.best_subset import criterion
from covstep.rules.effects import BASE, Model, Space
from covstep.rules.fit import Fit, Prediction
from covstep.rules.methods import Trace, run_method
from covstep.rules.quadratic import Floats, Quadratic
from covstep.rules.truncated import Spans, spans_where
from covstep.rules.walk import Rules, Walk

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

    def spans(self, effect: str, weight: Floats) -> tuple[Spans, float] | None:
        """In standard errors from the estimate, and that error. None if it cannot be replayed."""
        quadratic, final = self.quadratic, self.trace.final.model
        with suppress(np.linalg.LinAlgError):
            columns = np.column_stack([quadratic.score, weight, quadratic.information])
            whitened = quadratic.whitened(final, columns)[0]
            score, error, *shifts = whitened[:, 1] @ whitened
            if (error := math.sqrt(error)) > 0:
                replay = _Replay(self, effect, np.array(shifts) / error)
                far = (point - score / error for point in _ABOUT_ZERO)
                points = [*_NEAR, *(point for point in far if abs(point) > 4)]
                if replay.agrees(0.0):
                    return spans_where(replay.agrees, points), error
        return None

    @cached_property
    def rivals(self) -> list[str]:
        """The effects outside the final model, those that came nearest to it first."""
        nearest = dict.fromkeys(self.space.candidates, 0.0)
        for row in (row for step in self.trace.steps for row in step.comparisons):
            nearest[row.effect] = min(nearest.get(row.effect, 0), row.test.log_p if row.test else 0)
        outside = (name for name in self.space.candidates if name not in self.trace.final.model)
        return sorted(outside, key=nearest.__getitem__)

    def around(self, effect: str) -> Space:
        space, final = self.space, self.trace.final.model
        if len(self.fits) <= LONG or self.rules.method == "best_subset":
            return space
        kept = space.closure([*final, *self.rivals[:RIVALS]]) | space.forced
        return Space(
            (space.effects[name] for name in space.ordered(kept)),
            ([name for name in group if name in kept] for group in space.groups),
            space.ordered(space.without(final, [effect]) | (space.start & final)),
        )

    @cached_property
    def rival_models(self) -> list[Model]:
        """For best subset: the best models that were fitted, and the final one's neighbours."""
        space, final, base = self.space, self.trace.final.model, self.trace.base
        usable = (fit for fit in self.fits.values() if not fit.fault)
        best = sorted(usable, key=lambda fit: criterion(fit, self.rules.criterion, base))
        fewer = [final, *(space.without(final, [name]) for name in space.ordered(final))]
        more = (model | {name} for model in fewer for name in space.eligible(model))
        return list(dict.fromkeys([*(fit.model for fit in best[:RIVAL_MODELS]), *fewer, *more]))


class _Replay:
    """The `Source` for data that have been moved along one direction."""

    def __init__(self, selection: Selection, effect: str, direction: Floats) -> None:
        self._selection, self._space, self._shift = selection, selection.around(effect), 0.0
        self._final, rules = selection.trace.final, selection.rules
        self._rules = replace(
            rules, shortcut=False, test="chisq" if rules.test == "chisq" else "auto"
        )
        self._vectors = np.column_stack([selection.quadratic.score, direction])
        fits = (*selection.fits.values(), self._final)
        self._strata = {name: stratum for fit in fits for name, stratum in fit.strata.items()}
        units = dict.fromkeys(self._final.model, 1e12)
        units |= {
            name: stratum.units for name, stratum in self._final.strata.items() if name in units
        }
        self._units = units[effect]
        self._finer = frozenset(name for name in units if units[name] > 2 * self._units)
        self._gain, self._parts = cache(self._find_gain), cache(self._find_parts)

    def _find_gain(self, model: Model) -> tuple[float, float, float, int]:
        """Its drop from the base model as a polynomial in the shift, and its rank."""
        whitened, rank = self._selection.quadratic.whitened(model, self._vectors)
        (a, b), (_, c) = (whitened.T @ whitened).tolist()
        return a, 2 * b, c, rank

    def _deviance(self, model: Model, s: float) -> float:
        """What a model leaves out at the effect's own level goes into the variance there."""
        (a, b, c, _), (d, e, f, _) = self._gain(self._final.model), self._gain(model | self._finer)
        g, h, i, _ = self._gain(model)
        left = a - d + s * (b - e + s * (c - f))
        if left > 0:
            left = self._units * math.log1p(left / self._units)
        return left + d - g + s * (e - h + s * (f - i))

    def _find_parts(self, model: Model) -> tuple[Fit | None, float | None]:
        real = self._selection.fits.get(model)
        return real, real.deviance - self._deviance(model, 0) if real and not real.fault else None

    def fits(self, models: Sequence[Model], parent: Fit | None) -> list[Fit]:
        base, found = self._selection.trace.base, []
        parent = parent or base
        start = parent.deviance - self._deviance(parent.model, self._shift)
        _, offset = self._parts(parent.model)
        for model in models:
            real, own = self._parts(model)
            if real and own is None:
                found.append(real)
                continue
            deviance = start + self._deviance(model, self._shift)
            deviance += 0.0 if own is None or offset is None else own - offset
            count = real.parameters if real else (base.parameters or 0) + self._gain(model)[3]
            strata = real.strata if real else self._strata
            found.append(
                Fit(-deviance / 2, count, base.basis, math.inf, model=model, strata=strata)
            )
        return found

    def predictions(self, parent: Fit, names: Sequence[str]) -> Mapping[str, Prediction]:
        raise AssertionError("a replay takes no shortcut")

    def null_drops(
        self, smaller: Fit, larger: Fit, seed: int, numbers: range
    ) -> list[float | None]:
        raise AssertionError("a replay does not simulate")

    def _is_same(self, model: Model) -> bool:
        """Whichever form an effect has. Forms often tie, and to hold the tie's winner fixed would
        leave nothing to say about the effect's size.
        """

        def relations(names: Model) -> set[object]:
            effects = (self._selection.space.effects[name] for name in names)
            return {(e.group, e.covariates) if e.group and e.target else e.name for e in effects}

        return relations(model) == relations(self._final.model)

    def agrees(self, shift: float) -> bool:
        self._shift, rules = shift, self._rules
        try:
            if rules.method != "best_subset":
                return self._is_same(run_method(self._space, rules, self, None).final.model)
            walk = Walk(self._space, rules, self, None)
            if rules.screen is not None:
                walk.screen(rules.screen)
        except (InputError, SearchError):
            return False
        models = [model for model in self._selection.rival_models if model <= walk.pool]
        fits = (fit for fit in self.fits([*models, BASE], self._final) if not fit.fault)
        best = min(fits, key=lambda fit: round(criterion(fit, rules.criterion, walk.base), 7))
        return self._is_same(best.model)
