"""Doses that are folded into ADDL must give what they give one by one."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from covstep.adapter import Column
from covstep_nlmixr2.model import repeats
from covstep_nlmixr2.model.regimen import Regimen
from covstep_nlmixr2.solve import exact
from dosing_support import COLUMNS, Model, expected
from program_support import program_of, values_of


def diary(rng):
    """Mostly regular doses, with some missed or changed, and samples that may share their time."""
    rows = []
    for subject in range(3):
        state = dict.fromkeys(COLUMNS, 0.0) | {"ID": subject, "X": 1.0, "W": 1.0}
        dose = {"EVID": 1, "CMT": 1, "AMT": 100, "RATE": 40 * (subject == 2)}
        for day in range(30):
            chances = (rng.random(7) < 0.08).tolist()
            state = state | {"TIME": 6.0 * day + chances[0]}
            state |= {name: rng.uniform(0.5, 1.2) for name, c in zip("XW", chances[1:]) if c}
            rows += [state] * chances[3] + [state | dose | {"AMT": 100 - 50 * chances[4]}]
            rows += [state] * chances[5] + [state | {"TIME": state["TIME"] + 2}] * chances[6]
        rows.append(state | {"TIME": 178})
    return pd.DataFrame(rows, dtype=float)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(12))
def test_folding_changes_no_prediction(seed, monkeypatch):
    monkeypatch.setattr(repeats, "WORTHWHILE", 0)
    model = Model.drawn(seed)
    nocb = bool(seed % 2)
    program = program_of(model.lines())
    data = diary(np.random.default_rng(seed))
    columns = {name: Column(data[name].to_numpy()) for name in data}
    regimen = Regimen.read(columns, data["ID"].to_numpy(int), program.states)
    rows, kept = repeats.folded(columns, regimen, [columns["X"], columns["W"]])
    assert len(rows) < 0.85 * len(data)

    values = values_of(program, pd.DataFrame({n: c.values for n, c in kept.items()}), nocb)
    found = values.predictions(program, partial(exact.amounts, program))["f"][0]
    assert found == pytest.approx(expected(model, data, nocb), rel=1e-7, abs=1e-7)
