"""A finished search, in memory or read back from its folder."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from covstep.data.safe_csv import to_csv, unescape
from covstep.errors import InputError
from covstep.plan import read_text
from covstep.rules.walk import Rules
from covstep.tables import SCHEMAS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1


@dataclass(frozen=True)
class Diagnostic:
    kind: str
    severity: Literal["attention", "note"]
    message: str


@dataclass(frozen=True)
class Declared:
    """An effect as the plan resolved it."""

    name: str
    df: int | None
    reference: str
    requires: list[str]
    forced: bool
    justified: bool
    covariates: list[str]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The content of result.json."""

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
    effects: list[Declared]
    versions: dict[str, str]
    digests: dict[str, str]
    plan_digest: str


_OUTCOME = TypeAdapter(Outcome)


def typed(name: str, rows: Any) -> pd.DataFrame:
    """A table with its schema's columns and types. Missing text is empty."""
    schema = SCHEMAS[name]
    frame = pd.DataFrame(rows).reindex(columns=list(schema)).reset_index(drop=True)
    text = {
        column: frame[column].astype(object).fillna("")
        for column in schema
        if schema[column] == "str"
    }
    return frame.assign(**text).astype(schema)


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(Outcome):
    new_fits: int
    reused_fits: int
    sources: Mapping[str, Callable[[], Any]] = field(compare=False)
    """How to get each table's rows. A table is built when it is first used."""
    files: Mapping[str, bytes] = field(default_factory=dict, compare=False)
    """What the backend hands back, such as final_model.R."""
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict, compare=False)

    def table(self, name: str) -> pd.DataFrame:
        """The table that `name`.csv holds. Empty if this run has none."""
        if name not in self._tables:
            rows = self.sources[name]() if name in self.sources else []
            self._tables[name] = typed(name, rows)
        return self._tables[name]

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

    def explain(self, effect: str) -> str:
        from covstep.explain import explain

        return explain(self, effect)

    def figures(self) -> dict[str, "Figure"]:
        """The report's plots that this result can show, by name."""
        from covstep.reporting.figures import figures

        return figures(self)

    def html(self) -> str:
        """The whole report."""
        from covstep.reporting.page import page

        return page(self)

    def _repr_html_(self) -> str:
        from covstep.reporting.page import notebook

        return notebook(self)

    def __repr__(self) -> str:
        state = "complete" if self.complete else "NOT complete"
        return f"<covstep.Result selected={self.selected} loglik={self.loglik:.4f} {state}>"

    def as_files(self) -> dict[str, bytes]:
        summary = _OUTCOME.dump_python(self, mode="json")
        summary["fits"] = {"new": self.new_fits, "reused": self.reused_fits}
        summary["tables"] = sorted(self.sources)
        files = {f"{name}.csv": to_csv(self.table(name)) for name in self.sources}
        text = json.dumps(summary, indent=2, ensure_ascii=False) + "\n"
        return {**files, **self.files, "result.json": text.encode()}


def reader(path: Path, name: str) -> Callable[[], pd.DataFrame]:
    def read() -> pd.DataFrame:
        # Python's float gives back exactly the number that was written, in any pandas.
        parsers: dict[str, Any] = {"str": unescape, "float64": lambda cell: float(cell or "nan")}
        converters = {c: parsers[kind] for c, kind in SCHEMAS[name].items() if kind in parsers}
        try:
            frame = pd.read_csv(path, converters=converters)
            return typed(name, frame[list(SCHEMAS[name])])
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"Cannot read {path}: {error}. Run the search again.") from None

    return read


def load(folder: str | Path) -> Result:
    """Open the result in a run folder."""
    path = Path(folder) / "result.json"
    if not path.is_file():
        raise InputError(f"{folder} holds no finished run: result.json is missing.")
    try:
        summary = json.loads(read_text(path))
        if summary["format"] > FORMAT:
            raise InputError(f"{path} has format {summary['format']}, from a newer covstep.")
        outcome = _OUTCOME.validate_python(summary)
        counts, names = summary["fits"], summary["tables"]
    except (json.JSONDecodeError, ValidationError, KeyError, TypeError):
        raise InputError(f"{path} is not a result that covstep wrote.") from None
    sources = {name: reader(path.with_name(f"{name}.csv"), name) for name in names}
    return Result(
        **vars(outcome), new_fits=counts["new"], reused_fits=counts["reused"], sources=sources
    )
