"""Linear mixed models by maximum likelihood, in NumPy and SciPy."""

from collections.abc import Mapping
from typing import Any

from covstep.adapter import Backend, Fitter, Outline, Problem, Study, hookimpl
from covstep_mixedlm import prepare
from covstep_mixedlm.fitter import MixedFitter
from covstep_mixedlm.from_statsmodels import is_statsmodels
from covstep_shared.formula.choosing import backend_of_fit, is_formula, is_general, is_rds


@hookimpl
def covstep_backend() -> Backend:
    return Backend("linear mixed models, built in")


@hookimpl
def covstep_accepts(model: object, settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if is_statsmodels(model):
        return {"statsmodels": model}
    if is_rds(model):
        return (
            {"file": model} if settings["backend"] or backend_of_fit(model) == "mixedlm" else None
        )
    suits = is_formula(model) and (settings["backend"] or not is_general(str(model), settings))
    return {"formula": model} if suits else None


@hookimpl
def covstep_prepare(study: Study) -> Problem:
    return prepare.prepare(study)


@hookimpl
def covstep_open(problem: Problem) -> Fitter:
    return MixedFitter(problem.spec)


@hookimpl
def covstep_outline(study: Study) -> Outline:
    return prepare.outline(study)
