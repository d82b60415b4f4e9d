"""Covariate search for mixed-effects models, by stepwise likelihood-ratio tests.

Adapter authors import from `covstep.adapter` and `covstep.testing`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from covstep.analyses import COMMANDS
from covstep.errors import InputError, SearchError
from covstep.version import __version__

if TYPE_CHECKING:
    from covstep.adapter.hooks import hookimpl
    from covstep.analyses.result import Result, load
    from covstep.api import report, run, search

__all__ = [
    "InputError", "Result", "SearchError", "__version__", "hookimpl", "load", "report", "run",
    "search",
]  # fmt: skip
__all__ += COMMANDS


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `covstep --help` needs neither pandas nor SciPy.
    if name not in __all__:
        raise AttributeError(f"module 'covstep' has no attribute {name!r}")
    home = import_module("covstep.adapter.hooks" if name == "hookimpl" else "covstep.api")
    globals()[name] = home.analysis_function(name) if name in COMMANDS else getattr(home, name)
    return globals()[name]
