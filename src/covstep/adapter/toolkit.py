"""Further names for the built-in backends: R's expressions as trees, and details of reading.

An adapter of your own needs none of them, and they may change in any release.
"""

from covstep.data.codes import SUSPECTS, USUAL_CODE
from covstep.data.columns import read_as_it_is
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
from covstep.data.files import cell_text
from covstep.data.safe_csv import unescape
from covstep.data.table import MAX_ROWS
from covstep.data.typed import from_days, in_days
from covstep.plan import Coefficient
from covstep.rules.effects import is_writable, join_names, limit_candidates, split_names

__all__ = [
    # Expressions.
    "Expression", "Node", "Call", "Chain", "Literal", "Name",
    "parse", "deparse", "shown", "walk", "rebuilt", "unbracketed", "is_operation",
    # Cells.
    "MAX_ROWS", "SUSPECTS", "USUAL_CODE", "cell_text", "read_as_it_is", "unescape",
    "in_days", "from_days",
    # Effects.
    "Coefficient", "is_writable", "join_names", "split_names", "limit_candidates",
]  # fmt: skip
