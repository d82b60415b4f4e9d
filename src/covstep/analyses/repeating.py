"""The search repeated on samples of its subjects, as `stability` and `validate` do."""

from collections.abc import Sequence

from covstep.results.tables import Row
from covstep.running.codecs import JournalCodec
from covstep.running.job import Job
from covstep.running.preparing import PreparedSearch
from covstep.running.workers import Lost, Task

_SEARCHES_PER_WORKER = 20
"""Starting a worker costs about as much as so many searches of a quick backend."""


def workers_for(prepared: PreparedSearch, searches: int) -> int:
    """How many workers so many searches can keep busy."""
    return searches if prepared.problem.slow else searches // _SEARCHES_PER_WORKER


def repeat(job: Job, what: str, kind: str, stem: str, tasks: Sequence[Task[Row]]) -> list[Row]:
    """Each task's row, from the journal or the workers. One that was lost has failed.

    A row has a "status" and a "reason". It is journalled unless it is "transient", as a `kind` of
    entry whose key is `stem` and its number. `what` is shown as progress.
    """

    def to_keep(row: Row) -> Row | None:
        return None if row.get("transient", True) else row

    def to_reuse(row: Row) -> Row | None:
        return None if row["status"] != "complete" and job.options.retry_failed else row

    keyed = {f"{stem}/{number}": task for number, task in enumerate(tasks, 1)}
    found = job.driver.map(what, keyed, JournalCodec(kind, to_keep, to_reuse))
    return [{"status": "failed", "reason": x.reason} if isinstance(x, Lost) else x for x in found]
