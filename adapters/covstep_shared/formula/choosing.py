"""Which backend a model is for, judged without R."""

import gzip
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

_GENERAL_KEYS = ("link", "weights", "dispersion", "zero_inflation")
_STRUCTURE = re.compile(r"(?<![\w.])(ar1|us|cs|diag)\s*\([^~]*\|")
# As R writes a class's name: its length in four bytes, and then its letters.
_FIT_CLASS = re.compile(rb"\x00\x00\x00(\x07glmmTMB|\x07lmerMod|\x08glmerMod|\x0flmerModLmerTest)")
_LME4_STRUCTURE = re.compile(rb"Covariance\.(ar1|cs|diag)")


def is_formula(model: object) -> bool:
    files = (".r", ".rds", ".csv", ".tsv", ".xlsx")
    return isinstance(model, str) and "~" in model and not model.lower().endswith(files)


def is_general(formula: str, settings: Mapping[str, Any]) -> bool:
    """Whether the model needs glmmTMB: it asks for more than normal, independent errors."""
    asked = settings.get("family") not in (None, "gaussian") or settings.keys() & _GENERAL_KEYS
    return bool(asked or _STRUCTURE.search(formula))


def is_rds(model: object) -> TypeGuard[str | Path]:
    return isinstance(model, str | Path) and Path(model).suffix.lower() == ".rds"


def backend_of_fit(model: str | Path) -> str | None:
    """The backend for an .rds file of lme4 or glmmTMB, from the class names in its bytes.

    This saves starting R. It reads only saveRDS's default compression. Whichever backend gets the
    file checks its class in R.
    """
    with suppress(OSError, EOFError), gzip.open(model) as file:
        content = file.read()
        # An object's class comes after all that it holds, other fits included.
        for found in list(_FIT_CLASS.finditer(content))[-1:]:
            is_structured = _LME4_STRUCTURE.search(content, found.end())
            return (
                "mixedlm" if found[1][1:].startswith(b"lmer") and not is_structured else "glmmtmb"
            )
    return None
