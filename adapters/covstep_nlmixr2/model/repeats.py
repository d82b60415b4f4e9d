"""Doses that have a row each, folded into ADDL, so that their number costs the search nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from covstep.adapter import Column, Floats, Ints
from covstep_nlmixr2.model.regimen import Mask, Regimen, changes

WORTHWHILE = 2000
"""Unless it saves this many rows, the user's records are left as they are."""
_SAME_INTERVAL = 1e-11
_DOSING = ("AMT", "CMT", "RATE", "DUR")


def folded(
    data: Mapping[str, Column], regimen: Regimen, covariates: Iterable[Column]
) -> tuple[Ints, dict[str, Column]]:
    """The rows that are kept, and their columns, with ADDL and II in place of the others."""
    gaps = np.diff(regimen.time, prepend=0)
    is_dropped = _repeats(data, regimen, gaps, [column.values for column in covariates])
    if is_dropped.sum() < WORTHWHILE:
        return np.arange(len(gaps)), dict(data)
    kept = np.flatnonzero(~is_dropped)
    counts = np.diff(kept, append=len(gaps)) - 1
    intervals = (regimen.time[kept + counts] - regimen.time[kept]) / np.maximum(counts, 1)
    columns = {name: replace(column, values=column.values[kept]) for name, column in data.items()}
    columns["ADDL"] = Column(np.where(counts, counts, regimen.additional[kept]))
    columns["II"] = Column(np.where(counts, intervals, regimen.interval[kept]))
    return kept, columns


def _repeats(
    data: Mapping[str, Column], regimen: Regimen, gaps: Floats, covariates: list[Floats]
) -> Mask:
    """The rows that give the dose of the row before again, after the same interval as that one."""
    is_single = (regimen.evid == 1) & (regimen.steady == 0) & (regimen.additional == 0)
    covariates_change = changes(covariates, regimen.first)
    doses = [np.nan_to_num(data[name].values) for name in _DOSING if name in data]
    follows = is_single & np.roll(is_single, 1) & (gaps > 0) & ~changes(doses, covariates_change)
    is_regular = np.abs(gaps - np.roll(gaps, 1)) < _SAME_INTERVAL
    # A row is needed to mark where its covariates end, or that it comes before a simultaneous one.
    is_needed = np.roll((covariates_change | (gaps == 0)) & ~regimen.first, -1)
    return np.asarray(follows & (is_regular | ~np.roll(follows, 1)) & ~is_needed)
