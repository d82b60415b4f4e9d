"""A file as people save it gives the clean file's records, or a message that names the cause."""

import csv
import io

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from covstep.adapter import DataSection, InputError, Table, read_covariate, read_identifier
from covstep.adapter import read_numbers as numbers
from covstep.data import table as table_module
from support import EXAMPLES

SOURCES = {"pbc": "pbc/pbc.csv", "pheno": "phenobarbital/pheno.csv"}


def joined(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def quoted(rows):
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()


def nonmem(rows):
    cells = [[(cell or ".").rjust(14) for cell in row] for row in rows[1:]]
    return "#" + joined([rows[0], *cells], " ")


TEXTS = {
    "clean": joined,
    "tabs": lambda rows: joined(rows, "\t"),
    "decimal commas": lambda rows: joined(rows, ";").replace(".", ","),
    "semicolons": lambda rows: joined(rows, ";"),
    "nonmem": nonmem,
    "bom and crlf": lambda rows: "\ufeff" + joined(rows, end="\r\n"),
    "spaces": lambda rows: joined(rows, " , ", " \n"),
    "quoted": quoted,
    "empty rows": lambda rows: "\n" + joined(rows, end="\n\n" + "," * (len(rows[0]) - 1) + "\n"),
    "title": lambda rows: "Study 12, final data\n\n" + joined(rows),
    "padded title": lambda rows: joined([["Study 12"] + [""] * (len(rows[0]) - 1), *rows]),
    "letter case": lambda rows: joined([[name.swapcase() for name in rows[0]], *rows[1:]]),
    "separator hint": lambda rows: "sep=;\n" + joined(rows, ";"),
    "NA": lambda rows: joined([[cell or "NA" for cell in row] for row in rows]),
}


def assert_same(path, clean):
    table = Table.read(path, DataSection())
    for name, expected in clean.items():
        column = read_covariate(table, name, False, ())
        if column.levels:
            assert column.labels() == expected.tolist(), name
        else:
            np.testing.assert_allclose(column.values, expected, rtol=1e-14, err_msg=name)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("variant", TEXTS)
def test_text_as_people_save_it(source, variant, tmp_path):
    original = EXAMPLES / SOURCES[source]
    rows = [line.split(",") for line in original.read_text().splitlines()]
    (tmp_path / "data.csv").write_bytes(TEXTS[variant](rows).encode())
    assert_same(tmp_path / "data.csv", pd.read_csv(original))


@pytest.mark.parametrize("source", SOURCES)
def test_xlsx_with_a_title_and_sas_transport(source, tmp_path):
    clean = pd.read_csv(EXAMPLES / SOURCES[source])[:300]
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        clean.to_excel(book, index=False, startrow=2)
        book.sheets["Sheet1"]["A1"] = "Study 12"
    pyreadstat.write_xport(clean, str(tmp_path / "data.xpt"))
    assert_same(tmp_path / "data.xlsx", clean)
    assert_same(tmp_path / "data.xpt", clean)


@pytest.fixture
def read(tmp_path):
    def read(text, encoded="utf-8", **options):
        (tmp_path / "data.csv").write_bytes(text.encode(encoded))
        return Table.read(tmp_path / "data.csv", DataSection(**options))

    return read


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_text_that_is_not_utf8_points_to_the_encoding_key(read, encoding):
    with pytest.raises(InputError, match="encoding ="):
        read("id,größe\n1,2\n", encoding)
    assert read("id,größe\n1,2\n", encoding, encoding=encoding).names == ("id", "größe")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,x\n1,1.5\n2,<LOQ\n3,2.5\n", r"row 3, column x: '<LOQ' is not a number"),
        ("id,x\n1,Male\n2,male\n", "'male' and 'Male'"),
        ("id,x\n1,male\n2,male.\n", "'male.' and 'male'"),
        ("id,x,x\n1,2,3\n", "duplicate columns"),
        ("id,x\n007,1\n7,2\n", "'7' and '007'"),
        ("id;x\n1;1,234\n2;2,345\n", "decimal mark or a thousands mark"),
        ('id,x\n1,"1,234.5"\n2,3.5\n', "thousands"),
        ("id,x,y\n1,2,3\n2,3\n3,4,5\n4,5,6\n", "row 3 has 2 cells"),
        ("id,x\n1,2\n2,3\nTotal,5\n", "'Total'"),
        ("id,x\n1,2\n#2,3\n", "commented out"),
        ("id,x\n1,a\n2,?\n", "may mean missing"),
        ("id,x\n1,2\n2,inf\n", "'inf' is not a number"),
        ("id,x\n", "no records"),
        ("", "empty"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        table = read(text)
        read_identifier(table, "id")
        read_covariate(table, "x", False, ())


@pytest.mark.parametrize("other", "|;\t")
def test_another_separator_inside_every_record_is_text(read, other):
    assert read(f"id,note\n1,a{other}b\n2,c{other}d\n").names == ("id", "note")


def test_the_decimal_key_settles_an_ambiguous_mark(read):
    assert numbers(read("id;x\n1;1,234\n", decimal=","), "x").values.tolist() == [1.234]


def test_identifiers_keep_their_spelling_and_long_ones_stay_apart(read):
    table = read("id,x\n007,1\n9007199254740993,2\n9007199254740992,3\n")
    assert read_identifier(table, "id").labels() == ["007", "9007199254740993", "9007199254740992"]


def test_a_workbook_with_several_sheets_asks_which(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "data.xlsx") as book:
        for value, sheet in enumerate(["draft", "final"]):
            pd.DataFrame({"id": [1], "x": [value]}).to_excel(book, sheet_name=sheet, index=False)
    with pytest.raises(InputError, match="draft, final"):
        Table.read(path, DataSection())
    assert numbers(Table.read(path, DataSection(sheet="final")), "x").values.tolist() == [1]


def test_too_many_rows_are_refused_with_the_limit(read, monkeypatch):
    monkeypatch.setattr(table_module, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="more than 2 rows"):
        read("id,x\n1,1\n2,2\n3,3\n")
