"""Covariate search for mixed-effects models, by stepwise likelihood-ratio tests.

Adapter authors import from `covstep.adapter` and `covstep.testing`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from covstep.errors import InputError, SearchError
from covstep.version import __version__

if TYPE_CHECKING:
    from covstep.api import compare, report, run, search, stability
    from covstep.hooks import hookimpl
    from covstep.result import Result, load

__all__ = [
    "InputError", "Result", "SearchError", "__version__", "compare", "hookimpl", "load", "report",
    "run", "search", "stability",
]  # fmt: skip

_HOMES = {"Result": "result", "load": "result", "hookimpl": "hooks"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `covstep --help` needs neither pandas nor SciPy.
    if name not in __all__:
        raise AttributeError(f"module 'covstep' has no attribute {name!r}")
    return getattr(import_module(f"covstep.{_HOMES.get(name, 'api')}"), name)
