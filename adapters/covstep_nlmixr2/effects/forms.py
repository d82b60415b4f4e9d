"""The forms in which a covariate can act on a parameter. A new one is one entry."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from covstep.adapter import Floats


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
    """Its factor is 1 + terms, and is kept positive. Otherwise it is exp(terms)."""
    always_multiplies: bool = False
    """It is a factor even on a parameter whose random effect is added."""
    is_shape: bool = True
    """A parameter and covariate have one shape at a time."""
    extends: str | None = None
    """The form that it requires, and whose slope it changes above the reference."""
    needs_positive: bool = False
    has_levels: bool = False


def _log_ratio(x: Floats, m: float) -> Floats:
    return np.log(x / m)


def _centred(x: Floats, m: float) -> Floats:
    return x - m


def _above(x: Floats, m: float) -> Floats:
    return np.maximum(x - m, 0)


def _at(x: Floats, m: float) -> Floats:
    return np.equal(x, m).astype(float)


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
            _above,
            f"{_LINE} * (x > m)",
            "(1 + terms)",
            one_plus=True,
            is_shape=False,
            extends="linear",
        ),
        Form("factor", _at, "t * (x == m)", is_shape=False, has_levels=True),
    )
}
"""The first that suits a covariate is its default."""
