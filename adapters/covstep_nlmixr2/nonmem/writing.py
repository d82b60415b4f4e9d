"""A stream's records other than its code, rewritten for a final model that runs where it lies."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PureWindowsPath

import pandas as pd

from covstep_nlmixr2.nonmem.data import DataRecords
from covstep_nlmixr2.nonmem.method import Method, method_edits
from covstep_nlmixr2.nonmem.stream import Edit, Span, Stream, unquoted
from covstep_nlmixr2.nonmem.values import Theta, Values
from covstep_nlmixr2.nonmem.variability import omega_from, sigma_from

STREAM_FILE = "final_model.mod"
DATA_FILE = "final_model.csv"
_READ_OTHER_FILES = ("ETAS", "PHIS", "CHAIN")
"""These give starting values from the files of an earlier run."""


def with_final_records(
    stream: Stream,
    estimates: Mapping[str, float],
    new_thetas: Sequence[Theta],
    new_columns: Sequence[str],
    method: Method,
) -> Stream:
    """`estimates` are by the translation's names."""
    values = Values(stream)
    thetas = [estimates.get(f"theta{n}", theta.value) for n, theta in enumerate(values.thetas, 1)]
    added = "".join(f"\n$THETA {theta.text()} ; {theta.comment}" for theta in new_thetas)
    unused = [record for record in stream.records if record.name in _READ_OTHER_FILES]
    last_item = stream.options("INPUT")[-1].span.end
    after_thetas = _end_of_values(stream)
    edits = [
        *values.theta_edits(thetas),
        *values.block_edits("OMEGA", omega_from(values.omega, estimates)),
        *values.block_edits("SIGMA", sigma_from(values.sigma, estimates)),
        (Span(after_thetas, after_thetas), added),
        (Span(last_item, last_item), "".join(f"\n       {name}" for name in new_columns)),
        (DataRecords(stream).file_span, DATA_FILE),
        *_tables_here(stream),
        *map(stream.commenting_out, unused + stream.later_problems),
    ]
    stream = stream.edited(edits)
    return stream.edited(method_edits(stream, method))


def _end_of_values(stream: Stream) -> int:
    """The end of the last line of $THETA that is more than a comment."""
    record = stream.required("THETA")[-1]
    lines = re.compile(r"^[ \t]*[^;\s]", re.MULTILINE).finditer(stream.text, *record.body)
    return stream.line_around(max((line.start() for line in lines), default=record.start)).end


def _tables_here(stream: Stream) -> Iterator[Edit]:
    """An output in another folder would fail, or overwrite that of the user's own run."""
    for option in stream.options("TABLE") + stream.options("ESTIMATION"):
        path = PureWindowsPath(unquoted(option.value or ""))
        if option.name.upper().startswith(("FIL", "MSF")) and len(path.parts) > 1:
            yield option.value_span, path.name.replace(" ", "_")


def data_file(stream: Stream, cells: pd.DataFrame) -> str:
    """The cells under a header that the stream takes for a comment."""
    data = DataRecords(stream)
    header = ",".join(item.labels[0] if item.labels else "DROP" for item in data.items)
    mark = "" if data.is_comment(header) else data.comment
    columns = (
        cells[n].astype(str).str.replace(r"[\s,]+", "_", regex=True).replace("", ".") for n in cells
    )
    return "\n".join([mark + header, *map(",".join, zip(*columns)), ""])
