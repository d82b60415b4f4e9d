"""Holding covstep's likelihoods against nlmixr2's. Where they differ, a direct evaluation decides."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from covstep.adapter import Confirmation, Fit, Floats
from covstep_nlmixr2.optimise.direct import Direct, Evaluation
from covstep_nlmixr2.optimise.fitting import Point
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.residuals import LOG_2PI, SMALLEST_VARIANCE
from covstep_nlmixr2.optimise.wiring import Unsolved
from covstep_nlmixr2.scoring import Optimum, Score, scores
from covstep_nlmixr2.spec import TOLERANCE, Spec
from covstep_shared.r.session import RError, RLost

ENGINE = "nlmixr2"


def confirmations(spec: Spec, models: Sequence[tuple[Sequence[str], Fit]]) -> list[Confirmation]:
    layouts, points, optima = [spec.layout(effects) for effects, _ in models], [], []
    for layout, (_, fit) in zip(layouts, models):
        x, modes = layout.resume(fit.warm)
        points.append(spec.surface(layout).around(x, modes))
        optima.append(Optimum(layout, x, layout.etas(modes, layout.prior(x))))
    found = _scores_or_errors(spec, optima, spec.time_limit(models[0][1]))
    return [_judged(spec, fit, *parts) for (_, fit), *parts in zip(models, optima, points, found)]


def _scores_or_errors(spec: Spec, optima: Sequence[Optimum], seconds: float) -> list[Score | str]:
    session = spec.engine.session
    with suppress(RError, RLost, Unsolved), session.limit(len(optima) * seconds):
        return list(scores(spec.engine, optima))
    # One bad model, or one crash, must not cost the others their check.
    found: list[Score | str] = []
    for optimum in optima:
        try:
            with session.limit(seconds):
                found += scores(spec.engine, [optimum])
        except (RError, RLost, Unsolved) as error:
            found.append(str(error))
    return found


def _is_large(gaps: Floats, slack: float = 0.0) -> bool:
    """Rounding in the solvers leaves each subject a small gap, and these add up. NaN is large."""
    allowed = 2 * TOLERANCE * max(1.0, len(gaps) / 100) + slack
    return not (abs(gaps.sum()) <= allowed and np.abs(gaps).max() <= 4 * TOLERANCE + slack)


def _judged(
    spec: Spec, fit: Fit, optimum: Optimum, point: Point, score: Score | str
) -> Confirmation:
    # The fit's own total, spread over the subjects, so that it is the figure that gets checked.
    ours = point.value.each
    ours = ours + (fit.deviance - len(spec.observed) * LOG_2PI - ours.sum()) / len(ours)
    slack = 2 * (fit.tolerance - TOLERANCE)
    if isinstance(score, str):
        difference, reason = "could not evaluate it", score
    elif not _is_large(score.each - ours, slack):
        return Confirmation(ENGINE)
    else:
        unsolved = np.isnan(score.each).sum()
        difference = f"gives -2 loglik {(score.each - ours).sum():+.3g} from covstep's"
        difference = f"could not evaluate {unsolved} subjects" if unsolved else difference
        likely = next(_reasons(spec, optimum.layout, point, score), "")
        reason = f"likely because {likely}" if likely else "for no reason that covstep knows"

    try:
        direct = _directly(spec, optimum, spec.time_limit(fit))
    except (Unsolved, RLost, np.linalg.LinAlgError) as error:
        return Confirmation(ENGINE, failure=f"nlmixr2 {difference}, and {error}")
    # On a kink the mode has a slope.
    gaps = direct.each - direct.unsettled * (not optimum.layout.population.has_jumps) - ours
    if _is_large(gaps, slack):
        text = f"a direct evaluation does not bear covstep out either ({gaps.sum():+.3g})"
        return Confirmation(ENGINE, failure=f"nlmixr2 {difference}, and {text}")
    return Confirmation(ENGINE, f"nlmixr2 {difference} ({reason})")


def _directly(spec: Spec, optimum: Optimum, seconds: float) -> Evaluation:
    """On rxode2's predictions, so as to share no solver, unless it gets these records wrong."""
    engine = replace(spec.engine, exact=spec.engine.exact and spec.rxode2_misses)
    predictor = replace(spec.predictor, solver=engine)
    with engine.session.limit(5 * seconds):
        direct = Direct(optimum.layout, predictor, spec.approximation, optimum.x)
        return direct.evaluate(optimum.etas)


def _reasons(spec: Spec, layout: Layout, point: Point, score: Score) -> Iterator[str]:
    """Faults of nlmixr2 that this model is open to, the likeliest first."""
    engine, value, method = spec.engine, point.value, spec.approximation
    regimen, old = engine.regimen, not engine.estimation.is_mended
    if method.observed_hessian:
        yield "its Laplace takes the curvature of a censored record as if it had been observed"
    if method.nodes > 1 and old:
        yield "its quadrature misplaces the nodes before version 7"
    if layout.wiring.typical_variance and old:
        yield "before version 7 its FOCE does not take the residual variance at etas of 0"
    if (value.at.s < np.log(SMALLEST_VARIANCE)).any():
        yield "it drops a residual's weight where the sd is under 0.00012; give DV in a smaller unit"
    of_records = (score.each - score.log_det) - (value.each - value.log_det)
    if _is_large(of_records / 4):
        cancels = engine.program.has_lag or regimen.is_infusion.any()
        if cancels and (regimen.resets & ~regimen.first).any():
            yield "a reset or steady-state dose does not cancel its infusions and lagged doses"
        if cancels or regimen.steady.any():
            yield "rxode2 gets some combinations of lags, infusions and steady states wrong"
        if spec.predictor.observations.censored.any():
            yield "the probability of a censored value underflows there"
        yield "its solver's error is large beside the smallest predictions"
    if spec.has_eta_in_doses:
        yield "it takes rough differences for an eta on bioavailability, lag, rate or duration"
    yield "its derivatives by the etas are wrong; it has the same predictions"
