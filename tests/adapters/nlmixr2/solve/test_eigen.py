"""The block-wise eigenvectors, against SciPy's matrix exponential."""

import numpy as np
import pytest
from scipy.linalg import expm

from covstep_nlmixr2.solve.flows import ExponentialFlow, eigen_flow


@pytest.mark.parametrize("seed", range(40))
def test_both_flows_decay_as_the_matrix_exponential_does(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 7)
    flows = rng.lognormal(-1, 1, (2, 3, size, size)) * (rng.random((size, size)) < 0.35)
    matrices = flows - np.eye(size) * (flows.sum(axis=2) + rng.random((2, 3, size)))[:, :, None]
    amounts = rng.random((size, 2, 3))
    times = np.array([0, 0.3, 40])
    wanted = np.einsum("skij,jsk->isk", expm(matrices * times[:, None, None]), amounts)

    by_eigenvectors, is_unusable = eigen_flow(matrices.transpose(2, 3, 0, 1))
    assert not is_unusable.any()
    for flow in (by_eigenvectors, ExponentialFlow(matrices)):
        found = flow.to_amounts(flow.decay(times, flow.from_amounts(amounts)))
        assert found == pytest.approx(wanted, rel=1e-9, abs=1e-11)


def test_only_a_matrix_whose_rates_meet_is_unusable():
    matrices = np.array([[[-ka, 0], [ka, -0.3]] for ka in (1.0, 0.3)]).transpose(1, 2, 0)
    assert eigen_flow(matrices[:, :, None])[1].tolist() == [[False, True]]
