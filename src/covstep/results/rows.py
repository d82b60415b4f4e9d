"""A search's values as the rows of its output tables."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from covstep.results.tables import Row
from covstep.rules.effects import Model, Space
from covstep.rules.fit import Fit
from covstep.rules.reference import Simulated, Stratum
from covstep.rules.steps import Comparison, Step, Trace
from covstep.rules.tests.criterion import criterion


@dataclass(frozen=True)
class StepTable:
    """One step, as observers get it."""

    number: int
    direction: str
    level: float | None
    rows: tuple[Row, ...]
    """As in comparisons.csv."""


def step_table(step: Step, space: Space) -> StepTable:
    rows = tuple(_comparison_row(step, row, space) for row in step.comparisons)
    return StepTable(step.number, step.direction, step.level, rows)


def _comparison_row(step: Step, comparison: Comparison, space: Space) -> Row:
    ratio = comparison.ratio
    row: Row = {
        "step": step.number,
        "direction": step.direction,
        "effect": comparison.effect,
        "given": space.label(comparison.given),
        "decision": comparison.decision,
        "reason": comparison.reason,
        "level": step.level,
        "stage": step.stage,
        "predicted": comparison.prediction.statistic if comparison.prediction else None,
    }
    if ratio:
        row |= {"loglik_without": ratio.smaller.loglik, "loglik_with": ratio.larger.loglik}
    if ratio and ratio.decided:
        row |= {"statistic": ratio.statistic, "df": ratio.df, "p_value": math.exp(ratio.log_p)}
        row |= {"log10_p": ratio.log_p / math.log(10), "test": (reference := ratio.reference).name}
        if ratio.df:
            row["critical_drop"] = step.test.critical_drop(ratio, step.level or 1.0)
        if isinstance(reference, Stratum):
            row |= vars(reference)
        elif isinstance(reference, Simulated):
            row["replicates"] = len(reference.drops)
    return row


def fit_rows(fits: Iterable[Fit], space: Space) -> Iterator[Row]:
    for fit in fits:
        yield {
            "effects": space.label(fit.model),
            "loglik": fit.loglik,
            "parameters": fit.parameters,
            "status": "failed" if fit.failure else "converged",
            "tolerance": fit.tolerance,
            **vars(fit.basis),
            "reason": fit.failure,
            "flags": "; ".join(fit.flags),
            "retries": "; ".join(fit.retries),
            "route": fit.route,
            "confirmation": fit.confirmation.text if fit.confirmation else "",
            **_strata(fit, space),
        }


def _strata(fit: Fit, space: Space) -> Row:
    """The cells of `units` and `residual_df`: one number for each of `effects`, in its order."""
    known = list(map(fit.strata.get, space.ordered(fit.model))) if fit.strata else []
    return {
        "units": " ".join([repr(float(one.units)) if one else "NA" for one in known]),
        "residual_df": " ".join([repr(float(one.residual_df)) if one else "NA" for one in known]),
    }


def simulation_rows(
    simulations: Mapping[tuple[Model, Model], Mapping[int, float | None]], space: Space
) -> Iterator[Row]:
    for (smaller, larger), drops in simulations.items():
        pair = {"given": space.label(smaller), "effect": space.label(larger - smaller)}
        yield from (
            {**pair, "replicate": number, "statistic": drop} for number, drop in drops.items()
        )


def subset_rows(trace: Trace, space: Space) -> Iterator[Row]:
    for fit in trace.subsets:
        yield {
            "size": len(fit.model),
            "effects": space.label(fit.model),
            "loglik": fit.loglik,
            "aic": criterion(fit, "aic", trace.base),
            "bic": criterion(fit, "bic", trace.base) if trace.base.basis.observations else None,
        }


def prediction_rows(trace: Trace, space: Space) -> Iterator[Row]:
    rows = (row for step in trace.steps for row in step.comparisons)
    predictions = {(row.given, row.effect): row.prediction for row in rows if row.prediction}
    for (given, effect), prediction in predictions.items():
        yield {"given": space.label(given), "effect": effect, **vars(prediction)}
