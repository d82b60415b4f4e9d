"""The hooks. An adapter is a module in the `covstep` entry-point group, named for its backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pluggy

from covstep.adapter.fitter import Fitter
from covstep.adapter.problem import Problem, Study
from covstep.data.table import Table

hookspec = pluggy.HookspecMarker("covstep")
hookimpl = pluggy.HookimplMarker("covstep")


@dataclass(frozen=True)
class Backend:
    """What `covstep backends` shows."""

    summary: str
    obstacle: str = ""
    """Why it cannot run here, and how to change that. Empty when it can."""


@dataclass(frozen=True)
class Outline:
    """What `covstep init` needs to know about a base model."""

    taken: Sequence[str]
    """Columns that the base model uses, and so are not proposed as candidates."""
    subject: str
    parameters: Sequence[str] = ()
    carries: bool = False
    """Whether a missing covariate is carried within its subject, as in dosing data."""
    response: str | None = None
    """Its column, so that copies of it are not proposed."""
    table: Table | None = None
    """The data, if the model has its own way to read it."""


@dataclass(frozen=True)
class Draft:
    """What another tool's file says of a plan, for `covstep init`."""

    tables: Mapping[str, Any]
    """Any of "data", "model", "search" and "candidates". A path is a `Path`."""
    remarks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By table, lines of comment."""
    unused: Sequence[str] = ()
    """Columns that are not to be proposed."""


class AdapterHooks:
    """What an adapter implements, each function marked with `@hookimpl`."""

    @hookspec(firstresult=True)
    def covstep_backend(self, thorough: bool) -> Backend | None:
        """Say what this backend is and whether it can run. Be quick unless `thorough`."""

    @hookspec(firstresult=True)
    def covstep_accepts(
        self, model: object, settings: Mapping[str, Any]
    ) -> Mapping[str, Any] | None:
        """Given the first argument of `covstep.search`, return its `[model]` table, or None.

        `settings` are the other keys of `[model]`; "backend" is None unless the user chose one.
        """

    @hookspec(firstresult=True)
    def covstep_prepare(self, study: Study) -> Problem | None:
        """Check the model, choose the records and define the effects. Fit nothing.

        Raise `InputError` for anything that the user must correct.
        """

    @hookspec(firstresult=True)
    def covstep_open(self, problem: Problem) -> Fitter | None:
        """Make a fitter. Called once in each process that fits, perhaps on another machine."""

    @hookspec(firstresult=True)
    def covstep_outline(self, study: Study) -> Outline | None:
        """Optional: describe the base model of a study that has no candidates yet."""

    @hookspec(firstresult=True)
    def covstep_draft(self, file: Path, study: Study) -> Draft | None:
        """Optional: read another tool's file for `covstep init`, or return None if it is not one.

        `study` has whatever model and data were given beside it.
        """
