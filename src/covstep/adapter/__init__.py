"""Everything an adapter may import. See docs/writing-an-adapter.md."""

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
from covstep.adapter.hooks import Backend, Outline, hookimpl
from covstep.adapter.problem import Problem, Study
from covstep.adapter.progress import progress
from covstep.adapter.summary import Z95, Contrast, Estimate, Summary
from covstep.data.codes import SUSPECTS
from covstep.data.columns import (
    Column,
    Floats,
    Ints,
    read_as_it_is,
    read_covariate,
    read_identifier,
    read_numbers,
)
from covstep.data.digest import digest
from covstep.data.expressions.expression import Expression
from covstep.data.expressions.syntax import (
    Call,
    Chain,
    Literal,
    Name,
    Node,
    deparse,
    is_operation,
    parse,
    rebuilt,
    shown,
    unbracketed,
    walk,
)
from covstep.data.records import Records
from covstep.data.safe_csv import to_csv, unescape
from covstep.data.selecting import read_outcome, select_records
from covstep.data.table import Table
from covstep.data.typed import from_days, in_days
from covstep.errors import InputError, SearchError, listing, suggestion
from covstep.plan import Candidates, DataSection, OwnForm, ReportSection, Section
from covstep.rules.effects import Effect, is_writable, join_names, limit_candidates, split_names
from covstep.rules.fit import Basis, Confirmation, Fit, Prediction
from covstep.rules.quadratic import Quadratic
from covstep.rules.reference import Stratum

__all__ = [
    "SUSPECTS",
    "Z95",
    "Backend",
    "Basis",
    "Call",
    "Candidates",
    "Chain",
    "Column",
    "Confirmation",
    "Confirmer",
    "Contrast",
    "DataSection",
    "Effect",
    "Estimate",
    "Examiner",
    "Expression",
    "Fit",
    "Fitter",
    "Floats",
    "InputError",
    "Ints",
    "Literal",
    "Name",
    "Node",
    "Outline",
    "OwnForm",
    "Prediction",
    "Predictor",
    "Problem",
    "Quadratic",
    "Records",
    "ReportSection",
    "Request",
    "Resampler",
    "Restarter",
    "SearchError",
    "Section",
    "Simulator",
    "Stratifier",
    "Stratum",
    "Study",
    "Summariser",
    "Summary",
    "Table",
    "Validator",
    "deparse",
    "digest",
    "from_days",
    "hookimpl",
    "in_days",
    "is_operation",
    "is_writable",
    "join_names",
    "limit_candidates",
    "listing",
    "parse",
    "progress",
    "read_as_it_is",
    "read_covariate",
    "read_identifier",
    "read_numbers",
    "read_outcome",
    "rebuilt",
    "select_records",
    "shown",
    "split_names",
    "suggestion",
    "to_csv",
    "unbracketed",
    "unescape",
    "walk",
]  # fmt: skip
