"""Which likelihood is compared, and with which of the user's settings."""

from collections.abc import Collection, Iterable, Mapping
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
    "sigdig epsilon maxInnerIterations n1qn1nsim innerOpt interaction nAGQ "
    "addProp sumProd optExpression rxControl eventType optimHessType hessEps "
    "hessEpsLlik shi21maxInner shi21maxFD fallbackFD etaNudge etaNudge2 maxOdeRecalc "
    "odeRecalcFactor stickyRecalcN cholSEtol".split()
)
_INTERPOLATIONS = ("linear", "locf", "nocb", "midpoint")
"""By rxode2's numbers for them."""


@dataclass(frozen=True)
class Estimation:
    """The likelihood that is compared, and the settings that go with it."""

    name: str
    settings: dict[str, Any]
    start_with_saem: bool
    description: str
    notes: tuple[str, ...]
    covariance: str = "r"
    """A `covMethod`."""
    nodes: int = 0
    """Of the quadrature, for each eta."""
    is_version_7: bool = False
    """Whether nlmixr2est is 7.0.2 or later, with its FOCE and its quadrature put right."""
    has_eta_in_doses: bool = False
    """Whether an eta moves a bioavailability, lag, rate or duration."""
    longest_step: float | None = None
    """Of the ODE solver, if the model's rates change for less time than its usual one."""

    def for_nlmixr2(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """These settings, with what nlmixr2 needs to evaluate this model accurately."""
        solver = {"hmax": self.longest_step} if self.longest_step else {}
        if self.has_eta_in_doses:
            # For such an eta nlmixr2 takes differences, by default over too long a step.
            solver |= dict.fromkeys(("atol", "rtol", "atolSens", "rtolSens"), 1e-9)
            settings = {"shi21maxFD": 1, **settings}
        solver |= settings.get("rxControl", {})
        return {**settings, "rxControl": solver} if solver else dict(settings)

    @property
    def interpolation(self) -> str:
        """How covariates are carried between records, such as "locf" or "nocb"."""
        rule = self.settings.get("rxControl", {}).get("covsInterpolation", "locf")
        return rule if isinstance(rule, str) else _INTERPOLATIONS[int(rule)]

    @property
    def interaction(self) -> bool:
        return self.name != "foce" and bool(self.settings.get("interaction", True))


def _method_name(asked: str | None, fit: Mapping[str, Any]) -> str:
    """The plan's method, or else that of the user's fit, if it can serve."""
    name: str = (asked or fit.get("est", "focei")).lower()
    if name not in METHODS:
        why = f"{_REFUSED[name]}. Use one of: {listing(METHODS)}." if name in _REFUSED else None
        raise InputError(
            f"[model] estimation {name!r} cannot serve likelihood-ratio tests: "
            + (why or f"it is not a method that covstep knows. {suggestion(name, METHODS)}")
        )
    return name


def _check_control(control: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuses a key of `[model.control]` that nlmixr2 lacks, or that would have no effect."""
    for key in control:
        if key not in known:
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


def _settings(name: str, control: Mapping[str, Any], fit: Mapping[str, Any]) -> dict[str, Any]:
    """The plan's controls, over those of the user's fit that hold for this method too."""
    inherited = dict(fit.get("control") or {})
    if name != fit.get("est") or name == "saem":
        inherited = {key: inherited[key] for key in ("rxControl", "addProp") if key in inherited}
    settings = inherited | {key: value for key, value in control.items() if key in _PASSED}
    if "rxControl" in inherited and isinstance(settings["rxControl"], dict):
        settings["rxControl"] = inherited["rxControl"] | settings["rxControl"]
    return settings


def choose(
    asked: str | None, control: Mapping[str, Any], model: Mapping[str, Any], session: Session
) -> Estimation:
    """The likelihood for `[model]`'s `estimation` and `control`, checked by nlmixr2."""
    fit = model["fit"] or {}
    name = _method_name(asked, fit)
    _check_control(control, model["settings_known"])
    settings = _settings(name, control, fit)
    if name == "foce" or (name == "focei" and not settings.get("interaction", True)):
        name = "foce"
        settings.pop("interaction", None)
    likelihood = "focei" if name == "saem" else name
    try:
        nodes = session.call("check_settings", est=likelihood, settings=settings)
    except RError as error:
        raise InputError(f"[model.control]: nlmixr2 refuses these settings: {error}") from None

    notes = []
    description = f"maximum likelihood with {METHODS[name]}, checked against nlmixr2"
    if name == "saem":
        description += ", from starting values given by SAEM"
        notes.append(
            "SAEM supplies only the base model's starting values. The numbers compared are "
            "maximised FOCEi likelihoods."
        )
    version = tuple(map(int, model["versions"]["nlmixr2est"].split(".")))
    return Estimation(
        name=likelihood,
        settings=settings,
        start_with_saem=name == "saem" and fit.get("est") != "saem",
        description=description,
        notes=tuple(notes),
        covariance=control.get("covMethod", "r"),
        nodes=int(nodes),
        is_version_7=version >= (7, 0, 2),
    )


def check_interpolation(method: Estimation, records: Records, candidates: Iterable[str]) -> None:
    """Refuses to interpolate a time-varying candidate between records.

    A slot holds a function of the covariate, and interpolating that is not the function of the
    interpolated covariate.
    """
    varying = [name for name in dict.fromkeys(candidates) if records.varies_within_subjects(name)]
    if varying and method.interpolation not in ("locf", "nocb"):
        raise InputError(
            f"Time-varying candidates ({listing(varying)}) need covsInterpolation "
            '"locf" or "nocb" under [model.control.rxControl].'
        )
