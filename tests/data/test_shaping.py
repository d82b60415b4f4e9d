from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from covstep.adapter import (
    DataSection,
    InputError,
    Study,
    read_identifier,
    read_numbers,
    select_records,
)
from covstep_nlmixr2.model.times import elapsed
from covstep_nlmixr2.nonmem.drafts import data_draft

NAMES = ["ID", "TIME", "DV"]


def table(folder, text, **keys):
    (folder / "d.csv").write_text(text)
    return Study({}, [], DataSection(path="d.csv", **keys), folder).table()


def numbers(found, name):
    return read_numbers(found, name).values.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "1 0 5\n1 2 6\n2 0 7\n",
        "A,B,C\n1,0,5\n1,2,6\n2,0,7\n",
        "A,B\n1,0,5\n1,2,6\n2,0,7\n",
        "# A study\nA,B,C\n,h,mg\n1,0,5\n1,2,6\n#9,9,9\n2,0,7\n",
        "1, 0\t5\n1 2,6\n2,0 0.7D1\n",
        "1,0,5,9\n1,2,6,9\n2,0,7,9\n",
    ],
)
def test_names_go_by_position(tmp_path, text):
    assert numbers(table(tmp_path, text, names=NAMES), "DV") == [5, 6, 7]


@pytest.mark.parametrize(
    "text",
    [
        "ID,TIME,DV\n,h,mg/L\n1,0,5\n1,2,6\n2,0,7\n",
        "ID TIME DV\n- (h) (mg/L)\n1 0 5\n1 2 6\n2 0 7\n",
        "ID,TIME,DV\n1 0 5\n1\t2\t6\n2,0,7\n",
    ],
)
def test_units_and_mixed_separators_read_like_a_clean_file(tmp_path, text):
    assert numbers(table(tmp_path, text), "DV") == [5, 6, 7]


@pytest.mark.parametrize(
    ("text", "keys", "words"),
    [
        ("1,0,5\n1,2,6\n", {}, "has no header"),
        ("ID,TIME\n1,0,5,1\n1,2,6,1\n1,3,6,1\n", {}, "the header above it has 2"),
        ("1,0\n1,2\n", {"names": NAMES}, "has 3 `names`"),
        ("A,B\n1,2\n", {"rename": {"A": "b"}}, "two columns are called"),
        ("A,B\n1,2\n", {"ignore": "A"}, "not a condition"),
        ("A,B\n1,2\n", {"ignore": "A == 1"}, "leaves no row"),
        ("A,B\n1,x\n2,y\n", {"ignore": "B == 'X'"}, "no level 'X'"),
        ("A,B\n1,0\n", {"derive": {"C": "log(B)"}}, "not a number in rows 2"),
        ("A,B\n1,60\n2,70\n3,9999\n", {"derive": {"B": "pmin(B, 150)"}}, "far from its other"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, text, keys, words):
    with pytest.raises(InputError, match=words):
        table(tmp_path, text, **keys)


def test_rename_derive_and_ignore_go_in_that_order(tmp_path):
    text = "id,A,B,FLAG\n1,2,80,0\n1,2,BLQ,1\n2,1,-99,.\n3,2,400,0\n3,2,400,1\n4,1,30,0\n"
    found = table(
        tmp_path,
        text,
        rename={"A": "B", "B": "A"},
        derive={"BMI": "A / B^2", "SIZE": "ifelse(BMI > 25, 'big', 'small')", "ONE": "1"},
        ignore=["BMI > 50", "FLAG == 1"],
    )
    assert numbers(found, "BMI") == pytest.approx([20, np.nan, 30], nan_ok=True)
    records = select_records(found, DataSection(missing="drop"), groups=["id"], covariates=["SIZE"])
    assert records.columns["SIZE"].labels() == ["small", "big"]
    assert "ignore BMI > 50: 2 rows of 1 subjects are left out, 1 of those" in str(records.notes)
    assert "ignore FLAG == 1: 2 rows of 2 subjects are left out, 0 of those" in str(records.notes)


def test_a_code_for_missing_can_be_named_in_a_condition(tmp_path):
    assert numbers(table(tmp_path, "A,B\n1,-99\n2,5\n", ignore="B == -99"), "A") == [2]


@pytest.mark.parametrize(
    ("name", "days"),
    [
        ("DATE", ["2/28/24", "3-1-2024", "12/31/99", "1/1/00"]),
        ("DAT1", ["28.2.2024", "1.3.2024", "31.12.1999", "1.1.2000"]),
        ("DAT2", ["2024-02-28", "2024-03-01", "99-12-31", "00-01-01"]),
        ("DAT3", ["2024-28-02", "2024-01-03", "1999-31-12", "2000-01-01"]),
        ("DATE", ["1", "3", "-1", "0"]),
    ],
)
def test_dates_and_clock_times_become_hours(tmp_path, name, days):
    frame = pd.DataFrame(
        {"ID": [1, 1, 2, 2], name: days, "TIME": ["8:30", "7:00", "23:45", "0:15"]}
    )
    found = elapsed(table(tmp_path, frame.assign(II="12:30").to_csv(index=False)))
    assert numbers(found, "TIME") == [0, 46.5, 0, 0.5]
    assert numbers(found, "II") == [12.5] * 4


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("1,28/2/24,8:00\n1,29/2/24,8:00", "not a day's number or a month-day-year"),
        ("1,2/28,8:00\n1,3/1,8:00", "leap year"),
        ("1,1/1/24,0\n1,1/2/24,24", "may be elapsed time already"),
    ],
)
def test_doubtful_dates_are_refused(tmp_path, rows, words):
    with pytest.raises(InputError, match=words):
        elapsed(table(tmp_path, f"ID,DATE,TIME\n{rows}\n"))


def drafted(path):
    return DataSection(**data_draft(path, DataSection()).tables["data"])


def stream(folder, options):
    rows = "C,N,T,Y,K,G\n.,1,0,5,1,a\nC5,1,1,6,1,a\n.,1,2,7,.,b\n.,2,0,8,2.0,a\n.,2,1,9,3,a\n"
    (folder / "d.csv").write_text(rows)
    text = "$PROB x\n$INP C=DROP ID ; a comment\n TIME\n$INPUT CP = DV CMT=DROP &\n G\n"
    text += f"$DATA 'd.csv' {options}\n$PK\n"
    (folder / "run.mod").write_text(text)
    return drafted(folder / "run.mod")


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ("IGNORE=C", [5, 7, 8, 9]),
        ("IGN=@ WIDE IGNORE=(CMT.GT.2,\n G.EQ.b)", [5, 8]),
        ("IGNORE 'C' IGN(CMT.LT.2)", [8, 9]),
        ("IGNORE=C IGNORE=(CMT.NE.1) IGNORE=(CP>8)", [5]),
        ("IGNORE=C ACCEPT=(CMT.EQN.2)", [8]),
        ("IGNORE=C ACCEPT=(G=b,CP>8)", [7, 9]),
        ("IGNORE=C IGNORE=(CP.EQ.5.OR.CP.EQ.9)", [7, 8]),
        ("IGNORE=C IGNORE=(G.EQ.'b' .or. CP > 8.5)", [5, 8]),
    ],
)
def test_a_control_stream_keeps_the_rows_that_nonmem_would(tmp_path, options, left):
    section = stream(tmp_path, options)
    assert section.names == ["C", "ID", "TIME", "DV", "CMT_COLUMN", "G"]
    assert numbers(Study({}, [], section).table(), "DV") == left


@pytest.mark.parametrize(
    "options",
    [
        "RECORDS=3",
        "(3F8.0)",
        "TRANSLATE=(TIME/24)",
        "NULL=9",
        "IGN=(CMT.EQ.2)",
        "IGN=(ID.EQ.1.AND.CP.GT.5)",
        "IGN=(ID.EQ.1 ID.EQ.2)",
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tmp_path, options):
    with pytest.raises(InputError, match=r"run.mod, line \d: covstep cannot (honour|read)"):
        stream(tmp_path, f"IGNORE=C {options}")


def test_a_missing_code_may_name_a_derived_column():
    options = DataSection(
        derive={"years": "months / 12"}, missing_codes=[{"years": 0}], missing="drop"
    )
    frame = pd.DataFrame({"id": [1, 2, 3], "months": [24, 0, 6]})
    shaped = Study({}, [], options, Path(), frame).table()
    records = select_records(shaped, options, groups=["id"], covariates=["years"])
    assert records.columns["years"].values.tolist() == [2, 0.5]


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ("IGNORE=(WT.LT.0)", [2, 3]),
        ("IGNORE=(WT.LT.50)", [3]),
        ("ACCEPT=(WT.GT.0)", [2, 3]),
        ("IGNORE=(WT.NE.70)", [3]),
        ("IGNORE=(WT.GT.50)", [1, 2]),
    ],
)
def test_to_nonmems_filters_minus_99_is_a_number(tmp_path, options, left):
    (tmp_path / "d.csv").write_text("1,-99\n2,40\n3,70\n")
    (tmp_path / "run.mod").write_text(f"$INPUT ID WT\n$DATA d.csv {options}\n")
    section = drafted(tmp_path / "run.mod")
    assert numbers(Study({}, [], section).table(), "ID") == left


@pytest.mark.parametrize(
    ("condition", "left"),
    [("WT < 0", [2, 3]), ("!(WT > 0)", [2, 3]), ("WT < 50", [1, 3]), ("CHG < 0", [1, 3])],
)
def test_a_condition_that_only_codes_can_meet_is_about_them(tmp_path, condition, left):
    found = table(tmp_path, "ID,WT,CHG\n1,-99,-99\n2,40,-1\n3,70,1\n", ignore=[condition])
    assert numbers(found, "ID") == left


def test_a_row_of_totals_is_no_subject_among_named_ones(tmp_path):
    with pytest.raises(InputError, match="row 4, column ID: 'Total' may head a row of totals"):
        read_identifier(table(tmp_path, "ID,DV\nAnn,1\nBo,2\nTotal,3\n"), "ID")
