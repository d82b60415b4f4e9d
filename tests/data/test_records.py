"""Missing values decide who is analysed."""

import numpy as np
import pandas as pd
import pytest

from covstep.adapter import Column, DataSection, InputError, Table, select_records

FRAME = pd.DataFrame(
    {
        "id": [1, 1, 1, 2, 2, 3, 3, 4],
        "wt": [None, 60, 64, 70, 70, -99, None, 90],
        "arm": ["a", "a", "a", "b", "b", "b", "b", "."],
    }
)


def select(missing, dosing=False, frame=FRAME, covariates=("wt", "arm")):
    events = {"AMT": Column(np.arange(8.0))} if dosing else None
    options, table = DataSection(missing=missing), Table.from_frame(frame)
    return select_records(table, options, groups=["id"], covariates=covariates, events=events)


def test_the_default_lists_each_column_and_the_two_ways_on():
    with pytest.raises(InputError, match=r'wt in 3 records.*arm in 1 records.*"drop".*"impute"'):
        select(DataSection().missing)


def test_drop_removes_records_and_says_so():
    records = select("drop")
    assert records.row_numbers.tolist() == [2, 3, 4, 5]
    assert records.notes[0].startswith("4 of 8 records")
    assert "leaves out 2 subjects" in records.notes[0]


def test_impute_counts_by_subject_and_not_by_record():
    records = select("impute")
    assert records.columns["wt"].values.tolist() == [62, 60, 64, 70, 70, 70, 70, 90]
    assert records.columns["arm"].labels()[-1] == "b"


def test_dosing_data_carries_values_and_drops_whole_subjects_only():
    records = select("drop", dosing=True)
    assert records.columns["AMT"].values.tolist() == [0, 1, 2, 3, 4]
    assert records.columns["wt"].values.tolist() == [60, 60, 64, 70, 70]


def test_the_typical_value_is_the_median_of_the_subjects_medians():
    frame = FRAME.assign(wt=[1, 1, 1, 2, 3, 10, 10, 20])
    assert select("stop", frame=frame, covariates=["wt"]).typical("wt") == 6.25


def test_too_many_levels_are_refused_with_the_limit():
    frame = pd.DataFrame({"id": range(501), "town": [f"t{n}" for n in range(501)]})
    with pytest.raises(InputError, match="501 levels; the limit for a covariate is 500"):
        select("stop", frame=frame, covariates=["town"])
