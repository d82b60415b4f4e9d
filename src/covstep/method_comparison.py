"""Several methods on one shared set of fits."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from covstep import outputs
from covstep.data.safe_csv import to_csv
from covstep.errors import InputError, SearchError
from covstep.result import Result
from covstep.rules.effects import split_names
from covstep.rules.methods import check_rules
from covstep.rules.walk import Method, Rules
from covstep.running.job import Job
from covstep.tables import Row

FILES = ("methods.csv", "method_effects.csv")
METHODS: tuple[Method, ...] = ("forward", "backward", "stepwise", "best_subset")
# Best subset may need every one of 2^k models.
AFFORDABLE_SLOW, AFFORDABLE_FAST = 6, 20


def compare_methods(job: Job) -> Result:
    # A fit that one method repairs may have been used by another, so repeat until none changes.
    while True:
        revisions = job.driver.revisions
        rows = list(_outcomes(job))
        if job.driver.revisions == revisions:
            break
    result = outputs.search(job)
    result = replace(result, sources={**result.sources, "methods": lambda: rows})
    wide = to_csv(effects_by_method(result))
    return outputs.publish(job, replace(result, files={**result.files, "method_effects.csv": wide}))


def _outcomes(job: Job) -> Iterator[Row]:
    study = job.study
    for method in dict.fromkeys([*METHODS, study.rules.method]):
        shortcut = study.rules.shortcut and method not in ("backward", "best_subset")
        rules = replace(study.rules, method=method, shortcut=shortcut)
        try:
            _check(job, rules)
            trace = job.driver.run(rules)
        except (InputError, SearchError) as error:
            yield {"method": method, "not_run": str(error)}
            continue
        yield {
            "method": method,
            "selected": study.space.label(trace.final.model),
            "loglik": trace.final.loglik,
            "complete": "yes" if trace.complete else "no",
        }


def _check(job: Job, rules: Rules) -> None:
    check_rules(job.study.space, rules)
    count = len(job.study.space.candidates)
    limit = AFFORDABLE_SLOW if job.study.problem.slow else AFFORDABLE_FAST
    if rules.method == "best_subset" != job.study.rules.method and count > limit:
        raise InputError(
            f"With {count} candidates best subset may need too many fits (the limit here is "
            f'{limit}). To run it anyway, set method = "best_subset" in the plan.'
        )


def effects_by_method(result: Result) -> pd.DataFrame:
    """One row an effect, one column a method that ran, and whether they disagree."""
    ran = result.table("methods").query("not_run == ''")
    names = [effect.name for effect in result.effects if not effect.forced]
    chosen = {
        method: ["in" if name in split_names(selected) else "out" for name in names]
        for method, selected in zip(ran["method"], ran["selected"])
    }
    disagree = [len(set(row)) > 1 for row in zip(*chosen.values())]
    return pd.DataFrame({"effect": names, **chosen, "disagree": disagree or False})
