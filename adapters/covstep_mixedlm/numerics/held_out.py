"""The likelihood of records that a fit has not seen."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from covstep.adapter import Floats, Ints
from covstep_mixedlm.numerics.deviance import Fitted
from covstep_mixedlm.spec import Grouping
from covstep_shared.by_group import by_group


def log_likelihoods(
    groupings: Sequence[Grouping], residuals: Floats, fitted: Fitted, units: Ints
) -> Floats:
    """Each unit's log likelihood, for `residuals` from the fixed effects of `fitted`.

    With V = I + M M', Woodbury's identity needs only I + M'M, which has a block for each unit.
    """
    parts = []
    owners = []
    for grouping, root in zip(groupings, fitted.roots):
        parts.append(by_group(grouping.codes, grouping.levels, grouping.z @ root))
        owners += [units[np.unique(grouping.codes, return_index=True)[1]]] * len(root)
    m = sparse.hstack(parts, format="csc")
    owner = np.concatenate(owners)
    lu = splu(sparse.csc_array(m.T @ m + sparse.eye_array(len(owner))))
    score = m.T @ residuals
    log_det = np.bincount(owner, np.log(np.abs(lu.U.diagonal()))[lu.perm_c])
    squares = np.bincount(units, residuals**2) - np.bincount(owner, score * lu.solve(score))
    constant = np.bincount(units) * math.log(math.tau * fitted.sigma2)
    return np.asarray(-(constant + log_det + squares / fitted.sigma2) / 2)
