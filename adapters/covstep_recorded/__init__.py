"""Likelihoods that were fitted elsewhere: an earlier run's fits.csv, or a table typed by hand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from covstep.adapter import (
    Backend,
    DataSection,
    Effect,
    Fit,
    Fitter,
    InputError,
    Prediction,
    Predictor,
    Problem,
    Request,
    Section,
    Simulator,
    Study,
    Table,
    digest,
    hookimpl,
)
from covstep.adapter.toolkit import join_names, split_names
from covstep_recorded.reading import Model, read_fits, read_predictions, read_simulations


class Settings(Section):
    """The keys of `[model]`."""

    file: Path | None = None
    table: pd.DataFrame | None = None
    predictions: Path | None = None
    simulations: Path | None = None


@dataclass(frozen=True)
class RecordedFitter:
    """Looks each model up in the table."""

    source: str
    fits: Mapping[Model, Fit]
    predictions: Mapping[tuple[Model, str], Prediction]
    simulations: Mapping[tuple[Model, str, int], float | None]
    forced: Model

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        models = [[name for name in r.effects if name not in self.forced] for r in requests]
        if lacking := [model for model in models if frozenset(model) not in self.fits]:
            rows = "".join(
                f"\n  {join_names(m) or '(the base model: an empty cell)'}" for m in lacking
            )
            raise InputError(
                f"{self.source} lacks models that this step needs. Fit them, add their rows, and "
                f"run the same command again:{rows}"
            )
        return (self.fits[frozenset(model)] for model in models)

    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> dict[str, Prediction]:
        keys = ((frozenset(effects) - self.forced, name) for name in candidates)
        return {key[1]: self.predictions[key] for key in keys if key in self.predictions}

    def null_drops(
        self, effects: tuple[str, ...], fit: Fit, added: str, seed: int, numbers: Sequence[int]
    ) -> list[float | None]:
        keys = [(frozenset(effects) - self.forced, added, number) for number in numbers]
        if not set(keys) <= self.simulations.keys():
            raise InputError(
                f'No simulations are recorded for {added}. Use test = "auto" or "chisq".'
            )
        return [self.simulations[key] for key in keys]

    def versions(self) -> Mapping[str, str]:
        return {}

    def close(self) -> None:
        pass


@hookimpl
def covstep_backend() -> Backend:
    return Backend("replays a table of likelihoods")


@hookimpl
def covstep_accepts(model: object) -> Mapping[str, Any] | None:
    if isinstance(model, pd.DataFrame):
        return {"table": model}
    if isinstance(model, str | Path) and Path(model).suffix.lower() in (".csv", ".tsv", ".xlsx"):
        return {"file": model}
    return None


@hookimpl
def covstep_prepare(study: Study) -> Problem:
    settings = Settings.parse(study.model, "[model]")
    study.data.refuse(
        "recorded",
        "path",
        "categorical",
        "missing",
        "missing_codes",
        "real_values",
        "names",
        "comment",
        "rename",
        "derive",
        "ignore",
    )
    if study.frame is not None:
        raise InputError("A table of likelihoods needs no data. Give its effects as candidates=.")
    if settings.table is not None:
        settings.refuse("a `table`", "file")
        table = Table.from_frame(settings.table, "The table of likelihoods")
    elif settings.file is not None:
        table = Table.read(study.folder / settings.file, study.data)
    else:
        raise InputError("[model]: recorded needs `file`, the table of likelihoods.")
    effects = _effects(study)
    forced = _forced(effects)
    fits = read_fits(table, forced)
    predictions = {}
    if settings.predictions:
        path = study.folder / settings.predictions
        predictions = read_predictions(Table.read(path, DataSection(), may_be_empty=True))
    simulations = {}
    if settings.simulations:
        simulations = read_simulations(
            Table.read(study.folder / settings.simulations, DataSection())
        )
    return Problem(
        effects=effects,
        spec=RecordedFitter(table.source, fits, predictions, simulations, forced),
        knows_strata=any(fit.strata for fit in fits.values()),
        base_model=f"recorded in {Path(table.source).name}",
        estimation="another program, and their likelihoods recorded",
        identity={"table": digest([(sorted(m), f.loglik, f.parameters) for m, f in fits.items()])},
        journalled=False,
        splits=False,
        # A replay whose search simulated nothing has no table of simulations, and must still run.
        abilities=(Simulator, Predictor) if settings.predictions else (Simulator,),
    )


@hookimpl
def covstep_open(problem: Problem) -> Fitter:
    fitter: Fitter = problem.spec
    return fitter


def _effects(study: Study) -> tuple[Effect, ...]:
    for block in study.candidates:
        block.refuse(
            "recorded", "parameters", "covariates", "forms", "reference", "fixed", "shared", "scale"
        )
    parts = {n: set(split_names(n, ":")) for block in study.candidates for n in block.effects}
    # With no formula to consult, an interaction requires those lower terms that are candidates.
    return tuple(
        block.effect(name, name, requires=[other for other in parts if parts[other] < parts[name]])
        for block in study.candidates
        for name in block.effects
    )


def _forced(effects: Sequence[Effect]) -> Model:
    """The forced effects, with all that they require."""
    forced = {effect.name for effect in effects if effect.forced}
    while more := {need for e in effects if e.name in forced for need in e.requires} - forced:
        forced |= more
    return frozenset(forced)
