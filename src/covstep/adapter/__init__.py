"""What an adapter imports from covstep. See docs/writing-an-adapter.md.

Every adapter uses the first group of names in `__all__`. Read the others when you need them.
"""

from covstep.adapter.fitter import (
    Confirmer,
    Examiner,
    Fitter,
    Predictor,
    Request,
    Resampler,
    Restarter,
    Simulator,
    Stratifier,
    Summariser,
    Validator,
)
from covstep.adapter.hooks import Backend, Draft, Outline, hookimpl
from covstep.adapter.problem import Problem, Study
from covstep.adapter.progress import progress
from covstep.adapter.spare_cores import cores
from covstep.adapter.summary import Z95, Contrast, Estimate, Summary
from covstep.data.columns import Column, Floats, Ints, read_covariate, read_identifier, read_numbers
from covstep.data.digest import digest
from covstep.data.records import Records
from covstep.data.safe_csv import to_csv
from covstep.data.selecting import read_outcome, select_records
from covstep.data.table import Table
from covstep.errors import InputError, SearchError, listing, suggestion
from covstep.plan import Candidates, DataSection, OwnForm, ReportSection, Section
from covstep.rules.effects import Effect
from covstep.rules.fit import Basis, Confirmation, Fit, Prediction
from covstep.rules.quadratic import Quadratic
from covstep.rules.reference import Stratum

__all__ = [
    # From a `Study` to a `Problem`, and from a `Request` to a `Fit`.
    "hookimpl", "Backend", "Section", "Study", "select_records", "Problem", "digest",
    "Fitter", "Request", "Fit", "Basis",
    # What a study holds.
    "Candidates", "Effect", "DataSection", "ReportSection", "OwnForm",
    # The user's data.
    "Table", "Records", "Column", "Floats", "Ints", "to_csv",
    "read_numbers", "read_covariate", "read_identifier", "read_outcome",
    # Speaking to the user.
    "InputError", "SearchError", "listing", "suggestion", "progress",
    # Optional abilities, each with what it returns.
    "Summariser", "Summary", "Estimate", "Contrast", "Z95", "Quadratic",
    "Confirmer", "Confirmation",
    "Predictor", "Prediction",
    "Stratifier", "Stratum",
    "Resampler", "Validator", "Restarter", "Simulator", "Examiner",
    "Outline", "Draft", "cores",
]  # fmt: skip
