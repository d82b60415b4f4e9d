"""The final model for the user's own nlmixr2: its code, its data, and a real fit of the two."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter import Column, Fit, Floats, Ints, Summary, cores, to_csv
from covstep_nlmixr2.export.names import Export
from covstep_nlmixr2.scoring import FEW_EVENTS, MOST_EVENTS, Optimum
from covstep_nlmixr2.solve.arranging import Arranged, arranged, padded
from covstep_nlmixr2.solve.values import input_name
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import RError, RLost

# Good fits carry these, or covstep's own arranging causes them.
_ROUTINE = (
    "gradient", "hessian reset", "etas were reset", "nudged", "mu referenc", "mu-referenc",
    "nans produced", "negative times", "only 'na'",
)  # fmt: skip
_SUBJECT = re.compile(r"\(ID=\d+\)")
"""Its own count of the subjects, which is not the user's."""


@dataclass(frozen=True)
class _PlainFit:
    """One way to write the model, and what a plain nlmixr2 fit made of it."""

    source: str
    remarks: tuple[str, ...]
    deviance: float = np.nan
    rds: bytes = b""
    given_etas: bool = False
    """Whether nlmixr2 had to be given covstep's etas."""
    warnings: tuple[str, ...] = ()
    error: RError | RLost | None = None


class FinalFiles:
    """final_model.R, analysis_data.csv and final_fit.rds.

    They should give the likelihood that the search compared, or else say why not.
    """

    def __init__(self, spec: Spec, export: Export, optimum: Optimum, fit: Fit) -> None:
        self._spec = spec
        self._export = export
        self._optimum = optimum
        self._fit = fit
        self._known_difference = fit.confirmation.difference if fit.confirmation else ""
        """How nlmixr2 is known to get this model wrong."""
        records = self._arranged()
        self._records = self._numbered(padded(records))
        self._unpadded = self._numbered(records)
        """The fit's own data. With the padding, vpcSim() gives no rows."""
        # Beside a lag, rxode2 searches the doses for the covariates at every step.
        is_slow = spec.engine.program.has_lag and records.any_change.any()
        self._blocks = _blocks(records.regimen.events_by_subject * (4 if is_slow else 1))
        """The subjects of each call of nlmixr2."""
        parts = (np.flatnonzero(np.isin(records.subjects, block)) for block in self._blocks)
        self._parts = [self._numbered(padded(records.take(rows))) for rows in parts]

    def added_to(self, summary: Summary) -> Summary:
        """The summary with the files, and with a flag or a failure if nlmixr2 disagrees."""
        plain = self._plain_fit(summary, as_given=True)
        if self._export.keeps_lincmt and not self._agrees(plain):
            plain = self._plain_fit(summary, as_given=False)
        discrepancy = self._discrepancy(plain)
        files = {
            "final_model.R": self._model_file(plain, discrepancy),
            "analysis_data.csv": _csv(self._records),
            **({"final_fit.rds": plain.rds} if plain.rds else {}),
        }
        warnings = (text for text in plain.warnings if text not in self._spec.warnings)
        flags = (*summary.flags, *(f"nlmixr2 warned: {text}" for text in warnings))
        # If nlmixr2 confirmed the same model in another form, the fault may be in these files.
        is_far = self._gap(plain) > 2 * self._spec.allowed_gap(self._fit)
        is_unexplained = is_far and not self._known_difference
        if is_unexplained or isinstance(plain.error, RLost):
            return replace(summary, flags=flags, files=files, failure=discrepancy)
        return replace(summary, flags=(*flags, discrepancy) if discrepancy else flags, files=files)

    def _agrees(self, plain: _PlainFit) -> bool:
        return self._gap(plain) <= 2 * self._spec.unremarkable_gap(self._fit)

    def _gap(self, plain: _PlainFit) -> float:
        return abs(plain.deviance - self._fit.deviance)

    def _discrepancy(self, plain: _PlainFit) -> str:
        """A sentence on how the plain fit went wrong. Empty if it did not."""
        if plain.error:
            return f"nlmixr2 stops on final_model.R, so there is no final_fit.rds: {plain.error}"
        if self._agrees(plain):
            return ""
        return (
            f"plain nlmixr2 gives final_model.R a -2 loglik of {plain.deviance:.3f}, not "
            f"{self._fit.deviance:.3f}, and covstep knows no way to write it that mends this"
        )

    def _arranged(self) -> Arranged:
        """The records as nlmixr2 needs them."""
        engine = self._spec.engine
        export = self._export
        layout = self._optimum.layout
        in_doses = set(reads := engine.program.dosing.reads)
        for term, entry in zip(layout.terms, export.terms):
            if input_name(layout.wiring.slot_input(term.slot)) in reads:
                in_doses.add(entry["column"])
        for number, eta in enumerate(layout.population.etas, 1):
            if eta.occasion and f"covstepOccasion{number}" in reads:
                in_doses.add(eta.occasion)
        columns = dict(export.columns)
        run_in = self._optimum.run_in(engine)
        del columns[export.row_column]
        return arranged(columns, engine.subjects, engine.program, run_in, frozenset(in_doses))

    def _numbered(self, records: Arranged) -> Arranged:
        """With a column for each record's row in the user's file, or 0 if it was added."""
        name = self._export.row_column
        numbers = np.where(records.rows < 0, 0, self._export.columns[name].values[records.rows])
        return replace(records, columns=records.columns | {name: Column(numbers)})

    @property
    def _is_split(self) -> bool:
        return len(self._blocks) > 1

    def _occasions(self) -> dict[str, list[float]]:
        """Each occasion eta's levels, if they must be written out.

        nlmixr2 takes only one such eta, and would give each block of subjects other copies of it.
        """
        data = self._spec.engine.data
        etas = self._optimum.layout.population.etas
        levels = {e.name: np.unique(data[e.occasion].values).tolist() for e in etas if e.occasion}
        return levels if len(levels) > 1 or self._is_split else {}

    def _remarks(self, as_given: bool, sharpened: bool) -> Iterator[str]:
        """Comments for the model file, on where it departs from the user's way of writing."""
        if self._spec.lincmt and not (as_given and self._export.keeps_lincmt):
            yield "linCmt() is written out as ODEs, since nlmixr2 can get it wrong in such a model."
        if sharpened:
            yield "Comparisons are scaled by 1e+100, which changes only nlmixr2's slope for them."
        if self._occasions():
            yield "Each occasion has etas of variance 1, scaled by thetas, as nlmixr2 5 needs."
        if self._optimum.layout.population.kept_zeros:
            yield "nlmixr2 takes no zero within a block of omega, so a tiny value stands for it."
        if any(term.form.extends for term in self._optimum.layout.terms):
            yield "A hinge's slopes have no bounds here. In a refit, check that its factor is > 0."
        if len(self._spec.rows) < len(self._spec.records):
            yield "Runs of equal doses are written as one row, with ADDL."
        if self._records.regimen.events_by_subject.sum() > MOST_EVENTS:
            yield "nlmixr2 5 reserves memory for the square of the number of doses and records."
            yield "If that stops it, take fewer subjects: final_fit.rds is joined from such fits."
        yield from self._records.notes

    def _etas(self) -> Floats:
        """The etas by (subject, eta), as nlmixr2 takes them: standard normal for occasions."""
        population = self._optimum.layout.population
        etas = self._optimum.etas
        root = np.linalg.cholesky(population.with_occasions(population.omega(self._optimum.x)[0]))
        by_occasion = np.array([bool(eta.occasion) for eta in population.etas])[
            population.declared_eta
        ]
        return np.where(by_occasion, np.linalg.solve(root, etas).T, etas.T)

    def _for_r(self, given_etas: bool) -> list[dict[str, Any]]:
        """Each block's records and etas. Unless `given_etas`, nlmixr2 finds the first block's."""
        etas = self._etas()
        return [
            {"data": r_columns(part.columns), "etas": etas[block] if given_etas or number else None}
            for number, (block, part) in enumerate(zip(self._blocks, self._parts))
        ]

    def _plain_fit(self, summary: Summary, as_given: bool) -> _PlainFit:
        """Writes the model and has nlmixr2 evaluate it. It keeps its linCmt() if `as_given`."""
        engine = self._spec.engine
        optimum = self._optimum
        arguments = self._export.arguments(optimum.layout, optimum.x, as_given)
        model = engine.session.call("plain_source", **arguments, occasions=self._occasions())
        plain = _PlainFit(model["source"], tuple(self._remarks(as_given, model["sharpened"])))
        settings = engine.estimation.for_nlmixr2(engine.settings())
        if self._is_split:
            # With so much to solve, it pays to have the expressions optimised.
            settings = {"optExpression": True, **settings}
        # Where a subject has two modes, nlmixr2 by itself may not find the better one.
        for given_etas in [True] if self._known_difference else [False, True]:
            try:
                found = engine.compiler.call(
                    "plain_fit",
                    [summary.equations, as_given, engine.estimation.name, self._is_split],
                    source=plain.source,
                    data=r_columns(self._unpadded.columns),
                    est=engine.estimation.name,
                    settings=settings,
                    blocks=self._for_r(given_etas),
                    cores=cores(),
                    row_column=self._export.row_column,
                    covariance=_covariance(summary, engine.estimation.covariance),
                )
            except (RError, RLost) as error:
                return replace(plain, error=error)
            warned = (
                " ".join(_SUBJECT.sub("", text).split())
                for text in (*found["warnings"], *engine.session.warnings)
            )
            unusual = (
                text for text in warned if not any(word in text.lower() for word in _ROUTINE)
            )
            fitted = replace(
                plain,
                deviance=-2 * found["loglik"],
                rds=found["rds"],
                given_etas=given_etas or self._is_split,
                warnings=tuple(dict.fromkeys(unusual)),
            )
            if self._agrees(fitted):
                break
        return fitted

    def _model_file(self, plain: _PlainFit, discrepancy: str) -> bytes:
        estimation = self._spec.engine.estimation
        control = self._spec.engine.session.call(
            "control_call",
            est=estimation.name,
            settings=estimation.for_nlmixr2(estimation.settings),
            with_etas=plain.given_etas,
        )
        comments = [
            "The selected model, with its estimates as initial values. To evaluate it:",
            '  model <- source("final_model.R")$value',
            '  data <- read.csv("analysis_data.csv")',
            f'  nlmixr2(model, data, "{estimation.name}", {control})',
            *([f"Note that {discrepancy}."] if discrepancy else []),
            *(
                [f"In the search, {self._known_difference}."]
                if discrepancy and self._known_difference
                else []
            ),
            *plain.remarks,
            *(f"Column {name}: {meaning}" for name, meaning in self._export.meanings.items()),
        ]
        # ascii() keeps a line break in a user's text from ending the comment.
        header = "".join(f"# {ascii(line)[1:-1]}\n" for line in comments)
        body = plain.source.replace("function () \n{", "function() {", 1)
        return f"{header}final_model <- {body}\n".encode()


def _blocks(events: Floats) -> list[Ints]:
    """Runs of subjects that nlmixr2 can take at once, given how many `events` each has.

    If there are several the first is small, since finding its etas takes ten times as long.
    """
    subjects = np.arange(len(events))
    if events.sum() <= FEW_EVENTS:
        return [subjects]
    first = max(2, int(np.searchsorted(np.cumsum(events), FEW_EVENTS / 8)))
    rest = np.cumsum(events[first:])
    # An even number, to be shared between two cores.
    count = 2 * math.ceil(events[first:].sum() / MOST_EVENTS / 2)
    ends = first + np.searchsorted(rest, np.arange(1, count) * events[first:].sum() / max(count, 1))
    return [block for block in np.split(subjects, [first, *ends]) if len(block)]


def _covariance(summary: Summary, method: str) -> dict[str, object] | None:
    """The thetas' covariance, to be put into nlmixr2's fit."""
    if (matrix := summary.covariance) is None:
        return None
    thetas = [e.name for e in summary.estimates if e.se and e.kind in ("fixed", "residual")]
    block = matrix.loc[thetas, thetas].to_numpy()
    return {"names": thetas, "matrix": block, "method": f"covstep {method}"}


def _csv(records: Arranged) -> bytes:
    cells = {
        name: c.values if c.levels is None else pd.Series(c.values).map(dict(enumerate(c.levels)))
        for name, c in records.columns.items()
    }
    return to_csv(pd.DataFrame(cells).convert_dtypes())
