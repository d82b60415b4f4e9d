"""A model in full: written out as the user would, and run through plain nlmixr2."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pandas as pd

from covstep.adapter import Contrast, Estimate, Fit, Floats, Summary
from covstep_nlmixr2.export import Export
from covstep_nlmixr2.likelihood import Likelihood
from covstep_nlmixr2.population import Population
from covstep_nlmixr2.session import RError, RLost
from covstep_nlmixr2.spec import Spec, r_columns
from covstep_nlmixr2.terms import Term, offset

Z95 = 1.959964
AGREEMENT = 0.05


def summarise(
    likelihood: Likelihood, terms: Sequence[Term], fit: Fit, final: bool, limit: float
) -> Summary:
    spec, session = likelihood.spec, likelihood.spec.session
    export = Export(spec, terms, fit.warm["coefficients"])
    population, u = likelihood.population, np.array(fit.warm["u"])
    method = {"est": spec.estimation, "settings": spec.settings}
    etas, files, flags = np.array(fit.warm["etas"]), {}, []
    plain: dict[str, Any] = {}
    try:
        with session.limit(limit):
            source = export.source(population, u)
            if final:
                control = session.call("control_call", **method)
                files["final_model.R"] = export.model_file(source, control)
                files["analysis_data.csv"] = export.csv()
            # The covariance step leaves state behind in nlmixr2's C++ code.
            session.spoil()
            plain = session.call(
                "plain_fit",
                source=source,
                data=export.r_data(),
                etas=etas,
                row_column=export.row_column,
                keep=final,
                **method,
            )
    except (RError, RLost) as error:
        flags.append(f"nlmixr2 gave no standard errors, tables or fit object: {error}")
    if plain.get("rds"):
        files["final_fit.rds"] = plain["rds"]
    if plain and not abs(plain["loglik"] - fit.loglik) <= AGREEMENT:
        flags.append(
            f"plain nlmixr2 gives log likelihood {plain['loglik']:.3f} at these estimates, not "
            f"{fit.loglik:.3f}; some subject's etas may have more than one optimum"
        )

    covariance = pd.DataFrame()
    if found := plain.get("covariance"):
        covariance = pd.DataFrame(found["matrix"], found["names"], found["names"])
    thetas = {term: for_r["theta"] for term, for_r in zip(terms, export.terms)}
    return Summary(
        equations=tuple(plain.get("code", ())),
        estimates=tuple(_estimates(population, fit, thetas, covariance, plain)),
        contrasts=tuple(_contrasts(spec, fit, thetas, covariance, population.for_r(u)["thetas"])),
        random_effects=_random_effects(likelihood, etas),
        residuals=_residuals(spec, plain.get("table"), export.row_column),
        flags=tuple(flags),
        files=files,
    )


def _estimates(
    population: Population,
    fit: Fit,
    thetas: Mapping[Term, str],
    covariance: pd.DataFrame,
    plain: Mapping[str, Any],
) -> Iterator[Estimate]:
    errors = dict(zip(covariance.index, np.sqrt(np.abs(np.diag(covariance))).tolist()))
    values = fit.estimates
    for index, name in enumerate(population.theta_names):
        free = index in population.free
        if name in plain.get("occasion_thetas", ()):
            yield Estimate(name, values[name] ** 2, "variance", estimated=free)
        else:
            residual = name in plain.get("residual_thetas", ())
            se = errors.get(name, errors.get(name.removeprefix("tv.")))
            yield Estimate(name, values[name], "residual" if residual else "fixed", se, free)
    for term, name in thetas.items():
        free = term.fixed is None
        yield Estimate(name, values[term.key], "fixed", errors.get(name), free, term.effect)
    names, spreads = population.eta_names, np.std(fit.warm["etas"], axis=0, ddof=1)
    for name, spread, fixed in zip(names, spreads, population.etas_fixed):
        if not name.startswith("rx."):
            shrinkage = float(1 - spread / np.sqrt(values[name]))
            yield Estimate(name, values[name], "variance", estimated=not fixed, shrinkage=shrinkage)
    for i, j in population.covariances():
        r = values[f"({names[j]},{names[i]})"] / np.sqrt(values[names[i]] * values[names[j]])
        yield Estimate(f"cor({names[j]}, {names[i]})", float(r), "correlation")


def _contrasts(
    spec: Spec,
    fit: Fit,
    thetas: Mapping[Term, str],
    covariance: pd.DataFrame,
    base_thetas: Mapping[str, float],
) -> Iterator[Contrast]:
    for group in dict.fromkeys(term.group for term in thetas):
        terms = [term for term in thetas if term.group == group]
        first, slot = terms[0], spec.slots[terms[0].parameter]
        if first.form == "factor":
            at = np.array([term.reference for term in terms])
            labels = [str(term.level) for term in terms]
        else:
            at = np.percentile(spec.records.by_subject(first.covariate), [5, 95])
            labels = [f"{x:.4g} ({p}th percentile)" for x, p in zip(at, (5, 95))]
        columns = [term.column(at) for term in terms]
        centre, slopes = offset(terms, slot, columns, [fit.estimates[t.key] for t in terms])
        # The delta method on the slot's scale, so that a ratio's interval stays positive.
        names, margin = [thetas[term] for term in terms], np.full(len(at), np.nan)
        if set(names) <= set(covariance.index):
            block = covariance.loc[names, names].to_numpy()
            margin = Z95 * np.sqrt(np.einsum("ak,ab,bk->k", slopes, block, slopes))
        offsets = np.array([centre, centre - margin, centre + margin])
        scale, values = _as_ratios(spec, first.parameter, base_thetas, offsets)
        for label, (value, *ends) in zip(labels, values.T.tolist()):
            low, high = sorted(ends) if np.isfinite(ends).all() else (None, None)
            text = f"{first.parameter}: {first.covariate} = {label}"
            yield Contrast(first.effect, text, value, low, high, scale)


def _as_ratios(
    spec: Spec, name: str, thetas: Mapping[str, float], offsets: Floats
) -> tuple[Literal["ratio", "difference"], Floats]:
    slot = spec.slots[name]
    if slot.scale == "log":
        return "ratio", np.exp(offsets)
    with suppress(RError, RLost):
        typical = {
            key: float(np.nanmedian(column)) if isinstance(column, np.ndarray) else column[0]
            for key, column in r_columns(spec.data).items()
            if key == "TIME" or key in spec.symbols
        }
        reference, *values = spec.session.call(
            "parameter_values",
            source=spec.source,
            name=name,
            slot=slot.for_r(),
            thetas=dict(thetas),
            data=typical,
            offsets=np.append(0.0, offsets),
        )
        moved = np.reshape(values, offsets.shape)
        if reference and not (moved / reference <= 0).any():
            return "ratio", moved / reference
        return "difference", moved - reference
    return "difference", offsets


def _random_effects(likelihood: Likelihood, etas: Floats) -> pd.DataFrame:
    labels = np.array(likelihood.spec.records.subjects.labels())[likelihood.first_rows]
    names = likelihood.population.eta_names
    frames = [
        pd.DataFrame({"group": "ID", "level": labels, "term": name, "value": values})
        for name, values in zip(names, etas.T)
        if not name.startswith("rx.")
    ]
    return (
        pd.concat(frames) if frames else pd.DataFrame(columns=["group", "level", "term", "value"])
    )


def _residuals(
    spec: Spec, table: Mapping[str, Floats] | None, row_column: str
) -> pd.DataFrame | None:
    if not table or not {row_column, "DV", "PRED", "IPRED", "IRES", "IWRES"} <= set(table):
        return None
    columns = {name: values[:, 0] for name, values in table.items()}
    rows = np.searchsorted(spec.records.row_numbers, columns[row_column])
    frame = pd.DataFrame(
        {
            "row": spec.records.row_numbers[rows],
            "subject": np.array(spec.records.subjects.labels())[rows],
            "observed": columns["DV"],
            "population": columns["PRED"],
            "individual": columns["IPRED"],
            "residual": columns["IRES"],
            "standardised": columns.get("CWRES", columns["IWRES"]),
        }
    )
    return frame.dropna(subset="observed")
