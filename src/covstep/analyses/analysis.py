"""What an analysis is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import ClassVar

from covstep.analyses import COMMANDS
from covstep.plan import Section
from covstep.reporting.chapter import Chapter
from covstep.results.search_result import Diagnostic
from covstep.results.searching import Search
from covstep.results.tables import Schema, TableBuilder
from covstep.running.abilities import Needs
from covstep.running.job import Job
from covstep.running.preparing import PreparedSearch


@dataclass(frozen=True)
class Findings:
    """What an analysis adds to the result."""

    tables: Mapping[str, TableBuilder] = field(default_factory=dict)
    diagnostics: Sequence[Diagnostic] = ()
    complete: bool = True
    """False if it shows that the search is not."""


class Analysis(Section):
    """Work that follows a search. Its fields are its command's options and its function's."""

    tables: ClassVar[Mapping[str, Schema]] = {}
    chapter: ClassVar[Chapter] = Chapter()
    """Its part of the terminal's summary and of the report."""
    needs: ClassVar[Needs] = {}
    """What it asks of the backend."""
    runs_other_methods: ClassVar[bool] = False
    """If so, the plan may have keys that its own method has no use for."""

    def stratify_by(self) -> str | None:
        """A column that it draws subjects by, which the backend must then read."""
        return None

    def check(self, prepared: PreparedSearch) -> None:
        """Refuse, before any fit, what it cannot do."""

    def width(self, prepared: PreparedSearch) -> int:
        """How many workers it can keep busy."""
        return 1

    def run(self, job: Job, search: Search) -> Findings:
        raise NotImplementedError


@cache
def named(name: str) -> type[Analysis]:
    """The analysis in the module `name`, which is the class of the same name."""
    found: type[Analysis] = getattr(import_module(f"covstep.analyses.{name}"), name.capitalize())
    return found


def all_analyses() -> list[type[Analysis]]:
    return [named(name) for name in ("diagnostics", *COMMANDS)]
