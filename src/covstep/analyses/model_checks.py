"""Diagnostics of the final model itself: its estimates and its covariates."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from covstep.adapter.summary import Summary
from covstep.data.findings import few_subjects, products
from covstep.data.records import Records
from covstep.errors import listing
from covstep.results.search_result import Diagnostic
from covstep.rules.effects import Effect
from covstep.rules.steps import Trace

HIGH_SHRINKAGE = 0.3
HIGH_INFLATION = 5.0


def flags(trace: Trace, final: Summary) -> Iterator[Diagnostic]:
    """What the backend itself warns of."""
    for flag in trace.final.flags:
        yield Diagnostic("boundary", "attention", f"In the final model, {flag}.")
    for flag in final.flags:
        yield Diagnostic("final model", "attention", f"For the final model, {flag}.")


def standard_errors(trace: Trace, final: Summary) -> Iterator[Diagnostic]:
    """Those that are missing, or whose Wald statistic is far from the likelihood ratio's."""
    fixed = [e for e in final.estimates if e.kind == "fixed" and e.estimated]
    if missing := [e.name for e in fixed if not (e.se and math.isfinite(e.se))]:
        text = f"The final model has no standard error for {listing(missing)}."
        yield Diagnostic("standard errors", "attention", text)

    rows = (row for step in trace.steps for row in step.comparisons)
    last_tests = {row.effect: row.ratio for row in rows if row.ratio}
    effects = [estimate.effect for estimate in fixed]
    for estimate in fixed:
        test = last_tests.get(estimate.effect or "")
        if not estimate.se or estimate.null is None or not test or test.drop <= 2:
            continue
        # The two statistics test the same thing only for a lone coefficient, in this very model.
        is_alone = test.df == 1 and effects.count(estimate.effect) == 1
        if not is_alone or test.larger.model != trace.final.model:
            continue
        wald = ((estimate.value - estimate.null) / estimate.se) ** 2
        if not 0.1 < wald / test.drop < max(10.0, test.drop):
            text = (
                f"The standard error of {estimate.name} is implausible: its Wald statistic is "
                f"{wald:.3g}, but dropping it costs {test.drop:.3g}."
            )
            yield Diagnostic("standard errors", "attention", text)


def shrinkage(final: Summary) -> Iterator[Diagnostic]:
    for estimate in final.estimates:
        if estimate.shrinkage is not None and estimate.shrinkage > HIGH_SHRINKAGE:
            text = (
                f"Shrinkage of {estimate.name} is {estimate.shrinkage:.0%}, so plots of it against "
                "covariates can mislead. The likelihood-ratio tests do not rest on it."
            )
            yield Diagnostic("shrinkage", "note", text)


def covariates(records: Records, effects: Sequence[Effect]) -> Iterator[Diagnostic]:
    """Covariates that few subjects differ in, and collinear ones on the same parameter."""
    for name in dict.fromkeys(name for effect in effects for name in effect.covariates):
        for remark in few_subjects(records, name):
            text = f"An effect rests on few subjects: {remark}."
            yield Diagnostic("few subjects", "attention", text)
    for target in dict.fromkeys(effect.target for effect in effects):
        names = list(dict.fromkeys(n for e in effects if e.target == target for n in e.covariates))
        if len(names) > 1 and (inflated := _inflated(records, names)):
            shown = listing(f"{name} {factor:.3g}" for name, factor in inflated.items())
            text = (
                f"Covariates of the final model{f' on {target}' if target else ''} are collinear "
                f"(variance inflation: {shown}), so their separate sizes are uncertain."
            )
            yield Diagnostic("collinearity", "attention", text)


def _inflated(records: Records, names: Sequence[str]) -> dict[str, float]:
    """The variance inflation factors that are high. A factor has that of its worst column."""
    cross, places = products(records, names)
    inflation = np.linalg.inv(cross + 1e-9 * np.eye(len(cross))).diagonal()
    largest = {name: inflation[own].max(initial=0) for name, own in zip(names, places)}
    return {name: factor for name, factor in largest.items() if factor > HIGH_INFLATION}
