"""Adjusted rows of a backend that reports by ML, against a truncated t worked out here."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from covstep.adapter import Contrast, Effect, Estimate, Fit, Quadratic, Stratum, Summary
from covstep.plan import ReportSection
from covstep.results.adjusted import Adjuster
from covstep.rules.effects import Space
from covstep.rules.methods import run_method
from covstep.rules.replay import FinishedSearch
from covstep.rules.settings import Rules

UNITS, DF, VALUE, SE, BASE_SE = 40, 34, -0.56, 0.2, 0.1
INFLATION = math.sqrt(UNITS / DF)
EDGE = stats.t.ppf(0.975, DF) * INFLATION * SE


def adjuster(replayed=True):
    """A lone effect, and a ratio that holds it and a base parameter of 0.3."""
    drop, strata = UNITS * math.log1p((VALUE / SE) ** 2 / UNITS), {"a": Stratum(UNITS, DF)}
    fits = [Fit(0.0, 2), Fit(drop / 2, 3, model=frozenset("a"), strata=strata)]
    source = SimpleNamespace(fits=lambda models, parent: [fits[len(model)] for model in models])
    space, rules = Space([Effect("a", "a")]), Rules(test="auto")
    quadratic = Quadratic(np.eye(1), np.array([VALUE / SE]), {"a": [0]}, {"b": np.array([SE])})
    search = FinishedSearch(space, rules, run_method(space, rules, source), quadratic)
    ends = np.exp(VALUE + 0.3 + np.array([0, -1.959964, 1.959964]) * math.hypot(SE, BASE_SE))
    summary = Summary(
        estimates=(Estimate("b", VALUE, se=SE, effect="a"), Estimate("base", 0.3, se=BASE_SE)),
        contrasts=(Contrast("a", "both", *ends, "ratio", {"b": 1, "base": 1}),),
        covariance=pd.DataFrame(np.diag([SE, BASE_SE]) ** 2, ["b", "base"], ["b", "base"]),
    )
    return Adjuster(summary, fits[1], search if replayed else None, ReportSection())


def expected(value, se, gap):
    """For an estimate that would not have been selected within the gap, and lies below it."""

    def below(mean):
        estimate = stats.t(DF, mean, INFLATION * se)
        return estimate.cdf(value) / (estimate.cdf(gap[0]) + estimate.sf(gap[1]))

    return [optimize.brentq(lambda m, q=q: below(m) - q, -2, 1) for q in (0.975, 0.5, 0.025)]


def test_a_coefficient_allows_for_the_bias_of_ml():
    row, base = adjuster().estimates()
    found = [row["low"], row["median_unbiased"], row["high"]]
    assert found == pytest.approx(expected(VALUE, SE, [-EDGE, EDGE]), abs=0.002)
    assert row["p_value"] == pytest.approx(row["plain_p_value"] / 0.05, rel=0.03)
    assert (row["interval"], base["interval"]) == ("adjusted", "plain")


def test_a_contrast_with_a_base_parameter_is_truncated_through_its_selected_part():
    (row,) = adjuster().contrasts()
    # The coefficient has 4/5 of the variance, so it moves by 4/5 of any change in the sum.
    gap = VALUE + 0.3 + (np.array([-EDGE, EDGE]) - VALUE) * 5 / 4
    found = np.log([row["low"], row["median_unbiased"], row["high"]])
    assert found == pytest.approx(expected(VALUE + 0.3, math.hypot(SE, BASE_SE), gap), abs=0.002)


def test_without_a_likelihood_to_replay_a_selected_effect_is_labelled():
    own = adjuster(replayed=False)
    for row in (own.estimates()[0], *own.contrasts()):
        assert (row["interval"], row["low"]) == ("unadjusted", row["plain_low"])
        assert "median_unbiased" not in row
