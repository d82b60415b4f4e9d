"""What a control stream says of a plan, for `covstep init`."""

from collections.abc import Iterator
from pathlib import Path

from covstep.adapter import DataSection, Draft, Table
from covstep.adapter.toolkit import USUAL_CODE, Literal, Name, deparse
from covstep_nlmixr2.nonmem.data import NLMIXR2_ONLY, NULLS, Condition, DataRecords
from covstep_nlmixr2.nonmem.method import read_method
from covstep_nlmixr2.nonmem.stream import Stream, fortran_number

_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


def model_draft(path: Path) -> Draft:
    """For a stream that is the base model."""
    method = read_method(Stream.read(path))
    if method.is_conditional:
        return Draft({"model": {"file": path}})
    remark = (
        f"covstep compares conditional likelihoods, so `estimation` takes the place of "
        f"{method.description}."
    )
    return Draft({"model": {"file": path, "estimation": method.estimation}}, {"model": [remark]})


def data_draft(path: Path, given: DataSection) -> Draft:
    """The `[data]` that reads the same rows as the stream, for a model of another kind."""
    given.refuse("--nonmem", "sheet")
    data = DataRecords(Stream.read(path))
    names = [item.name for item in data.items]
    remarks = []
    for column, item in enumerate(data.items):
        if (label := item.name.removesuffix("_COLUMN")) in NLMIXR2_ONLY and not item.dropped:
            meant = "named DUR_COLUMN, which it ignores" if label == "DUR" else "left so"
            remarks.append(f"{label} has a meaning to nlmixr2 and none to NONMEM. It is {meant}.")
            names[column] = item.name if label == "DUR" else label
    remarks.append("NONMEM reads an empty covariate as 0. Here it is missing.")
    keys = {"path": given.path or data.path, "names": names, "comment": data.comment}
    table = Table.read(given.path or data.path, given.model_copy(update=keys))
    ignore = [" | ".join(_leaving_out(data, condition, table)) for condition in data.conditions]
    if data.accepts and len(ignore) > 1:
        ignore = [" & ".join(f"({text})" for text in ignore)]
    dropped = [item.name for item in data.items if item.dropped]
    return Draft({"data": keys | {"ignore": ignore}}, {"data": remarks}, dropped)


def _leaving_out(data: DataRecords, condition: Condition, table: Table) -> Iterator[str]:
    """R's conditions for the rows that this one leaves out, or under ACCEPT does not keep."""
    cells = table.cells(condition.column)
    for twin in condition.twins(cells):
        data.stream.refuse(
            condition.position,
            f"{condition.text}: it compares text, so NONMEM takes {twin} for another value",
            "Write .EQN. or .NEN. if they are meant to be equal",
        )
    column = deparse(Name(table.names[condition.column]))
    relation = _OPPOSITE[condition.relation] if data.accepts else condition.relation
    if condition.value == ".":
        yield f"{'!' * (relation == '!=')}is.na({column})"
        return
    number = fortran_number(condition.value)
    yield f"{column} {relation} {deparse(Literal(condition.value if number is None else number))}"
    # To NONMEM an empty cell is 0, and -99 is a number like any other.
    if condition.holds_for(".") != data.accepts and cells.isin(NULLS).any():
        yield f"is.na({column})"
    has_code = USUAL_CODE in map(fortran_number, set(cells))
    if condition.holds_for(str(USUAL_CODE)) != data.accepts and number != USUAL_CODE and has_code:
        yield f"{column} == {USUAL_CODE}"
