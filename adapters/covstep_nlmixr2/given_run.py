"""The translated model, held against NONMEM's own OFV at NONMEM's own estimates."""

from collections.abc import Iterator

import numpy as np

from covstep.adapter import Floats, InputError
from covstep_nlmixr2.given import allowed_difference
from covstep_nlmixr2.nonmem.method import Method
from covstep_nlmixr2.nonmem.run import TO_ACCEPT, Run
from covstep_nlmixr2.optimise.direct import DirectLikelihood
from covstep_nlmixr2.optimise.residuals import LOG_2PI
from covstep_nlmixr2.optimise.starts import from_initial_values
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.attempts import FAILURES


def unchecked(run: Run) -> str:
    """A note that says so, if the translation cannot be checked."""
    why = run.unchecked
    if run.results and not run.results.is_comparable:
        name = run.results.path.name
        why = f"the search starts from {name}, but its OFV is by {run.results.method.name}"
    return why and f"The translation is unchecked against NONMEM: {why}."


def check(run: Run, spec: Spec, accepts_difference: bool) -> str:
    """A note with both OFVs. `spec` has NONMEM's rows and method, and starts at its estimates."""
    assert run.results
    theirs = run.results.ofv
    method = run.results.method
    said = f"NONMEM's OFV in {run.results.path.name} is {theirs:.3f}, by {method.description}"
    try:
        with spec.engine.session.limit(spec.time_limit(None)), np.errstate(all="ignore"):
            constant = _constant(spec, run)
            ours = min(
                (ofv + constant for ofv in _ofvs(spec, method)), key=lambda x: abs(x - theirs)
            )
        found = f"{said}. At the same estimates covstep's is {ours:.3f}"
        if abs(ours - theirs) <= allowed_difference(spec):
            return f"{found}, which confirms the translation. The search starts there."
    except FAILURES as error:
        found = f"{said}. At the same estimates covstep has none, since {error}"
    if accepts_difference:
        return f"{found}. The plan accepts the difference."
    raise InputError(
        f"{found}, on {len(spec.observed):,} observations of {spec.engine.subjects[-1] + 1:,} "
        f"subjects. The code or the data may have changed since that run; if not, the translation "
        f"is wrong. {TO_ACCEPT}."
    )


def _constant(spec: Spec, run: Run) -> float:
    """What the options LNTWOPI and OLNTWOPI add."""
    assert run.results
    translation = run.translation
    etas = sum(len(block.matrix) for block in translation.values.omega if block.matrix.any())
    counts = len(spec.observed), etas * (int(translation.rows.subjects[-1]) + 1)
    return LOG_2PI * float(np.dot(counts, run.results.method.adds_constants))


def _ofvs(spec: Spec, method: Method) -> Iterator[float]:
    """With the etas sought from 0, and then in any better modes. NONMEM may have had either."""
    surface = spec.surface(spec.layout(()))
    x, _ = from_initial_values(surface)
    if method.name == "FO":
        yield _first_order(spec, x)
        return
    point = surface.at(x, None, 1e-3)
    yield point.value.total
    if better := surface.other_modes(point, try_all=True):
        yield better.value.total


def _first_order(spec: Spec, x: Floats) -> float:
    """FO's OFV: that of the model made linear at etas of 0."""
    layout = spec.layout(())
    direct = DirectLikelihood(layout, spec.predictor, spec.approximation, x)
    observations = spec.predictor.observations
    linear = direct.linearised(np.zeros((layout.wiring.eta_count, len(observations.starts))))
    ofv = 0.0
    for rows in np.split(np.arange(len(linear.y)), observations.starts[1:]):
        slopes = linear.mean_slopes[:, rows]
        covariance = slopes.T @ direct.omega @ slopes + np.diag(linear.variance[rows])
        residuals = (linear.y - linear.mean)[rows]
        ofv += np.linalg.slogdet(covariance)[1] + residuals @ np.linalg.pinv(covariance) @ residuals
    return ofv
