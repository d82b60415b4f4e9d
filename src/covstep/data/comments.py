"""Rows that their author marked to be left out, in the way of NONMEM's IGNORE=C."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from covstep.data.columns import MISSING
from covstep.data.files import cell_text
from covstep.data.table import Table, fold
from covstep.errors import InputError, listing
from covstep.plan import DataSection

_COMMENT_COLUMNS = ("", "c", "unnamed: 0", "comment", "comments", "cmnt", "ignore")


def without_comments(table: Table, options: DataSection) -> Table:
    """The table without the rows that its first column marks with C.

    A column of C and blanks marks rows. A column of labels, of which C is one, does not.
    """
    name = table.names[0]
    cells = table.cells(0)
    if cells.dtype.kind in "iufbMm" or fold(name) in map(fold, options.categorical):
        return table
    index, distinct = pd.factorize(cells)
    texts = [cell_text(value) for value in distinct]
    words = [text for text in texts if text not in MISSING and not re.fullmatch(r"[-+.,\d]+", text)]
    marks = {word for word in words if word[0] in "Cc"}
    marked = np.isin(index, [i for i, text in enumerate(texts) if text in marks])
    if marked.all() or not marks:
        return table
    rows = table.row_numbers[marked]
    blanks = {text for text in texts if text not in words}
    only_marks = len(marks) == len(words)
    if only_marks and (fold(name) in _COMMENT_COLUMNS or (marks == {"C"} and blanks <= MISSING)):
        keep = np.flatnonzero(~marked)
        note = (
            f"{len(rows):,} rows are marked C in the first column, and left out: {listing(rows)}."
        )
        return replace(table.take(keep), notes=(*table.notes, note))
    among_numbers = only_marks and all(re.fullmatch(r"C ?[\d.]*", mark) for mark in marks)
    mostly_blank = (
        np.isin(index, [-1, *(i for i, t in enumerate(texts) if t in MISSING)]).mean() > 0.5
    )
    if among_numbers or (fold(name) == "c" and mostly_blank):
        raise InputError(
            f"{table.source}: rows {listing(rows)} start with C, so they may be commented out. "
            f'If so, set comment = "C"; '
            f"if that column holds labels, list {name} under `categorical`."
        )
    return table
