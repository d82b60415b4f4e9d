"""Rows and values that their author did not mean as data."""

import numpy as np
import pandas as pd
import pytest

from covstep.adapter import DataSection, InputError, Study, read_outcome, select_records

AGES = [23, 35, 41, 52, 60, 67, 71, 78]


def records(frame, covariates=("age",), **settings):
    options = DataSection(**{"missing": "drop", **settings})
    table = Study({}, [], options, frame=frame).table()
    outcomes = {"y": read_outcome(table, "y", options)}
    return select_records(table, options, groups=["id"], covariates=covariates, outcomes=outcomes)


def frame(last_age=45, last_y=1.5, **first):
    rest = {"id": range(9), "age": [*AGES, last_age], "y": [*np.linspace(0, 2, 8), last_y]}
    return pd.DataFrame(first | {name: cells for name, cells in rest.items() if name not in first})


@pytest.mark.parametrize("code", [9999, -999, 999, 999.9, 888, -9, 9998])
def test_a_code_far_outside_its_column_is_asked_about_and_either_answer_is_taken(code):
    with pytest.raises(InputError, match=rf"age is {code} in rows 9.*\{{ age = {code} \}}"):
        records(frame(code))
    assert len(records(frame(code), missing_codes=[{"age": code}])) == 8
    assert records(frame(code), real_values=[{"AGE": code}]).columns["age"].values[-1] == code


def test_a_plausible_99_passes_and_a_code_for_one_column_spares_the_others():
    data = frame(99, sex=[0, 1, 99, 1, 0, 1, 0, 1, 0])
    with pytest.raises(InputError, match="sex is 99"):
        records(data, ["age", "sex"])
    kept = records(data, ["age", "sex"], missing_codes={"sex": 99})
    assert (len(kept), kept.columns["age"].values[-1]) == (8, 99)


def test_other_codes_leave_minus_99_missing_until_it_is_called_real():
    assert len(records(frame(-99), missing_codes=["UNK"])) == 8
    assert len(records(frame(-99), real_values=[-99])) == 9


def test_a_code_in_the_response_is_asked_about():
    with pytest.raises(InputError, match="y is -99"):
        records(frame(last_y=-99))
    assert len(records(frame(last_y=-99), missing_codes={"y": -99})) == 8


@pytest.mark.parametrize(
    "first",
    [
        {"C": [*"..C.....C"]},
        {"C": ["", "", "C dose?", *[""] * 5, "c"]},
        {"C": [*"00C00000C"]},
        {"flag": [*"..C.....C"]},
    ],
)
def test_rows_marked_c_are_left_out_with_a_note(first):
    kept = records(frame(9999, **first))
    assert kept.row_numbers.tolist() == [1, 2, 4, 5, 6, 7, 8]
    assert kept.notes == ("2 rows are marked C in the first column, and left out: 3, 9.",)


@pytest.mark.parametrize(
    "first", [{"C": [*"ABCABCABC"]}, {"arm": [*"CTCTCTCTC"]}, {"C": ["C"] * 9}]
)
def test_a_level_that_is_merely_named_c_stays(first):
    assert len(records(frame(**first))) == 9


def test_a_c_before_a_number_is_asked_about():
    data = frame(id=[*"0123", "C4", *"5678"])
    with pytest.raises(InputError, match="rows 5 start with C"):
        records(data)
    assert len(records(data, categorical=["id"])) == 9
