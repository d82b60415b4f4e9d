"""`covstep check`: what a plan would do, without a fit."""

from pathlib import Path

from covstep.data.plan_files import read_plan
from covstep.data.records import Records
from covstep.errors import listing
from covstep.plan import NOTHING_TO_SEARCH
from covstep.reporting.numbers import format_number
from covstep.reporting.terminal import Terminal
from covstep.results.searching import declared
from covstep.rules.methods import METHODS
from covstep.rules.methods.method import each_alone
from covstep.running.preparing import PreparedSearch, prepare_search


def preview(path: Path) -> None:
    """Prints the plan's model, records, effects and findings, and what its first step needs."""
    terminal = Terminal()
    plan = read_plan(path)
    plan.refuse_idle_keys()
    with prepare_search(plan, path.parent) as prepared:
        terminal.say(
            f"{prepared.backend}, {prepared.rules.method}:\n{prepared.problem.base_model}\n", "bold"
        )
        if records := prepared.problem.records:
            subjects = len(records.subjects.levels or ())
            count = prepared.problem.observations
            others = len(records) - count
            rest = f" {others:,} other rows are doses or events." if others else ""
            terminal.say(f"{count:,} records of {subjects:,} subjects ({records.subject}).{rest}")
            if not any("missing value" in note for note in records.notes):
                terminal.say("No missing values in the covariates.")
        for note in prepared.notes:
            terminal.say(note)
        terminal.say("")
        if not plan.candidates:
            terminal.say(NOTHING_TO_SEARCH, "yellow")
            return
        terminal.table(
            ["effect", "df", "reference", "role"],
            (
                [e.name, format_number(e.df, "d"), e.reference, _role(prepared, e.name)]
                for e in declared(prepared)
            ),
        )
        terminal.say("")
        if records:
            ranges = ([name, _values(records, name)] for name in records.covariates)
            terminal.table(["covariate", "values"], ranges)
            terminal.say("")
        for finding in prepared.findings:
            terminal.say(finding.text, "yellow" if finding.matters else None)
        terminal.say(f"After the base model, the first step needs {_first_step(prepared)}.")
        if not METHODS[prepared.rules.method].takes_steps:
            most = 2 ** len(prepared.space.reachable())
            terminal.say(f"Best subset then skips what it can, of up to {most:,} models.")


def _values(records: Records, name: str) -> str:
    column = records.columns[name]
    if column.levels is not None:
        return listing(column.levels)
    low = column.values.min()
    high = column.values.max()
    return f"{low:.6g} to {high:.6g}, median {records.typical(name):.6g}"


def _role(prepared: PreparedSearch, name: str) -> str:
    space = prepared.space
    effect = space.effects[name]
    roles = {
        "forced": name in space.forced,
        f"fixed at {effect.fixed or 0:g}": effect.fixed is not None,
        "justified": effect.justified,
        f"stage {effect.stage}": len(space.stages) > 1 and name not in space.forced,
        "start": name in space.start,
        f"requires {space.label(effect.requires)}": bool(effect.requires),
        "in an exclusive group": any(name in group for group in space.groups),
    }
    return "; ".join(role for role, holds in roles.items() if holds)


def _first_step(prepared: PreparedSearch) -> str:
    if prepared.rules.screen is not None:
        return each_alone(prepared.space)
    return METHODS[prepared.rules.method].first_step(prepared.space, prepared.rules)
