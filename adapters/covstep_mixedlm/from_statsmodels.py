"""A statsmodels MixedLM, or its result, as a formula and its data."""

import sys
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter import InputError
from covstep_mixedlm.factors import column_factor


def is_statsmodels(model: object) -> bool:
    module = sys.modules.get("statsmodels.regression.mixed_linear_model")
    return bool(module and isinstance(getattr(model, "model", model), module.MixedLM))


def translate(given: Any, data: pd.DataFrame | None) -> tuple[str, pd.DataFrame, tuple[str, ...]]:
    model = getattr(given, "model", given)
    if not isinstance(getattr(model, "formula", None), str):
        raise InputError("This MixedLM was made from arrays. Make it with MixedLM.from_formula.")
    frame = model.data.frame if data is None else data
    if not frame.index.equals(model.data.row_labels):
        if not frame.index.is_unique or not model.data.row_labels.isin(frame.index).all():
            raise InputError("The data does not have the rows that this MixedLM was made from.")
        frame = frame.loc[model.data.row_labels]
    frame = frame.copy(deep=False)

    def column(values: Any, wish: str) -> str:
        """statsmodels keeps the random part only as arrays. Find each in the data, or add it."""
        for name in sorted(frame.columns, key=lambda name: name != wish):
            if isinstance(name, str) and np.array_equal(frame[name].to_numpy(), values):
                return column_factor(name).text
        while wish in frame.columns:
            wish += "_"
        frame[wish] = values
        return column_factor(wish).text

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

    note = "The model was fitted by REML, which cannot compare fixed effects. The search uses ML."
    notes = (note,) if getattr(given, "method", "") == "REML" else ()
    return " + ".join([model.formula, *bars]), frame, notes
