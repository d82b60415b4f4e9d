"""What a method may ask of whoever fits its models."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from covstep.rules.effects import Model
from covstep.rules.fit import Fit, Prediction


class FitSource(Protocol):
    """Where a method gets its fits. One model always has the same one."""

    def fits(self, models: Sequence[Model], parent: Fit | None) -> list[Fit]:
        """One for each model. A new fit starts from the `parent`."""

    def with_strata(self, fit: Fit) -> Fit:
        """The same fit, with the degrees of freedom of every effect that its fitter can give."""

    def predictions(self, parent: Fit, names: Sequence[str]) -> Mapping[str, Prediction]:
        """The drop that adding each effect to `parent` is expected to give, where it is known."""

    def null_drops(
        self, smaller: Fit, larger: Fit, seed: int, numbers: range
    ) -> list[float | None]:
        """The drops on data without the effect, one for each number. None where a fit failed."""
