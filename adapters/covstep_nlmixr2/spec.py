"""All that a fitter needs, on whatever machine it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from covstep.adapter import Column, Ints, Records
from covstep_nlmixr2.session import Session
from covstep_nlmixr2.terms import Slot, Term, estimable


@dataclass(frozen=True)
class Spec:
    source: str
    """The user's model, as R printed it."""
    estimation: str
    settings: Mapping[str, Any]
    start_with_saem: bool
    timeout: float | None
    symbols: frozenset[str]
    """Every name in the model, which ours must avoid."""
    records: Records
    subjects: Ints
    """By record, numbered from 0 in order of appearance."""
    data: Mapping[str, Column]
    """The columns that the base model reads, except ID."""
    slots: Mapping[str, Slot]
    terms: Mapping[str, tuple[Term, ...]]
    session: Session

    def terms_of(self, effects: tuple[str, ...]) -> list[Term]:
        return estimable((term for name in effects for term in self.terms[name]), self.slots)

    def r_data(self) -> dict[str, Any]:
        return {"ID": self.subjects + 1.0, **r_columns(self.data)}

    def r_slots(self) -> dict[str, dict[str, str]]:
        return {name: slot.for_r() for name, slot in self.slots.items()}

    def take(self, rows: Ints, subjects: Ints) -> "Spec":
        return replace(
            self,
            start_with_saem=False,
            subjects=subjects,
            data={name: column.take(rows) for name, column in self.data.items()},
            slots={
                name: replace(slot, spanned=tuple(column[rows] for column in slot.spanned))
                for name, slot in self.slots.items()
            },
            terms={name: tuple(t.take(rows) for t in terms) for name, terms in self.terms.items()},
        )


def r_columns(columns: Mapping[str, Column]) -> dict[str, Any]:
    return {name: c.values if c.levels is None else c.labels() for name, c in columns.items()}
