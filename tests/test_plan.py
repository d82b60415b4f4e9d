"""Nothing that is asked for is ignored."""

import pytest

import covstep
from covstep import InputError
from support import overlap, overlap_plan

FORMULA = "response ~ week + (1 | subject)"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "forward", "stay": 0.01}, "`stay` has no effect on forward"),
        ({"method": "backward", "enter": 0.1}, "`enter` has no effect on backward"),
        ({"method": "best_subset", "start": ["age"]}, "`start` has no effect"),
        ({"justified": ["age"]}, "sets no `screen`"),
        ({"exclusive": [["age"]]}, "at least 2"),
        ({"sheet": "one"}, "no use for `sheet`"),
        ({"encoding": "cp1252"}, "no use for `encoding`"),
        ({"subject": "arm"}, "not a grouping factor"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        covstep.search(FORMULA, overlap(), ["age", "arm"], **settings)


def test_compare_has_a_use_for_the_keys_of_every_method(tmp_path):
    plan = overlap_plan(tmp_path, search={"method": "forward", "stay": 0.9})
    marks = covstep.compare(plan).table("method_effects").set_index("effect")
    assert marks.loc["age", ["forward", "backward"]].tolist() == ["out", "in"]
    with pytest.raises(InputError, match="Did you mean 'replicates'"):
        covstep.stability(plan, replicate=3)
