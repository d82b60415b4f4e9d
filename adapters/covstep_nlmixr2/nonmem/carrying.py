"""Variables that keep their value from one row to the next, as in IF (AMT.GT.0) DOSE = AMT.

nlmixr2 knows nothing of the row before. So what is carried goes into columns of the data.
"""

from typing import NoReturn

import numpy as np

from covstep.adapter import Floats, listing
from covstep_nlmixr2.model.regimen import Mask
from covstep_nlmixr2.nonmem.equations import Equations, Origin
from covstep_nlmixr2.nonmem.flattening import CARRIED
from covstep_nlmixr2.nonmem.structure import Output, Structure
from covstep_nlmixr2.nonmem.trees import substituted
from covstep_nlmixr2.nonmem.trial import Trial


def resolve_carried(structure: Structure, trial: Trial) -> set[str]:
    """Gives each carried value an equation or a column.

    Returns the variables whose equations were copied for that, and so can carry no effect.
    """
    copied = set[str]()
    while waiting := _waiting(structure, trial):
        name = waiting[0]
        matters = trial.resting_on(structure.equations, [name], structure.outputs)
        if not matters.any() or name not in structure.carried:
            structure.equations = structure.equations.substituted({name: 0.0})
            continue
        if group := _made_of_data(structure, trial, name):
            # Where the start makes a difference, no row of this subject has set the variable yet.
            column, other = (_row_by_row(structure, trial, group, x)[name] for x in (0.0, 1.37))
            trial.columns[name] = column
            is_known = column == other
        else:
            is_known = _copy_from_earlier_row(structure, trial, name, copied)
        if len(numbers := trial.rows.table.row_numbers[matters & ~is_known]):
            variable = name.removesuffix(CARRIED)
            _refuse(
                structure,
                trial,
                name,
                f"{variable} in rows {listing(numbers)}, where it has the value that another "
                "subject left in it",
                f"Give it one first, as with IF (NEWIND.NE.2) {variable} = 0",
            )
    return copied


def _waiting(structure: Structure, trial: Trial) -> list[str]:
    reads = structure.equations.slice(structure.outputs).reads
    return sorted(name for name in reads if name.endswith(CARRIED) and name not in trial.columns)


def _refuse(structure: Structure, trial: Trial, name: str, what: str, advice: str = "") -> NoReturn:
    position = structure.equations.origins[structure.carried[name]].position
    trial.rows.data.stream.refuse(position, what, advice)


def _made_of_data(structure: Structure, trial: Trial, name: str) -> list[str]:
    """This carried value and the others that it rests on. Empty if any rests on more than data."""
    group = [name]
    for member in group:
        for read in sorted(structure.equations.slice([structure.carried[member]]).reads):
            if read in structure.carried and read not in group:
                group.append(read)
            elif read not in structure.carried and trial.data(read) is None:
                return []
    return group


def _row_by_row(
    structure: Structure, trial: Trial, group: list[str], start: float
) -> dict[str, Floats]:
    """The group's columns: every subject's first row at once, then every second row, and so on."""
    lines = structure.equations.slice(structure.carried[name] for name in group)
    data = trial.given(structure.equations, lines)
    run = lines.compiled()
    columns = {name: np.full(len(trial.rows), start) for name in group}
    has_next = np.append(~trial.rows.first[1:], False)
    rows = np.flatnonzero(trial.rows.first)
    while len(rows := rows[has_next[rows]]):
        with np.errstate(all="ignore"):
            values = run({name: column[rows] for name, column in (data | columns).items()})
        rows = rows + 1
        for name, value in zip(group, values):
            columns[name][rows] = value
    return columns


def _copy_from_earlier_row(structure: Structure, trial: Trial, name: str, copied: set[str]) -> Mask:
    """For a value with thetas or etas in it: its equations once more, on the row that last set it.

    Returns the rows that have such a row before them.
    """
    equations = structure.equations
    last = structure.carried[name]
    lines = equations.slice([last])
    variable = name.removesuffix(CARRIED)
    everywhere = {last: Output(np.ones(len(trial.rows), dtype=bool))}
    is_kept = trial.resting_on(equations, [name], everywhere)
    before, after = trial.evaluate(equations, [name, last])
    others = (read for read in lines.reads - {name} if read not in trial.columns)
    if any(read.startswith("A(") or read.endswith(CARRIED) for read in others) or not np.allclose(
        after[:, is_kept], before[:, is_kept], rtol=1e-12
    ):
        _refuse(
            structure, trial, name, f"{variable}, which builds on its value from the row before"
        )

    places = np.arange(len(trial.rows))
    source = np.append(-1, np.maximum.accumulate(np.where(is_kept, -1, places))[:-1])
    is_known = (source >= 0) & (trial.rows.subjects[source] == trial.rows.subjects)
    renamed: dict[str, str | float] = {name: 0.0}
    for read in sorted(lines.reads - {name}):
        if (column := trial.data(read)) is not None:
            renamed[read] = f"{read}.for.{variable}"
            trial.columns[f"{read}.for.{variable}"] = column[np.where(is_known, source, places)]
    copy = Equations(origins=equations.origins)
    for line in lines.lines:
        origin = equations.origins[line.target]
        copied.update({origin.variable} - {variable})
        own = name if line.target == last else f"{line.target} for {variable}"
        renamed[line.target] = copy.add(
            substituted(line.tree, renamed), Origin("", origin.position), own
        )
    structure.equations = Equations(copy.trees | equations.trees, equations.origins)
    return np.asarray(is_known)
