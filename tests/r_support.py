"""Small nlmixr2 models, checked and searched in one R process."""

from contextlib import contextmanager
from pathlib import Path

from covstep.plan import Plan
from covstep.running.preparing import prepare_search


def write_model(folder, ini, code):
    (path := folder / "model.R").write_text(
        f"function() {{\nini({{{ini}}})\nmodel({{\n{code}\n}})\n}}"
    )
    return path


@contextmanager
def problem_of(file, frame, effects, block=(), **model):
    plan = {
        "model": {"backend": "nlmixr2", "file": file, **model},
        "candidates": [{"effects": list(effects), **dict(block)}],
    }
    with prepare_search(Plan.parse(plan, ""), Path(), frame) as study:
        yield study.problem
