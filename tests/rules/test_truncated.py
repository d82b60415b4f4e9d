import math

import numpy as np
import pytest
from scipy import stats

from covstep.rules.truncated import Truncated


def truncated(*spans, df=1e12):
    return Truncated.bounded(np.array(spans), df, stats.t.ppf(0.975, df))


@pytest.mark.parametrize("df", [4, 30, 1e12])
def test_without_truncation_it_is_the_plain_interval(df):
    found = truncated((-math.inf, math.inf), df=df)
    assert found.quantiles == pytest.approx(stats.t.ppf([0.025, 0.5, 0.975], df), abs=1e-3)
    assert found.p_value(-2.5) == pytest.approx(2 * stats.t.sf(2.5, df))
    assert found.p_value(12) == pytest.approx(2 * stats.t.sf(12, df), rel=1e-6, abs=0)


@pytest.mark.parametrize("span", [(-1.5, math.inf), (-2, 1.6), (-math.inf, 1.4)])
def test_each_quantile_leaves_its_share_of_scipys_truncated_normal(span):
    for mean, share in zip(truncated(span).quantiles, (0.975, 0.5, 0.025)):
        below = stats.truncnorm.cdf(0, span[0] - mean, span[1] - mean, loc=mean)
        assert below == pytest.approx(share, abs=1e-3)


def test_a_null_effect_at_a_strict_level_is_held_as_often_as_any():
    """A bound of about 3.5 standard errors, as in a hybrid interval, would miss half of these."""
    edge = stats.norm.isf(0.001 / 2)
    estimates = stats.norm.isf(np.linspace(0, 0.001 / 2, 201)[1:-1])
    lows = [
        z + truncated((-math.inf, -edge - z), (edge - z, math.inf)).quantiles[0] for z in estimates
    ]
    assert np.mean(np.less(lows, 0)) == pytest.approx(0.95, abs=0.011)


@pytest.mark.parametrize("df", [5, 1e12])
@pytest.mark.parametrize("span", [(-1e-4, math.inf), (-0.3, math.inf), (-0.01, 0.01), (-0.4, 0.2)])
def test_no_interval_is_over_twice_the_plain_one_or_shrinks_to_a_point(span, df):
    low, median, high = truncated(span, df=df).quantiles / stats.t.ppf(0.975, df)
    assert -2.5 <= low < median < high <= 2.5
    assert 0.7 < high - low <= 4
