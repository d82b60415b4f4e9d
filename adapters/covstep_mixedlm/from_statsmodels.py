"""A statsmodels MixedLM, or its result, as a formula and its data."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter import InputError, Name, Study, Table, deparse
from covstep_mixedlm.spec import Spec

_CUT = (
    'Under missing="drop" a MixedLM keeps only its formula\'s columns, so pass the whole DataFrame '
    "as data=. Its own data"
)


def is_statsmodels(model: object) -> bool:
    module = sys.modules.get("statsmodels.regression.mixed_linear_model")
    return bool(module and isinstance(getattr(model, "model", model), module.MixedLM))


def _records(model: Any, study: Study) -> tuple[pd.DataFrame, list[str]]:
    """The rows that the model was made from, in its order."""
    if study.data.path is not None:
        raise InputError("A MixedLM brings its own data. Give no path, or give a DataFrame.")
    frame, used = model.data.frame if study.frame is None else study.frame, model.data.row_labels
    if frame.index.equals(used):
        return frame.copy(deep=False), []
    if not frame.index.is_unique or not used.isin(frame.index).all():
        raise InputError(
            "The rows that this MixedLM used cannot be found in the data by their index. Make the "
            "model again after data = data.reset_index(drop=True)."
        )
    lost = len(frame) - len(used)
    return frame.loc[used], [f"{lost:,} rows that the MixedLM did not use are left out."]


def translate(given: Any, study: Study) -> tuple[str, Table]:
    model = getattr(given, "model", given)
    if not isinstance(getattr(model, "formula", None), str):
        raise InputError("This MixedLM was made from arrays. Make it with MixedLM.from_formula.")
    frame, notes = _records(model, study)
    named = f"{model.formula} {model.data.exog_re_names}"
    was_cut = study.frame is None and sum(str(name) not in named for name in frame.columns) <= 1

    def column(values: Any, wish: str) -> str:
        """statsmodels keeps the random part only as arrays. Find each in the data, or add it."""
        for name in sorted(frame.columns, key=lambda name: name != wish):
            if isinstance(name, str) and np.array_equal(frame[name].to_numpy(), values):
                return deparse(Name(name))
        while wish in frame.columns:
            wish += "_"
        frame[wish] = values
        return deparse(Name(wish))

    def terms(matrix: Any, names: Any) -> str:
        slopes = [column(x, name) for x, name in zip(matrix.T, names) if (x != 1).any()]
        return " + ".join(["1" if len(slopes) < matrix.shape[1] else "0", *slopes])

    group, bars = column(model.groups, "Group"), []
    if model.k_re:
        # A fit with `free` holds some covariances at exactly zero.
        covariance = np.asarray(getattr(given, "cov_re", np.ones((model.k_re, model.k_re))))
        held = covariance[np.triu_indices(model.k_re, 1)] == 0
        if held.any() and not held.all():
            raise InputError("This MixedLM fixes some covariances at zero. Write it as a formula.")
        bar = "||" if held.any() else "|"
        bars.append(f"({terms(model.exog_re, model.data.exog_re_names)} {bar} {group})")
    for name, matrices in zip(model.exog_vc.names, model.exog_vc.mats):
        levels, values = np.zeros(len(frame), dtype=int), np.zeros(len(frame))
        for label, matrix in zip(model.group_labels, matrices):
            dense = matrix.toarray() if hasattr(matrix, "toarray") else np.asarray(matrix)
            if ((dense != 0).sum(axis=1) > 1).any():
                raise InputError(
                    f"The variance component {name} shares one variance among overlapping columns, "
                    "which lme4's notation cannot say."
                )
            rows = model.row_indices[label]
            levels[rows], values[rows] = np.abs(dense).argmax(axis=1), dense.sum(axis=1)
        within = f":{column(levels, name)}" if levels.any() else ""
        bars.append(f"({terms(values[:, None], [f'{name}_value'])} | {group}{within})")

    if getattr(given, "method", "") == "REML":
        notes.append(
            "The model was fitted by REML, which cannot compare fixed effects. The search uses ML."
        )
    table = replace(Table.from_frame(frame, _CUT if was_cut else "the data"), notes=tuple(notes))
    return " + ".join([model.formula, *bars]), table


def refuse_other_design(given: Any, spec: Spec) -> None:
    """statsmodels ran the formula as Python, where (a > 0) + (b > 0) is not what it is in R."""
    model, rows = getattr(given, "model", given), spec.records.row_numbers - 1
    ours, theirs = spec.w[:, list(spec.base)], np.asarray(model.exog, dtype=float)[rows]
    theirs = theirs / np.maximum(np.linalg.norm(theirs, axis=0), 1e-300)
    left = theirs - ours @ (ours.T @ theirs) / len(rows)
    same = np.abs(left).max(initial=0) < 1e-6 and np.linalg.matrix_rank(theirs) == ours.shape[1]
    # A transform such as a spline depends on its records, so fewer of them give other columns.
    if len(rows) == len(model.endog) and not (same and np.allclose(model.endog, spec.response)):
        raise InputError(
            f"Read as R reads it, {model.formula!r} on this data is not the model that statsmodels "
            "made. Compute its transforms as columns of the data, and name those."
        )
