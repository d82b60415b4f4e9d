import numpy as np
import pandas as pd
import pytest

from covstep.adapter import InputError, Table, read_covariate
from covstep.adapter.toolkit import Expression, parse

DATA = pd.DataFrame(
    {"a": [-1.0, 2, 3], "b": [4.0, 5, -6], "c": [0.0, 9, 1], "t": [1, 2, 3], "arm": list("xyx")}
)


def value(text):
    table = Table.from_frame(DATA)
    columns = {name: read_covariate(table, name, False, ()) for name in DATA}
    found = Expression.bind(parse(text), table).evaluate(columns)
    assert columns["c"].values.tolist() == [0, 9, 1]
    return found


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I((b/2)^2)", [4, 6.25, 9]),
        ("I((a>0)+(b>0))", [1, 2, 1]),
        ("pmax(a, b, c)", [4, 9, 3]),
        ("-a^2", [-1, -4, -9]),
        ("!a > 0 | b < 0", [1, 0, 1]),
        ('t == "2"', [0, 1, 0]),
        ("A - mean(t)", [-3, 0, 1]),
        ("log(8, base = 2) * t", [3, 6, 9]),
        ("a ** 2 // 2 % 3", [0, 2, 1]),
        ("poly(t, 1, raw = T)", [1, 2, 3]),
        ("Q('a') * np.pi", np.array([-1, 2, 3]) * np.pi),
        ("+".join(["t"] * 3000), [3000, 6000, 9000]),
    ],
    ids=lambda text: str(text)[:30],
)
def test_values_worked_out_by_hand(text, expected):
    assert value(text).values == pytest.approx(expected)


@pytest.mark.parametrize(
    "name", "log1p square cbrt arctan reciprocal exp2 ceil radians power hypot maximum fmod".split()
)
def test_numpys_functions_have_numpys_values(name):
    function = getattr(np, name)
    text = f"np.{name}({', '.join(['b + 7', 't'][: function.nin])})"
    expected = function(*[DATA["b"] + 7, DATA["t"]][: function.nin])
    assert value(text).values == pytest.approx(expected.tolist())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("C(arm, Sum)", "treatment coding only"),
        ("C(arm, Treatment(reference='Y'))", "no level 'Y'. Did you mean 'y'"),
        ("relevel(factor(arm), ref = 'z')", "no level 'z'"),
        ("arm == 'X'", "Did you mean 'x'"),
        ("factor(arm, ordered = TRUE)", "no argument 'ordered'"),
        ("np.log(a, b)", "takes 1 of its arguments"),
        ("sqrt(a, b)", "too many arguments"),
        ("mean(a, b) + a", "too many arguments"),
        ("ns(t, df = 3, knots = 2)", "disagree"),
        ("t == c(1, 2)", "use %in%"),
        ("a > 0 && b > 0", "Write &"),
        ("0 < a < 3", "do not chain"),
        ("arm + 1", "computes with labels"),
        ("arm < 'y'", "no order"),
        ("mean(a)", "one value for each record"),
        ("ifelse(a > 0, T, F)", "a column or a constant"),
        ("__import__('os')", "no function"),
        ("a.real + b", "no column"),
        ("a $ b", "unexpected"),
        ("t %in% 1:1e9", "10,000 steps"),
        ("ns(t, 1e9)", "from 1 to 100"),
        ("(" * 3000 + "a" + ")" * 3000, "nests more than 60"),
    ],
    ids=lambda text: text[:30],
)
def test_what_cannot_be_honoured_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        value(text)
