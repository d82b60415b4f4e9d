"""A statsmodels MixedLM, or its result, as a formula and its data."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter import InputError, Study, Table
from covstep.adapter.toolkit import Name, deparse
from covstep_shared.formula.given import GivenFit, LinearPredictor, RandomTerm

_CUT = (
    'Under missing="drop" a MixedLM keeps only its formula\'s columns, so pass the whole DataFrame '
    "as data=. Its own data"
)
_AS_PYTHON = (
    "Was the data changed after the fit? Else statsmodels ran the formula as Python, where "
    "(a > 0) + (b > 0) is not what it is in R: compute its transforms as columns, and name those"
)


def is_statsmodels(model: object) -> bool:
    module = sys.modules.get("statsmodels.regression.mixed_linear_model")
    return bool(module and isinstance(getattr(model, "model", model), module.MixedLM))


def _records(model: Any, study: Study) -> tuple[pd.DataFrame, list[str]]:
    """The rows that the model was made from, in its order, and a note if any are left out."""
    if study.data.path is not None:
        raise InputError("A MixedLM brings its own data. Give no path, or give a DataFrame.")
    frame = model.data.frame if study.frame is None else study.frame
    used = model.data.row_labels
    if frame.index.equals(used):
        return frame.copy(deep=False), []
    if not frame.index.is_unique or not used.isin(frame.index).all():
        raise InputError(
            "The rows that this MixedLM used cannot be found in the data by their index. Make the "
            "model again after data = data.reset_index(drop=True)."
        )
    lost = len(frame) - len(used)
    return frame.loc[used], [f"{lost:,} rows that the MixedLM did not use are left out."]


def _column_name(frame: pd.DataFrame, values: Any, preferred: str) -> str:
    """The column of `frame` that has these values, as a formula names it. It is added if need be.

    statsmodels keeps the random part of a model only as arrays.
    """
    for name in sorted(frame.columns, key=lambda name: name != preferred):
        if isinstance(name, str) and np.array_equal(frame[name].to_numpy(), values):
            return deparse(Name(name))
    while preferred in frame.columns:
        preferred += "_"
    frame[preferred] = values
    return deparse(Name(preferred))


def _terms(frame: pd.DataFrame, matrix: Any, names: Any) -> str:
    """The left side of a random term with these columns."""
    slopes = [_column_name(frame, x, name) for x, name in zip(matrix.T, names) if (x != 1).any()]
    return " + ".join(["1" if len(slopes) < matrix.shape[1] else "0", *slopes])


def _random_effects(given: Any, frame: pd.DataFrame, group: str) -> Iterator[RandomTerm]:
    """The terms of `re_formula`: one, or one for each effect if they may not correlate."""
    model = getattr(given, "model", given)
    if not model.k_re:
        return
    # A fit with `free` holds some covariances at exactly zero.
    covariance = np.asarray(getattr(given, "cov_re", np.ones((model.k_re, model.k_re))))
    is_zero = covariance[np.triu_indices(model.k_re, 1)] == 0
    if is_zero.any() and not is_zero.all():
        raise InputError("This MixedLM fixes some covariances at zero. Write it as a formula.")
    bar = "||" if is_zero.any() else "|"
    text = f"({_terms(frame, model.exog_re, model.data.exog_re_names)} {bar} {group})"
    codes = np.unique(model.groups, return_inverse=True)[1]
    z = np.asarray(model.exog_re, dtype=float)
    effects = np.arange(model.k_re)
    for block in effects[:, None] if is_zero.any() else [effects]:
        yield RandomTerm(text, "us", codes, z[:, block], covariance[np.ix_(block, block)])


def _variance_components(given: Any, frame: pd.DataFrame, group: str) -> Iterator[RandomTerm]:
    """The terms of `vc_formula`, each as a factor that is nested in the groups."""
    model = getattr(given, "model", given)
    groups = np.unique(model.groups, return_inverse=True)[1]
    variances = getattr(given, "vcomp", np.ones(len(model.exog_vc.names)))
    for name, matrices, variance in zip(model.exog_vc.names, model.exog_vc.mats, variances):
        levels = np.zeros(len(frame), dtype=int)
        values = np.zeros(len(frame))
        for label, matrix in zip(model.group_labels, matrices):
            dense = matrix.toarray() if hasattr(matrix, "toarray") else np.asarray(matrix)
            if ((dense != 0).sum(axis=1) > 1).any():
                raise InputError(
                    f"The variance component {name} shares one variance among overlapping columns, "
                    "which lme4's notation cannot say."
                )
            rows = model.row_indices[label]
            levels[rows] = np.abs(dense).argmax(axis=1)
            values[rows] = dense.sum(axis=1)
        within = f":{_column_name(frame, levels, name)}" if levels.any() else ""
        text = f"({_terms(frame, values[:, None], [f'{name}_value'])} | {group}{within})"
        codes = groups * (levels.max() + 1) + levels
        yield RandomTerm(text, "us", codes, values[:, None], np.array([[variance]]))


def translate(given: Any, study: Study) -> tuple[str, Table, GivenFit]:
    """The formula, the model's own records, and what it made of them."""
    model = getattr(given, "model", given)
    if not isinstance(getattr(model, "formula", None), str):
        raise InputError("This MixedLM was made from arrays. Make it with MixedLM.from_formula.")
    free = getattr(given, "freepat", None)
    if free is not None and not np.append(np.diag(free.cov_re), free.vcomp).all():
        raise InputError("This MixedLM fixes a variance, which covstep would estimate.")
    frame, notes = _records(model, study)
    named = f"{model.formula} {model.data.exog_re_names}"
    was_cut = study.frame is None and sum(str(name) not in named for name in frame.columns) <= 1

    group = _column_name(frame, model.groups, "Group")
    effects = list(_random_effects(given, frame, group))
    components = list(_variance_components(given, frame, group))
    # The terms of a || share one text.
    bars = [term.text for term in (*effects[:1], *components)]

    method = getattr(given, "method", "")
    if method == "REML":
        notes.append(
            "The model was fitted by REML, which cannot compare fixed effects. The search uses ML."
        )
    table = replace(Table.from_frame(frame, _CUT if was_cut else "the data"), notes=tuple(notes))
    x = np.asarray(model.exog, dtype=float)
    coefficients = np.asarray(getattr(given, "fe_params", x[0]))
    fit = GivenFit(
        f"statsmodels' {model.formula!r}",
        response=np.asarray(model.endog, dtype=float),
        weights=np.ones(len(x)),
        offset=np.zeros(len(x)),
        mean=LinearPredictor(x, model.exog_names, x @ coefficients),
        random=[*effects, *components],
        loglik=float(given.llf) if method == "ML" else None,
        residual_variance=getattr(given, "scale", None),
        advice=_AS_PYTHON,
    )
    return " + ".join([model.formula, *bars]), table, fit
