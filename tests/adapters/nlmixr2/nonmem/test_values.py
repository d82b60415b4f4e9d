"""Initial values in each spelling, NONMEM's results, and the way back into the stream."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import block_diag

from covstep import InputError
from covstep_nlmixr2.nonmem.method import read_method
from covstep_nlmixr2.nonmem.stream import Stream
from covstep_nlmixr2.nonmem.values import Values
from nonmem_support import run_of

INF = math.inf


def stream(text):
    return Stream(Path("run.mod"), text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 (0,2) (0 3 1E1)", [(-INF, 1, INF, False), (0, 2, INF, False), (0, 3, 10, False)]),
        ("(0.1, .5,  ) ; a (1,2)\n (2 FIX)", [(0.1, 0.5, INF, False), (-INF, 2, INF, True)]),
        ("(-INF,1,1000000) fixed 4", [(-INF, 1, INF, True), (-INF, 4, INF, False)]),
        ("(0,1)x2 (3,3,3)", [(0, 1, INF, False), (0, 1, INF, False), (3, 3, 3, True)]),
        ("CL=(0,,8) NOABORT\n$THE -1.D0", [(0, 4, 8, False), (-INF, -1, INF, False)]),
    ],
)
def test_thetas_are_read_and_written_in_any_spelling(text, expected):
    given = stream(f"$THETA {text}\n")
    values = Values(given)
    assert [(t.lower, t.value, t.upper, t.fixed) for t in values.thetas] == expected
    new = [
        value if fixed else value + 0.25 * n for n, (_, value, _, fixed) in enumerate(expected, 1)
    ]
    again = Values(given.edited(values.theta_edits(new))).thetas
    assert [(t.lower, t.value, t.upper, t.fixed) for t in again] == [
        (lower, value, upper, fixed) for value, (lower, _, upper, fixed) in zip(new, expected)
    ]


BLOCK = [[0.04, 0.03], [0.03, 0.09]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("DIAG(3) .04, (0.3 SD) 0.5 FIX", np.diag([0.04, 0.09, 0.5])),
        ("(0.1)x2 0.3", np.diag([0.1, 0.1, 0.3])),
        ("BLOCK(2)\n .04 ; CL\n .03 .09 ; V", BLOCK),
        ("BLOCK(2) SD CORR 0.2 0.5 0.3", BLOCK),
        ("CORRELATION BLOCK(2) .04 .5 .09", BLOCK),
        ("BLOCK (2) STANDARD 0.2 .03 0.3", BLOCK),
        ("BLOCK(2) CHOLESKY 0.2 0.15 0.259807621135", BLOCK),
        ("BLOCK(3) VALUES(0.1,0.01)", 0.01 + 0.09 * np.eye(3)),
        ("BLOCK(3) .1 .01 .1 (.01)x2 .1", 0.01 + 0.09 * np.eye(3)),
        ("BLOCK(2) .04 .03 .09\n$OMEGA BLOCK(2) SAME(2)", block_diag(BLOCK, BLOCK, BLOCK)),
    ],
)
def test_omega_is_read_and_written_in_any_spelling(text, expected):
    def whole(given):
        return block_diag(*(block.matrix for block in Values(given).omega))

    given = stream(f"$OMEGA {text}\n")
    assert whole(given) == pytest.approx(np.array(expected))
    new = np.where(whole(given) == 0.5, 0.5, whole(given) * (1 + np.eye(len(expected))))
    written = given.edited(Values(given).block_edits("OMEGA", new))
    assert whole(written) == pytest.approx(new, rel=1e-6)
    assert written.text.count(";") == text.count(";")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("MAXEVAL=99", "FO"),
        ("METH COND", "FOCE"),
        ("METHOD=1 INTER FORMAT=,1PE15.8", "FOCE with interaction"),
        ("METHOD=SAEM INTERACTION\n$ESTM METHOD=1 LAP", "LAPLACE with interaction"),
        ("METHOD=1 INTER\n$EST METHOD=1 NOINTER", "FOCE"),
    ],
)
def test_the_last_estimation_inherits_its_options(text, expected):
    assert read_method(stream(f"$EST {text}")).description == expected


def ext(folder, thetas="THETA1 THETA2", numbers="3 20"):
    header = f" ITERATION {thetas} SIGMA(1,1) OMEGA(1,1) OBJ"
    tables = [("First Order Conditional Estimation", 12.5), ("Importance Sampling", 99)]
    text = "".join(
        f"TABLE NO. 1: {name}:\n{header}\n 0 1 1 1 1 50\n -1000000000 {numbers} .25 .3 {ofv}\n"
        for name, ofv in tables
    )
    (folder / "run.ext").write_text(text)


def test_a_run_starts_from_its_results(tmp_path):
    ext(tmp_path)
    run = run_of(tmp_path)
    assert [theta.value for theta in run.translation.thetas.values()] == [3, 20, 0.5]
    assert (run.translation.etas[0].matrix.item(), run.results.ofv) == (0.3, 12.5)


@pytest.mark.parametrize("given", [("THETA1", "3"), ("THETA1 THETA2", "-3 20")])
def test_the_results_of_another_model_are_refused(tmp_path, given):
    ext(tmp_path, *given)
    with pytest.raises(InputError, match="is not of this control stream"):
        run_of(tmp_path)
