"""Which likelihood is compared, and with which of the user's settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from covstep.adapter import InputError, Records, listing, suggestion
from covstep_nlmixr2.session import RError, Session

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
# What decides the likelihood or the standard errors. The rest steers nlmixr2's outer optimiser.
_PASSED = frozenset(
    "sigdig epsilon maxInnerIterations n1qn1nsim innerOpt interaction nAGQ agqLow agqHi "
    "addProp sumProd optExpression stateTrim rxControl eventType optimHessType hessEps "
    "hessEpsLlik shi21maxInner shi21maxFD fallbackFD etaNudge etaNudge2 maxOdeRecalc "
    "odeRecalcFactor stickyRecalcN cholSEtol covMethod covDerivMethod covTryHarder".split()
)
_CARRIED = ("locf", "nocb", 1, 2)


@dataclass(frozen=True)
class Estimation:
    name: str
    settings: dict[str, Any]
    start_with_saem: bool
    description: str
    notes: tuple[str, ...]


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
    if control.get("fo") or control.get("maxInnerIterations", 1) < 1:
        raise InputError("[model.control]: `fo` and `maxInnerIterations = 0` are not supported.")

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
        session.call("check_settings", est=likelihood, settings=settings)
    except RError as error:
        raise InputError(f"[model.control]: nlmixr2 refuses these settings: {error}") from None

    notes = []
    if name == "foce":
        notes.append(
            "Under FOCE, unless the error is additive, nlmixr2 by itself stops short of the best "
            "etas. The likelihoods compared are nlmixr2's at the best etas."
        )
    if unused := [key for key in control if key not in _PASSED]:
        notes.append(f"covstep steers the optimisation itself, so it ignores {listing(unused)}.")
    description = f"maximum likelihood in nlmixr2, with {METHODS[name]}"
    if name == "saem":
        description += ", from starting values given by SAEM"
        notes.append(
            "SAEM supplies only the base model's starting values. The numbers compared are "
            "maximised FOCEi likelihoods."
        )
    run_saem = name == "saem" and fit.get("est") != "saem"
    return Estimation(likelihood, settings, run_saem, description, tuple(notes))


def check_interpolation(method: Estimation, records: Records, candidates: Iterable[str]) -> None:
    """A slot holds a function of the covariates, which commutes with carrying a value only."""
    rule = method.settings.get("rxControl", {}).get("covsInterpolation", "locf")
    varying = [name for name in dict.fromkeys(candidates) if records.varies_within_subjects(name)]
    if varying and rule not in _CARRIED:
        raise InputError(
            f"Time-varying candidates ({listing(varying)}) need covsInterpolation "
            '"locf" or "nocb" under [model.control.rxControl].'
        )
