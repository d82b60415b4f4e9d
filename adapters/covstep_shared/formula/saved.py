"""A fit of lme4 or glmmTMB, read from its .rds file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from covstep.adapter import InputError, Study, Table
from covstep.adapter.toolkit import deparse, parse
from covstep_shared.formula.given import GivenFit, LinearPredictor, RandomTerm
from covstep_shared.formula.matching import rows_of_fit
from covstep_shared.r.frames import from_r_columns
from covstep_shared.r.session import RError, RLost, Session


@dataclass(frozen=True)
class SavedFit:
    """A saved fit's model, its answer, and the data to search."""

    model: Mapping[str, str | None]
    """Keys of `[model]`."""
    kind: str
    """Its class in R."""
    by_reml: bool
    given: GivenFit
    own_table: Table
    """Its own records in its own order, before `ignore`."""
    table: Table
    """The records to search: the fit's, in the data's order, after `ignore`."""


def read_saved(study: Study, file: Path, session: Session) -> SavedFit:
    """Reads the fit in R, and finds its records in the data."""
    path = study.file(file)
    try:
        saved = session.call("describe", path=str(path.resolve()))
    except (RError, RLost) as error:
        raise InputError(f"The fit in {file.name} cannot be used: {error}.") from None
    frame = from_r_columns(saved["frame"], keep_order=True)
    shaped = study.table(from_r_columns(saved["data"]))
    if saved["lacks_data"] and study.frame is None and study.data.path is None:
        shaped = replace(shaped, source="the fit (its data frame was not found: give the data too)")
    pinned = {deparse(parse(written)): learnt for written, learnt in saved["pinned"] or ()}
    whole = replace(shaped.before_ignore, pinned=pinned)
    rows = rows_of_fit(frame, whole, [saved["rows"][:, 0], saved["row_names"][:, 0]])

    own = whole.take(rows)
    for name in filter(own.matches, map(str, frame)):
        own = own.with_column(name, frame[name])
    searched = np.flatnonzero(np.isin(own.row_numbers, shaped.row_numbers))
    if not len(searched):
        raise InputError(f"{shaped.source}: `ignore` leaves none of the fit's records.")
    table = own.take(searched[np.argsort(own.row_numbers[searched])])
    notes = [*shaped.notes]
    if unused := len(shaped.row_numbers) - len(searched):
        notes.append(f"{unused:,} rows that the given fit did not use are left out.")
    if saved["by_reml"]:
        notes.append(
            "The given fit is by REML, which cannot compare fixed effects. The search uses ML."
        )
    if saved["nodes"] != 1:
        notes.append("The given fit's nAGQ is not used: every fit is by Laplace.")
    table = replace(table, notes=tuple(notes), ignored=shaped.ignored)
    return SavedFit(
        saved["model"], saved["kind"], saved["by_reml"], _given(saved["parts"]), own, table
    )


def _given(parts: Mapping[str, Any]) -> GivenFit:
    def predictor(key: str) -> LinearPredictor | None:
        own = parts.get(key)
        return LinearPredictor(own["x"], own["names"], own["values"][:, 0]) if own else None

    random = [
        RandomTerm(
            t["text"], t["structure"], t["codes"][:, 0].astype(np.intp), t["z"], t["covariance"]
        )
        for t in parts["random"] or ()
    ]
    return GivenFit(
        "the given fit",
        response=parts["response"][:, 0],
        weights=parts["weights"][:, 0],
        offset=parts["offset"][:, 0],
        mean=predictor("mean"),
        random=random,
        loglik=parts["loglik"] if np.isfinite(parts["loglik"] or np.nan) else None,
        residual_variance=parts.get("residual_variance"),
        dispersion=predictor("dispersion"),
        inflation=predictor("inflation"),
    )
