"""A plain lmer fit of the final model, for whoever gave one."""

from dataclasses import replace

from covstep.adapter import Summary
from covstep.adapter.toolkit import parse
from covstep_mixedlm.numerics.deviance import Fitted
from covstep_mixedlm.spec import Lme4, Spec
from covstep_shared.formula.refit import as_call
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import RError, RLost

_AGREEMENT = 0.02


def with_final_fit(summary: Summary, spec: Spec, lme4: Lme4, fitted: Fitted) -> Summary:
    """The summary with final_fit.rds, and a failure if lme4 does not find our optimum.

    `fitted` has the ML likelihood at the variances that lme4 should find, by ML or REML.
    """
    loglik = -float(fitted.profile.deviance[0]) / 2
    blocks = []
    for grouping, root in zip(spec.groupings, fitted.roots):
        natural = grouping.to_natural @ root
        blocks += [
            {
                "group": grouping.name.split(":"),
                "has_intercept": "(Intercept)" in grouping.terms[block],
                "covariance": natural[block] @ natural[block].T,
            }
            for block in grouping.blocks
        ]
    try:
        plain = lme4.session.call(
            "plain_fit",
            formula=as_call(parse(summary.equations[0])),
            data=r_columns(lme4.data),
            by_reml=lme4.by_reml,
            with_tests=lme4.with_tests,
            blocks=blocks,
            loglik=loglik,
        )
    except (RError, RLost) as error:
        return replace(summary, failure=f"lme4 cannot fit it: {error}")
    summary = replace(summary, files={"final_fit.rds": plain["rds"]})
    if abs(plain["loglik"] - loglik) <= _AGREEMENT:
        return summary
    return replace(
        summary, failure=f"lme4 gives it log likelihood {plain['loglik']:.3f}, not {loglik:.3f}"
    )
