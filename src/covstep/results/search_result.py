"""All that a finished search found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from covstep.errors import InputError, suggestion
from covstep.plan import Intervals
from covstep.results.tables import Tables, typed
from covstep.rules.settings import Rules

FORMAT = 2
LEADING = ("variance structure",)
"""The kinds of diagnostic that put every test in doubt, and so stand above the answer."""


@dataclass(frozen=True)
class Diagnostic:
    """Something that a reviewer should know before trusting the selected model."""

    kind: str
    severity: Literal["attention", "note"]
    message: str


@dataclass(frozen=True)
class DeclaredEffect:
    """An effect as the plan resolved it."""

    name: str
    df: int | None
    reference: str
    requires: list[str]
    forced: bool
    justified: bool
    covariates: list[str]
    stage: int = 1
    subjects: int | None = None
    fixed: float | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The content of result.json. A field that is added needs a default, for stored runs."""

    format: int = FORMAT
    selected: list[str]
    loglik: float
    path: list[str]
    complete: bool
    records: int | None
    subjects: int | None
    subject_column: str
    stopped: str
    forced: list[str]
    base_loglik: float
    path_logliks: list[float]
    """Of the first model, and after each move of `path`."""
    equations: list[str]
    diagnostics: list[Diagnostic]
    notes: list[str]
    backend: str
    base_model: str
    estimation: str
    rules: Rules
    start: list[str]
    exclusive: list[list[str]]
    effects: list[DeclaredEffect]
    versions: dict[str, str]
    digests: dict[str, str]
    plan_digest: str
    labels: dict[str, str] = field(default_factory=dict)
    """The backend's words for the report."""
    base_equations: list[str] = field(default_factory=list)
    """The base model with its forced effects, if it has any."""
    earlier: list[str] = field(default_factory=list)
    """Effects that earlier plans in the run folder tested, and this one lacks."""
    band: tuple[float, float] | None = None
    intervals: Intervals = "adjusted"
    """Which intervals come first."""
    ofv_offset: float | None = None
    plan: str = ""
    provenance: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """SHA-256, by file name."""


@dataclass(frozen=True, kw_only=True, repr=False)
class SearchResult(Outcome):
    """An outcome with its tables and files, in memory or read back from a run folder."""

    new_fits: int
    reused_fits: int
    tables: Tables = field(compare=False)
    files: Mapping[str, bytes] = field(default_factory=dict, compare=False)
    """What the backend hands back, such as final_model.R."""

    def table(self, name: str) -> pd.DataFrame:
        """The table that `name`.csv holds. Empty if this run has none."""
        if name in self.tables:
            return self.tables[name]
        if name not in self.tables.schemas:
            raise InputError(f"There is no table {name!r}. {suggestion(name, self.tables)}")
        return typed([], self.tables.schemas[name])

    @property
    def comparisons(self) -> pd.DataFrame:
        return self.table("comparisons")

    @property
    def fits(self) -> pd.DataFrame:
        return self.table("fits")

    @property
    def subsets(self) -> pd.DataFrame:
        return self.table("subsets")

    @property
    def residuals(self) -> pd.DataFrame:
        return self.table("residuals")

    def _of_final(self, name: str) -> pd.DataFrame:
        table = self.table(name)
        return table[table["model"] == "final"].drop(columns="model").reset_index(drop=True)

    @property
    def estimates(self) -> pd.DataFrame:
        """Of the final model: fixed effects with standard errors, and variance components."""
        return self._of_final("estimates")

    @property
    def variance_components(self) -> pd.DataFrame:
        return self.estimates.query("kind != 'fixed'").reset_index(drop=True)

    @property
    def random_effects(self) -> pd.DataFrame:
        return self._of_final("random_effects")

    @property
    def formula(self) -> str:
        """The final model: a formula, or its lines of code."""
        return "\n".join(self.equations)
