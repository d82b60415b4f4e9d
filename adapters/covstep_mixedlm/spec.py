"""All that a fitter needs: the conditioned columns, the groups, and what they mean."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from covstep.adapter import Column, Floats, Ints
from covstep_shared.formula.fixed import Fixed

if TYPE_CHECKING:
    from covstep_shared.r.session import Session


@dataclass(frozen=True)
class Grouping:
    """One grouping factor, with all its random effects."""

    name: str
    codes: Ints
    """By record, its level."""
    levels: int
    z: Floats
    """Records by random effects, orthonormal within each block."""
    to_natural: Floats
    """Turns random effects on `z` into ones on the user's columns."""
    terms: tuple[str, ...]
    blocks: tuple[slice, ...]
    """The sets of random effects that may correlate, as places among `terms`."""

    @property
    def size(self) -> int:
        return len(self.terms)

    @property
    def total(self) -> int:
        """How many random effects it has, over all its levels."""
        return self.size * self.levels


@dataclass(frozen=True)
class Lme4:
    """How to make the final fit for a user who gave one of lmer."""

    session: "Session"
    by_reml: bool
    with_tests: bool
    """Whether it was lmerTest's."""
    data: Mapping[str, Column]


@dataclass(frozen=True)
class Spec(Fixed):
    """A formula and its candidates on one set of records."""

    groupings: tuple[Grouping, ...]
    """The one with the most random effects comes first."""
    lme4: Lme4 | None = None

    def residuals(self, columns: Ints, contrast: Floats) -> Floats:
        """The response less a model's fixed effects. `contrast` is (-b, 1) on its `columns`."""
        weights = np.zeros(self.w.shape[1])
        weights[np.append(columns, -1)] = contrast
        return self.w @ weights

    def take(self, rows: Ints, units: Ints) -> "Spec":
        taken = self.at(rows, units)
        groupings = []
        for g in self.groupings:
            group = taken.records.groups[g.name]
            groupings.append(
                replace(g, codes=group.codes, levels=len(group.levels or ()), z=g.z[rows])
            )
        return replace(taken, groupings=tuple(groupings), lme4=None)
