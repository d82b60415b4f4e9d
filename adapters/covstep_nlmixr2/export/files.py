"""The final model for the user's own nlmixr2: its code, its data, and a real fit of the two."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from covstep.adapter import Fit, Floats, Summary, to_csv
from covstep_nlmixr2.export.names import Export
from covstep_nlmixr2.scoring import Optimum
from covstep_nlmixr2.solve.arranging import Arranged, arranged, padded
from covstep_nlmixr2.solve.values import input_name
from covstep_nlmixr2.spec import Spec
from covstep_shared.r.frames import r_columns
from covstep_shared.r.session import RError, RLost

# Good fits carry these, and covstep judges convergence and mu-referencing for itself.
_ROUTINE = (
    "gradient", "hessian reset", "etas were reset", "nudged", "mu referenc", "mu-referenc",
    "negative times", "only 'na'",
)  # fmt: skip


@dataclass(frozen=True)
class _PlainFit:
    """What nlmixr2 made of the files."""

    found: Mapping[str, Any]
    given_etas: bool
    warnings: tuple[str, ...]


def with_files(summary: Summary, spec: Spec, export: Export, optimum: Optimum, fit: Fit) -> Summary:
    """The files should give the likelihood that the search compared. If they do not, they say so."""
    layout, estimation = optimum.layout, spec.engine.estimation
    records = _records(spec, export, optimum)
    occasions = _written_out(spec, optimum)
    arguments = export.arguments(layout, optimum.x, as_given=True)
    model = spec.engine.session.call("plain_source", **arguments, occasions=occasions)
    remarks = [*_rewritings(spec, optimum, arguments["source"], model), *records.notes]
    known = fit.confirmation.difference if fit.confirmation else ""
    files, flags, failure, trouble, plain = {}, list(summary.flags), "", "", None
    try:
        plain = _plain_fit(summary, spec, export, records, model, optimum, fit)
    except RError as error:
        trouble = f"plain nlmixr2 stops on final_model.R, so there is no final_fit.rds: {error}"
    except RLost as error:
        failure = f"its plain fit in nlmixr2 was lost: {error}"
    if plain:
        files["final_fit.rds"] = plain.found["rds"]
        flags += [f"nlmixr2 warned: {text}" for text in plain.warnings if text not in spec.warnings]
    if plain and not _agrees(spec, plain.found, fit):
        trouble = (
            f"plain nlmixr2 gives final_model.R a -2 loglik of {-2 * plain.found['loglik']:.3f}, "
            f"not {fit.deviance:.3f}"
        )
        # If nlmixr2 confirmed the same model in another form, the fault may be in these files.
        if known or spec.has_eta_in_doses:
            trouble += ", and covstep knows no way to write the model that mends this"
        else:
            failure, trouble = trouble, ""
    control = spec.engine.session.call(
        "control_call",
        est=estimation.name,
        settings=estimation.settings,
        with_etas=bool(plain and plain.given_etas),
    )
    comments = [
        "The selected model, with its estimates as initial values. To evaluate it:",
        '  model <- source("final_model.R")$value',
        '  data <- read.csv("analysis_data.csv")',
        f'  nlmixr2(model, data, "{estimation.name}", {control})',
        *([f"Note that {trouble}."] if trouble else []),
        *([f"In the search, {known}."] if trouble and known else []),
        *remarks,
        *(f"Column {name}: {meaning}" for name, meaning in export.meanings.items()),
    ]
    files |= {"final_model.R": _model_file(model["source"], comments)}
    files |= {"analysis_data.csv": _csv(records)}
    flags += [trouble] if trouble else []
    return replace(summary, flags=tuple(flags), files=files, failure=failure)


def _records(spec: Spec, export: Export, optimum: Optimum) -> Arranged:
    reads, wiring = spec.engine.program.dosing.reads, optimum.layout.wiring
    in_doses = {
        entry["column"]
        for term, entry in zip(optimum.layout.terms, export.terms)
        if input_name(wiring.slot_input(term.slot)) in reads
    }
    in_doses |= {
        eta.occasion
        for number, eta in enumerate(wiring.population.etas, 1)
        if f"covstepOccasion{number}" in reads
    }
    columns = dict(export.columns)
    numbers = columns.pop(export.row_column)
    engine, run_in = spec.engine, optimum.run_in(spec.engine)
    found = padded(arranged(columns, engine.subjects, engine.program, run_in, reads | in_doses))
    numbers = replace(numbers, values=np.where(found.rows < 0, 0, numbers.values[found.rows]))
    return replace(found, columns=found.columns | {export.row_column: numbers})


def _written_out(spec: Spec, optimum: Optimum) -> dict[str, list[float]]:
    """Each occasion eta's levels, if there are more such etas than nlmixr2 takes."""
    etas = [eta for eta in optimum.layout.population.etas if eta.occasion]
    levels = {e.name: np.unique(spec.engine.data[e.occasion or ""].values).tolist() for e in etas}
    return levels if len(etas) > 1 else {}


def _rewritings(spec: Spec, optimum: Optimum, source: str, model: Any) -> Iterator[str]:
    population = optimum.layout.population
    if spec.lincmt and source != spec.lincmt.source:
        yield "linCmt() is written out as ODEs, since nlmixr2 can get it wrong in such a model."
    if model["sharpened"]:
        yield "Comparisons are scaled by 1e+100. That keeps their meaning, and mends their slope."
    if _written_out(spec, optimum):
        yield "Each occasion has etas of variance 1, scaled by thetas: nlmixr2 5 takes no other form."
    if population.kept_zeros:
        yield "A zero within a block of omega is next to nothing, as nlmixr2 takes no zero there."


def _agrees(spec: Spec, plain: Mapping[str, Any], fit: Fit) -> bool:
    return bool(abs(2 * plain["loglik"] + fit.deviance) <= 2 * spec.allowed_gap(fit))


def _etas_for_nlmixr2(optimum: Optimum) -> Floats:
    """By subject and eta. Those of occasions are standard normal there."""
    population = optimum.layout.population
    root = np.linalg.cholesky(population.spread(population.omega(optimum.x)[0]))
    by_occasion = np.array([bool(eta.occasion) for eta in population.etas])[population.owners]
    return np.where(by_occasion, np.linalg.solve(root, optimum.etas).T, optimum.etas.T)


def _plain_fit(
    summary: Summary,
    spec: Spec,
    export: Export,
    records: Arranged,
    model: Mapping[str, Any],
    optimum: Optimum,
    fit: Fit,
) -> _PlainFit:
    engine, errors = spec.engine, None
    if (matrix := summary.covariance) is not None:
        thetas = [e.name for e in summary.estimates if e.se and e.kind in ("fixed", "residual")]
        errors = {
            "names": thetas,
            "matrix": matrix.loc[thetas, thetas].to_numpy(),
            "method": f"covstep {engine.estimation.covariance}",
        }
    # Where a subject has two modes, nlmixr2 by itself may not find the better one.
    differs = fit.confirmation and fit.confirmation.difference
    for given_etas in [True] if differs else [False, True]:
        found = engine.compiler.call(
            "plain_fit",
            [summary.equations, engine.estimation.name],
            source=model["source"],
            data=r_columns(records.columns),
            est=engine.estimation.name,
            settings=engine.settings(),
            etas=_etas_for_nlmixr2(optimum) if given_etas else None,
            row_column=export.row_column,
            covariance=errors,
        )
        if _agrees(spec, found, fit):
            break
    warned = (" ".join(text.split()) for text in (*found["warnings"], *engine.session.warnings))
    unusual = (text for text in warned if not any(word in text.lower() for word in _ROUTINE))
    return _PlainFit(found, given_etas, tuple(dict.fromkeys(unusual)))


def _model_file(source: str, comments: list[str]) -> bytes:
    # ascii() keeps a line break in a user's text from ending the comment.
    header = "".join(f"# {ascii(line)[1:-1]}\n" for line in comments)
    body = source.replace("function () \n{", "function() {", 1)
    return f"{header}final_model <- {body}\n".encode()


def _csv(records: Arranged) -> bytes:
    cells = {
        name: c.values if c.levels is None else pd.Series(c.values).map(dict(enumerate(c.levels)))
        for name, c in records.columns.items()
    }
    return to_csv(pd.DataFrame(cells).convert_dtypes())
