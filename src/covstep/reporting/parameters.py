"""The parameter table, in the units that people think in."""

import math
from typing import Any

import numpy as np
from scipy.special import expit

from covstep.results.search_result import SearchResult

Row = dict[Any, Any]
_BACK = {"log": np.exp, "logit": expit}


def in_natural_units(row: Row, bootstrap: Row | None) -> Row:
    """A value, its intervals and its relative error. A log-normal variance is shown as a CV%."""
    value = row["value"]
    se = row["se"]
    scale = row["scale"]
    ends = {"low": row["low"], "high": row["high"]}
    ends |= {f"bootstrap_{key}": bootstrap and bootstrap[key] for key in ("low", "high")}
    relative = se / abs(value) if se and value else None
    is_cv = row["kind"] == "variance" and scale == "log"
    back: Any = _BACK.get(scale, float)
    if row["kind"] == "variance":
        back = _cv if is_cv else float
    if se and scale in _BACK and row["kind"] != "variance":
        relative = se * (1 if scale == "log" else 1 - expit(value))
    with np.errstate(over="ignore"):
        shown = {
            key: None if x is None else float(back(x))
            for key, x in {"value": value, **ends}.items()
        }
    return shown | {"relative_error": relative, "unit": "CV%" if is_cv else ""}


def _cv(variance: float) -> float:
    return 100 * math.sqrt(np.expm1(variance))


def condition_number(result: SearchResult) -> float | None:
    """The largest eigenvalue of the estimates' correlation matrix over the smallest."""
    matrix = result.table("covariance").iloc[:, 1:].to_numpy(dtype=float)
    if not matrix.size or not (matrix.diagonal() > 0).all():
        return None
    sizes = np.linalg.eigvalsh(matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal())))
    return float(sizes[-1] / sizes[0]) if sizes[0] > 0 else None
