"""PsN's configurations as plans."""

import tomllib

import pytest

from covstep import InputError
from covstep.cli.init import write_plan
from covstep.plan import Plan
from nonmem_support import write

PK = """
TVCL = THETA(1)
CL = TVCL*EXP(ETA(1))
TVV = THETA(2)
V = EXP(TVV)
TVBIO = THETA(1)
BIO = TVBIO + ETA(1)
F1 = EXP(BIO)/(1 + EXP(BIO))
S1 = V"""
TOP = "model=run.mod\ncontinuous_covariates=WT\ncategorical_covariates=OCC\n"


def plan(folder, text):
    write(folder, PK=PK)
    (folder / "run.scm").write_text(TOP + text)
    write_plan(folder / "run.scm", None, folder / "p.toml", "utf-8", None, None, None)
    written = (folder / "p.toml").read_text()
    Plan.parse(tomllib.loads(written), "").refuse_idle_keys()
    return tomllib.loads(written), written


def test_relations_states_and_levels_become_a_plan(tmp_path):
    text = """search_direction=both
p_forward=0.01
; a comment
logit=BIO
time_varying=WT
[Test_Relations]
CL,V=WT,\\
 OCC
BIO=WT
[valid_states]
continuous = 1,2,5
[code]
V:*-5=none
CL:WT-2=hockey-stick
[included_relations]
CL=WT-5
"""
    found, written = plan(tmp_path, text)
    start = ["CL~power(WT)"]
    assert found["search"] == {
        "method": "scm",
        "enter": 0.01,
        "stay": 0.05,
        "test": "chisq",
        "start": start,
    }
    assert found["data"]["categorical"] == ["OCC"]
    assert found["model"] == {"backend": "nlmixr2", "file": "run.mod"}
    # PsN multiplies TVV, which is V's logarithm here.
    others = [
        "CL~linear(WT)",
        "CL~hinge(WT)",
        "CL~factor(OCC)",
        "TVV~linear(WT)",
        "TVV~factor(OCC)",
    ]
    assert found["candidates"] == [
        {"effects": start + others, "scale": "proportional"},
        {"effects": ["BIO~linear(WT)"], "scale": "additive"},
    ]
    assert all(words in written for words in ("ladder", "time_varying", "Left out: BIO:WT-5"))


def test_drops_become_levels(tmp_path):
    text = "search_direction=forward\ngof=ofv\n[test_relations]\nCL=WT\n[ofv_forward]\n1=6.635"
    assert plan(tmp_path, text)[0]["search"]["enter"] == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[test_relations]\nCL=WT", "search_direction"),
        ("search_direction=both\np_foward=0.1", "p_forward"),
        ("search_direction=both\n[test_relations]\nKA=WT", "TVKA"),
        ("search_direction=backward\n[test_relations]\nCL=WT", "included_relations"),
    ],
)
def test_a_faulty_configuration_is_refused(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        plan(tmp_path, text)
