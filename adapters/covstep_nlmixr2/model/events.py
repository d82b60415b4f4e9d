"""The dosing and observation columns, checked for what nlmixr2 would silently mend."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from covstep.adapter import (
    Column,
    DataSection,
    Floats,
    InputError,
    Records,
    Table,
    listing,
    read_covariate,
    read_numbers,
    read_outcome,
)
from covstep_nlmixr2.model.regimen import Mask

NUMERIC = ("TIME", "DV", "AMT", "EVID", "MDV", "RATE", "DUR", "II", "ADDL", "SS", "CENS", "LIMIT")
LABELLED = ("CMT", "DVID")
RESERVED = ("ID", *NUMERIC, *LABELLED)
SPECIAL = frozenset(
    "t time dose podo tlast tad tafd tfirst dosenum ytype method duration rate pi e i f s "
    "n o q inf nan na null true false if else for in while repeat function next break "
    "ifelse print printf exp log sqrt abs min max sum prod gamma beta lag alag lead first "
    "last diff eta theta newind mixest mixnum mixunif pred ipred res ires wres iwres cwres "
    "cpred cres npde lambda yj hi low dvid depot central eulergamma catalan goldenratio".split()
)
"""Names that R, rxode2, its symbolic engine or nlmixr2's tables give a meaning of their own."""
ZERO_IF_EMPTY = ("AMT", "RATE", "DUR", "II", "ADDL", "SS", "CENS")
_OF_DOSES = ("RATE", "DUR", "II", "ADDL", "SS")
_BELOW_LIMIT = (
    "For a value below the limit of quantification put the limit in DV and 1 in a CENS column; to "
    "leave the record out, empty the cell"
)


def read_events(
    table: Table, covariates: Collection[str], options: DataSection
) -> dict[str, Column]:
    """Every column that nlmixr2 interprets. No other column reaches it under its own name."""
    events = {}
    for name in sorted((*NUMERIC, *LABELLED), key=lambda name: name == "DV"):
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
        if name in LABELLED:
            # Digits number a compartment or an endpoint, whatever the column's type.
            column = read_covariate(table, name, False, ())
            events[name] = column if (numbers := column.numbers()) is None else Column(numbers)
        elif name == "DV":
            events[name] = read_outcome(
                table, name, options, _BELOW_LIMIT, _meant_as_observed(events)
            )
        else:
            events[name] = read_numbers(table, name, "Write a plain number")
    return events


def _filled(columns: Mapping[str, Column], name: str) -> Floats:
    """A column's values. As in NONMEM, an empty cell or an absent column is 0."""
    given = columns.get(name)
    return np.nan_to_num(given.values) if given else np.zeros(len(columns["TIME"].values))


def _evid(columns: Mapping[str, Column]) -> Floats:
    """EVID, or what NONMEM would infer from AMT where there is none."""
    if "EVID" in columns:
        return _filled(columns, "EVID")
    infusing = _filled(columns, "SS") * _filled(columns, "RATE") > 0
    return np.where((_filled(columns, "AMT") != 0) | infusing, 1.0, 0.0)


def _meant_as_observed(columns: Mapping[str, Column]) -> Mask:
    """The rows that EVID and MDV mark as observations, whether or not they have a DV."""
    return np.asarray((_evid(columns) == 0) & (_filled(columns, "MDV") == 0))


def _doses(columns: Mapping[str, Column]) -> Mask:
    """The rows that give a dose, by any of the EVIDs that rxode2 knows."""
    return np.asarray(np.isin(evid := _evid(columns), (1, 4, 5, 6, 7)) | (evid >= 100))


def observed(columns: Mapping[str, Column]) -> Mask:
    """The observations that enter the likelihood."""
    return _meant_as_observed(columns) & ~np.isnan(columns["DV"].values)


def explicit(columns: Mapping[str, Column], names: Collection[str]) -> dict[str, Column]:
    """The event columns, with EVID saying what each row is. nlmixr2 then has nothing to guess."""
    evid = np.where((_evid(columns) == 0) & ~observed(columns), 2.0, _evid(columns))
    events = {n: Column(_filled(columns, n)) if n in ZERO_IF_EMPTY else columns[n] for n in names}
    # Files often repeat these on every row.
    events |= {n: Column(events[n].values * _doses(columns)) for n in _OF_DOSES if n in events}
    events.pop("MDV", None)
    return _with_plain_boluses(events | {"EVID": Column(evid)})


def _classic_boluses(columns: Mapping[str, Column]) -> Mask:
    """RxODE's EVID of 101 is a bolus into the first compartment, 201 into the second, and so on."""
    evid = _evid(columns)
    has_numbers = "CMT" not in columns or columns["CMT"].levels is None
    return np.asarray((evid > 100) & (evid < 10_000) & (evid % 100 == 1) & has_numbers)


def _with_plain_boluses(columns: dict[str, Column]) -> dict[str, Column]:
    """Rewrites RxODE's classic bolus codes as EVID 1 and a CMT."""
    classic = _classic_boluses(columns)
    evid = columns["EVID"].values
    if classic.any() and ("CMT" in columns or (evid[classic] > 101).any()):
        others = columns["CMT"].values if "CMT" in columns else np.full(len(evid), np.nan)
        columns = columns | {"CMT": Column(np.where(classic, evid // 100, others))}
    return columns | {"EVID": Column(np.where(classic, 1.0, evid))}


def checked_events(table: Table, records: Records, is_for_nlmixr2: bool = True) -> Records:
    """Refuses ambiguous rows. Gives the records in order, with notes on what was left out.

    Data that is NONMEM's needs no note on which of its columns are events.
    """
    _refuse_bad_rows(table.source, records)
    columns = records.columns
    subjects = records.subjects
    is_observed = observed(columns)
    notes = []
    if not is_observed.any():
        raise InputError(f"{table.source} has no observations: every row is a dose or has no DV.")
    starts = np.flatnonzero(np.diff(subjects.codes, prepend=-1))
    if len(returning := np.delete(starts, np.unique(subjects.codes[starts], return_index=True)[1])):
        raise InputError(
            f"{table.source}, row {records.row_numbers[returning[0]]}: "
            f"ID {subjects.labels()[returning[0]]} "
            "comes back after other subjects. NONMEM would start a new subject, and nlmixr2 would "
            "merge the two. Sort the file by ID and TIME if it is one subject, or give the second "
            "its own ID."
        )
    if len(empty := records.row_numbers[_meant_as_observed(columns) & ~is_observed]):
        notes.append(
            f"{len(empty)} observations have no DV and are left out: rows {listing(empty)}."
        )
    for name in (n for n in ("ADDL", "SS") if _filled(columns, n)[~_doses(columns)].any()):
        notes.append(f"{name} is ignored on rows that are no dose.")
    unusual = [name for name in ("RATE", "DUR", "CMT", "CENS", "LIMIT") if name in columns]
    if unusual and is_for_nlmixr2:
        notes.append(f"nlmixr2 reads {listing(unusual)} as dosing or observation data.")
    order = np.arange(len(records))
    if _doses(columns).any():
        _refuse_bad_times(table.source, records)
    else:
        order = np.lexsort((columns["TIME"].values, np.cumsum(np.isin(order, starts))))
    # A subject with no observation adds nothing, and nlmixr2 can count it as failing to solve.
    keep = np.isin(subjects.codes, subjects.codes[is_observed])
    if unobserved := subjects.take(~keep).levels:
        notes.append(f"Subjects with no observation are left out: {listing(unobserved)}.")
    return records.take(order[keep[order]], *notes)


def _refuse_bad_rows(source: str, records: Records) -> None:
    columns = records.columns
    evid = _evid(columns)
    doses = _doses(columns)
    amount = _filled(columns, "AMT")
    rate = _filled(columns, "RATE")
    interval = _filled(columns, "II")
    addl = _filled(columns, "ADDL")
    steady = _filled(columns, "SS")
    censored = _filled(columns, "CENS")

    def empty(name: str) -> Mask:
        return (
            np.isnan(columns[name].values) if name in columns else np.zeros(len(evid), dtype=bool)
        )

    constant_infusion = (steady > 0) & (amount == 0) & (rate != 0)
    lacks_amount = empty("AMT") | ("AMT" not in columns)
    faults = {
        "TIME is missing in rows {}. Fill it in, or remove the rows": empty("TIME"),
        "EVID is missing in rows {}. Fill it in, or remove the rows": empty("EVID"),
        "EVID is not an event that nlmixr2 knows in rows {}": ~np.isin(evid, range(8)) & ~doses,
        "MDV is neither 0 nor 1 in rows {}": ~np.isin(_filled(columns, "MDV"), (0, 1)),
        "CENS is not 0, 1 or -1 in rows {}": ~np.isin(censored, (-1, 0, 1)),
        "the doses in rows {} have no AMT": doses & lacks_amount & ~constant_infusion,
        "AMT is negative in rows {}. Correct or empty it": np.isin(evid, (1, 4)) & (amount < 0),
        "rows {} have an AMT, but an EVID that is no dose. Correct one of them":
            ~doses & (amount > 0),
        "rows {} have SS but no II. Give the dosing interval":
            doses & (steady > 0) & (interval <= 0) & ~constant_infusion,
        "SS is not 0, 1 or 2 in rows {}": doses & ~np.isin(steady, (0, 1, 2)),
        "ADDL is not a count of doses in rows {}": doses & ((addl < 0) | (addl % 1 != 0)),
        "RATE is negative, but not -1 or -2, in rows {}":
            doses & (rate < 0) & ~np.isin(rate, (-1, -2)),
        "rows {} have both a RATE and a DUR. Keep one":
            doses & (rate != 0) & (_filled(columns, "DUR") != 0),
        "rows {} have ADDL but no II. Give the interval": doses & (addl > 0) & (interval <= 0),
        "rows {} have SS or ADDL, which rxode2 ignores with such an EVID. Use EVID 1 and CMT":
            (evid >= 100) & ~_classic_boluses(columns) & ((steady > 0) | (addl > 0)),
    }  # fmt: skip
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"{source}: {fault.format(listing(records.row_numbers[rows]))}.")


def _refuse_bad_times(source: str, records: Records) -> None:
    """Refuses a TIME that falls with no reset, or that never changes within subjects."""
    columns = records.columns
    subjects = records.subjects.codes
    step = np.diff(columns["TIME"].values)
    within = np.diff(subjects) == 0
    is_reset = np.isin(_evid(columns)[1:], (3, 4))
    if len(rows := records.row_numbers[1:][within & (step < 0) & ~is_reset]):
        raise InputError(
            f"{source}: TIME falls within a subject in rows {listing(rows)}, with no reset (EVID 3 "
            "or 4). If it is the hour of the day, or the time after a dose, give the time since "
            "the subject's first row. If the rows are only out of order, sort them by ID and TIME."
        )
    moves = np.bincount(subjects[1:], within & (step != 0), subjects.max() + 1) > 0
    sampled = np.bincount(subjects, observed(columns)) > (4 if "DVID" in columns else 2)
    if len(rows := records.row_numbers[(~moves & (sampled | ~moves.any()))[subjects]]):
        raise InputError(
            f"{source}: TIME never changes within the subjects of rows {listing(rows)}. Give the "
            "time since each subject's first row."
        )


def refuse_other_compartments(
    source: str, records: Records, columns: Mapping[str, Column], states: Sequence[str]
) -> None:
    """Refuses a dose into a CMT that the model lacks. rxode2 would put it nowhere, and go on."""
    doses = _doses(columns)
    # A model with no compartments can still read its doses, through dose() or tad().
    if (given := columns.get("CMT")) is None or not states:
        return
    if given.levels is None:
        known = np.isin(np.nan_to_num(given.values), range(len(states) + 1))
    else:
        known = np.isin(given.values, [i for i, name in enumerate(given.levels) if name in states])
    if len(rows := records.row_numbers[doses & ~known]):
        places = listing(f"{number} ({name})" for number, name in enumerate(states, 1))
        raise InputError(
            f"{source}: the doses in rows {listing(rows)} go into a CMT that the model lacks. "
            f"Its compartments are: {places}."
        )


def renumbered(data: Mapping[str, Column], numbered: int, peripherals: int) -> Column:
    """CMT for a linCmt() model that has been written out as ODEs.

    Endpoints are numbered after the compartments, and linCmt() does not count its peripheral ones.
    """
    if (cmt := data["CMT"]).levels is not None:
        return cmt
    return Column(cmt.values + peripherals * (~_doses(data) & (cmt.values > numbered)))
