"""The slot through which each kind of effect enters one of the model's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from covstep.adapter import InputError
from covstep_nlmixr2.effects.forms import FORMS, Form
from covstep_nlmixr2.effects.terms import Slot

_NEEDS = {
    "additive": "to be assigned just once, as in exp(tcl + eta.cl) or tvcl * exp(eta.cl)",
    "logit": "to lie between 0 and 1 with no eta, or to be written with expit()",
}


@dataclass(frozen=True)
class Parameter:
    """A parameter of the model that can carry effects."""

    name: str
    ways: Mapping[str, Any]
    """How each kind of effect enters it, as `describe_parameter` in R/parameters.R found."""
    has_fixed_effect: bool
    """Whether the user fixes a coefficient on it, such as an exponent of 0.75.

    That is meant as it stands.
    """

    def slot(self, form: Form, scale: str | None) -> Slot:
        """The slot for an effect of this form, on the block's `scale` if it gives one."""
        if scale is None:
            way = self._by_default(form)
        elif not (way := self.ways[scale]):
            raise InputError(f'For scale = "{scale}", {self.name} needs {_NEEDS[scale]}.')
        elif scale == "additive" and form.own:
            raise InputError(f'The form {form.name} is a factor, so it cannot be "additive".')
        return Slot(self.name, way, self.ways["size"] if way in ("beside", "added") else 1.0)

    def _by_default(self, form: Form) -> str:
        """The way in which the form enters when no `scale` is given."""
        if not self.has_fixed_effect:
            if self.ways["is_fraction"]:
                return "odds"
            if form.has_levels and self.ways["signed"]:
                return str(self.ways["signed"])
        return str(self.ways["factor" if form.always_multiplies else "other"])

    @property
    def may_change_sign(self) -> bool:
        """Whether a level of a covariate adds to it, where a power would multiply it."""
        differs = self._by_default(FORMS["factor"]) != self._by_default(FORMS["power"])
        return differs and not self.has_fixed_effect
