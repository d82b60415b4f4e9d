"""A search's values as the rows of its output tables."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from covstep.rules.best_subset import criterion
from covstep.rules.comparison import Comparison, Step
from covstep.rules.effects import Space
from covstep.rules.fit import Fit
from covstep.rules.methods import Trace

Row = dict[str, Any]

# Each table's columns and their types. "Int64" is an integer that may be missing.
SCHEMAS: dict[str, dict[str, str]] = {
    "comparisons": {
        "step": "int64", "direction": "str", "effect": "str", "given": "str",
        "loglik_without": "float64", "loglik_with": "float64", "statistic": "float64",
        "df": "Int64", "p_value": "float64", "decision": "str", "reason": "str",
        "level": "float64", "log10_p": "float64", "predicted": "float64",
    },
    "fits": {
        "effects": "str", "loglik": "float64", "parameters": "Int64", "status": "str",
        "observations": "Int64", "tolerance": "float64", "records": "str", "likelihood": "str",
        "random_effects": "str", "reason": "str", "flags": "str", "retries": "str",
    },
    "subsets": {
        "size": "int64", "effects": "str", "loglik": "float64", "aic": "float64", "bic": "float64",
    },
    "predictions": {"given": "str", "effect": "str", "statistic": "float64", "df": "int64"},
    "estimates": {
        "model": "str", "name": "str", "kind": "str", "value": "float64", "se": "float64",
        "estimated": "bool", "effect": "str", "shrinkage": "float64",
    },
    "contrasts": {
        "effect": "str", "label": "str", "value": "float64", "low": "float64", "high": "float64",
        "scale": "str",
    },
    "random_effects": {
        "model": "str", "group": "str", "level": "str", "term": "str", "value": "float64",
    },
    "residuals": {
        "row": "int64", "subject": "str", "observed": "float64", "population": "float64",
        "individual": "float64", "residual": "float64", "standardised": "float64",
    },
    "subjects": {"subject": "str", "covariate": "str", "value": "float64", "level": "str"},
    "methods": {
        "method": "str", "selected": "str", "loglik": "float64", "complete": "str",
        "not_run": "str",
    },
    "stability_replicates": {
        "replicate": "int64", "status": "str", "selected": "str", "fits": "int64", "reason": "str",
        "scheme": "str",
    },
    "stability_effects": {
        "effect": "str", "in_final_model": "bool", "count": "int64", "frequency": "float64",
        "low": "float64", "high": "float64",
    },
    "stability_models": {"effects": "str", "count": "int64", "frequency": "float64"},
    "stability_pairs": {
        "first": "str", "second": "str", "both": "float64", "only_one": "float64",
        "neither": "float64", "correlation": "float64",
    },
}  # fmt: skip


@dataclass(frozen=True)
class StepTable:
    number: int
    direction: str
    level: float | None
    rows: tuple[Row, ...]
    """As in comparisons.csv."""


def step_table(step: Step, space: Space) -> StepTable:
    rows = tuple(_comparison_row(step, row, space) for row in step.comparisons)
    return StepTable(step.number, step.direction, step.level, rows)


def _comparison_row(step: Step, comparison: Comparison, space: Space) -> Row:
    test = comparison.test
    row: Row = {
        "step": step.number,
        "direction": step.direction,
        "effect": comparison.effect,
        "given": space.label(comparison.given),
        "decision": comparison.decision,
        "reason": comparison.reason,
        "level": step.level,
        "predicted": comparison.prediction.statistic if comparison.prediction else None,
    }
    if test:
        row |= {"loglik_without": test.smaller.loglik, "loglik_with": test.larger.loglik}
    if test and test.decided:
        row |= {"statistic": test.statistic, "df": test.df, "p_value": math.exp(test.log_p)}
        row["log10_p"] = test.log_p / math.log(10)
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
        }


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
    guesses = {(row.given, row.effect): row.prediction for row in rows if row.prediction}
    for (given, effect), guess in guesses.items():
        yield {"given": space.label(given), "effect": effect, **vars(guess)}


def format_p(log10_p: float | None) -> str:
    """From the logarithm, so that it is right where p itself underflows."""
    if log10_p is None or math.isnan(log10_p):
        return ""
    if log10_p > -4:
        return f"{10**log10_p:#.3g}"
    exponent = math.floor(log10_p + 0.0021)
    return f"{10 ** (log10_p - exponent):.1f}e{exponent}"


def format_number(value: float | None, spec: str = ".4g") -> str:
    return "" if value is None or value != value else format(value, spec)
