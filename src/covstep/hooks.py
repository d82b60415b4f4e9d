"""The hooks. An adapter is a module in the `covstep` entry-point group, named for its backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from covstep.fitter import Fitter, Problem, Study
    from covstep.result import Result
    from covstep.rules.fit import Fit
    from covstep.tables import StepTable

hookspec = pluggy.HookspecMarker("covstep")
hookimpl = pluggy.HookimplMarker("covstep")


@dataclass(frozen=True)
class Backend:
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


class AdapterHooks:
    @hookspec(firstresult=True)
    def covstep_backend(self, thorough: bool) -> Backend | None:
        """Say what this backend is and whether it can run. Be quick unless `thorough`."""

    @hookspec(firstresult=True)
    def covstep_accepts(self, model: object) -> Mapping[str, Any] | None:
        """Given the first argument of `covstep.search`, return its `[model]` table, or None."""

    @hookspec(firstresult=True)
    def covstep_prepare(self, study: "Study") -> "Problem | None":
        """Check the model, choose the records and define the effects. Fit nothing.

        Raise `InputError` for anything that the user must correct.
        """

    @hookspec(firstresult=True)
    def covstep_open(self, problem: "Problem") -> "Fitter | None":
        """Make a fitter. Called once in each process that fits, perhaps on another machine."""

    @hookspec(firstresult=True)
    def covstep_outline(self, study: "Study") -> Outline | None:
        """Optional: describe the base model of a study that has no candidates yet."""


class ObserverHooks:
    @hookspec
    def covstep_search_started(self, title: str, notes: Sequence[str]) -> None:
        """The plan is valid. `notes` are the findings about the data that matter."""

    @hookspec
    def covstep_work_started(self, what: str, count: int) -> None:
        """A batch of `count` fits or other tasks begins."""

    @hookspec
    def covstep_work_finished(self, label: str) -> None:
        """One task of the batch is done, and stored."""

    @hookspec
    def covstep_fit_finished(self, label: str, fit: "Fit") -> None:
        """A new fit is in the journal."""

    @hookspec
    def covstep_step_finished(self, step: "StepTable") -> None:
        """A step has made its decision."""

    @hookspec
    def covstep_search_restarted(self, reason: str) -> None:
        """A fit already used was revised. The steps so far are void, and will come again."""

    @hookspec
    def covstep_search_finished(self, result: "Result") -> None:
        """The outputs are written."""
