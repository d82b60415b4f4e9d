"""From the attempts at one model to its fit."""

from collections.abc import Iterator

import numpy as np

from covstep.adapter import Fit, Floats
from covstep_nlmixr2 import variances
from covstep_nlmixr2.optimise.direct import DirectLikelihood
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.residuals import LOG_2PI
from covstep_nlmixr2.optimise.surface import Point, Surface
from covstep_nlmixr2.spec import ROUGH, TOLERANCE, Spec
from covstep_shared.r.attempts import Attempts

_ROUGH = (
    "the likelihood is not smooth, as where a dose begins or ends near a sampling time, and is "
    "known only to within the `tolerance` in fits.csv"
)
_WIDE_STEP = 0.05


def tolerance_at(spec: Spec, layout: Layout, point: Point) -> float:
    """How closely the log likelihood at this optimum is known."""
    tolerance = TOLERANCE + point.gain_left / 2
    if not layout.population.has_jumps:
        return tolerance
    # Beside a jump any two ways to take a derivative differ, and neither is wrong.
    etas = layout.etas(point.value.modes, point.value.prior)
    gaps = []
    for step in (None, _WIDE_STEP):
        direct = DirectLikelihood(layout, spec.predictor, spec.approximation, point.x, step)
        gaps.append(np.abs(direct.evaluate(etas).each - point.value.each))
    return tolerance + float(np.nansum(np.fmax(*gaps))) / 2


def fit_of(
    spec: Spec,
    surface: Surface,
    parent: Fit | None,
    attempts: Attempts[tuple[Point, float]],
    seconds: float,
) -> Fit:
    """The best of the optima, which come with their tolerances, as a `Fit`."""
    layout = surface.layout
    if not attempts.optima:
        advice = () if parent else _advice(spec, layout, attempts.retries[0])
        return attempts.failed(" ".join(advice))
    point, tolerance = min(attempts.optima, key=lambda pair: pair[0].value.total)
    is_rough = tolerance > ROUGH
    return Fit(
        -(point.value.total + len(spec.observed) * LOG_2PI) / 2,
        len(point.x),
        spec.basis,
        tolerance,
        estimates=layout.estimates(point.x),
        typical={spec.parameter_of[n]: v for n, v in layout.average_subject(point.x).items()},
        flags=(*_flags(layout, point.x), *([_ROUGH] if is_rough else [])),
        retries=attempts.retries,
        evaluations=surface.expansions,
        route="expansion" if spec.approximation.is_first_order else "general",
        strata=variances.strata(spec, layout),
        warm={
            "u": point.x[: layout.base_size].tolist(),
            "coefficients": dict(zip(layout.keys, layout.coefficients(point.x).tolist())),
            "modes": point.value.modes.tolist(),
            "base_seconds": parent.warm["base_seconds"] if parent else seconds,
        },
    )


def _advice(spec: Spec, layout: Layout, reason: str) -> Iterator[str]:
    """What to try when the base model fails. The last sentence has no full stop."""
    population = layout.population
    if "time limit" in reason:
        yield "Raise `timeout` under [model]"
        return
    if "could not be solved" in reason:
        yield (
            "Look in those subjects' records for a covariate or an initial value that leaves a "
            "parameter undefined or negative."
        )
        if population.has_kinks and any("add" not in end.roles for end in spec.endpoints):
            yield "Add an additive error: a sample taken during the lag has no proportional one."
    else:
        yield "The data may not tell all its parameters apart: fix or remove the least certain."
        if population.has_jumps:
            yield "Try it without the eta on a lag or a duration."
    yield (
        "Check that AMT, DV and TIME are in the model's units, and start from a simpler model's "
        'estimates or with estimation = "saem"'
    )


def _flags(layout: Layout, x: Floats) -> Iterator[str]:
    """A warning for each estimate that is on a bound."""
    for index, name in enumerate(layout.names):
        if x[index] <= layout.lower[index] + 1e-6:
            collapsed = (
                index < layout.base_size and layout.population.coordinates[index].is_variance
            )
            yield f"{name} collapsed to zero" if collapsed else f"{name} is at its lower bound"
        elif x[index] >= layout.upper[index] - 1e-6:
            yield f"{name} is at its upper bound"
