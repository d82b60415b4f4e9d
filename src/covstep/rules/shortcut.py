"""Which candidates a forward step must really fit."""

import math
from collections.abc import Mapping, Sequence

from covstep.rules.fit import Prediction
from covstep.rules.reference import log_p
from covstep.rules.tests.test import Ratios, Test

# Without its fitter's own bound, a real drop is taken to be at most FACTOR * predicted + MARGIN.
FACTOR = 1.25
MARGIN = 2.0


def _least_log_p(prediction: Prediction) -> float:
    """The smallest log p that the real fit could have."""
    spare = (
        (FACTOR - 1) * prediction.statistic + MARGIN
        if prediction.error is None
        else prediction.error
    )
    return log_p(prediction.statistic + spare, prediction.df)


def contenders(
    names: Sequence[str],
    predicted: Mapping[str, Prediction],
    tested: Ratios,
    test: Test,
    enter: float,
) -> list[str]:
    """The next batch to fit; empty when the step is settled. Without predictions, all of them."""
    waiting = [name for name in names if name not in tested]
    if not predicted:
        return waiting
    qualified = [ratio.log_p for ratio in tested.values() if test.passes(ratio, enter)]
    # One real drop above its bound, and none of this step's bounds is trusted.
    trusted = all(
        log_p(ratio.drop, ratio.df) >= _least_log_p(predicted[name])
        for name, ratio in tested.items()
        if name in predicted and predicted[name].error is not None
    )
    # Predictions are compared with each other too, as they fall short together for strong effects.
    bar = min(log_p(prediction.statistic, prediction.df) for prediction in predicted.values())
    if qualified:
        bar = max(bar, min(qualified))

    def could_win(name: str) -> bool:
        if (prediction := predicted.get(name)) is None or not trusted:
            return True
        if tested and not qualified:
            # The search may stop here, so only a bound that is vouched for spares a fit.
            return prediction.error is None or _least_log_p(prediction) < math.log(enter)
        return _least_log_p(prediction) <= bar

    return list(filter(could_win, waiting))
