"""What a run tells whoever is watching."""

from collections.abc import Iterable, Sequence

import pluggy

from covstep.adapter import plugins
from covstep.adapter.hooks import hookspec
from covstep.results.rows import StepTable
from covstep.results.search_result import SearchResult
from covstep.rules.fit import Fit


class ObserverHooks:
    """An observer implements any of these, each marked with `@covstep.hookimpl`."""

    @hookspec
    def covstep_search_started(
        self, title: str, notes: Sequence[str], candidates: int, summary_seconds: float
    ) -> None:
        """The plan is valid. `notes` are the findings about the data that matter.

        It has so many `candidates`, and its final model's summary may take `summary_seconds`.
        """

    @hookspec
    def covstep_work_started(self, what: str, count: int) -> None:
        """A batch of `count` fits or other tasks begins."""

    @hookspec
    def covstep_work_finished(self, label: str) -> None:
        """One task of the batch is done, and stored."""

    @hookspec
    def covstep_fit_progressed(self, text: str) -> None:
        """A long fit is still under way. It may be called from another thread."""

    @hookspec
    def covstep_fit_finished(self, label: str, fit: Fit) -> None:
        """A new fit is in the journal."""

    @hookspec
    def covstep_base_examined(self, faults: Sequence[str]) -> None:
        """The base model is fitted. `faults` of its variances would break the tests' level."""

    @hookspec
    def covstep_step_finished(self, step: StepTable) -> None:
        """A step has made its decision."""

    @hookspec
    def covstep_search_restarted(self, reason: str) -> None:
        """A fit already used was revised. The steps so far are void, and will come again."""

    @hookspec
    def covstep_search_finished(self, result: SearchResult) -> None:
        """The outputs are written. `result` is the `covstep.Result` that the call returns."""


def observers(given: Iterable[object], backend: str) -> pluggy.HookRelay:
    return plugins.relay(ObserverHooks, given, backend)
