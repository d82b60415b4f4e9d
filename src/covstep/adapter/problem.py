"""What an adapter is given, and what it makes of it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter.fitter import Ability
from covstep.data.columns import Column, Ints
from covstep.data.files import refuse_absent
from covstep.data.records import Records
from covstep.data.shaping import shaped
from covstep.data.table import Table
from covstep.errors import InputError
from covstep.plan import Candidates, DataSection, OwnForm, ReportSection
from covstep.rules.effects import Effect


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
    """The data, if the user passed it in from Python or R."""
    stratify_by: str | None = None
    """The column by which `stability` or `validate` draws subjects.

    Pass it on to `select_records`.
    """
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Unwound when the search is over, however it ends."""
    forms: Mapping[str, OwnForm] = field(default_factory=dict)
    """The `[forms.NAME]` tables, by name."""
    report: ReportSection = field(default_factory=ReportSection)

    def file(self, name: Path) -> Path:
        """A file that the plan names, which must exist."""
        path = self.folder / name
        refuse_absent(path)
        return path

    def table(self, own: pd.DataFrame | None = None) -> Table:
        """The user's data, or else the data that came with the model."""
        if self.frame is None and self.data.path is not None:
            table = Table.read(self.folder / self.data.path, self.data)
        elif (frame := own if self.frame is None else self.frame) is not None:
            self.data.refuse("a data frame", "path", "encoding", "decimal", "sheet", "comment")
            table = Table.from_frame(
                frame,
                "the data" if frame is self.frame else "the model's own data",
                self.data.names,
            )
        else:
            raise InputError("This model needs data. Give `path` under [data], or data= in Python.")
        return self.shaped(table)

    def shaped(self, table: Table) -> Table:
        """The table after the plan's `rename`, `derive` and `ignore`."""
        return shaped(table, self.data)


@dataclass(frozen=True)
class Problem:
    """A base model, its records and its effects. Pickled, it is all that a worker receives.

    An adapter sets the first six fields. The others have defaults that suit a simple backend.
    """

    effects: tuple[Effect, ...]
    spec: Any
    """The adapter's own description, for its fitter."""
    base_model: str
    """For people: the formula or the model's code."""
    estimation: str
    """For people: completes "Models were fitted by ..."."""
    records: Records | None = None
    """The analysis set, from `select_records`."""
    identity: Mapping[str, str] = field(default_factory=dict)
    """Digests of what, beside the records and `versions`, decides every fit, by plain name."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of the software that makes the numbers. Fits from other versions are never mixed in."""
    notes: tuple[str, ...] = ()
    """Sentences for the user, on what was done to the input."""
    slow: bool = False
    """Whether a fit takes long enough to be worth sending to another process."""
    journalled: bool = True
    """Whether fits are stored, so that a run can resume.

    Only ones that are looked up need not be.
    """
    splits: bool = True
    """Whether a step's requests may be shared out among workers."""
    batch: int = 1
    """The most requests to send to a worker at once, if they are cheaper together."""
    shares_process: bool = False
    """Whether the main process should be one of the workers. Closing its fitter must end a fit."""
    knows_strata: bool = False
    """Whether its fits give degrees of freedom, in `strata`. If not, the test is chi-square."""
    exports: tuple[str, ...] = ()
    """The names of the files in `Summary.files`."""
    units: Ints | str = "this backend cannot fit other records"
    """For each record the independent unit that it belongs to, or why there are none."""
    endpoints: Column | None = None
    """For each record what it observes, or NaN. Without it every record is one observation."""
    report_keys: tuple[str, ...] = ()
    """The keys of `[report]` that it honours, and the "ratio" or "difference" of its contrasts."""
    provenance: Mapping[str, str] = field(default_factory=dict)
    """For the report alone: the controls really used, and further versions."""
    ofv_offset: float | None = None
    """What the engine's own objective leaves out of -2 loglik."""
    abilities: tuple[Ability, ...] | None = None
    """The protocols that its fitter follows, such as `Summariser`. If None, the fitter is asked."""
    summary_seconds: float = 0.0
    """About how long the final model's summary will take, for the estimate of the time left."""
    files: tuple[Path, ...] = ()
    """Those that were read though the plan does not name them, for the report's checksums."""

    @property
    def observations(self) -> int:
        if self.endpoints:
            return int(np.isfinite(self.endpoints.values).sum())
        return len(self.records or ())
