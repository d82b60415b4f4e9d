"""All that a fitter needs, on whatever machine it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from covstep.adapter import Basis, Column, Fit, Floats, Ints, Records, ReportSection, digest
from covstep_nlmixr2.effects.quantity import Quantity
from covstep_nlmixr2.effects.terms import Slot, Term, estimable, unfixed
from covstep_nlmixr2.engine import Engine, Method
from covstep_nlmixr2.optimise.expansion import Expansion, ObservationModel
from covstep_nlmixr2.optimise.general import CorrectedSurface
from covstep_nlmixr2.optimise.layout import Layout
from covstep_nlmixr2.optimise.objective import Approximation
from covstep_nlmixr2.optimise.residuals import Endpoint, Observations
from covstep_nlmixr2.optimise.surface import Surface
from covstep_nlmixr2.optimise.wiring import Wiring

if TYPE_CHECKING:
    from covstep_nlmixr2.nonmem.run import Original

TOLERANCE = 0.025
"""Of a fit, in log likelihood."""
ROUGH = 4 * TOLERANCE
"""A tolerance that is worth a warning."""
_BASE_SECONDS = 12 * 3600.0


@dataclass(frozen=True)
class LinCmt:
    """The user's model before its linCmt() was written out as ODEs."""

    source: str
    is_safe: bool
    """Whether nlmixr2 gets it right on these records, so long as no covariate changes."""


@dataclass(frozen=True)
class Spec:
    """A model and its candidates on one set of records."""

    source: str
    """The user's model, as R printed it, with ODEs in place of any linCmt()."""
    symbols: frozenset[str]
    """Every name in the model, which ours must avoid."""
    timeout: float | None
    records: Records
    """The whole analysis set."""
    rows: Ints
    """Those of its records that the engine has. The others are doses, folded into their ADDL."""
    engine: Engine
    wiring: Wiring
    endpoints: Sequence[Endpoint]
    endpoint_of: Ints
    """By record of the engine, as are the terms' values and `spanned`."""
    observes: Column
    """By record of the analysis set, the name of what it observes."""
    terms: Mapping[str, tuple[Term, ...]]
    """By effect."""
    spanned: Mapping[Slot, Sequence[Floats]]
    """Columns that the base model's own thetas already estimate."""
    readers: Mapping[str, Callable[[Records], Column]]
    """By name, how each covariate column of the base model is made from records."""
    base_covariates: tuple[str, ...]
    report: ReportSection
    quantities: tuple[Quantity, ...]
    parameter_of: Mapping[str, str]
    """For each theta, the name by which users know what it stands for."""
    warnings: tuple[str, ...] = ()
    """rxode2's, about the data."""
    lincmt: LinCmt | None = None
    rxode2_misses: bool = False
    """Whether rxode2 gets some subjects' doses wrong, which the exact solver gets right."""
    original: "Original | None" = None
    """The control stream that the model is translated from."""

    def time_limit(self, parent: Fit | None) -> float:
        """The seconds that one attempt may take."""
        if self.timeout:
            return self.timeout
        return max(120.0, 20 * float(parent.warm["base_seconds"])) if parent else _BASE_SECONDS

    def allowed_gap(self, fit: Fit) -> float:
        """How far two evaluations of -2 loglik may differ. Each subject's rounding adds to it."""
        subjects = int(self.engine.subjects[-1]) + 1
        return 2 * (fit.tolerance + TOLERANCE * max(0.0, subjects / 100 - 1))

    def unremarkable_gap(self, fit: Fit) -> float:
        """The gap that the user is not told of: the allowed one, had the fit been smooth."""
        return self.allowed_gap(replace(fit, tolerance=min(fit.tolerance, ROUGH)))

    @property
    def approximation(self) -> Approximation:
        """How the likelihood is approximated.

        nlmixr2's Laplace is FOCEi, whose curvature is far out for a censored record. So with
        censoring the observed Hessian is used, as it is for a control stream.
        """
        estimation = self.engine.estimation
        censored = bool(self.predictor.observations.censored.any())
        observed_hessian = estimation.nodes == 1 and (censored or self.original is not None)
        return Approximation(estimation.interaction, observed_hessian, max(estimation.nodes, 1))

    @cached_property
    def basis(self) -> Basis:
        observations = self.predictor.observations
        estimation = self.engine.estimation
        times = self.engine.regimen.time[self.observed]
        return Basis(
            records=digest(
                self.observed,
                times,
                observations.y,
                observations.endpoints,
                observations.censored,
                observations.limit,
            ),
            likelihood=f"{estimation.name} interaction={estimation.interaction:d} "
            f"nAGQ={estimation.nodes} {digest(estimation.settings)[:8]}",
            random_effects=self.wiring.population.structure(),
            observations=len(self.observed),
        )

    def layout(self, effects: Sequence[str]) -> Layout:
        """The coordinates of the model with these effects, less any aliased coefficient."""
        terms = estimable(unfixed([t for name in effects for t in self.terms[name]]), self.spanned)
        return Layout(self.wiring, self.engine.subjects, terms)

    def surface(self, layout: Layout, memory: dict[str, Expansion] | None = None) -> Surface:
        kind = Surface if self.approximation.is_first_order else CorrectedSurface
        return kind(layout, self.predictor, self.approximation, {} if memory is None else memory)

    @cached_property
    def observed(self) -> Ints:
        """The indices of the records that are observations."""
        return np.flatnonzero(self.engine.data["EVID"].values == 0)

    @cached_property
    def engine_records(self) -> Records:
        return self.records if len(self.rows) == len(self.records) else self.records.take(self.rows)

    @cached_property
    def predictor(self) -> ObservationModel:
        data = self.engine.data
        rows = self.observed
        y, censored, limit = (
            data[name].values[rows] if name in data else np.full(len(rows), default)
            for name, default in (("DV", 0.0), ("CENS", 0.0), ("LIMIT", np.nan))
        )
        observations = Observations(
            self.engine.subjects[rows], self.endpoint_of[rows], y, censored, limit
        )

        is_smooth = self.engine.method is not Method.RXODE2 and not self.wiring.population.has_jumps
        after_dose = self.engine.regimen.after_dose[rows]
        return ObservationModel(self.engine, self.endpoints, observations, after_dose, is_smooth)

    def learnt_from(self, rows: Ints) -> "Spec":
        """The same records, with medians and imputed values taken from `rows` alone."""
        records = self.records.learnt_from(rows)
        read = {
            name: Column(read(records).values[self.rows]) for name, read in self.readers.items()
        }
        terms = {
            name: tuple(term.on(records).take(self.rows) for term in own)
            for name, own in self.terms.items()
        }
        engine = replace(self.engine, data={**self.engine.data, **read})
        return replace(self, records=records, engine=engine, terms=terms)

    def take(self, rows: Ints, subjects: Ints) -> "Spec":
        """The records of the analysis set at `rows`, which now belong to `subjects`."""
        kept = np.flatnonzero(np.isin(rows, self.rows))
        own = np.searchsorted(self.rows, rows[kept])
        estimation = replace(self.engine.estimation, start_with_saem=False)
        return replace(
            self,
            records=self.records.resampled(rows, subjects),
            rows=kept,
            engine=replace(self.engine.take(own, subjects[kept]), estimation=estimation),
            endpoint_of=self.endpoint_of[own],
            observes=replace(self.observes, values=self.observes.values[rows]),
            terms={name: tuple(t.take(own) for t in terms) for name, terms in self.terms.items()},
            spanned={slot: [c[own] for c in columns] for slot, columns in self.spanned.items()},
        )

    def of_subjects(self, subjects: Ints) -> "Spec":
        """The part for some subjects, in ascending order."""
        is_chosen = np.isin(self.engine.subjects, subjects)
        numbers = np.searchsorted(subjects, self.engine.subjects[is_chosen])
        return self.take(self.rows[is_chosen], numbers)

    def layout_like(self, other: Layout) -> Layout:
        """A layout with just the coefficients of `other`, which is on other records."""
        kept = {term.key for term in other.terms}
        effects = dict.fromkeys(term.effect for term in other.terms)
        terms = [term for name in effects for term in self.terms[name] if term.key in kept]
        return Layout(self.wiring, self.engine.subjects, terms)
