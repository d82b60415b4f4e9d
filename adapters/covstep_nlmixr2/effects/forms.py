"""The forms in which a covariate can act on a parameter. To add one, put it in `FORMS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from covstep.adapter import Floats, InputError, OwnForm
from covstep_nlmixr2.effects.own import Factor


@dataclass(frozen=True)
class Form:
    """How a covariate x, a reference m and a coefficient t make a term, and terms a factor."""

    name: str
    column: Callable[[Floats, float], Floats]
    """What the coefficient multiplies."""
    term: str
    """t times that column, in R."""
    factor: str = "exp(terms)"
    """In R, where `terms` is the sum of the terms that share it."""
    one_plus: bool = False
    """Whether its factor is 1 + terms, and is kept positive. Otherwise it is exp(terms)."""
    always_multiplies: bool = False
    """Whether it is a factor even on a parameter whose random effect is added."""
    extends: str | None = None
    """The form whose slope it changes above the reference. All others exclude each other."""
    needs_positive: bool = False
    has_levels: bool = False
    own: Factor | None = None
    """The user's factor. Each of its coefficients is a term, whose column is x itself."""


def _log_ratio(x: Floats, m: float) -> Floats:
    return np.log(x / m)


def _centred(x: Floats, m: float) -> Floats:
    return x - m


def _hinge(x: Floats, m: float) -> Floats:
    return np.maximum(x - m, 0)


def _indicator(x: Floats, m: float) -> Floats:
    return np.equal(x, m).astype(float)


def _itself(x: Floats, m: float) -> Floats:
    return x


_LINE = "t * (x - m)"
FORMS = {
    form.name: form
    for form in (
        Form(
            "power",
            _log_ratio,
            "t * log(x/m)",
            "(x/m)^t",
            always_multiplies=True,
            needs_positive=True,
        ),
        Form("exponential", _centred, _LINE, always_multiplies=True),
        Form("linear", _centred, _LINE, "(1 + terms)", one_plus=True),
        Form(
            "hinge",
            _hinge,
            f"{_LINE} * (x > m)",
            "(1 + terms)",
            one_plus=True,
            extends="linear",
        ),
        Form("factor", _indicator, "t * (x == m)", has_levels=True),
    )
}
"""The first that suits a covariate is its default."""


def with_own(given: Mapping[str, OwnForm]) -> dict[str, Form]:
    """The built-in forms and the plan's own, by name."""
    for name in given.keys() & {*FORMS, "free"}:
        raise InputError(f"[forms.{name}]: that name is taken by a built-in form. Choose another.")
    return FORMS | {
        name: Form(name, _itself, "0", always_multiplies=True, own=Factor.read(name, form))
        for name, form in given.items()
    }
