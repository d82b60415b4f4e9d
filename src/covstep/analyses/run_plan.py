"""A whole run: check, search, analyse, publish."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pandas as pd

from covstep.adapter.spare_cores import lending
from covstep.analyses.analysis import Analysis, Findings, all_analyses
from covstep.analyses.diagnostics import Diagnostics
from covstep.analyses.result import REPORT, Result, schemas
from covstep.data.plan_files import inputs
from covstep.errors import InputError, listing
from covstep.plan import NOTHING_TO_SEARCH, Plan
from covstep.results.folder import RESULT, Folder
from covstep.results.formats import REPLAY, as_files, has_answer, table_builders
from covstep.results.observers import observers
from covstep.results.searching import Search
from covstep.results.tables import SCHEMAS, Tables
from covstep.running.abilities import needs_of
from covstep.running.job import Job, Options, job
from covstep.running.preparing import prepare_search


def run_plan(
    plan: Plan,
    home: Path,
    frame: pd.DataFrame | None,
    out: str | Path | None,
    options: Options,
    analysis: Analysis | None = None,
) -> Result:
    """Runs or resumes the plan, and any `analysis`. Its relative paths start at `home`."""
    if not plan.candidates:
        raise InputError(NOTHING_TO_SEARCH)
    analyses = [Diagnostics(), *filter(None, [analysis])]
    if not analyses[-1].runs_other_methods:
        plan.refuse_idle_keys()
    with ExitStack() as stack:
        hooks = observers(options.observers, plan.model["backend"])
        with lending(options.jobs if options.scheduler is None else 1):
            prepared = stack.enter_context(
                prepare_search(plan, home, frame, analyses[-1].stratify_by())
            )
        analyses[-1].check(prepared)
        folder = None
        problem = prepared.problem
        if out is not None:
            tables = [f"{name}.csv" for name in (*SCHEMAS, *analyses[-1].tables)]
            names = [RESULT, REPLAY, REPORT, *tables, *problem.exports]
            folder = stack.enter_context(closing(Folder(Path(out), names, problem.slow)))
            folder.refuse_inputs([*inputs(plan, home), *problem.files])
            folder.claim(prepared.identity if problem.journalled else {"backend": prepared.backend})
        journal = folder.journal if folder else None
        width = analyses[-1].width(prepared)
        with job(prepared, journal, hooks, options, width) as work:
            work.require({**needs_of(plan), **analyses[-1].needs})
            result = _result(work, *_search_and_analyse(work, analyses), folder)
        if folder:
            files = as_files(result)
            obsolete = {*names, *_analysis_files()} - files.keys()
            folder.publish(files, result.plan_digest, obsolete)
            # After the rest, so that no fault in drawing can cost the result.
            if options.report:
                folder.publish({REPORT: result.html().encode()}, result.plan_digest)
        hooks.covstep_search_finished(result=result)
        return result


def _analysis_files() -> list[str]:
    return [f"{name}.csv" for analysis in all_analyses() for name in analysis.tables]


def _search_and_analyse(work: Job, analyses: Sequence[Analysis]) -> tuple[Search, list[Findings]]:
    """Runs the search and the analyses, and again if one repairs a fit that the search used."""
    while True:
        search = Search.run(work)
        revisions = work.driver.revisions
        found = [analysis.run(work, search) for analysis in analyses]
        if work.driver.revisions == revisions:
            return search, found
        work.observers.covstep_search_restarted(reason="an analysis revised a fit")


def _result(work: Job, search: Search, found: Sequence[Findings], folder: Folder | None) -> Result:
    outcome = search.outcome()
    exports = search.finish.final.files
    diagnostics = (diagnostic for findings in found for diagnostic in findings.diagnostics)
    outcome = replace(
        outcome,
        complete=outcome.complete and all(findings.complete for findings in found),
        diagnostics=sorted(diagnostics, key=lambda diagnostic: diagnostic.severity),
    )
    # What earlier analyses found for this very plan and its final model stays in the result.
    kept = folder.kept(outcome.plan_digest, _analysis_files()) if folder else {}
    if folder and kept and not has_answer(folder.path, outcome):
        fresh = {f"{name}.csv" for findings in found for name in findings.tables}
        if outdated := sorted(kept.keys() - fresh):
            note = f"These were for another final model, and are removed: {listing(outdated, 20)}."
            outcome = replace(outcome, notes=[*outcome.notes, note])
        kept = {}
    builders = table_builders({**kept, **exports}, schemas()) | search.tables()
    for findings in found:
        builders |= findings.tables
    driver = work.driver
    return Result(
        **vars(outcome),
        new_fits=len(driver.new),
        reused_fits=len(driver.reused - driver.new),
        tables=Tables(builders, schemas()),
        files=exports,
    )
