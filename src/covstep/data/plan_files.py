"""A plan as a file, and the files that it names."""

import hashlib
import os
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from covstep.errors import InputError
from covstep.plan import Plan, used_keys

_FORMAT_1_HEADER = (
    b"effects,loglik,parameters,status,observations,tolerance,records,likelihood,random_effects,"
    b"reason,flags,retries"
)


def inputs(plan: Plan, folder: Path) -> list[Path]:
    """The paths of whatever in the plan may name a file to read."""
    named = [plan.data.path, *plan.model.values()]
    return [folder / name for name in named if isinstance(name, str | Path)]


def checksums(paths: Iterable[Path]) -> dict[str, str]:
    """SHA-256 of each input file, by its name."""
    found = {}
    for path in filter(os.path.isfile, paths):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    try:
        return path.read_text(encoding=encoding)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_plan(path: Path) -> Plan:
    text = read_text(path)
    try:
        plan = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    # Nothing in it says so, but covstep wrote it, and wrote the table beside it in format 1.
    if (path.name == "replay.toml" or text == tomli_w.dumps(plan)) and _has_format_1_table(path):
        plan = _from_format_1(plan)
    return Plan.parse(plan, str(path))


def _has_format_1_table(plan: Path) -> bool:
    with suppress(OSError), plan.with_name("fits.csv").open("rb") as table:
        return table.readline().rstrip().endswith(_FORMAT_1_HEADER)
    return False


def _from_format_1(plan: dict[str, Any]) -> dict[str, Any]:
    """A format 1 replay.toml without its unused keys: it spelt out every one."""
    match plan:
        case {
            "model": {"backend": "recorded", "file": "fits.csv"},
            "search": {"method": str(), "enter": _, "stay": _, "criterion": _} as search,
            "candidates": [*blocks],
        } if all(isinstance(block, dict) for block in blocks):
            if "screen" not in search:
                blocks = [{**block, "justified": False} for block in blocks]
            search = {"test": "chisq", **search}
            if search["method"] != "best_subset":
                del search["criterion"]
            return {**plan, "search": used_keys(search), "candidates": blocks}
    return plan
