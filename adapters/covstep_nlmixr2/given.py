"""The base model, held against the nlmixr2 fit that the user gave."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from covstep.adapter import Floats, InputError, Study, Table, listing
from covstep.adapter.toolkit import read_as_it_is
from covstep_nlmixr2.model import events, times
from covstep_nlmixr2.optimise.starts import from_initial_values
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.attempts import FAILURES
from covstep_shared.r.frames import from_r_columns

_FOR_EACH_SUBJECT = 0.005
"""The difference in OFV that is allowed, since an engine stops its search for the etas early."""
_LEAST = 0.5
"""What is allowed however few the subjects are."""


def allowed_difference(spec: Spec) -> float:
    return max(_LEAST, _FOR_EACH_SUBJECT * (int(spec.engine.subjects[-1]) + 1))


def check(study: Study, model: Mapping[str, Any], spec: Spec, table: Table) -> list[str]:
    """Refuse data that is not the fit's own. Any other difference is explained in a note."""
    fit = model["fit"]
    engine = spec.engine
    same_method = not (study.model.keys() & {"estimation", "control"})
    if fit["ofv"] is None or not same_method:
        return []
    try:
        with engine.session.limit(spec.time_limit(None)), np.errstate(all="ignore"):
            surface = spec.surface(spec.layout(()))
            ours = float(surface.at(from_initial_values(surface)[0]).value.total)
    except FAILURES as error:
        return [f"covstep cannot evaluate the given fit at its own estimates: {error}."]
    if abs(ours - fit["ofv"]) <= allowed_difference(spec):
        return []

    gap = (
        f"At the given fit's estimates covstep's OFV is {ours:.2f}, and its own is {fit['ofv']:.2f}"
    )
    own = times.elapsed(Table.from_frame(from_r_columns(fit["data"]), "the fit's own data"))
    names = [*events.RESERVED, *model["covariates"]]
    if changed := list(_changes(own, table.before_ignore, names)):
        raise InputError(
            f"{gap}. It was not fitted to {table.source} as it is now: {listing(changed)}. To "
            "search this data, give the model in place of the fit: fit$finalUi."
        )
    if table.ignored or len(np.unique(engine.subjects)) < len(set(own.cells(own.find("ID")))):
        return [f"{gap}, on the records that the plan has not left out."]
    return [
        f"{gap}, on the same data. The search uses covstep's, which it has checked: see the "
        "diagnostic on confirmation, and the hazards of nlmixr2 in the manual."
    ]


def _changes(own: Table, table: Table, names: list[str]) -> Iterator[str]:
    """How the data in `table` differ from the fit's `own`, in the columns `names`."""
    sizes = len(own.row_numbers), len(table.row_numbers)
    if sizes[0] != sizes[1]:
        yield f"it had {sizes[0]:,} rows, not {sizes[1]:,}"
        return
    orders = [np.argsort(_values(one, "ID"), kind="stable") for one in (own, table)]
    for name in names:
        if bool(own.matches(name)) != bool(table.matches(name)):
            yield f"only one of the two has {name}"
        elif own.matches(name):
            before, now = (_values(one, name)[order] for one, order in zip((own, table), orders))
            if not np.allclose(before, now):
                yield f"{name} differs"


def _values(table: Table, name: str) -> Floats:
    """A column as numbers, in which an empty cell is as good as 0."""
    column = read_as_it_is(table, name)
    numbers = column.numbers()
    return np.nan_to_num(column.values if numbers is None else numbers)
