"""Which backend a model is for, judged without R."""

import gzip
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_GENERAL_KEYS = ("link", "weights", "dispersion", "zero_inflation")
_STRUCTURE = re.compile(r"(?<![\w.])(ar1|us|cs|diag)\s*\([^~]*\|")
# As R writes a class's name: its length in four bytes, and then its letters.
_FIT_CLASS = re.compile(rb"\x00\x00\x00(\x07glmmTMB|\x07lmerMod|\x08glmerMod|\x0flmerModLmerTest)")


def is_formula(model: object) -> bool:
    files = (".r", ".rds", ".csv", ".tsv", ".xlsx")
    return isinstance(model, str) and "~" in model and not model.lower().endswith(files)


def is_general(formula: str, settings: Mapping[str, Any]) -> bool:
    """Whether it asks for more than normal, independent errors."""
    asked = settings.get("family") not in (None, "gaussian") or settings.keys() & _GENERAL_KEYS
    return bool(asked or _STRUCTURE.search(formula))


def holds_formula_fit(path: Path) -> bool:
    """Whether an .rds file, compressed as saveRDS does by default, is of glmmTMB or lme4."""
    with suppress(OSError, EOFError), gzip.open(path) as file:
        return bool(_FIT_CLASS.search(file.read()))
    return False
