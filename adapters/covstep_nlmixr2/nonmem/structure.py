"""The structural model: a stream's code and its compartments, as equations with named outputs."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from covstep.adapter import Ints
from covstep_nlmixr2.model.regimen import MODELLED_DURATION, MODELLED_RATE, Mask
from covstep_nlmixr2.nonmem.code import assignments, read_code, replacements
from covstep_nlmixr2.nonmem.equations import Equations, Origin
from covstep_nlmixr2.nonmem.flattening import CARRIED, Flattener
from covstep_nlmixr2.nonmem.kinetics import Compartments, read_compartments
from covstep_nlmixr2.nonmem.rows import Rows
from covstep_nlmixr2.nonmem.stream import Stream
from covstep_nlmixr2.nonmem.trees import call
from covstep_nlmixr2.nonmem.values import Values
from covstep_nlmixr2.solve.program import Tree

MEAN = "the prediction"


@dataclass(frozen=True)
class Output:
    """An equation that the likelihood reads."""

    rows: Mask
    """Those on which its value matters."""
    target: Tree = ""
    """The left side of its line in nlmixr2, if that is no plain name."""
    compartment: int = 0
    arrivals: tuple[Ints, Ints] | None = None
    """For a bioavailability beside a lag: the rows of its doses, and the next later row of each."""


@dataclass
class Structure:
    """A stream's equations on its rows."""

    equations: Equations
    outputs: dict[str, Output]
    carried: dict[str, str]
    """By the name for a variable's value on the row before, the equation that leaves it."""
    exits: list[int]
    compartments: Ints
    """By row, where a dose goes."""
    runs_pk_once: bool
    """Whether CALLFL has $PK run on a subject's first row alone."""


def state(number: int) -> str:
    """nlmixr2's name for A(number)."""
    return f"a{number}"


def read_structure(
    stream: Stream, values: Values, rows: Rows, times_one: Collection[str]
) -> Structure:
    compartments = read_compartments(stream) if rows.has_doses else None
    replaced = replacements(stream) | values.labelled
    for name, number in compartments.numbers.items() if compartments else ():
        replaced |= {f"{array}({name})": f"{array}({number})" for array in ("A", "A_0", "DADT")}
    names = ("PK", "DES", "ERROR") if compartments else ("PRED",)
    code = {name: read_code(stream, name, replaced) for name in names}
    variables = {one.target for statements in code.values() for one in assignments(statements)}
    flattener = Flattener(stream, variables, rows.data.columns, times_one)
    outputs: dict[str, Output] = {}
    numbers = np.zeros(len(rows), dtype=np.intp)
    if compartments:
        numbers = _checked_compartments(stream, compartments, rows)
        stream.required("PK")
        flattener.run("PK", code["PK"])
        prediction = flattener.value(_prediction(flattener, compartments, numbers[rows.observed]))
        flattener.run("DES", code["DES"])
        outputs = _kinetic_outputs(flattener, compartments, rows, numbers)
        flattener.assign("F", prediction, compartments.position)

    last = stream.required(names[-1])[0]
    before = dict(flattener.current)
    flattener.run(last.name, code[last.name])
    if "Y" not in flattener.current:
        stream.fail(last.start, f"${last.name} does not define Y")
    flattener.equations.add(flattener.current["Y"], Origin("", last.start), MEAN)
    if flattener.calls.get("ERROR") == 0:
        # On other rows $ERROR does not run, and its variables stay as they are.
        for variable, version in list(flattener.current.items()):
            if before.get(variable) != version:
                kept = before.get(variable, variable + CARRIED)
                flattener.assign(
                    variable, ["ifelse", ["==", "EVID", 0.0], version, kept], last.start
                )
    if flattener.calls.get("ERROR") == 1:
        stream.refuse(last.start, "CALLFL=1 in $ERROR")
    return Structure(
        flattener.finished(),
        outputs | {MEAN: Output(rows.observed)},
        {variable + CARRIED: version for variable, version in flattener.current.items()},
        flattener.exits,
        numbers,
        flattener.calls.get("PK") == 1,
    )


def _checked_compartments(stream: Stream, compartments: Compartments, rows: Rows) -> Ints:
    """Each row's compartment. Refuses the output compartment, and any that is ever off."""
    numbers = rows.compartments(compartments.default_dose, compartments.default_observation)
    rows.refuse(
        numbers < 0,
        "covstep cannot honour a negative CMT, which turns a compartment off, in rows {}",
    )
    is_used = rows.is_dose | rows.observed
    rows.refuse(
        is_used & (numbers > compartments.count),
        f"CMT in rows {{}} is none of the model's {compartments.count} compartments, and covstep "
        "cannot honour the output compartment",
    )
    for number in compartments.initially_off:
        if number != compartments.default_dose or (numbers[rows.is_dose] != number).any():
            stream.refuse(stream.named("MODEL")[0].start, f"INITIALOFF for compartment {number}")
    return numbers


def _prediction(flattener: Flattener, compartments: Compartments, observed: Ints) -> Tree:
    """F: the amount in the row's compartment, over that compartment's scale if it has one."""

    def scaled(number: int) -> Tree:
        names = [f"S{number}", *["SC"] * (number == compartments.central)]
        return call("/", f"A({number})", next((n for n in names if n in flattener.current), 1.0))

    # The default is last, since CMT may be 0 for it.
    numbers = sorted(set(observed.tolist()), key=lambda n: n == compartments.default_observation)
    prediction = scaled(numbers.pop() if numbers else 1)
    for number in numbers:
        prediction = ["ifelse", ["==", "CMT", float(number)], scaled(number), prediction]
    # The amounts are read in $ERROR, though the scales are those of $PK.
    flattener.run("ERROR", [])
    return prediction


def _kinetic_outputs(
    flattener: Flattener, compartments: Compartments, rows: Rows, numbers: Ints
) -> dict[str, Output]:
    """Adds each compartment's derivative, and what the code sets of its start and its doses."""
    outputs = {}

    def add(name: str, target: Tree, tree: Tree, matters: Mask, number: int) -> None:
        flattener.equations.add(flattener.value(tree), Origin("", compartments.position), name)
        outputs[name] = Output(matters, target, number)

    advances = (~rows.first & (np.diff(rows.time, prepend=0) > 0)) | (rows.column("SS") > 0)
    for number, tree in compartments.derivatives(flattener.current).items():
        add(f"d/dt({state(number)})", ["/", "d", ["dt", state(number)]], tree, advances, number)
    for variable in list(flattener.current):
        if not (found := re.fullmatch(r"(F|ALAG|R|D)(\d+)|A_(?:0|INITIAL)\((\d+)\)", variable)):
            continue
        number = int(found[2] or found[3])
        name = state(number)
        if found[3]:
            if number <= compartments.count:
                add(f"{name}(0)", [name, 0.0], variable, rows.first | (rows.evid > 2), number)
            continue
        function = {"F": "f", "ALAG": "alag", "R": "rate", "D": "dur"}[found[1]]
        matters = _dosing_rows(rows, rows.is_dose & (numbers == number), function)
        if (
            matters.any()
            and flattener.equations.origins[flattener.current[variable]].record == "PK"
        ):
            add(f"{function}({name})", [function, name], variable, matters, number)
    for number in range(1, compartments.count + 1):
        key = f"f({state(number)})"
        if key in outputs and f"alag({state(number)})" in outputs:
            # NONMEM reads the bioavailability of a lagged dose when it arrives.
            doses, later = _later_rows(rows, rows.is_dose & (numbers == number))
            matters = outputs[key].rows | np.isin(np.arange(len(rows)), later)
            outputs[key] = replace(outputs[key], rows=matters, arrivals=(doses, later))
    return outputs


def _later_rows(rows: Rows, doses: Mask) -> tuple[Ints, Ints]:
    """The doses whose subject has a row at a later time, and the first such row of each."""
    new_times = np.flatnonzero(rows.is_new_time)
    own = np.flatnonzero(doses[: new_times[-1]])
    later = new_times[np.searchsorted(new_times, own, side="right")]
    goes_on = ~rows.first[later] & (rows.evid[later] < 3)
    return own[goes_on], later[goes_on]


def _dosing_rows(rows: Rows, doses: Mask, function: str) -> Mask:
    """The rows on which a bioavailability, lag, rate or duration acts on these `doses`."""
    if function in ("rate", "dur"):
        code = MODELLED_RATE if function == "rate" else MODELLED_DURATION
        return np.asarray(doses & (rows.column("RATE") == code))
    if function == "alag":
        return doses
    # An additional dose has the bioavailability of a later row.
    series = np.cumsum(doses & (rows.column("ADDL") > 0))
    earlier = np.append(0, series)[np.flatnonzero(rows.first)][rows.subjects]
    return np.asarray(doses | (series > earlier))
