"""Generalised linear mixed models and correlated errors, with real glmmTMB as the likelihood.

Every run loads this module, so the rest is imported only when it is used.
"""

from collections.abc import Mapping
from typing import Any

from covstep.adapter import Backend, Fitter, Outline, Problem, Study, hookimpl
from covstep_shared.formula.choosing import backend_of_fit, is_formula, is_general, is_rds


@hookimpl
def covstep_backend(thorough: bool) -> Backend:
    from covstep_glmmtmb.prepare import HOW_TO_GET_R
    from covstep_shared.r.session import probe

    summary = "counts, yes/no outcomes and correlated visits in glmmTMB (R)"
    return probe("covstep_glmmtmb", summary, HOW_TO_GET_R, thorough)


@hookimpl
def covstep_accepts(model: object, settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if is_formula(model):
        return (
            {"formula": model} if settings["backend"] or is_general(str(model), settings) else None
        )
    if is_rds(model):
        return (
            {"file": model} if settings["backend"] or backend_of_fit(model) == "glmmtmb" else None
        )
    return None


@hookimpl
def covstep_prepare(study: Study) -> Problem:
    from covstep_glmmtmb.prepare import prepare

    return prepare(study)


@hookimpl
def covstep_open(problem: Problem) -> Fitter:
    from covstep_glmmtmb.fitter import GlmmFitter

    return GlmmFitter(problem.spec)


@hookimpl
def covstep_outline(study: Study) -> Outline:
    from covstep_glmmtmb.prepare import outline

    return outline(study)
