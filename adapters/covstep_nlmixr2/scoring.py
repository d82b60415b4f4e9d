"""From optima to fits: nlmixr2's own score of each, and whether it agrees."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from covstep.adapter import (
    Fit,
    Floats,
    InputError,
    Request,
)
from covstep_nlmixr2 import variances
from covstep_nlmixr2.engine import Incompatible, Score
from covstep_nlmixr2.optimise.fitting import Point, Surface, converge
from covstep_nlmixr2.optimise.general import EngineSurface
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.objective import Value
from covstep_nlmixr2.optimise.wiring import Unsolved
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.session import RError, RLost

TOLERANCE = 0.025
"""In log likelihood."""
BASE_TIMEOUT = 12 * 3600.0
_ROUGH = (
    "a dose begins or ends so near to a sampling time that the likelihood is not smooth, and is "
    "known only to within the `tolerance` in fits.csv"
)
FAILURES = (Unsolved, RError, RLost, np.linalg.LinAlgError)


@dataclass
class Attempts:
    """One request on its way to a fit."""

    request: Request
    surface: Surface
    best: Point | None = None
    retries: list[str] = field(default_factory=list)
    lost: bool = False
    seconds: float = 0.0

    def note(self, what: str, error: Exception) -> None:
        self.retries.append(f"{what}, {error}")
        self.lost |= isinstance(error, RLost)

    def failed(self, reason: str) -> Fit:
        return Fit.failed(reason, retries=tuple(self.retries), transient=self.lost)


class Scorer:
    """Reports nlmixr2's likelihood at each optimum."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._session = spec, spec.engine.session

    def timeout(self, parent: Fit | None) -> float:
        if self._spec.timeout:
            return self._spec.timeout
        return max(120.0, 20 * float(parent.warm["base_seconds"])) if parent else BASE_TIMEOUT

    def score(self, points: Sequence[tuple[Layout, Floats, Value]]) -> list[Score]:
        try:
            return self._spec.engine.score(points)
        except Incompatible as error:
            version = self._session.call("versions")["nlmixr2est"]
            raise InputError(
                f"covstep cannot use nlmixr2est {version}: {error}. Use "
                "version 5.0.2, which environment.yml installs, or a later covstep."
            ) from None

    def fits(self, batch: Sequence[Attempts]) -> list[Fit]:
        points = {
            i: (one.surface.layout, one.best.x, one.best.value)
            for i, one in enumerate(batch)
            if one.best
        }
        scores: dict[int, Score] = {}
        # If the batch fails, each is tried alone, so that one bad model costs no other its fit.
        limit = len(batch) * self.timeout(batch[0].request.parent)
        with suppress(RError, RLost), self._session.limit(limit):
            scores = dict(zip(points, self.score(list(points.values()))))
        return [self._checked(one, scores.get(index)) for index, one in enumerate(batch)]

    def _checked(self, attempts: Attempts, score: Score | None) -> Fit:
        """Both must give every subject's records the same likelihood. Their Hessians may differ."""
        if (point := attempts.best) is None:
            return attempts.failed(attempts.retries[0])
        layout, route = attempts.surface.layout, "expansion"
        try:
            with (
                self._session.limit(5 * self.timeout(attempts.request.parent)),
                np.errstate(all="ignore"),
            ):
                score = score or self.score([(layout, point.x, point.value)])[0]
                if unsolved := np.isnan(score.each).sum():
                    raise Unsolved(f"nlmixr2 could not solve {unsolved} subjects")
                gaps = score.each - point.value.each
                of_records = gaps - (score.log_det - point.value.log_det)
                if self._spec.engine.estimation.nodes < 2 and _is_large(of_records, 4):
                    raise Unsolved(
                        f"nlmixr2's predictions give an OFV that is {of_records.sum():+.3g} from "
                        "that of rxode2's for the same model, so one of them is wrong"
                    )
                tolerance = TOLERANCE + point.short / 2
                if layout.population.has_jumps:
                    # Beside a jump any two ways to take a derivative differ, and neither is wrong.
                    tolerance += float(np.abs(gaps).sum()) / 2
                elif _is_large(gaps, 1) or self._spec.engine.estimation.nodes > 1:
                    attempts.retries.append(
                        f"nlmixr2's OFV was {gaps.sum():+.3g} from the expansion's, so it was "
                        "refitted on nlmixr2's own objective"
                    )
                    point, route = self._by_general_route(attempts.surface, point), "general"
                    (score,) = self.score([(layout, point.x, point.value)])
        except FAILURES as error:
            attempts.note("at its optimum", error)
            return attempts.failed(attempts.retries[-1])
        parent = attempts.request.parent
        return Fit(
            score.loglik,
            len(point.x),
            score.basis,
            max(tolerance, TOLERANCE + point.short / 2),
            estimates=layout.estimates(point.x),
            flags=(*_flags(layout, point.x), *([_ROUGH] if tolerance > 4 * TOLERANCE else [])),
            retries=tuple(attempts.retries),
            evaluations=attempts.surface.expansions,
            route=route,
            strata=variances.strata(self._spec, layout),
            warm={
                "u": point.x[: layout.size].tolist(),
                "coefficients": dict(zip(layout.keys, layout.coefficients(point.x).tolist())),
                "modes": point.value.modes.tolist(),
                "base_seconds": parent.warm["base_seconds"] if parent else attempts.seconds,
            },
        )

    def _by_general_route(self, plain: Surface, point: Point) -> Point:
        def score(points: Sequence[tuple[Floats, Value]]) -> Floats:
            return np.array([s.each for s in self.score([(plain.layout, *p) for p in points])])

        surface = EngineSurface(plain, score)
        return converge(surface, surface.at(point.x, point.value.modes))


def _is_large(gaps: Floats, tolerances: float) -> bool:
    """Rounding in the solvers leaves each subject a small gap, and these add up."""
    allowed = 2 * TOLERANCE * tolerances * max(1.0, len(gaps) / 100)
    return bool(abs(gaps.sum()) > allowed or np.abs(gaps).max() > 4 * TOLERANCE * tolerances)


def _flags(layout: Layout, x: Floats) -> Iterator[str]:
    for index, name in enumerate(layout.names):
        if x[index] <= layout.lower[index] + 1e-6:
            collapsed = index < layout.size and layout.population.coordinates[index].is_variance
            yield f"{name} collapsed to zero" if collapsed else f"{name} is at its lower bound"
        elif x[index] >= layout.upper[index] - 1e-6:
            yield f"{name} is at its upper bound"
