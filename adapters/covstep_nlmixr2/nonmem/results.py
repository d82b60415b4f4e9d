"""NONMEM's .ext file: a run's final estimates, and its OFV there."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.linalg import block_diag

from covstep.adapter import Floats, InputError
from covstep_nlmixr2.nonmem.method import Method
from covstep_nlmixr2.nonmem.stream import Stream, fortran_number
from covstep_nlmixr2.nonmem.values import Values

_FINAL = re.compile(r"^\s*-1000000000\b(.*)", re.MULTILINE)
"""The iteration number of the final estimates."""
_COLUMN = re.compile(r"(?:OMEGA|SIGMA)\(\d+,\d+\)|THETA\d+")


@dataclass(frozen=True)
class Results:
    """The last step of a run that has an OFV which covstep can work out, or else its very last."""

    path: Path
    method: Method
    estimates: dict[str, float]
    """By the file's names, such as THETA1 and OMEGA(2,1)."""
    ofv: float

    @property
    def is_comparable(self) -> bool:
        return self.method.is_conditional or self.method.name == "FO"

    def matrix(self, name: str, size: int) -> Floats:
        places = range(1, size + 1)
        return np.array(
            [[self.estimates[f"{name}({max(i, j)},{min(i, j)})"] for j in places] for i in places]
        )

    def mismatch(self, values: Values) -> str:
        """How the file shows that it is of another model. Empty if it does not."""
        count = sum(name.startswith("THETA") for name in self.estimates)
        if count != len(values.thetas):
            return f"it has {count} THETAs, and the stream has {len(values.thetas)}"
        for number, theta in enumerate(values.thetas, 1):
            value = self.estimates[f"THETA{number}"]
            nearest = theta.value if theta.fixed else min(max(value, theta.lower), theta.upper)
            if not np.isclose(value, nearest, rtol=1e-4, atol=1e-9):
                return f"its THETA{number} is {value:g}, which the stream's FIX or bounds rule out"
        for name, blocks in (("OMEGA", values.omega), ("SIGMA", values.sigma)):
            given = block_diag(*(block.matrix for block in blocks)) if blocks else np.zeros((0, 0))
            size = sum(bool(re.fullmatch(rf"{name}\((\d+),\1\)", key)) for key in self.estimates)
            if size != len(given):
                return f"its {name} has {size} rows, and the stream's has {len(given)}"
            is_fixed = np.repeat([b.fixed for b in blocks], [len(b.matrix) for b in blocks])
            is_known = (given == 0) | is_fixed
            if not np.allclose(self.matrix(name, size)[is_known], given[is_known], rtol=1e-3):
                return f"its {name} differs where the stream's is fixed or 0"
        return ""

    def written_into(self, stream: Stream, values: Values) -> Stream:
        """The stream with these estimates as its initial values."""
        thetas = [
            t.value if t.fixed else self.estimates[f"THETA{n}"]
            for n, t in enumerate(values.thetas, 1)
        ]
        edits = list(values.theta_edits(thetas))
        for name, blocks in (("OMEGA", values.omega), ("SIGMA", values.sigma)):
            edits += values.block_edits(name, self.matrix(name, sum(len(b.matrix) for b in blocks)))
        return stream.edited(edits)


def read_results(path: Path) -> Results | None:
    """None if the run did not get as far as final estimates."""
    try:
        text = path.read_text("latin-1")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    steps = []
    for table in text.split("TABLE NO.")[1:]:
        title, _, body = table.partition("\n")
        if (final := _FINAL.search(body)) and not re.search(r"Problem=(?!1\b)", title):
            names = _COLUMN.findall(body.partition("\n")[0])
            numbers = [
                fortran_number(cell) for cell in re.split(r"[\s,;]+", final[1].strip(" ,;\t\r"))
            ]
            values = [number for number in numbers if number is not None]
            if len(values) == len(numbers) == len(names) + 1:
                steps.append(Results(path, _method(title), dict(zip(names, values)), values[-1]))
    conditional = [step for step in steps if step.method.is_conditional]
    return (conditional or steps)[-1] if steps else None


def _method(title: str) -> Method:
    """From a title such as "1: First Order Conditional Estimation with Interaction: Goal..."."""
    name = title.split(":")[1].strip() if ":" in title else "a method with no name"
    beginnings = {"Laplacian": "LAPLACE", "First Order Conditional": "FOCE", "First Order": "FO"}
    short = next((short for words, short in beginnings.items() if name.startswith(words)), name)
    return Method("a design" if "OPTIMALITY" in title else short, "with Interaction" in name)
