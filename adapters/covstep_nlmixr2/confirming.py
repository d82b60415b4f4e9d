"""covstep's likelihoods held against nlmixr2's. Where they differ, a direct evaluation decides."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from covstep.adapter import Confirmation, Fit, digest
from covstep_nlmixr2.engine import Method
from covstep_nlmixr2.optimise.direct import DirectLikelihood, Evaluation
from covstep_nlmixr2.optimise.residuals import LOG_2PI, SMALLEST_VARIANCE
from covstep_nlmixr2.scoring import FEW_EVENTS, Optimum, Score, scores
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.attempts import FAILURES
from covstep_shared.r.session import RLost

ENGINE = "nlmixr2"


@dataclass(frozen=True)
class _Claim:
    """One model's OFV on the subjects that nlmixr2 is asked about."""

    spec: Spec
    fit: Fit
    optimum: Optimum
    ofv: float


def confirmations(spec: Spec, models: Sequence[tuple[Sequence[str], Fit]]) -> list[Confirmation]:
    """Has nlmixr2 score each model at covstep's estimates, and judges any difference."""
    if spec.engine.regimen.events_by_subject.sum() > FEW_EVENTS:
        return [_confirmed_on_sample(spec, effects, fit) for effects, fit in models]
    constant = len(spec.observed) * LOG_2PI
    claims = [
        _Claim(spec, fit, Optimum.of(spec.layout(effects), fit), fit.deviance - constant)
        for effects, fit in models
    ]
    optima = [claim.optimum for claim in claims]
    results = _scores_or_errors(spec, optima, spec.time_limit(models[0][1]))
    return [_judged(claim, score) for claim, score in zip(claims, results)]


def _confirmed_on_sample(spec: Spec, effects: Sequence[str], fit: Fit) -> Confirmation:
    """For a large study, where nlmixr2 takes as long over one model as covstep does over thirty.

    A misread model shows in any subjects. Each model gets others, and final_fit.rds has them all.
    """
    events = spec.engine.regimen.events_by_subject
    shuffled = np.random.default_rng(int(digest(list(effects)), 16)).permutation(len(events))
    count = max(2, int(np.searchsorted(np.cumsum(events[shuffled]), FEW_EVENTS / 2)))
    subjects = np.sort(shuffled[:count])
    whole = Optimum.of(spec.layout(effects), fit)
    try:
        with spec.engine.session.limit(spec.time_limit(fit)):
            point = spec.surface(whole.layout).around(*whole.layout.warm_start(fit.warm))
    except FAILURES as error:
        failure = f"its likelihood could not be evaluated again: {error}"
        return Confirmation(ENGINE, failure=failure, transient=isinstance(error, RLost))
    part = spec.of_subjects(subjects)
    layout = part.layout_like(whole.layout)
    optimum = Optimum(layout, layout.translated(whole.layout, whole.x), whole.etas[:, subjects])
    claim = _Claim(part, fit, optimum, float(point.value.each[subjects].sum()))
    (score,) = _scores_or_errors(part, [optimum], spec.time_limit(fit))
    return replace(_judged(claim, score), sample=f"{len(subjects):,} of {len(events):,} subjects")


def _scores_or_errors(spec: Spec, optima: Sequence[Optimum], seconds: float) -> list[Score | str]:
    """nlmixr2's score of each optimum, or the error that it gave."""
    session = spec.engine.session
    with suppress(*FAILURES), session.limit(len(optima) * seconds):
        return list(scores(spec.engine, optima))
    # One bad model, or one crash, must not cost the others their check.
    results: list[Score | str] = []
    for optimum in optima:
        try:
            with session.limit(seconds):
                results += scores(spec.engine, [optimum])
        except FAILURES as error:
            results.append(str(error))
    return results


def _judged(claim: _Claim, score: Score | str) -> Confirmation:
    """Confirms a fit if nlmixr2 agrees with it, or else if the direct evaluation does."""
    spec = claim.spec
    fit = claim.fit
    optimum = claim.optimum
    ofv = claim.ofv
    allowed = spec.allowed_gap(fit)
    if isinstance(score, str):
        difference = f"nlmixr2 could not evaluate it: {score}"
    elif unsolved := np.isnan(score.each).sum():
        difference = f"nlmixr2 could not evaluate {unsolved} subjects"
    elif abs(gap := score.each.sum() - ofv) > spec.unremarkable_gap(fit):
        difference = f"nlmixr2's -2 loglik is {abs(gap):.3g} {'higher' if gap > 0 else 'lower'}"
    else:
        return Confirmation(ENGINE)

    try:
        with spec.engine.session.limit(5 * spec.time_limit(fit)):
            direct = _direct(spec, optimum).evaluate(optimum.etas)
    except FAILURES as error:
        failure = f"{difference}, and a direct evaluation failed: {error}"
        return Confirmation(ENGINE, failure=failure, transient=isinstance(error, RLost))
    # On a kink a mode has a slope, and can still not be bettered.
    gain_left = 0 if optimum.layout.population.has_jumps else direct.gain_left.sum()
    if not abs(gap := direct.each.sum() - gain_left - ofv) <= allowed:
        text = f"a direct evaluation is {gap:+.3g} from covstep's too"
        return Confirmation(ENGINE, failure=f"{difference}, and {text}")
    if isinstance(score, Score):
        difference += f", likely because {next(_reasons(spec, optimum, direct, score))}"
    return Confirmation(ENGINE, difference)


def _direct(spec: Spec, optimum: Optimum) -> DirectLikelihood:
    """The direct likelihood, on a solver that can be trusted.

    covstep's solver cannot judge itself. So rxode2 takes its place, if it predicts otherwise.
    """
    own = DirectLikelihood(optimum.layout, spec.predictor, spec.approximation, optimum.x)
    if spec.engine.method is Method.RXODE2 or spec.rxode2_misses:
        return own
    by_rxode2 = replace(spec, engine=replace(spec.engine, method=Method.RXODE2)).predictor
    other = DirectLikelihood(optimum.layout, by_rxode2, spec.approximation, optimum.x)
    ours = own.predictions(optimum.etas)
    theirs = other.predictions(optimum.etas)
    agrees = np.isclose(ours, theirs, rtol=1e-4, atol=1e-6 * np.abs(ours).mean())
    # What rxode2 cannot solve is no evidence against covstep's solver.
    return own if (agrees | np.isnan(theirs)).all() else other


def _reasons(spec: Spec, optimum: Optimum, ours: Evaluation, score: Score) -> Iterator[str]:
    """Faults of nlmixr2 that this model is open to, the likeliest first."""
    engine = spec.engine
    method = spec.approximation
    regimen = engine.regimen
    old = not engine.estimation.is_version_7
    if method.observed_hessian:
        is_censored = spec.predictor.observations.censored.any()
        yield "its Laplace " + (
            "gives a censored record the curvature of an observed one"
            if is_censored
            else "has FOCEi's expected Hessian, where NONMEM's has the observed one"
        )
    if method.nodes > 1 and old:
        yield "its quadrature misplaces the nodes before version 7"
    if optimum.layout.wiring.typical_variance and old:
        yield "before version 7 its FOCE does not take the residual variance at etas of 0"
    if ours.smallest_variance < SMALLEST_VARIANCE:
        yield "it drops a residual's weight where the sd is under 0.00012 (use a smaller unit)"
    if optimum.layout.population.has_jumps:
        yield "a dose begins or ends near a sample, where the slope by its eta has no one value"
    of_records = (score.each - score.log_det) - (ours.each - ours.log_det)
    if not np.abs(of_records).max() < 0.1:
        is_delayed = engine.program.has_lag or regimen.is_infusion.any()
        if is_delayed and (regimen.resets & ~regimen.first).any():
            yield "its resets and steady states do not cancel an infusion or a lagged dose"
        if is_delayed or regimen.steady.any():
            yield "it gets some combinations of lags, infusions and steady states wrong"
        if spec.predictor.observations.censored.any():
            yield "it loses the probability of a censored value far from its prediction"
        yield "its solver's error is large beside the smallest predictions"
    if engine.estimation.has_eta_in_doses:
        yield "it takes rough differences for an eta on bioavailability, lag, rate or duration"
    yield "its derivatives by the etas are wrong, as it has the same predictions"
