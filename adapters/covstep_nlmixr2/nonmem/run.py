"""A NONMEM run as a plan's base model: its stream, its data, and its results if it has any."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from covstep.adapter import (
    Column,
    DataSection,
    InputError,
    Ints,
    Outline,
    Records,
    ReportSection,
    Study,
    Table,
    listing,
)
from covstep.adapter.toolkit import SUSPECTS, USUAL_CODE
from covstep_nlmixr2.nonmem.data import NULLS, RESERVED, DataRecords, texts
from covstep_nlmixr2.nonmem.method import Method, read_method
from covstep_nlmixr2.nonmem.results import Results, read_results
from covstep_nlmixr2.nonmem.rows import Rows
from covstep_nlmixr2.nonmem.stream import Stream, fortran_number
from covstep_nlmixr2.nonmem.translation import Translation, translate
from covstep_nlmixr2.nonmem.values import Values
from covstep_nlmixr2.optimise.population import Eta, Theta

TO_ACCEPT = "To go on regardless, set accept_difference = true under [model]"


@dataclass(frozen=True)
class Original:
    """What the final stream is made from."""

    stream: Stream
    cells: pd.DataFrame
    """The columns of $INPUT as text, by row number."""
    codes: tuple[float, ...]
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    """A stream that has been read with its data."""

    stream: Stream
    """As the user wrote it."""
    method: Method
    translation: Translation
    """It starts from NONMEM's estimates, if there are `results`."""
    nonmems_rows: Table
    """Those that NONMEM read, before the plan's `derive` and `ignore`."""
    codes: tuple[float, ...]
    """The numbers that mean missing in a candidate."""
    parameters: tuple[str, ...]
    """Those that the plan gives effects."""
    results: Results | None
    unchecked: str
    """Why there are no results."""
    files: tuple[Path, ...]

    @cached_property
    def table(self) -> Table:
        """For the candidates. Their empty cells are missing, unless they can only stand for 0."""
        rows = self.translation.rows
        table = rows.table.with_column("ID", rows.subject_labels())
        for name in set(rows.data.columns.values()) - set(RESERVED):
            cells = rows.cells(name) if len(table.matches(name)) == 1 else pd.Series(dtype=object)
            values = {fortran_number(cell) for cell in set(cells) - set(NULLS)}
            if len(values) == 1 and values.isdisjoint([None, 0, *self.codes]):
                table = table.with_column(name, cells.mask(cells.isin(NULLS), "0"))
        for label, name in rows.data.columns.items():
            if name not in RESERVED and not name.endswith("_COLUMN") and not table.matches(label):
                table = table.with_column(label, table.cells(table.find(name)))
        return table

    @property
    def original(self) -> Original:
        rows = self.translation.rows
        columns = {
            n: texts(rows.as_given, n).astype("category") for n in range(len(rows.data.items))
        }
        cells = pd.DataFrame(columns).set_axis(rows.as_given.row_numbers)
        return Original(self.stream, cells, self.codes, self.parameters)

    def without_plan(self) -> "Run":
        """As NONMEM ran it, for the OFV in its results."""
        assert self.results
        rows = Rows(self.translation.rows.data, self.nonmems_rows)
        return replace(self, method=self.results.method, translation=translate(rows, self.codes))

    def options(self, given: DataSection, candidates: list[str]) -> DataSection:
        """The plan's `[data]`, by which no number that only the stream reads is a code."""
        asked = {name.casefold() for name in candidates}
        own = (name for name in self.covariates if name.casefold() not in asked)
        real = {name: [*SUSPECTS.tolist()] for name in own}
        return given.model_copy(update={"real_values": [*given.real_values, real]})

    @property
    def covariates(self) -> list[str]:
        """The columns that the model reads just as the table has them."""
        names = self.translation.rows.data.columns.values()
        return [name for name in self.translation.columns if name in names and name not in RESERVED]

    @property
    def made_columns(self) -> dict[str, Column]:
        """The events, and the other columns that the model reads."""
        own = self.covariates
        return {
            name: column for name, column in self.translation.columns.items() if name not in own
        }

    def labelled(
        self, thetas: Sequence[Theta], etas: Sequence[Eta]
    ) -> tuple[list[Theta], list[Eta]]:
        """With the stream's comments as labels, and the residual error's thetas marked as such."""
        translation = self.translation
        residual = translation.residual_thetas
        marked = [
            replace(
                theta,
                label=translation.thetas[theta.name].comment or None,
                residual=theta.name in residual,
                kind="sd" if theta.name.startswith("sd.") else theta.kind,
            )
            for theta in thetas
        ]
        return marked, [
            replace(eta, label=translation.eta_comments[eta.name] or None) for eta in etas
        ]

    def observes(self, records: Records) -> Column:
        """By record of the analysis set, the name of what it observes."""
        numbers = self.translation.rows.table.row_numbers
        return self.translation.endpoints.take(np.searchsorted(numbers, records.row_numbers))

    def refuse_row_items(self, variables: Sequence[str], report: ReportSection) -> None:
        """Refuses quantities that rest on what a reference subject has no one value of."""
        translation = self.translation
        kinetic = [name for name, output in translation.outputs.items() if output.compartment]
        reads = translation.equations.slice([*variables, *kinetic * bool(report.regimen)]).reads
        for name in sorted(reads & self.made_columns.keys()):
            raise InputError(
                f"[report]: `quantities` rest on {name.removeprefix('data.')}, which belongs to "
                "each row of the data or has gaps. A reference subject has no value of it."
            )

    def refuse_unseen_changes(self, parameter: str, covariate: str, records: Records) -> None:
        """Refuses a candidate whose changes within a subject NONMEM would take in another way."""
        translation = self.translation
        equations = translation.equations
        effect = f"An effect of {covariate} on {parameter.removeprefix('nm.')}"
        in_pk = equations.origins[parameter].record == "PK"
        if translation.runs_pk_once and in_pk and records.varies_within_subjects(covariate):
            raise InputError(
                f"{effect} would change within subjects, but CALLFL has $PK run once for each. "
                "Remove CALLFL, or the candidate."
            )
        numbers = translation.rows.table.row_numbers
        values = pd.Series(records.columns[covariate].values, records.row_numbers).reindex(numbers)
        for name, output in translation.outputs.items():
            if output.arrivals and parameter in equations.upstream(name):
                doses, later = output.arrivals
                changes = np.abs(values.to_numpy()[doses] - values.to_numpy()[later]) > 0
                self.refuse_change_in_lag(doses[changes], f"{effect} makes the bioavailability")

    def refuse_change_in_lag(self, doses: Ints, subject: str) -> None:
        if len(doses):
            raise InputError(
                f"{subject} differ between the lagged doses in rows "
                f"{listing(self.translation.rows.table.row_numbers[doses])} and the next. NONMEM "
                f"takes the later value, and covstep the dose's own. {TO_ACCEPT}."
            )

    def outline(self) -> Outline:
        translation = self.translation
        data = translation.rows.data
        read = {name.removeprefix("data.").partition(".")[0] for name in translation.columns}
        taken = [
            item.name for item in data.items if item.dropped or not read.isdisjoint(item.labels)
        ]
        taken += [label for item in data.items for label in item.labels[1:]]
        parameters = translation.random_parameters
        return Outline(
            [*RESERVED, *self.covariates, *taken], "ID", parameters, True, "DV", self.table
        )


def read_run(
    study: Study,
    path: Path,
    ext: Path | None,
    accepts_difference: bool,
    parameters: Sequence[str] = (),
) -> Run:
    """`parameters` will carry effects. `ext` is where the results are, if not beside the stream."""
    options = study.data
    options.refuse("a control stream", "names", "comment", "rename", "decimal", "sheet")
    stream = Stream.read(path)
    method = read_method(stream)
    stream.refuse_other_records()
    results, unchecked = _results(stream, ext or path.with_suffix(".ext"), accepts_difference)
    data = DataRecords(results.written_into(stream, Values(stream)) if results else stream)
    files = [results.path] if results else []
    if study.frame is None:
        files.append(study.file(options.path) if options.path else data.path)
        table = data.read(files[-1], options.encoding)
    else:
        options.refuse("a data frame", "path", "encoding")
        table = data.from_frame(study.frame)
    # The stream has said which rows are comments, so a C in the first column marks no more.
    unmarked = options.model_copy(update={"categorical": [*options.categorical, table.names[0]]})
    codes = (USUAL_CODE, *_numbers(options))
    translation = translate(
        Rows(data, replace(study, data=unmarked).shaped(table)), codes, parameters
    )
    if results:
        results = replace(
            results, method=replace(results.method, adds_constants=method.adds_constants)
        )
    return Run(
        stream,
        method,
        translation,
        table,
        codes,
        tuple(parameters),
        results,
        unchecked,
        tuple(files),
    )


def _numbers(options: DataSection) -> Iterator[float]:
    for entry in options.missing_codes:
        for codes in entry.values() if isinstance(entry, dict) else [[entry]]:
            yield from (code for code in codes if not isinstance(code, str))


def _results(stream: Stream, path: Path, accepts_difference: bool) -> tuple[Results | None, str]:
    """The run's results, or else why it has none."""
    if not path.is_file():
        return None, f"there is no {path.name} beside {stream.path.name}"
    if not (results := read_results(path)):
        return None, f"{path.name} has no final estimates"
    if not (mismatch := results.mismatch(Values(stream))):
        return results, ""
    if not accepts_difference:
        raise InputError(
            f"{path} is not of this control stream: {mismatch}. Move it away. {TO_ACCEPT}."
        )
    return None, f"{path.name} is of another model: {mismatch}"
