"""A column with a type keeps it. Only the cells of a text file are guessed at."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import statsmodels.formula.api as smf

import covstep
from balanced_support import FORMULA, study
from covstep.adapter import DataSection, InputError, Study, Table, read_covariate, select_records

FRAME = study(24)
MEANS = FRAME.groupby("id").mean(numeric_only=True)


def covariate(cells, categorical=False):
    return read_covariate(Table.from_frame(pd.DataFrame({"x": cells})), "x", categorical, [-99])


@pytest.mark.parametrize(
    ("cells", "levels", "values"),
    [
        (["102", "9", "102", None], ("102", "9"), [0, 1, 0, np.nan]),
        (pd.Series(["007", "7", "7"], dtype=object), ("007", "7"), [0, 1, 1]),
        (["NA", "EU", "", "NULL"], ("EU", "NA", "NULL"), [1, 0, np.nan, 2]),
        (
            pd.Categorical(["1.1", "1.10", "x"], ["x", "1.10", "1.1"]),
            ("x", "1.10", "1.1"),
            [2, 1, 0],
        ),
        (["70", ".", "81.5"], None, [70, np.nan, 81.5]),
        (pd.Series([Decimal("1.5"), None, Decimal(2)], dtype=object), None, [1.5, np.nan, 2]),
        ([datetime.date(1970, 1, 11), None], None, [10, np.nan]),
        (pd.to_datetime(["2000-01-01 12:00"]).tz_localize("UTC"), None, [10957.5]),
        (pd.to_timedelta([36], unit="h"), None, [1.5]),
    ],
)
def test_each_type(cells, levels, values):
    found = covariate(cells)
    assert found.levels == levels
    np.testing.assert_array_equal(found.values, values)


@pytest.mark.parametrize("odd", ["70.5", "<LOQ"])
def test_measurements_that_came_as_text_are_asked_about(odd):
    cells = [*map(str, range(60, 70)), odd]
    with pytest.raises(InputError, match=f"{odd!r} is text, in a column that looks like measure"):
        covariate(cells)
    assert len(covariate(cells, categorical=True).levels) == 11


@pytest.mark.parametrize("route", ["frame", "xpt", "json"])
def test_centres_named_by_digits_are_a_factor(route, tmp_path):
    data = FRAME.assign(centre=(101 + FRAME["id"] % 3).astype(str))
    if route == "json":
        call = {"model": FORMULA, "data": data.to_dict("list"), "candidates": ["centre"]}
        (tmp_path / "call.json").write_text(json.dumps(call))
        result = covstep.run(tmp_path / "call.json")
    else:
        pyreadstat.write_xport(data, str(tmp_path / "d.xpt"))
        result = covstep.search(FORMULA, data if route == "frame" else tmp_path / "d.xpt", "centre")
    expected = smf.ols("y ~ C(centre)", MEANS.assign(centre=MEANS.index % 3)).fit().f_pvalue
    assert result.comparisons[["df", "p_value"]].iloc[0].tolist() == pytest.approx(
        [2, expected], 1e-3
    )


def test_expressions_see_the_types_as_r_does():
    frame = pd.DataFrame(
        {"site": ["007", "010", "007"], "day": pd.date_range("2020-01-30", periods=3)}
    )
    frame["visit"] = pd.Categorical(["12", "2", "12"], ["2", "4", "12"])
    derive = {"code": "as.numeric(visit)", "here": "site == '007'", "late": "day >= '2020-01-31'"}
    derive["since"] = "day - as.Date('2020-01-01')"
    table = Study({}, [], DataSection(derive=derive), frame=frame).table()
    found = [table.cells(table.find(name)).tolist() for name in derive]
    assert found == [[3, 1, 3], [1, 0, 1], [0, 1, 1], [29, 30, 31]]


@pytest.mark.parametrize(
    ("values", "coded", "expected"),
    [
        ([0, 1] * 6, (), 0),
        ([1, 2, 3, 4] * 3, (), 2),
        ([5.5, 5.5, 1, 2, 3, 9], ["x"], 5.5),
        ([1.5, 2, 3, 4], (), 2.5),
    ],
)
def test_imputing_makes_no_new_level(values, coded, expected):
    table = Table.from_frame(pd.DataFrame({"x": [*values, np.nan], "id": range(len(values) + 1)}))
    options = DataSection(missing="impute")
    records = select_records(table, options, groups=["id"], covariates=["x"], coded=coded)
    assert records.columns["x"].values[-1] == expected


def test_a_factor_of_numbers_keeps_its_df_when_imputed():
    data = FRAME.assign(
        stage=(FRAME["id"] % 2 * 1.5 + FRAME["id"] % 4 // 2 * 3).mask(FRAME["id"] < 4)
    )
    result = covstep.search(FORMULA, data, ["factor(stage)"], missing="impute")
    assert result.comparisons["df"][0] == 3


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": 5}, "`model` must be a formula or a path"),
        ({"candidates": 5}, "should be an effect's name or a block, not 5"),
        ({"candidates": [["a"]]}, "should be an effect's name or a block"),
        ({"candidates": [{"effects": "a", "stage": "x"}], "justified": "a"}, "stage: should be"),
        ({"forced": [1]}, "forced.1: should be a valid string"),
        ({"backend": ["mixedlm"]}, "backend: should be a valid string"),
        ({"jobs": "2"}, "jobs must be a whole number"),
        ({"report": "no"}, "report must be true or false"),
        ({"scheduler": 3}, "scheduler must be an address"),
        ({"observers": 3}, "`observers` cannot be given in a file"),
        ({"forms": 3}, "forms: should be"),
        ({"family": ["poisson"], "backend": "mixedlm"}, "family: should be a valid string"),
        ({"data": [1]}, "data must be a pandas DataFrame or a path"),
        ({"data": {"y": 1}}, "the column y must be a list"),
        ({"data": {"y": [[1]]}}, "the column y must be a list"),
        ({"data": {"y": {"levels": ["a"], "codes": [4]}}}, "the column y must be a list"),
        ({"data": {"y": [1], "t": [1, 2]}}, "differ in length"),
    ],
)
def test_a_json_call_with_a_wrong_type_gets_a_message(tmp_path, keys, words):
    call = {"model": FORMULA, "data": FRAME.to_dict("list"), "candidates": ["a"], **keys}
    (tmp_path / "call.json").write_text(json.dumps(call))
    with pytest.raises(InputError, match=words):
        covstep.run(tmp_path / "call.json")
