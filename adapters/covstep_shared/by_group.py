"""The sparse design matrix of random effects."""

import numpy as np
from scipy import sparse

from covstep.adapter import Floats, Ints


def by_group(codes: Ints, levels: int, columns: Floats) -> sparse.csr_array:
    """Records by (column, level): each record's `columns` stand at the level that it has."""
    records, size = columns.shape
    indices = np.arange(size) * levels + codes[:, None]
    return sparse.csr_array(
        (columns.ravel(), indices.ravel(), np.arange(0, records * size + 1, size)),
        shape=(records, levels * size),
    )
