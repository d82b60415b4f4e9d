"""Nonlinear mixed-effects models, with real nlmixr2 as the likelihood.

Every run loads this module, so the rest is imported only when it is used.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covstep.adapter import Backend, Draft, Fitter, Outline, Problem, Study, hookimpl
from covstep_nlmixr2.nonmem import is_stream
from covstep_shared.formula.choosing import backend_of_fit


@hookimpl
def covstep_backend(thorough: bool) -> Backend:
    from covstep_nlmixr2.base_model import HOW_TO_GET_R
    from covstep_shared.r.session import probe

    summary = "nonlinear mixed-effects models in nlmixr2 (R)"
    return probe("covstep_nlmixr2", summary, HOW_TO_GET_R, thorough)


@hookimpl
def covstep_accepts(model: object, settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if isinstance(model, str | Path) and Path(model).suffix.lower() in (".r", ".rds"):
        return None if backend_of_fit(model) and not settings["backend"] else {"file": model}
    if isinstance(model, str | Path) and is_stream(model):
        return {"file": model}
    # Importing rpy2 would start R in the user's process. Whoever holds an R object already has.
    rinterface = sys.modules.get("rpy2.rinterface")
    if rinterface and isinstance(model, rinterface.Sexp):
        return {"r_object": model}
    return None


@hookimpl
def covstep_prepare(study: Study) -> Problem:
    from covstep_nlmixr2.prepare import prepare

    return prepare(study)


@hookimpl
def covstep_open(problem: Problem) -> Fitter:
    from covstep_nlmixr2.fitter import Nlmixr2Fitter

    return Nlmixr2Fitter(problem.spec)


@hookimpl
def covstep_outline(study: Study) -> Outline:
    from covstep_nlmixr2.prepare import outline

    return outline(study)


@hookimpl
def covstep_draft(file: Path, study: Study) -> Draft | None:
    model = study.model.get("file")
    if file.suffix.lower() == ".scm":
        from covstep_nlmixr2.nonmem.psn import scm_draft

        return scm_draft(file, model, study.data)
    from covstep_nlmixr2.nonmem.drafts import data_draft, model_draft

    if study.model and not is_stream(model or ""):
        return data_draft(file, study.data)
    return model_draft(file) if is_stream(file) else None
