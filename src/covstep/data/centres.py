"""Each subject's central value of a column."""

from typing import Literal

import numpy as np
import pandas as pd

from covstep.data.columns import Floats, Ints

Centre = Literal["median", "lower median", "commonest"]


def by_subject(values: Floats, subjects: Ints, centre: Centre) -> Floats:
    """Each subject's `centre` of the values, or NaN if it has none.

    Of two values that are equally common, it takes the lower.
    """
    result = np.full(subjects.max() + 1, np.nan)
    known = ~np.isnan(values)
    values = values[known]
    owners = subjects[known]
    # Most covariates are constant within subjects, and then there is nothing to work out.
    result[owners] = values
    if (result[owners] == values).all():
        return result
    if centre == "commonest":
        distinct, codes = np.unique(values, return_inverse=True)
        pairs, counts = np.unique(owners * len(distinct) + codes, return_counts=True)
        # Assigned from rarest to commonest, so that the last one stands.
        pairs = pairs[np.lexsort((-pairs, counts))]
        result[pairs // len(distinct)] = distinct[pairs % len(distinct)]
    elif centre == "median" and len(result) == 1:
        result[0] = np.median(values)
    else:
        grouped = pd.Series(values).groupby(owners)
        found = grouped.median() if centre == "median" else grouped.quantile(0.5, "lower")
        result[found.index] = found
    return result
