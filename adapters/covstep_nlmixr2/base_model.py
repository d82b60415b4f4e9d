"""The user's base model and its table, from a file of R's or from a control stream."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from covstep.adapter import InputError, Section, Study, Table, suggestion
from covstep_nlmixr2.effects import requests
from covstep_nlmixr2.model import times
from covstep_nlmixr2.nonmem import is_stream
from covstep_shared.r.frames import from_r_columns
from covstep_shared.r.session import RError, RLost, Session, started

if TYPE_CHECKING:
    from covstep_nlmixr2.nonmem.run import Run

HOW_TO_GET_R = (
    "Create the R environment from covstep's environment.yml (conda-forge) and run covstep in it, "
    "or install R with nlmixr2 and then covstep's extra `nlmixr2`."
)


class Settings(Section):
    """The keys of `[model]`."""

    file: Path | None = None
    r_object: Any = None
    estimation: str | None = None
    control: dict[str, Any] = Field(default_factory=dict)
    timeout: Annotated[float, Field(gt=0)] | None = None
    ext: Path | None = None
    accept_difference: bool = False


@dataclass(frozen=True)
class BaseModel:
    """A model that R has read."""

    settings: Settings
    session: Session
    described: dict[str, Any]
    """As `describe` in R/source.R gives it."""
    table: Table
    run: "Run | None" = None
    """The NONMEM run that it is translated from."""

    def parameter(self, name: str) -> str:
        """The model's name for what a plan calls a parameter."""
        known: dict[str, str] = {own: own for own in self.described["parameters"]}
        if self.run:
            variables = self.run.translation.variables
            known = {own: ours for own, ours in variables.items() if ours in known}
            if name in self.run.translation.read_early:
                raise InputError(
                    f"The parameter {name} cannot carry an effect: it is used before its last "
                    "assignment, or on a later row. Name the variable that is made from it."
                )
            if name in variables and name not in known:
                raise InputError(
                    f"The parameter {name} cannot carry an effect, since it rests on an amount. "
                    "Name a variable for its THETA, as in PROP = THETA(4) and W = PROP*IPRED."
                )
        if name not in known:
            raise InputError(f"The model has no parameter {name!r}. {suggestion(name, known)}")
        return known[name]


def read_base_model(study: Study) -> BaseModel:
    """Starts R, and has it read the model."""
    settings = Settings.parse(study.model, "[model]")
    if settings.r_object is not None:
        settings.refuse("an R object", "file")
        path = Path(study.cleanup.enter_context(tempfile.TemporaryDirectory())) / "model.rds"
        sys.modules["rpy2.rinterface"].baseenv["saveRDS"](settings.r_object, str(path))
    elif settings.file is None:
        raise InputError(
            "[model]: nlmixr2 needs `file`: an .R model, an .rds model or fit, or a NONMEM control "
            "stream (.mod or .ctl)."
        )
    else:
        path = study.file(settings.file)
    if is_stream(path):
        from covstep_nlmixr2.nonmem.run import read_run

        wanted = requests.read(study.candidates, study.forms)
        parameters = sorted({name.upper() for request in wanted for name in request.parameters})
        ext = settings.ext and study.file(settings.ext)
        run = read_run(study, path, ext, settings.accept_difference, parameters)
        return from_run(run, _with_method(settings, run), _session(study))
    settings.refuse("a model in R", "ext", "accept_difference")
    session = _session(study)
    described = _described(session, settings, "describe_file", path=str(path.resolve()))
    own = from_r_columns(described["fit"]["data"]) if described["fit"] else None
    return BaseModel(settings, session, described, times.elapsed(study.table(own)))


def _with_method(settings: Settings, run: "Run") -> Settings:
    """The settings, with the stream's method unless they name one, and NONMEM's covariates."""
    method = run.method
    if not (settings.estimation or method.is_conditional):
        run.stream.refuse(
            method.position,
            f"{method.description}, since it compares conditional likelihoods",
            f'To use one, set estimation = "{method.estimation}" under [model]',
        )
    solver = settings.control.get("rxControl", {})
    if not isinstance(solver, dict) or solver.get("covsInterpolation", "nocb") != "nocb":
        raise InputError(
            '[model.control.rxControl]: a control stream has covsInterpolation = "nocb".'
        )
    control = {**settings.control, "rxControl": {**solver, "covsInterpolation": "nocb"}}
    if method.name == "LAPLACE" and settings.estimation in (None, "laplace"):
        control = {"interaction": method.interaction, **control}
    return settings.model_copy(
        update={"estimation": settings.estimation or method.estimation, "control": control}
    )


def as_nonmem_ran_it(base: BaseModel, run: "Run") -> BaseModel:
    """The model of a run that has no plan's filters in it, under the run's own method."""
    settings = Settings(
        file=base.settings.file, estimation=None if run.method.is_conditional else "focei"
    )
    return from_run(run, _with_method(settings, run), base.session)


def from_run(run: "Run", settings: Settings, session: Session) -> BaseModel:
    translation = run.translation
    trees = {"ini": list(translation.ini()), "code": list(translation.code())}
    described = _described(session, settings, "describe_trees", **trees)
    assert described["states"] == list(translation.states)
    return BaseModel(settings, session, described, run.table, run)


def _session(study: Study) -> Session:
    return started(study, "nlmixr2", HOW_TO_GET_R, "covstep_nlmixr2")[0]


def _described(session: Session, settings: Settings, function: str, **given: Any) -> dict[str, Any]:
    try:
        described = session.call(function, **given)
    except (RError, RLost) as error:
        raise InputError(f"{settings.file or 'The R object'} cannot be used: {error}.") from None
    return {**described, "parameters": described["parameters"] or {}}
