"""The limit on rxode2's step. test_solvers.py has the predictions that rest on it."""

import numpy as np
import pandas as pd
import pytest

from covstep_nlmixr2.solve.steps import longest_step
from program_support import program_of, values_of

DATA = pd.DataFrame({"ID": 1, "EVID": 0, "TIME": [0, 10, 11, 13, 20, 400], "START": 50})


@pytest.mark.parametrize(
    ("rate", "covariate", "nocb", "wanted"),
    [
        ("X", [1, 2, 3, 4, 5, 6], False, np.inf),
        ("X", [0, 250, 300, 0, 0, 0], False, 1.5),
        ("X", [0, 250, 300, 0, 0, 0], True, 5.5),
        ("exp(-t)", 0, False, 2),
        ("t > 0.01", 0, False, 2),
        ("(t > 0) * (tad0() > 1e-6)", 0, False, 2),
        ("(t > START) * (START + 0.5 > t)", 0, False, 0.25),
        ("0.1 > abs(t - START)", 0, False, 0.05),
        ("(a > 1) * (1.01 > a)", 0, False, np.inf),
    ],
)
def test_it_is_half_the_briefest_change(rate, covariate, nocb, wanted):
    program = program_of([("k", rate), ("d/dt(a)", "-k * a"), ("y", "a")])
    assert longest_step(program, values_of(program, DATA.assign(X=covariate), nocb)) == wanted
