"""Which candidates a forward step must really fit."""

from collections.abc import Mapping, Sequence

from covstep.rules.comparison import Test, log_p
from covstep.rules.fit import Prediction

# A candidate could win if FACTOR * predicted + MARGIN would beat the leader.
FACTOR, MARGIN = 1.25, 2.0


def contenders(
    names: Sequence[str],
    predicted: Mapping[str, Prediction],
    tested: Mapping[str, Test],
    enter: float,
) -> list[str]:
    """The next batch to fit; empty when the step is settled. Without predictions, all of them."""
    waiting = [name for name in names if name not in tested]
    qualified = [test.log_p for test in tested.values() if test.passes(enter)]
    if not predicted or (tested and not qualified):
        # A search may stop only on real fits of every eligible candidate.
        return waiting
    # Predictions are compared with each other too, as they fall short together for strong effects.
    bar = min(log_p(guess.statistic, guess.df) for guess in predicted.values())
    if qualified:
        bar = max(bar, min(qualified))
    return [
        name
        for name in waiting
        if (guess := predicted.get(name)) is None
        or log_p(FACTOR * guess.statistic + MARGIN, guess.df) <= bar
    ]
