import math

import pytest

import covstep
from support import decisions, likelihoods, overlap, overlap_plan

TWINS = likelihoods({"": (-100, 3), "a": (-96, 4), "b": (-95, 4), "a + b": (-94.5, 5)})
STAGED = [{"effects": ["a"]}, {"effects": ["b"], "stage": 2}]


@pytest.mark.parametrize("method", ["stepwise", "forward", "scm", "backward"])
def test_the_earlier_stage_wins_between_twins(method):
    assert covstep.search(TWINS, None, ["a", "b"], method=method).selected == ["b"]
    if method != "backward":
        assert covstep.search(TWINS, None, STAGED, method=method).selected == ["a"]
    else:
        assert covstep.search(TWINS, None, STAGED, method=method).path == ["-b"]


def test_final_removals_cover_all_stages(tmp_path):
    table = likelihoods({"": (-100, 3), "a": (-96, 4), "b": (-80, 4), "a + b": (-79.9, 5)})
    result = covstep.search(table, None, STAGED, out=tmp_path)
    assert result.path == ["+a", "+b", "-a"]
    assert "stage 2" in result.explain("b")
    assert decisions(covstep.run(tmp_path / "replay.toml")).equals(decisions(result))


@pytest.mark.parametrize(("criterion", "chosen"), [("aic", ["a", "b"]), ("bic", ["a"])])
def test_a_criterion_takes_the_place_of_the_levels(criterion, chosen):
    rows = {"": (-100, 3), "a": (-96, 4), "b": (-98.8, 4), "a + b": (-94.8, 5)}
    result = covstep.search(
        likelihoods(rows, observations=100), None, ["a", "b"], criterion=criterion
    )
    assert result.selected == chosen
    assert set(result.comparisons["critical_drop"]) == {2 if criterion == "aic" else math.log(100)}


def test_bic_counts_subjects_only_for_their_own_effects(tmp_path):
    frame = overlap().assign(noise=lambda f: (f.index * 7919) % 13)
    plan = overlap_plan(tmp_path, frame, ["weight", "noise"], search={"criterion": "bic_subjects"})
    result = covstep.compare(plan, tmp_path / "out")
    needs = result.comparisons.groupby("effect")["critical_drop"].first()
    assert needs["weight"] == pytest.approx(math.log(frame["subject"].nunique()))
    assert needs["noise"] == pytest.approx(math.log(len(frame)))
    assert decisions(covstep.run(tmp_path / "out/replay.toml")).equals(decisions(result))
    assert set(result.estimates.query("effect != ''")["interval"]) == {"adjusted"}


@pytest.mark.parametrize(
    ("candidates", "settings", "words"),
    [
        (STAGED, {"method": "best_subset", "criterion": "aic"}, "no use for `stage`"),
        (["a"], {"criterion": "aic", "enter": 0.01}, "takes the place of `enter`"),
        ([{"effects": "a", "requires": "b"}, STAGED[1]], {}, "a later `stage`"),
    ],
)
def test_what_could_not_be_honoured_is_refused(candidates, settings, words):
    with pytest.raises(covstep.InputError, match=words):
        covstep.search(TWINS, None, candidates, **settings)
