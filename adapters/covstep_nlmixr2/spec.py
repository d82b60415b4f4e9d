"""All that a fitter needs, on whatever machine it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from covstep.adapter import Column, Floats, Ints, Records, ReportSection
from covstep_nlmixr2.effects.quantity import Quantity
from covstep_nlmixr2.effects.terms import Slot, Term, estimable, unfixed
from covstep_nlmixr2.engine import Engine
from covstep_nlmixr2.optimise.expansion import Expansion, Predictor
from covstep_nlmixr2.optimise.fitting import Surface
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.residuals import Endpoint, Observations
from covstep_nlmixr2.optimise.wiring import Wiring


@dataclass(frozen=True)
class Spec:
    """A model and its candidates on one set of records."""

    source: str
    """The user's model, as R printed it."""
    symbols: frozenset[str]
    """Every name in the model, which ours must avoid."""
    timeout: float | None
    records: Records
    engine: Engine
    wiring: Wiring
    endpoints: Sequence[Endpoint]
    endpoint_of: Ints
    """By record."""
    terms: Mapping[str, tuple[Term, ...]]
    spanned: Mapping[Slot, Sequence[Floats]]
    """Columns that the base model's own thetas already estimate."""
    readers: Mapping[str, Callable[[Records], Column]]
    base_covariates: tuple[str, ...]
    report: ReportSection
    quantities: tuple[Quantity, ...]
    warnings: tuple[str, ...] = ()
    """rxode2's, about the data."""

    def layout(self, effects: Sequence[str]) -> Layout:
        terms = estimable(unfixed([t for name in effects for t in self.terms[name]]), self.spanned)
        return Layout(self.wiring, self.engine.subjects, terms)

    def surface(self, layout: Layout, memory: dict[str, Expansion] | None = None) -> Surface:
        interaction = self.engine.estimation.interaction
        return Surface(layout, self.predictor, interaction, {} if memory is None else memory)

    @cached_property
    def observed(self) -> Ints:
        return np.flatnonzero(self.engine.data["EVID"].values == 0)

    @cached_property
    def predictor(self) -> Predictor:
        data, rows = self.engine.data, self.observed
        y, censored, limit = (
            data[name].values[rows] if name in data else np.full(len(rows), default)
            for name, default in (("DV", 0.0), ("CENS", 0.0), ("LIMIT", np.nan))
        )
        seen = Observations(self.engine.subjects[rows], self.endpoint_of[rows], y, censored, limit)
        return Predictor(self.engine, self.endpoints, seen)

    def learnt_from(self, rows: Ints) -> "Spec":
        records = self.records.learnt_from(rows)
        data = {**self.engine.data, **{name: read(records) for name, read in self.readers.items()}}
        return replace(
            self,
            records=records,
            engine=replace(self.engine, data=data),
            terms={name: tuple(t.on(records) for t in terms) for name, terms in self.terms.items()},
        )

    def take(self, rows: Ints, subjects: Ints) -> "Spec":
        estimation = replace(self.engine.estimation, start_with_saem=False)
        return replace(
            self,
            records=self.records.resampled(rows, subjects),
            engine=replace(self.engine.take(rows, subjects), estimation=estimation),
            endpoint_of=self.endpoint_of[rows],
            terms={name: tuple(t.take(rows) for t in terms) for name, terms in self.terms.items()},
            spanned={slot: [c[rows] for c in columns] for slot, columns in self.spanned.items()},
        )
