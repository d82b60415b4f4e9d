"""Control streams and data, made up for the tests."""

import numpy as np

from covstep.adapter import DataSection, Study
from covstep_nlmixr2.nonmem.run import read_run

DATA = """\
ID,TIME,AMT,DV,WT,OCC
1,0,100,.,60,1
1,1,.,5,60,1
1,4,50,.,62,2
1,6,.,4,62,2
2,0,80,.,90,1
2,2,.,3,90,1
"""
PARTS = {
    "INPUT": "ID TIME AMT DV WT OCC",
    "DATA": "d.csv IGNORE=@",
    "SUBROUTINES": "ADVAN1 TRANS2",
    "PK": "\nCL = THETA(1)*EXP(ETA(1))\nV = THETA(2)\nS1 = V",
    "ERROR": "\nY = F + EPS(1)",
    "THETA": "(0,2) (0,10)",
    "OMEGA": "0.1",
    "SIGMA": "0.04",
    "ESTIMATION": "METHOD=1 INTER",
}
PRED = dict.fromkeys(("SUBROUTINES", "PK", "ERROR"))


def write(folder, data=DATA, **records):
    """A stream with these records in the place of the usual ones. None leaves one out."""
    parts = PARTS | records
    text = "".join(f"${name} {body}\n" for name, body in parts.items() if body is not None)
    (folder / "run.mod").write_text("$PROBLEM test\n" + text)
    (folder / "d.csv").write_text(data)
    return folder / "run.mod"


def run_of(folder, data=DATA, parameters=(), **records):
    study = Study({}, [], DataSection(), folder)
    return read_run(study, write(folder, data, **records), None, False, parameters)


def translated(folder, data=DATA, **records):
    return run_of(folder, data, **records).translation


def values(translation, name, **given):
    """An equation on every row, at the initial thetas. Etas are 0 and amounts 1, unless given."""
    known = {column: own.values for column, own in translation.columns.items()}
    known |= {theta: own.value for theta, own in translation.thetas.items()}
    known |= dict.fromkeys(translation.eta_comments, 0.0) | dict.fromkeys(translation.states, 1.0)
    known |= {"t": known["TIME"], **given}
    known = {key: np.asarray(value, dtype=float) for key, value in known.items()}
    (found,) = translation.equations.slice([name]).compiled()(known)
    return np.broadcast_to(found, len(translation.rows))
