"""The dosing and observation columns, checked for what nlmixr2 would silently mend."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from covstep.adapter import (
    Column,
    InputError,
    Records,
    Table,
    listing,
    read_covariate,
    read_numbers,
)

NUMERIC = ("TIME", "DV", "AMT", "EVID", "MDV", "RATE", "DUR", "II", "ADDL", "SS", "CENS", "LIMIT")
LABELLED = ("CMT", "DVID")
RESERVED = ("ID", *NUMERIC, *LABELLED)
_ADVICE = {
    "DV": "For a value below the limit of quantification put the limit in DV and 1 in a CENS "
    "column; to leave the record out, empty the cell"
}


def read_events(table: Table, covariates: Collection[str]) -> dict[str, Column]:
    """Every column that nlmixr2 interprets. No other column reaches it under its own name."""
    events = {}
    for name in (*NUMERIC, *LABELLED):
        if name not in ("TIME", "DV") and not table.matches(name):
            continue
        own = table.find(name)
        spelled = [i for i, other in enumerate(table.names) if other.upper() == name]
        as_covariate = {table.find(other) for other in covariates}
        if own in as_covariate and name != "TIME":
            raise InputError(
                f"The covariate {table.names[own]} has the name of nlmixr2's {name} column, so "
                "nlmixr2 would read it as dosing or observation data. Copy or rename the column."
            )
        if twins := [i for i in spelled if i != own and i not in as_covariate]:
            raise InputError(
                f"{table.source} has both {table.names[own]} and {table.names[twins[0]]}, and "
                f"nlmixr2 could take either for {name}. Rename one."
            )
        events[name] = (
            read_covariate(table, name, False, ())
            if name in LABELLED
            else read_numbers(table, name, _ADVICE.get(name, "Write a plain number"))
        )
    return events


def observation_rows(columns: Mapping[str, Column]) -> NDArray[np.bool_]:
    """Rows that are meant as observations, whether or not they have a DV."""
    rows = np.ones(len(columns["DV"].values), dtype=bool)
    for name in ("EVID" if "EVID" in columns else "AMT", "MDV"):
        if name in columns:
            rows &= np.nan_to_num(columns[name].values) == 0
    return rows


def check_events(source: str, records: Records) -> list[str]:
    """Refuse what is ambiguous, and return notes on what is left out."""
    columns, rows, subjects = records.columns, records.row_numbers, records.subjects
    for name in ("TIME", "EVID"):
        if name in columns and len(lost := rows[np.isnan(columns[name].values)]):
            raise InputError(
                f"{source}: {name} is missing in rows {listing(lost)}, so those doses or "
                "observations would be lost. Fill it in, or remove the rows."
            )
    if "EVID" in columns and "AMT" in columns:
        doses = np.isin(columns["EVID"].values, (1, 4))
        if len(lost := rows[doses & np.isnan(columns["AMT"].values)]):
            raise InputError(f"{source}: the doses in rows {listing(lost)} have no AMT.")
    starts = np.flatnonzero(np.diff(subjects.codes, prepend=-1))
    _, first = np.unique(subjects.codes[starts], return_index=True)
    if len(again := np.delete(starts, first)):
        raise InputError(
            f"{source}, row {rows[again[0]]}: ID {subjects.labels()[again[0]]} comes back after "
            "other subjects. NONMEM would start a new subject, and nlmixr2 would merge the two. "
            "Sort the file by ID and TIME if it is one subject, or give the second its own ID."
        )
    meant, dv = observation_rows(columns), columns["DV"].values
    if not (meant & ~np.isnan(dv)).any():
        raise InputError(f"{source} has no observations: every row is a dose or has no DV.")
    if len(coded := rows[meant & (dv == -99)]):
        raise InputError(
            f"{source}: DV is -99 in rows {listing(coded)}. Empty it if it is missing."
        )
    notes = []
    if len(empty := rows[meant & np.isnan(dv)]):
        notes.append(
            f"{len(empty)} observations have no DV and are left out: rows {listing(empty)}."
        )
    if unusual := [name for name in ("RATE", "DUR", "CMT", "CENS", "LIMIT") if name in columns]:
        notes.append(f"nlmixr2 reads {listing(unusual)} as dosing or observation data.")
    return notes


def observed_subjects(records: Records) -> Records:
    """A subject with no observation adds nothing, and nlmixr2 can count it as failing to solve."""
    seen = observation_rows(records.columns) & ~np.isnan(records.columns["DV"].values)
    keep = np.isin(records.subjects.codes, records.subjects.codes[seen])
    if keep.all():
        return records
    lost = records.subjects.take(~keep).levels or ()
    return records.take(keep, f"Subjects with no observation are left out: {listing(lost)}.")
