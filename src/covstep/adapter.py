"""Everything an adapter may import. See docs/writing-an-adapter.md."""

from covstep.data.columns import Column, Floats, Ints, read_covariate, read_identifier, read_numbers
from covstep.data.records import Records, select_records
from covstep.data.safe_csv import to_csv, unescape
from covstep.data.table import Table
from covstep.digest import digest
from covstep.errors import InputError, SearchError, listing, suggestion
from covstep.fitter import (
    Contrast,
    Estimate,
    Fitter,
    Predictor,
    Problem,
    Request,
    Resampler,
    Restarter,
    Study,
    Summariser,
    Summary,
)
from covstep.hooks import Backend, Outline, hookimpl
from covstep.plan import Candidates, DataSection, Section
from covstep.rules.effects import Effect, is_writable, join_names, limit_candidates, split_names
from covstep.rules.fit import Basis, Fit, Prediction

__all__ = [
    "Backend", "Basis", "Candidates", "Column", "Contrast", "DataSection", "Effect", "Estimate",
    "Fit", "Fitter", "Floats", "InputError", "Ints", "Outline", "Prediction", "Predictor",
    "Problem", "Records", "Request", "Resampler", "Restarter", "SearchError", "Section", "Study",
    "Summariser", "Summary", "Table", "digest", "hookimpl", "is_writable", "join_names",
    "limit_candidates", "listing", "read_covariate", "read_identifier", "read_numbers",
    "select_records", "split_names", "suggestion", "to_csv", "unescape",
]  # fmt: skip
