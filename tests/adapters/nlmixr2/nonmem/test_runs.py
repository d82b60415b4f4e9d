"""From a control stream to a control stream, against a likelihood written out by hand."""

import numpy as np
import pytest

import covstep
from covstep.cli.check import preview
from covstep.cli.init import write_plan
from likelihood_support import Subject
from nonmem_support import write

pytestmark = [pytest.mark.r, pytest.mark.usefixtures("one_r")]
TIMES = np.array([1.0, 3, 8, 20])
OMEGA = np.diag([0.09, 0.04])
RECORDS = {
    "INPUT": "ID TIME AMT DV WT RACE=DROP MARK AGE",
    "PK": "\nCL = THETA(1)*EXP(ETA(1))\nV = THETA(2)*EXP(ETA(2))\nS1 = V",
    "ERROR": "\nY = F*(1 + EPS(1))",
    "THETA": "(0,2) (0,20)",
    "OMEGA": "0.09 0.04",
    "SIGMA": "0.01",
}


def curve(eta):
    eta = np.clip(eta, -3, 3)
    volume = 20 * np.exp(eta[1])
    return 100 / volume * np.exp(-2 * np.exp(eta[0]) / volume * TIMES)


def study():
    """The data's text, and each subject's observations. AGE stands on the dose row alone."""
    rng = np.random.default_rng(3)
    lines = []
    observations = []
    for number in range(1, 25):
        y = (curve(rng.normal(0, [0.3, 0.2])) * rng.normal(1, 0.1, 4)).round(4)
        own = f"{rng.integers(50, 100)},{'abc'[number % 3]}"
        lines.append(f"{number},0,100,.,{own},1,{rng.integers(20, 70)}")
        lines += [f"{number},{t},.,{dv},{own},{rng.uniform(1, 2):.2f},." for t, dv in zip(TIMES, y)]
        observations.append(y)
    return "\n".join(lines), observations


def with_results(folder, title, method, shift=0.0):
    def moments(eta):
        return curve(eta), 0.01 * curve(eta) ** 2

    ofv = sum(Subject(moments, y, OMEGA, 0 * y).ofv(method) for y in study()[1])
    (folder / "run.ext").write_text(
        f"TABLE NO. 1: {title}:\n ITERATION THETA1 THETA2 SIGMA(1,1) OMEGA(1,1) OMEGA(2,1) "
        f"OMEGA(2,2) OBJ\n -1000000000 2 20 0.01 0.09 0 0.04 {ofv + shift}\n"
    )
    return ofv


def checked(folder, more=""):
    (folder / "p.toml").write_text(f'[model]\nbackend = "nlmixr2"\nfile = "run.mod"\n{more}')
    preview(folder / "p.toml")


@pytest.mark.parametrize(
    ("options", "title", "method"),
    [
        ("METH=1 INTER", "First Order Conditional Estimation with Interaction", "focei"),
        ("METH=1", "First Order Conditional Estimation", "foce"),
        ("METH=1 INTER LAPLACE", "Laplacian Conditional Estimation with Interaction", "laplace"),
    ],
)
def test_the_translation_is_held_against_nonmems_ofv(tmp_path, capsys, options, title, method):
    write(tmp_path, study()[0], **RECORDS | {"THETA": "(0,1) (0,9)", "ESTIMATION": options})
    ofv = with_results(tmp_path, title, method)
    # The plan's own filter is no part of NONMEM's run.
    checked(tmp_path, '[data]\nignore = ["ID == 3"]')
    said = " ".join(capsys.readouterr().out.split())
    ours = float(said.split("covstep's is ")[1].split(",")[0])
    assert ours == pytest.approx(ofv, abs=0.02)


def test_a_difference_stops_the_run_unless_the_plan_accepts_it(tmp_path, capsys):
    write(tmp_path, study()[0], **RECORDS)
    with_results(tmp_path, "First Order Conditional Estimation with Interaction", "focei", 2)
    with pytest.raises(covstep.InputError, match="accept_difference"):
        checked(tmp_path)
    checked(tmp_path, "accept_difference = true")
    assert "accepts the difference" in " ".join(capsys.readouterr().out.split())


def test_init_writes_a_plan_with_no_column_to_propose(tmp_path, capsys):
    path = write(tmp_path, study()[0], **RECORDS | {"INPUT": "ID TIME AMT DV", "ESTIMATION": ""})
    write_plan(path, None, tmp_path / "p.toml", "utf-8", None, None, None)
    preview(tmp_path / "p.toml")
    said = " ".join(capsys.readouterr().out.split())
    assert all(
        words in said for words in ("unchecked", "takes the place of FO", "nothing to search")
    )


MU = """
  TVCL = THETA(1) ; L/h
  MU_1 = LOG(TVCL)
  MU_2 = THETA(2)
  CL = EXP(MU_1 + ETA(1))
  V = EXP(MU_2 + ETA(2))
  S1 = V"""
UNTIDY = """
CL = THETA(1)*EXP(ETA(1))
IF (WT.GT.90) CL = CL*1.1
V = THETA(2) + ETA(2)*20 + 0.01*WT
S1 = V"""
EMAX = {
    "factor": "ifelse(x > m, 1 + t, 1)",
    "coefficients": {"t": {"start": 0.1, "lower": -0.9, "null": 0}},
}


@pytest.mark.parametrize(
    ("records", "blocks", "lines"),
    [
        (
            {"PK": MU, "THETA": "(0,2) 3"},
            [{"effects": ["CL~power(WT)", "CL~power(MARK)", "V~factor(RACE)", "v~linear(AGE)"]}],
            ["  TVCL = THETA(1)*CLWT ; L/h", "  CL = EXP(MU_1 + ETA(1))*CLMARK",
             "  MU_2 = THETA(2) + VRACE + VAGE"],
        ),
        (
            {"PK": UNTIDY, "ESTIMATION": "METHOD=SAEM"},
            [{"effects": ["CL~hinge(WT)", "CL~step(AGE)", "V~power(AGE)"]}],
            ["CL = CL*CLWT*CLAGE", "; $ESTIMATION METHOD=SAEM"],
        ),
        (
            {"PK": RECORDS["PK"] + "\nF1 = 1"},
            [{"effects": ["F1~power(WT)"]}],
            ["F1 = 1*F1WT"],
        ),
        (
            # F1 keeps its value, so F1 = F1*F1WT would multiply it again on every row.
            {"PK": RECORDS["PK"] + "\nALAG1 = 0.2\nIF (AMT.GT.0) F1 = THETA(3)",
             "THETA": "(0,2) (0,20) 1 FIX"},
            [{"effects": ["F1~power(WT)"]}],
            ["IF (AMT.GT.0) F1 = (THETA(3)*F1WT)"],
        ),
    ],
)  # fmt: skip
def test_the_final_stream_reads_back_to_the_same_likelihood(tmp_path, records, blocks, lines):
    path = write(tmp_path, study()[0], **RECORDS | records)
    blocks = [{**block, "forced": True} for block in blocks] + [{"effects": ["CL~factor(RACE)"]}]
    forms = {"step": EMAX} if "step" in str(blocks) else {}
    keys = {"method": "forward", "enter": 1e-9, "report": False, "jobs": 1}
    first = covstep.search(
        path, None, blocks, estimation="focei", forms=forms, out=tmp_path / "a", **keys
    )
    text = (tmp_path / "a/final_model.mod").read_text()
    assert set(lines) <= set(text.splitlines())
    (tmp_path / "d.csv").unlink()
    again = covstep.search(tmp_path / "a/final_model.mod", None, ["CL~factor(RACE)"], **keys)
    assert again.base_loglik == pytest.approx(first.loglik, abs=0.01)
    assert first.complete and again.complete
    assert again.fits["parameters"].min() == first.fits["parameters"].min()


@pytest.mark.parametrize(
    ("code", "effect", "words"),
    [
        ("CALLFL = 1", "CL~power(MARK)", "CALLFL has"),
        ("ALAG1 = 0.2\nF1 = 1", "F1~power(MARK)", "takes the later value"),
        ("ALAG1 = 0.2\nF1 = MARK", "CL~power(WT)", "takes the later value"),
    ],
)
def test_a_change_that_nonmem_would_take_otherwise_is_refused(tmp_path, code, effect, words):
    path = write(tmp_path, study()[0], **RECORDS | {"PK": f"{RECORDS['PK']}\n{code}"})
    with pytest.raises(covstep.InputError, match=words):
        covstep.search(path, None, [effect])


def test_observations_with_no_variance_are_named(tmp_path):
    path = write(tmp_path, study()[0], **RECORDS | {"PK": RECORDS["PK"] + "\nALAG1 = 1.5"})
    result = covstep.search(path, None, ["CL~power(WT)"], jobs=1, report=False)
    assert any("variance is 0 in rows 2, 7, 12" in one.message for one in result.diagnostics)
