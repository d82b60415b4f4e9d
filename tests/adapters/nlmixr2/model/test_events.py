"""Dosing data that nlmixr2 would misread. No R is needed to see it."""

import pandas as pd
import pytest

from covstep.adapter import DataSection, InputError, Table, select_records
from covstep_nlmixr2.model import events

DATA = pd.DataFrame(
    {
        "ID": [1] * 4 + [2] * 4,
        "TIME": [0, 1, 4, 12] * 2,
        "AMT": [100, 0, 0, 0] * 2,
        "DV": [None, 3, 2, 1] * 2,
    }
)


def read(frame):
    table, options = Table.from_frame(frame), DataSection()
    given = events.read_events(table, [], options)
    records = select_records(table, options, groups=["ID"], covariates=[], events=given)
    records = events.checked_events(table, records)
    columns = events.explicit(records.columns, given)
    events.refuse_other_compartments("data", records, columns, ["depot", "central"])
    return records, columns


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"TIME": [8, 9, 12, 2] * 2}, "TIME falls within a subject in rows 4, 8"),
        ({"TIME": [0, 4, 1, 12, 0, 1, 4, 12]}, "TIME falls within a subject in rows 3,"),
        ({"TIME": 0}, "TIME never changes"),
        ({"TIME": [0, 1, 4, 12, 0, 0, 0, 0]}, "TIME never changes within the subjects of rows 5"),
        ({"TIME": [0, 1, None, 12] * 2}, "TIME is missing in rows 3"),
        ({"SS": [1, 0, 0, 0] * 2}, "rows 1, 5 have SS but no II"),
        ({"ADDL": [3, 0, 0, 0] * 2, "II": [12, *[0] * 7]}, "rows 5 have ADDL but no II"),
        ({"CMT": [3, 2, 2, 2] * 2}, r"CMT that the model lacks.*2 \(central\)"),
        ({"CMT": ["gut", "cp", "cp", "cp"] * 2}, "CMT that the model lacks"),
        ({"EVID": 0}, "rows 1, 5 have an AMT, but an EVID that is no dose"),
        ({"EVID": [1, 1, 0, 0] * 2, "AMT": [100, None, 0, 0] * 2}, "rows 2, 6 have no AMT"),
        ({"AMT": [100, -99, -99, -99] * 2}, "AMT is negative"),
        ({"CENS": [0, 0, 0, 2] * 2}, "CENS is not"),
        ({"DV": [None, 3, 2, -99] * 2}, "DV is -99 in rows 4, 8"),
        ({"DV": [None, 3, 2, "BLQ"] * 2}, "row 4, column DV.*CENS"),
        ({"ID": [1, 1, 2, 2, 1, 1, 3, 3]}, "ID 1 comes back"),
        ({"amt": 1}, "both AMT and amt"),
    ],
)
def test_refused_with_its_rows(columns, message):
    with pytest.raises(InputError, match=message):
        read(DATA.assign(**columns))


def test_each_rows_meaning_is_made_explicit():
    records, data = read(DATA.assign(MDV=[1, 1, 0, 0] * 2, DV=[-99, 3, None, 1, 0, 3, 2, 1]))
    assert data["EVID"].values.tolist() == [1, 2, 2, 0, 1, 2, 0, 0]
    assert records.notes == ("1 observations have no DV and are left out: rows 3.",)


def test_time_may_start_again_at_a_reset_and_rows_without_doses_are_sorted():
    assert len(read(DATA.assign(ID=1, EVID=[1, 0, 0, 0, 4, 0, 0, 0]))[0]) == 8
    records, _ = read(DATA.drop(columns="AMT").assign(TIME=[5, 1, 4, 2] * 2, ID=[9] * 4 + [2] * 4))
    assert records.row_numbers.tolist() == [2, 4, 3, 1, 6, 8, 7, 5]


def test_a_subject_with_no_observation_is_left_out():
    records, _ = read(DATA.assign(MDV=[1] * 5 + [0] * 3))
    assert records.notes == ("Subjects with no observation are left out: 1.",)
