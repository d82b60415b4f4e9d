"""The settings that decide a search, as plain values that a run folder stores."""

from dataclasses import dataclass, fields
from typing import Literal

CriterionName = Literal["bic", "aic", "bic_subjects"]
_FORMAT_1_FIELDS = 6


@dataclass(frozen=True)
class Rules:
    """How a search decides. A new field's default must be what stored runs did."""

    method: str = "stepwise"
    """A key of `methods.METHODS`."""
    enter: float = 0.05
    stay: float = 0.05
    screen: float | None = None
    criterion: CriterionName = "bic"
    shortcut: bool = False
    test: str = "chisq"
    """A key of `tests.TESTS`."""
    seed: int = 1
    steered: bool = False
    """Whether `criterion` takes the place of `enter` and `stay`."""

    def signature(self) -> str:
        """Stored runs are known by it, so a later field appears only where it is in use."""
        shown = (
            f"{field.name}={getattr(self, field.name)!r}"
            for place, field in enumerate(fields(self))
            if place < _FORMAT_1_FIELDS or getattr(self, field.name) != field.default
        )
        return f"Rules({', '.join(shown)})"
