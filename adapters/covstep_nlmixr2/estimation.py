"""Which likelihood is compared, and with which of the user's settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from covstep.adapter import InputError, Records, listing, suggestion
from covstep_nlmixr2.optimise.covariance import METHODS as COVARIANCES
from covstep_shared.r.session import RError, Session

METHODS = {
    "focei": "FOCEi",
    "foce": "FOCE",
    "laplace": "the Laplace approximation",
    "agq": "adaptive Gaussian quadrature",
    "saem": "FOCEi",
}
_FIRST_ORDER = "nlmixr2 reports another method's objective for it, which was not maximised"
_NO_RANDOM_EFFECTS = "it fits no random effects"
_REFUSED = {
    "fo": _FIRST_ORDER,
    "foi": _FIRST_ORDER,
    "nlme": "its likelihood is that of a linearised model, which changes from fit to fit",
    "posthoc": "it estimates no population parameters",
    **dict.fromkeys(
        ("nls", "nlm", "nlminb", "optim", "bobyqa", "newuoa", "uobyqa", "n1qn1", "lbfgsb3c"),
        _NO_RANDOM_EFFECTS,
    ),
}
# What decides the likelihood, or how the final fit finds its etas.
_PASSED = frozenset(
    "sigdig epsilon maxInnerIterations n1qn1nsim innerOpt interaction nAGQ agqLow agqHi "
    "addProp sumProd optExpression stateTrim rxControl eventType optimHessType hessEps "
    "hessEpsLlik shi21maxInner shi21maxFD fallbackFD etaNudge etaNudge2 maxOdeRecalc "
    "odeRecalcFactor stickyRecalcN cholSEtol".split()
)
_FOCE_DEFECT = (
    "Under FOCE nlmixr2est 5 solves linCmt() without its etas, unless the error is additive"
)
_CARRIED = ("locf", "nocb", 1, 2)


@dataclass(frozen=True)
class Estimation:
    """The likelihood that is compared, and the settings that go with it."""

    name: str
    source: str
    """The model as it is run."""
    settings: dict[str, Any]
    start_with_saem: bool
    description: str
    notes: tuple[str, ...]
    covariance: str = "r"
    """A `covMethod`."""
    nodes: int = 0
    """Of the quadrature, for each eta."""
    variance_without_etas: bool = False
    """See `without_etas` in engine.R."""

    @property
    def interaction(self) -> bool:
        return self.name != "foce" and bool(self.settings.get("interaction", True))


def choose(
    asked: str | None, control: Mapping[str, Any], model: Mapping[str, Any], session: Session
) -> Estimation:
    fit = model["fit"] or {}
    name = (asked or fit.get("est", "focei")).lower()
    if name not in METHODS:
        why = f"{_REFUSED[name]}. Use one of: {listing(METHODS)}." if name in _REFUSED else None
        raise InputError(
            f"[model] estimation {name!r} cannot serve likelihood-ratio tests: "
            + (why or f"it is not a method that covstep knows. {suggestion(name, METHODS)}")
        )
    known = model["settings_known"]
    for key in (key for key in control if key not in known):
        raise InputError(f"[model.control]: unknown key {key!r}. {suggestion(key, known)}")
    if idle := [key for key in control if key not in (*_PASSED, "covMethod")]:
        raise InputError(
            f"[model.control]: covstep steers the optimisation itself, so it has no use for "
            f"{listing(idle)}. Remove it."
        )
    if control.get("maxInnerIterations") == 0:
        raise InputError("[model.control]: `maxInnerIterations = 0` is not supported.")
    if (covariance := control.get("covMethod", "r")) not in ("", *COVARIANCES):
        raise InputError(
            f'[model.control]: covMethod is "r", "s", "r,s" or "", and not {covariance!r}.'
        )

    inherited = dict(fit.get("control") or {})
    if name != fit.get("est") or name == "saem":
        inherited = {key: inherited[key] for key in ("rxControl", "addProp") if key in inherited}
    settings = inherited | {key: value for key, value in control.items() if key in _PASSED}
    if "rxControl" in inherited and isinstance(settings["rxControl"], dict):
        settings["rxControl"] = inherited["rxControl"] | settings["rxControl"]
    if name == "foce" or (name == "focei" and not settings.get("interaction", True)):
        name = "foce"
        settings.pop("interaction", None)
    likelihood = "focei" if name == "saem" else name
    try:
        nodes = session.call("check_settings", est=likelihood, settings=settings)
    except RError as error:
        raise InputError(f"[model.control]: nlmixr2 refuses these settings: {error}") from None

    engine = f"nlmixr2est {model['versions']['nlmixr2est']}"
    if nodes > 1 and not _mended(model):
        raise InputError(
            f"agq in {engine} misplaces its nodes, and converges to a wrong likelihood. "
            'Use estimation = "laplace" or "focei", or nlmixr2est 7.0.2 or later.'
        )
    if model["has_lincmt"] and model["has_odes"] and not _mended(model):
        raise InputError(
            f"With linCmt() beside an ODE, {engine} loses the doses and predicts zero. "
            "Write those compartments as ODEs too, or use nlmixr2est 7.0.2 or later."
        )

    notes = []
    source = model["source"]
    if name == "foce" and model["has_lincmt"] and not (model["additive"] or _mended(model)):
        source = _with_odes(session, source)
        notes.append(f"{_FOCE_DEFECT}, so linCmt() is written out as ODEs.")
    if name == "foce" and not model["additive"]:
        notes.append(
            "Under FOCE, unless the error is additive, nlmixr2 by itself stops short of the best "
            "etas. The likelihoods compared are nlmixr2's at the best etas."
        )
    description = f"maximum likelihood in nlmixr2, with {METHODS[name]}"
    if name == "saem":
        description += ", from starting values given by SAEM"
        notes.append(
            "SAEM supplies only the base model's starting values. The numbers compared are "
            "maximised FOCEi likelihoods."
        )
    run_saem = name == "saem" and fit.get("est") != "saem"
    return Estimation(
        likelihood,
        source,
        settings,
        run_saem,
        description,
        tuple(notes),
        covariance,
        int(nodes),
        name == "foce" and not _mended(model),
    )


def _with_odes(session: Session, source: str) -> str:
    try:
        return str(session.call("with_odes", source=source))
    except RError as error:
        raise InputError(
            f'{_FOCE_DEFECT}, and {error}. Write the model as ODEs, or use estimation = "focei".'
        ) from None


def _mended(model: Mapping[str, Any]) -> bool:
    return tuple(map(int, model["versions"]["nlmixr2est"].split("."))) >= (7, 0, 2)


def check_interpolation(method: Estimation, records: Records, candidates: Iterable[str]) -> None:
    """A slot holds a function of the covariates, which commutes with carrying a value only."""
    rule = method.settings.get("rxControl", {}).get("covsInterpolation", "locf")
    varying = [name for name in dict.fromkeys(candidates) if records.varies_within_subjects(name)]
    if varying and rule not in _CARRIED:
        raise InputError(
            f"Time-varying candidates ({listing(varying)}) need covsInterpolation "
            '"locf" or "nocb" under [model.control.rxControl].'
        )
