"""All that a fitter needs: the conditioned columns, the groups, and what they mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from covstep.adapter import Floats, Ints, Records
from covstep_shared.formula.candidates import Candidate
from covstep_shared.formula.model import Formula


@dataclass(frozen=True)
class Grouping:
    """One grouping factor, with all its random effects."""

    name: str
    codes: Ints
    levels: int
    z: Floats
    """Records by random effects, orthonormal within each block."""
    to_natural: Floats
    """Turns random effects on `z` into ones on the user's columns."""
    terms: tuple[str, ...]
    blocks: tuple[slice, ...]

    @property
    def size(self) -> int:
        return len(self.terms)


@dataclass(frozen=True)
class Spec:
    """A formula and its candidates on one set of records."""

    formula: Formula
    records: Records
    w: Floats
    """The conditioned columns, and last the response less its offsets and base fit."""
    a: Floats
    """The raw columns are w @ a; the last one is the response less its offsets."""
    response: Floats
    names: tuple[str, ...]
    ranges: tuple[float, ...]
    base: tuple[int, ...]
    columns: Mapping[str, tuple[int, ...]]
    candidates: Mapping[str, Candidate]
    references: Mapping[str, str]
    """By candidate, the reference levels of its factors."""
    groupings: tuple[Grouping, ...]
    """The one with the most random effects comes first."""

    def places(self, effects: Sequence[str], columns: Ints) -> dict[str, list[int]]:
        """Where each effect's columns stand among a model's."""
        place = {column: index for index, column in enumerate(columns.tolist())}
        return {name: [place[c] for c in self.columns[name] if c in place] for name in effects}

    def residuals(self, columns: Ints, contrast: Floats) -> Floats:
        """The response less a model's fixed effects."""
        weights = np.zeros(self.w.shape[1])
        weights[np.append(columns, -1)] = contrast
        return self.w @ weights

    def narrowed(self, effects: Sequence[str]) -> "Spec":
        """Without the columns of other candidates."""
        own = (column for name in effects for column in self.columns[name])
        kept = [*sorted([*self.base, *own]), len(self.a) - 1]
        places = self.places(effects, np.array(kept))
        names = tuple(self.names[column] for column in kept[:-1])
        columns = {name: tuple(found) for name, found in places.items()}
        return replace(
            self, w=self.w[:, kept], a=self.a[np.ix_(kept, kept)], names=names, columns=columns
        )

    def take(self, rows: Ints, units: Ints) -> "Spec":
        records, groupings = self.records.resampled(rows, units), []
        for g in self.groupings:
            group = records.groups[g.name]
            groupings.append(
                replace(g, codes=group.codes, levels=len(group.levels or ()), z=g.z[rows])
            )
        return replace(
            self,
            records=records,
            groupings=tuple(groupings),
            w=self.w[rows],
            response=self.response[rows],
        )
