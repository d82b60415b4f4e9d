"""Does the search overfit? All of it again on part of the subjects, judged on the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from covstep.adapter.fitter import Fitter, Validator
from covstep.analyses.analysis import Analysis, Findings
from covstep.analyses.repeating import repeat, workers_for
from covstep.data.columns import Ints
from covstep.data.digest import digest
from covstep.errors import InputError, SearchError
from covstep.reporting.chapter import Chapter, Grid, Line
from covstep.reporting.numbers import format_number
from covstep.results.search_result import SearchResult
from covstep.results.searching import Search
from covstep.results.tables import Row, Schema
from covstep.rules.effects import Space
from covstep.rules.fit import Fit
from covstep.rules.settings import Rules
from covstep.rules.walk import Walk
from covstep.running.abilities import Needs
from covstep.running.driver import Driver
from covstep.running.job import Job
from covstep.running.preparing import PreparedSearch
from covstep.running.samples import Sample, units_of
from covstep.running.workers import InlineWorker

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BEYOND = 3
"""Sizes are followed this far past the selected one, so that overfitting can show."""


@dataclass(frozen=True)
class Folds:
    """Units dealt at random into parts of equal size."""

    units: Ints
    count: int
    seed: int

    def split(self, fold: int) -> tuple[Sample, Sample]:
        """The training sample and the held-out one, for a fold that is counted from 1."""
        parts = np.random.default_rng(self.seed).permutation(self.units.max() + 1) % self.count
        inside = parts == fold - 1
        return (
            Sample.of(self.units, np.flatnonzero(~inside)),
            Sample.of(self.units, np.flatnonzero(inside)),
        )


def _by_size(driver: Driver, rules: Rules, largest: int) -> tuple[Fit, ...]:
    """A model of each size: forward selection that takes the strongest effect, whatever its p."""
    walk = Walk(driver.space, replace(rules, enter=1.0), driver, None)
    while len(walk.visited) <= largest and walk.add():
        pass
    return tuple(walk.visited)


def _fold(fitter: Fitter, space: Space, rules: Rules, folds: Folds, fold: int, largest: int) -> Row:
    """Searches one fold's training subjects, and judges its models on the held-out ones."""
    assert isinstance(fitter, Validator)
    training, rest = folds.split(fold)
    try:
        whole = fitter.learnt_from(training.rows)
        trained = training.fitter(whole)
        held_out_fitter = rest.fitter(whole)
        assert isinstance(trained, Validator)
        driver = Driver(space, InlineWorker(trained))
        trace = driver.run(rules)
        sizes = trace.subsets or driver.settled(lambda: _by_size(driver, rules, largest))
        fits = {str(len(fit.model)): fit for fit in sizes if len(fit.model) <= largest}
        fits |= {"0": trace.base, "selected": trace.final}
        held_out = {
            model: trained.held_out(space.whole(model), fit, held_out_fitter, rest.units).tolist()
            for model, fit in {fit.model: fit for fit in fits.values()}.items()
        }
    except (InputError, SearchError) as error:
        return {"status": "failed", "reason": str(error)}
    if not np.isfinite([held_out[trace.base.model], held_out[trace.final.model]]).all():
        return {"status": "failed", "reason": "a held-out subject has no finite likelihood"}
    share = (rest.units.max() + 1) / (training.units.max() + 1)
    return {
        "status": "complete" if trace.complete else "incomplete",
        "reason": "" if trace.complete else "some comparisons are undecided",
        "transient": driver.lost_any(),
        "models": {
            name: {
                "effects": space.label(fit.model),
                "size": len(fit.model),
                "held_out": held_out[fit.model],
                "fitted": share * (trace.base.deviance - fit.deviance),
            }
            for name, fit in fits.items()
            if np.isfinite(held_out[fit.model]).all()
        },
    }


def _pooled(folds: Sequence[Row]) -> Iterator[Row]:
    """Totals over the folds, for the models that each has.

    The standard error is that of a sum over independent units.
    """
    base = np.concatenate([fold["0"]["held_out"] for fold in folds])
    for name in (name for name in folds[0] if all(name in fold for fold in folds)):
        each = np.concatenate([fold[name]["held_out"] for fold in folds])
        drops = 2 * (each - base)
        yield {
            "model": {"0": "base", "selected": name}.get(name, f"size {name}"),
            "size": np.mean([fold[name]["size"] for fold in folds]),
            "loglik": each.sum(),
            "drop": drops.sum(),
            "se": np.sqrt(len(drops) * drops.var(ddof=1)) if len(drops) > 1 else None,
            "training_drop": sum(fold[name]["fitted"] for fold in folds),
        }


def validation(result: SearchResult) -> "Figure":
    """The figure of the drop in -2 loglik by model size, in training and held out."""
    from matplotlib.ticker import MaxNLocator

    from covstep.reporting.style import BLUE, GREY, ORANGE, canvas

    table = result.table("validation")
    figure, axes = canvas(2.4)
    sizes = table[table["model"] != "selected"]
    chosen = table[table["model"] == "selected"]
    axes.plot(sizes["size"], sizes["training_drop"], "--", color=GREY, label="training subjects")
    for rows, colour, name in ((sizes, BLUE, "held out"), (chosen, ORANGE, "selected, held out")):
        axes.errorbar(rows["size"], rows["drop"], rows["se"], fmt="o-", color=colour, label=name)
    axes.set(xlabel="Effects in the model", ylabel="Drop in -2 loglik from the base model")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def _lines(result: SearchResult) -> Iterator[Line | Grid]:
    folds = result.table("validation_folds")
    yield Line(f"\nCross-validation in {len(folds)} folds", "bold")
    table = result.table("validation")[["model", "loglik", "drop", "se", "training_drop"]]
    yield Grid(
        ["model", "held-out loglik", "drop in -2 loglik", "SE", "drop in training"],
        ([name, *(format_number(x, ".2f") for x in rest)] for name, *rest in table.to_numpy()),
    )
    for row in folds.query("status != 'complete'").to_dict("records"):
        state = "failed, and is left out" if row["status"] == "failed" else "is incomplete"
        yield Line(f"Fold {row['fold']} {state}: {row['reason']}")


class Validate(Analysis):
    """Run the plan, and cross-validate the whole search. See `result.table("validation")`."""

    folds: int = Field(5, ge=2, description="Into how many parts the subjects are dealt.")
    seed: int = Field(1, ge=0, description="The same seed deals the same parts.")

    tables: ClassVar[dict[str, Schema]] = {
        "validation": {
            "model": "str", "size": "float64", "loglik": "float64", "drop": "float64",
            "se": "float64", "training_drop": "float64",
        },
        "validation_folds": {
            "fold": "int64", "status": "str", "selected": "str", "reason": "str", "seed": "int64",
            "held_out": "str",
        },
        "validation_models": {
            "fold": "int64", "model": "str", "effects": "str", "loglik": "float64",
        },
    }  # fmt: skip
    needs: ClassVar[Needs] = {Validator: "`validate`"}
    chapter = Chapter("validation", _lines, "validate.html", [validation])

    def check(self, prepared: PreparedSearch) -> None:
        count = int(units_of(prepared).max()) + 1
        if self.folds > count:
            raise InputError(
                f"There are {count} units to hold out, too few for {self.folds} folds."
            )

    def width(self, prepared: PreparedSearch) -> int:
        return workers_for(prepared, self.folds)

    def run(self, job: Job, search: Search) -> Findings:
        prepared = job.prepared
        numbers = range(1, self.folds + 1)
        folds = Folds(units_of(prepared), self.folds, self.seed)
        largest = len(search.trace.final.model) + BEYOND
        stem = digest(prepared.fingerprint, self.folds, self.seed, largest)
        tasks = [(_fold, (prepared.space, prepared.rules, folds, n, largest)) for n in numbers]
        rows = repeat(job, "cross-validating", "fold", stem, tasks)
        done = {number: row["models"] for number, row in zip(numbers, rows) if "models" in row}
        if not done:
            raise SearchError(f"No fold could be searched. The first: {rows[0]['reason']}")
        records = prepared.problem.records
        labels = np.array(records.subjects.labels()) if records else folds.units.astype(str)
        listed = [
            {
                "fold": number,
                "status": row["status"],
                "selected": done[number]["selected"]["effects"] if number in done else "",
                "reason": row["reason"],
                "seed": self.seed,
                "held_out": ", ".join(dict.fromkeys(labels[folds.split(number)[1].rows])),
            }
            for number, row in zip(numbers, rows)
        ]
        models = [
            {"fold": n, "model": name, "effects": m["effects"], "loglik": sum(m["held_out"])}
            for n, fold in done.items()
            for name, m in fold.items()
        ]
        pooled = list(_pooled(list(done.values())))
        return Findings(
            {
                "validation": pooled.copy,
                "validation_folds": listed.copy,
                "validation_models": models.copy,
            }
        )
