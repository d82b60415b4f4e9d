"""Would another method agree? Several methods on one shared set of fits."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from covstep.analyses.analysis import Analysis, Findings
from covstep.errors import InputError, SearchError
from covstep.reporting.chapter import Chapter, Grid, Line
from covstep.results.search_result import SearchResult
from covstep.results.searching import Search
from covstep.results.tables import Row, Schema
from covstep.rules.effects import Model
from covstep.rules.methods import METHODS, check_rules
from covstep.rules.steps import Trace
from covstep.running.job import Job

COMPARED = ("forward", "backward", "stepwise", "best_subset")
# Best subset may need every one of 2^k models.
AFFORDABLE_SLOW = 6
AFFORDABLE_FAST = 20


def _lines(result: SearchResult) -> Iterator[Line | Grid]:
    yield Line("\nEffects by method", "bold")
    wide = result.table("method_effects")
    marks = wide.assign(disagree=wide["disagree"].map({True: "<- disagree", False: ""}))
    yield Grid([*wide.columns[:-1], ""], marks.to_numpy().tolist())
    for row in result.table("methods").query("complete != 'yes'").to_dict("records"):
        state = f"not run. {row['not_run']}" if row["not_run"] else "NOT complete."
        yield Line(f"{row['method']}: {state}")


class Compare(Analysis):
    """Run the plan, and the other methods on the same fits. See `result.table("methods")`."""

    tables: ClassVar[dict[str, Schema]] = {
        "methods": {
            "method": "str", "selected": "str", "loglik": "float64", "complete": "str",
            "not_run": "str",
        },
        "method_effects": {"effect": "str"},
    }  # fmt: skip
    chapter = Chapter("methods", _lines, "compare.html")
    runs_other_methods = True

    def run(self, job: Job, search: Search) -> Findings:
        space = job.prepared.space
        methods = list[Row]()
        models = dict[str, Model]()
        for method in dict.fromkeys([*COMPARED, job.prepared.rules.method]):
            try:
                trace = _trace(job, method)
            except (InputError, SearchError) as error:
                methods.append({"method": method, "not_run": str(error)})
                continue
            models[method] = trace.final.model
            complete = "yes" if trace.complete else "no"
            outcome = {"selected": space.label(trace.final.model), "loglik": trace.final.loglik}
            methods.append({"method": method, **outcome, "complete": complete})

        def by_method(name: str) -> Row:
            marks = {method: "in" if name in model else "out" for method, model in models.items()}
            return {"effect": name, **marks, "disagree": len(set(marks.values())) > 1}

        effects = list(map(by_method, space.candidates))
        return Findings({"methods": lambda: methods, "method_effects": lambda: effects})


def _trace(job: Job, name: str) -> Trace:
    """A pass of another method, under as much of the plan's rules as it takes."""
    prepared = job.prepared
    method = METHODS[name]
    rules = replace(
        prepared.rules,
        method=name,
        shortcut=prepared.rules.shortcut and method.takes_shortcut,
        steered=prepared.rules.steered and method.takes_steps,
    )
    count = len(prepared.space.candidates)
    limit = AFFORDABLE_SLOW if prepared.problem.slow else AFFORDABLE_FAST
    if not method.takes_steps and name != prepared.rules.method and count > limit:
        raise InputError(
            f"With {count} candidates best subset may need too many fits (the limit here is "
            f'{limit}). To run it anyway, set method = "best_subset" in the plan.'
        )
    check_rules(prepared.space, rules)
    return job.driver.run(rules)
