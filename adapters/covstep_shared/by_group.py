"""The sparse design matrix of random effects."""

import numpy as np
from scipy import sparse

from covstep.adapter import Floats, Ints


def by_group(codes: Ints, levels: int, columns: Floats) -> sparse.csr_array:
    """Z, by (record, random effect): each record's `columns` stand at its own level.

    The random effects are in the order (column, level).
    """
    records, size = columns.shape
    indices = np.arange(size) * levels + codes[:, None]
    return sparse.csr_array(
        (columns.ravel(), indices.ravel(), np.arange(0, records * size + 1, size)),
        shape=(records, levels * size),
    )
