"""The analysis set, and the columns of it that the model reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from covstep.adapter import (
    Column,
    Floats,
    InputError,
    Ints,
    Records,
    Study,
    Table,
    listing,
    select_records,
    suggestion,
)
from covstep_nlmixr2.effects import requests
from covstep_nlmixr2.model import events
from covstep_nlmixr2.model.regimen import MODELLED_DURATION, MODELLED_RATE
from covstep_nlmixr2.optimise.population import Eta
from covstep_nlmixr2.optimise.residuals import Endpoint
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import Session


def _in_base(model: Mapping[str, Any]) -> list[str]:
    """The columns, other than dosing ones, that the base model reads."""
    names = (*model["covariates"], *model["occasions"])
    return [name for name in names if name.upper() not in events.RESERVED]


def readers(model: Mapping[str, Any]) -> dict[str, Callable[[Records], Column]]:
    """By name, the function that makes each covariate column of the base model from records."""
    used = (name for name in _in_base(model) if name in (*model["symbols"], *model["occasions"]))
    return {
        **{name: partial(_indicator, **how) for name, how in dict(model["indicators"]).items()},
        **{name: partial(_numbers, name, only_groups=name in model["occasions"]) for name in used},
    }


def read_records(
    study: Study,
    table: Table,
    model: Mapping[str, Any],
    wanted: Sequence[requests.EffectRequest],
    session: Session,
    given: Mapping[str, Column] | None = None,
) -> tuple[Records, dict[str, Column]]:
    """The analysis set, and those of its columns that the model reads.

    A translated control stream has `given` its events, and any other column that the table lacks.
    """
    in_base = [name for name in _in_base(model) if name not in (given or ())]
    candidates = [request.covariate for request in wanted]
    if given is None:
        event_columns = events.read_events(table, [*in_base, *candidates], study.data)
    else:
        event_columns = dict(given)
        for name in (n for n in candidates if n.upper() in events.RESERVED and n.upper() != "TIME"):
            raise InputError(
                f"The covariate {name} has the name of an event column. Copy it under [data]: "
                f'derive = {{ {name}_COPY = "{name}" }}.'
            )
    records = select_records(
        table,
        study.data,
        groups=["ID"],
        covariates=[*in_base, *candidates],
        events=event_columns,
        categorical=[w.covariate for w in wanted if w.by_name and w.forms[0].has_levels],
        stratify_by=study.stratify_by,
    )
    records = events.checked_events(table, records, given is None)
    data = events.explicit(records.columns, event_columns)
    modelled = {MODELLED_RATE: "rate", MODELLED_DURATION: "dur"} if "RATE" in data else {}
    for code, function in modelled.items():
        rows = records.row_numbers[data["RATE"].values == code]
        if len(rows) and function not in model["modelled"]:
            raise InputError(
                f"{table.source}: RATE is {code} in rows {listing(rows)}, which asks for the "
                f"model's {function}(), and it has none."
            )
    data |= {name: read(records) for name, read in readers(model).items()}
    if given is not None:
        return records, data
    if undefined := session.call("outside_domain", source=model["source"], data=r_columns(data)):
        rows = records.row_numbers[np.array(undefined["rows"]) - 1]
        raise InputError(
            f"The model's {undefined['code']} is undefined in rows {listing(rows)} of "
            f"{table.source}. Correct the covariate, or add its value to `missing_codes` if it "
            "means missing."
        )
    return records, data


def endpoint_indices(
    source: str,
    records: Records,
    data: Mapping[str, Column],
    endpoints: Sequence[Endpoint],
    numbers: Floats,
) -> Ints:
    """By record, the index of its endpoint. `numbers` are rxode2's, by observation.

    Refuses an observation that belongs to none, or that its endpoint's transform cannot take.
    """
    rows = np.flatnonzero(data["EVID"].values == 0)
    indices = np.zeros(len(records), dtype=np.intp)
    if len(endpoints) > 1:
        if len(lost := records.row_numbers[rows[~(numbers > 0)]]):
            raise InputError(
                f"{source}: rows {listing(lost)} belong to none of the model's endpoints "
                f"({listing(end.name for end in endpoints)}). Check their DVID or CMT."
            )
        indices[rows] = numbers - 1
    for number, end in enumerate(endpoints):
        own = rows[indices[rows] == number]
        y = data["DV"].values[own]
        is_log = end.transform in ("lnorm", "boxCox")
        with np.errstate(all="ignore"):
            outside = ~np.isfinite(end.transformed(y, 0.5)[0]) | (is_log & (y <= 0))
        if outside.any():
            raise InputError(
                f"{source}: DV in rows {listing(records.row_numbers[own[outside]])} lies outside "
                f"the range of {end.transform}. Empty it, or mark it as censored at its limit."
            )
    return indices


def by_occasion(
    etas: Sequence[Eta], data: Mapping[str, Column]
) -> tuple[list[Eta], dict[str, Column]]:
    """The etas with a copy for each occasion, and the columns that number those occasions."""
    counted = list(etas)
    columns = {}
    for index, eta in enumerate(etas):
        if eta.occasion:
            levels, codes = np.unique(data[eta.occasion].values, return_inverse=True)
            counted[index] = replace(eta, copies=len(levels))
            columns[f"covstepOccasion{index + 1}"] = Column(codes.astype(float) + 1)
    return counted, columns


def _indicator(records: Records, column: str, level: str) -> Column:
    """1 where a text column has `level`, for a model that compares the two."""
    given = records.columns[column]
    if given.levels is None:
        raise InputError(f"The model compares {column} with text, but the column holds numbers.")
    if level not in given.levels and level.casefold() in map(str.casefold, given.levels):
        raise InputError(
            f"The model compares {column} with {level!r}. {suggestion(level, given.levels)}"
        )
    return Column((np.array(given.levels) == level)[given.codes].astype(float))


def _numbers(name: str, records: Records, only_groups: bool) -> Column:
    """A column as numbers. Text is allowed only if it `only_groups` records into occasions."""
    column = records.columns[name]
    if (numbers := column.numbers()) is None and not only_groups:
        raise InputError(
            f"The model computes with {name}, which holds text ({listing(column.levels or ())}); "
            "nlmixr2 would use arbitrary level codes. Recode it as numbers, or compare it with "
            "text in the model."
        )
    return Column(column.values + 1 if numbers is None else numbers)
