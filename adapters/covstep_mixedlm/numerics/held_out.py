"""The likelihood of records that a fit has not seen."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from covstep.adapter import Floats, Ints
from covstep_mixedlm.numerics.deviance import Profile
from covstep_mixedlm.numerics.products import indicator
from covstep_mixedlm.spec import Grouping


def log_likelihoods(
    groupings: Sequence[Grouping], residuals: Floats, profile: Profile, units: Ints
) -> Floats:
    """By unit. With V = I + M M', all that is needed is I + M'M, which has a block for each."""
    # Imported here: it takes longer than most searches.
    from scipy.sparse.linalg import splu

    parts, owners = [], []
    for grouping, root in zip(groupings, profile.roots):
        parts.append(indicator(grouping, grouping.z @ root, by_level=True))
        owners.append(units[np.unique(grouping.codes, return_index=True)[1]].repeat(root.shape[1]))
    m, owner = sparse.hstack(parts, format="csc"), np.concatenate(owners)
    lu, pull = splu(sparse.csc_array(m.T @ m + sparse.eye_array(len(owner)))), m.T @ residuals
    log_det = np.bincount(owner, np.log(np.abs(lu.U.diagonal()))[lu.perm_c])
    squares = np.bincount(units, residuals**2) - np.bincount(owner, pull * lu.solve(pull))
    constant = np.bincount(units) * math.log(math.tau * profile.sigma2)
    return np.asarray(-(constant + log_det + squares / profile.sigma2) / 2)
