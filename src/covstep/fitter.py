"""What the engine and an adapter hand each other."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import pandas as pd

from covstep.data.columns import Ints
from covstep.data.comments import without_comments
from covstep.data.records import Records
from covstep.data.table import Table
from covstep.errors import InputError
from covstep.plan import Candidates, DataSection
from covstep.rules.effects import Effect
from covstep.rules.fit import Fit, Prediction


@dataclass(frozen=True)
class Study:
    """The parts of a plan that an adapter turns into a `Problem`."""

    model: Mapping[str, Any]
    """The `[model]` table without `backend`."""
    candidates: Sequence[Candidates]
    data: DataSection = field(default_factory=DataSection)
    folder: Path = Path()
    """Relative paths start here."""
    frame: pd.DataFrame | None = None
    strata: str | None = None
    """Pass on to `select_records`."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Unwound when the search is over, however it ends."""

    def table(self, own: pd.DataFrame | None = None) -> Table:
        """The user's data, or else the data that came with the model."""
        if self.frame is not None:
            return without_comments(Table.from_frame(self.frame), self.data)
        if self.data.path is not None:
            return without_comments(Table.read(self.folder / self.data.path, self.data), self.data)
        if own is not None:
            return without_comments(Table.from_frame(own, "the model's own data"), self.data)
        raise InputError("This model needs data. Give `path` under [data], or data= in Python.")


@dataclass(frozen=True)
class Problem:
    """A base model, its records and its effects. Pickled, it is all that a worker receives."""

    effects: tuple[Effect, ...]
    spec: Any
    """The adapter's own description, for its fitter."""
    base_model: str
    """For people: the formula or the model's code."""
    estimation: str
    """For people: completes "Models were fitted by ..."."""
    records: Records | None = None
    identity: Mapping[str, str] = field(default_factory=dict)
    """Digests of what, beside the records and `versions`, decides every fit, by plain name."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of the software that makes the numbers. Fits from other versions are never mixed in."""
    notes: tuple[str, ...] = ()
    slow: bool = False
    """Whether a fit takes long enough to be worth sending to another process."""
    journalled: bool = True
    splits: bool = True
    """Whether a batch may be shared out among workers."""
    exports: tuple[str, ...] = ()
    """The names of the files in `Summary.files`."""
    units: Ints | str = "this backend cannot fit other records"
    """For each record the independent unit that it belongs to, or why there are none."""


@dataclass(frozen=True)
class Request:
    effects: tuple[str, ...]
    """Every effect in the model, forced ones too, in declared order."""
    parent: Fit | None = None
    """A usable fit of a nearby model, to start from."""
    thorough: bool = False
    """An earlier fit of this model fell short of `parent`, so spare no effort."""


class Fitter(Protocol):
    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        """Yield one fit per request, in order, each as soon as it is done.

        A fit depends on its request alone. A model that cannot be fitted gives a failed fit.
        """

    def versions(self) -> Mapping[str, str]:
        """`Problem.versions`, as found in this process."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Estimate:
    name: str
    value: float
    kind: Literal["fixed", "variance", "correlation", "residual"] = "fixed"
    se: float | None = None
    estimated: bool = True
    effect: str | None = None
    shrinkage: float | None = None
    """For a variance: 1 - sd(predicted random effects) / sqrt(value)."""


@dataclass(frozen=True)
class Contrast:
    """One row of the forest plot: what a covariate value does, against the reference."""

    effect: str
    label: str
    value: float
    low: float | None
    high: float | None
    scale: Literal["ratio", "difference"]


@dataclass(frozen=True)
class Summary:
    """One model in full. Leave out what the backend cannot give."""

    equations: tuple[str, ...] = ()
    estimates: tuple[Estimate, ...] = ()
    contrasts: tuple[Contrast, ...] = ()
    random_effects: pd.DataFrame | None = None
    """Columns: group, level, term, value."""
    residuals: pd.DataFrame | None = None
    """Columns: row, subject, observed, population, individual, residual, standardised."""
    flags: tuple[str, ...] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)


@runtime_checkable
class Summariser(Protocol):
    def summarise(self, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
        """Standard errors and the rest, for the base and final models. Files only if `final`."""


@runtime_checkable
class Restarter(Protocol):
    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        """Fit the same model again, from a start that `seed` scatters well away from `fit`."""


@runtime_checkable
class Predictor(Protocol):
    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> Mapping[str, Prediction]:
        """Predict from `fit` alone what adding each candidate gains. Leave out what you cannot."""


@runtime_checkable
class Resampler(Protocol):
    def resample(self, rows: Ints, units: Ints) -> Fitter:
        """A fitter for the records at `rows`, which now belong to `units`.

        A unit drawn twice has two numbers. The new fitter may share this one's resources, and is
        never closed.
        """
