"""Nonlinear mixed-effects models, with real nlmixr2 as the likelihood."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covstep.adapter import Backend, Fitter, Outline, Problem, Study, hookimpl
from covstep_nlmixr2 import prepare
from covstep_nlmixr2.fitter import Nlmixr2Fitter
from covstep_nlmixr2.prepare import HOW_TO_GET_R
from covstep_shared.r.session import RError, RLost, Session, obstacle


@hookimpl
def covstep_backend(thorough: bool) -> Backend:
    summary = "nonlinear mixed-effects models in nlmixr2 (R)"
    if (cause := obstacle()) or not thorough:
        return Backend(summary, cause and f"{cause}. {HOW_TO_GET_R}")
    session = Session("covstep_nlmixr2")
    try:
        found = session.call("versions")
    except (RError, RLost) as error:
        return Backend(summary, f"{error}. {HOW_TO_GET_R}")
    finally:
        session.close()
    return Backend(f"{summary}; " + ", ".join(" ".join(pair) for pair in found.items()))


@hookimpl
def covstep_accepts(model: object) -> Mapping[str, Any] | None:
    if isinstance(model, str | Path) and Path(model).suffix.lower() in (".r", ".rds"):
        return {"file": model}
    # Importing rpy2 would start R in the user's process. Whoever holds an R object already has.
    rinterface = sys.modules.get("rpy2.rinterface")
    if rinterface and isinstance(model, rinterface.Sexp):
        return {"r_object": model}
    return None


@hookimpl
def covstep_prepare(study: Study) -> Problem:
    return prepare.prepare(study)


@hookimpl
def covstep_open(problem: Problem) -> Fitter:
    return Nlmixr2Fitter(problem.spec)


@hookimpl
def covstep_outline(study: Study) -> Outline:
    return prepare.outline(study)
