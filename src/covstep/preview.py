"""`covstep check`: what a plan would do, without a fit."""

from pathlib import Path

from covstep.outputs import declared
from covstep.plan import read_plan
from covstep.running.job import Checked, checked
from covstep.tables import format_number
from covstep.terminal import Terminal


def preview(path: Path) -> None:
    terminal = Terminal()
    with checked(read_plan(path), path.parent) as study:
        terminal.say(
            f"{study.backend}, {study.rules.method}:\n{study.problem.base_model}\n", "bold"
        )
        if records := study.problem.records:
            subjects = len(records.subjects.levels or ())
            terminal.say(f"{len(records):,} records of {subjects:,} subjects ({records.subject}).")
            if not records.notes:
                terminal.say("No missing values in the covariates.")
        for note in study.notes:
            terminal.say(note)
        terminal.say("")
        terminal.table(
            ["effect", "df", "reference", "role"],
            (
                [e.name, format_number(e.df, "d"), e.reference, _role(study, e.name)]
                for e in declared(study)
            ),
        )
        terminal.say("")
        for finding in study.findings:
            terminal.say(finding.text, "yellow" if finding.matters else None)
        terminal.say(f"After the base model, the first step needs {_first_step(study)}.")


def _role(study: Checked, name: str) -> str:
    space = study.space
    effect = space.effects[name]
    roles = {
        "forced": name in space.forced,
        "justified": effect.justified,
        "start": name in space.start,
        f"requires {space.label(effect.requires)}": bool(effect.requires),
        "in an exclusive group": any(name in group for group in space.groups),
    }
    return "; ".join(role for role, holds in roles.items() if holds)


def _first_step(study: Checked) -> str:
    space, rules = study.space, study.rules
    if rules.screen is not None or rules.method == "best_subset":
        return f"{len(space.reachable())} fits, of each candidate alone"
    first = space.reachable() if rules.method == "backward" else space.start
    if first and rules.method in ("backward", "stepwise"):
        return f"the first model and {len(space.removable(first))} fits with one effect removed"
    return f"{'at most ' if rules.shortcut else ''}{len(space.eligible(first))} fits"
