import math

import pytest
from scipy.stats import norm, truncnorm

from covstep.rules import truncated


def test_without_truncation_it_is_the_plain_interval():
    everywhere = ((-math.inf, math.inf),)
    assert truncated.interval(everywhere) == pytest.approx((-1.959964, 1.959964), abs=1e-5)
    assert truncated.p_value(everywhere, -2.5) == pytest.approx(2 * norm.sf(2.5))


@pytest.mark.parametrize("span", [(-0.3, math.inf), (-2, 0.5), (-0.05, 9)])
def test_each_end_leaves_its_share_of_scipys_truncated_normal(span):
    for end, share in zip(truncated.interval((span,)), (0.975, 0.025)):
        below = truncnorm.cdf(0, span[0] - end, span[1] - end, loc=end)
        assert below == pytest.approx(share, abs=1e-5)


def test_an_estimate_on_the_very_edge_is_bounded_on_one_side_only():
    low, high = truncated.interval(((-0.001, math.inf),))
    assert low == -math.inf < high


def test_spans_are_found_to_a_share_of_their_distance():
    spans, nowhere = truncated.spans_where(
        lambda line, x: (x > line - 0.01) | (x < -3.3), [[-5, -2, 2]] * 2
    )
    assert not nowhere
    assert list(spans) == [
        (-math.inf, pytest.approx(-3.3, rel=0.05)),
        (pytest.approx(-0.01, rel=0.05), math.inf),
    ]
