"""Would another sample agree? The whole search again, on subjects drawn with replacement."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from covstep.adapter.fitter import Fitter, Resampler
from covstep.adapter.summary import Z95, Summary
from covstep.analyses.analysis import Analysis, Findings
from covstep.analyses.repeating import repeat, workers_for
from covstep.data.columns import Ints
from covstep.data.digest import digest
from covstep.errors import InputError, SearchError, listing
from covstep.reporting.chapter import Chapter, Grid, Line
from covstep.reporting.numbers import format_number
from covstep.results.search_result import SearchResult
from covstep.results.searching import Search
from covstep.results.tables import Row, Schema
from covstep.rules.effects import Model, Space, join_names
from covstep.rules.settings import Rules
from covstep.running.abilities import Needs
from covstep.running.job import Job
from covstep.running.preparing import PreparedSearch
from covstep.running.samples import Sample, units_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_REPLICATES = 100_000
STAND_IN_CORRELATION = -0.3


@dataclass(frozen=True)
class Bootstrap:
    """Draws units with replacement, within strata."""

    units: Ints
    """By record."""
    strata: Ints
    """By unit."""
    seed: int

    def draw(self, replicate: int) -> Sample:
        rng = np.random.default_rng([self.seed, replicate])
        pools = [np.flatnonzero(self.strata == stratum) for stratum in np.unique(self.strata)]
        drawn = np.concatenate([rng.choice(pool, len(pool)) for pool in pools])
        return Sample.of(self.units, np.sort(drawn))


def _replicate(
    fitter: Fitter, space: Space, rules: Rules, draws: Bootstrap, number: int, final: Model
) -> Row:
    """Searches one bootstrap sample, and refits the `final` model of the real data to it."""
    driver = None
    estimates = {}
    try:
        driver = draws.draw(number).driver(fitter, space)
        trace = driver.run(rules)
        nested = trace.final if trace.final.model <= final else trace.base
        fit = driver.used.get(final) or driver.fit_alone(final, nested)
        estimates = {} if fit.fault else fit.estimates
    except (InputError, SearchError) as error:
        status = "failed"
        selected = []
        reason = str(error)
    else:
        rows = (row for step in trace.steps for row in step.comparisons)
        reasons = (f"{row.effect}: {row.reason}" for row in rows if row.decision == "undecided")
        status = "complete" if trace.complete else "incomplete"
        selected = space.ordered(trace.final.model)
        reason = "" if trace.complete else next(reasons, trace.stopped)
    transient = driver is None or driver.lost_any()
    return {
        "status": status,
        "selected": selected,
        "fits": len(driver.new) if driver else 0,
        "reason": reason,
        "transient": transient,
        "estimates": estimates,
    }


def inclusion(
    models: Sequence[Sequence[str]], names: Sequence[str], final: Sequence[str]
) -> Iterator[Row]:
    """How often each effect was selected, with Wilson's 95% interval."""
    counts = Counter(name for model in models for name in model)
    for name in sorted(names, key=lambda name: -counts[name]):
        row: Row = {"effect": name, "in_final_model": name in final, "count": counts[name]}
        if models:
            share = counts[name] / len(models)
            extra = Z95**2 / len(models)
            half = math.sqrt(extra * (share * (1 - share) + extra / 4))
            low, high = ((share + extra / 2 + side * half) / (1 + extra) for side in (-1, 1))
            row |= {
                "frequency": share,
                "low": min(max(low, 0), share),
                "high": max(min(high, 1), share),
            }
        yield row


def percentiles(final: Summary, refits: Sequence[Mapping[str, float]]) -> Iterator[Row]:
    """Bootstrap percentiles of the final model's estimates, whatever each sample selected."""
    for estimate in (estimate for estimate in final.estimates if estimate.estimated):
        key = estimate.key or estimate.name
        if values := [refit[key] for refit in refits if key in refit]:
            ends = dict(zip(("low", "median", "high"), np.percentile(values, [2.5, 50, 97.5])))
            yield {"name": estimate.name, "replicates": len(values), **ends}


def commonest(models: Sequence[Sequence[str]]) -> Iterator[Row]:
    """The selected models, the commonest first."""
    for effects, count in Counter(map(join_names, models)).most_common():
        yield {"effects": effects, "count": count, "frequency": count / len(models)}


def stand_ins(models: Sequence[Sequence[str]], names: Sequence[str]) -> Iterator[Row]:
    """Pairs where one tends to be in when the other is out."""
    chosen = np.array([[name in model for model in models] for name in names], ndmin=2)
    varying = np.flatnonzero(chosen.any(axis=1) & ~chosen.all(axis=1))
    if len(varying) < 2:
        return
    correlations = np.corrcoef(chosen[varying])
    for pair in np.argwhere(np.triu(correlations <= STAND_IN_CORRELATION)):
        first, second = (names[i] for i in varying[pair])
        a, b = chosen[varying[pair]]
        shares = {"both": a & b, "only_one": a ^ b, "neither": ~(a | b)}
        frequencies = {key: float(share.mean()) for key, share in shares.items()}
        correlation = float(correlations[*pair])
        yield {"first": first, "second": second, **frequencies, "correlation": correlation}


def stability(result: SearchResult) -> "Figure | None":
    """The figure of inclusion frequencies."""
    from covstep.reporting.style import BLUE, GREY, MOST_ROWS, legend, row_plot

    table = result.table("stability_effects").dropna(subset="frequency").head(MOST_ROWS)
    if table.empty:
        return None
    figure, axes = row_plot(list(table["effect"]), 0.22, right=0.25, top=0.35)
    dots = []
    for chosen, colour, meaning in ((True, BLUE, "in the final model"), (False, GREY, "not in it")):
        part = table[table["in_final_model"] == chosen]
        axes.hlines(part.index, part["low"], part["high"], color=colour)
        dots += axes.plot(part["frequency"], part.index, "o", color=colour, label=meaning)
    axes.set(xlabel="Share of replicates that selected it, with 95% interval", xlim=(-0.02, 1.02))
    axes.xaxis.set_major_formatter("{x:.0%}")
    legend(figure, dots)
    return figure


def _lines(result: SearchResult) -> Iterator[Line | Grid]:
    counts = result.table("stability_replicates")["status"].value_counts().items()
    yield Line(f"\nReplicates: {', '.join(f'{n} {status}' for status, n in counts)}", "bold")
    shares = result.table("stability_effects")[["effect", "frequency", "low", "high"]].to_numpy()
    yield Grid(
        ["effect", "selected in", "95% from", "to"],
        ([effect, *(format_number(share, ".0%") for share in rest)] for effect, *rest in shares),
    )
    for row in result.table("stability_models").head(3).to_dict("records"):
        yield Line(f"{row['frequency']:.0%} chose: {row['effects'] or 'no effect'}")
    for row in result.table("stability_pairs").to_dict("records"):
        pair = f"{row['first']} and {row['second']}"
        yield Line(f"{pair} stand in for each other: just one is in {row['only_one']:.0%}.")


class Stability(Analysis):
    """Run the plan, and again on resampled subjects. See `result.table("stability_effects")`."""

    replicates: int = Field(
        200, ge=1, le=MAX_REPLICATES, description="How many resampled data sets."
    )
    seed: int = Field(1, ge=0, description="The same seed draws the same subjects.")
    stratify: str | None = Field(None, description="Draw within each level of this column.")

    tables: ClassVar[dict[str, Schema]] = {
        "stability_replicates": {
            "replicate": "int64", "status": "str", "selected": "str", "fits": "int64",
            "reason": "str", "scheme": "str",
        },
        "stability_effects": {
            "effect": "str", "in_final_model": "bool", "count": "int64", "frequency": "float64",
            "low": "float64", "high": "float64",
        },
        "stability_estimates": {
            "name": "str", "replicates": "int64", "low": "float64", "median": "float64",
            "high": "float64",
        },
        "stability_models": {"effects": "str", "count": "int64", "frequency": "float64"},
        "stability_pairs": {
            "first": "str", "second": "str", "both": "float64", "only_one": "float64",
            "neither": "float64", "correlation": "float64",
        },
    }  # fmt: skip
    needs: ClassVar[Needs] = {Resampler: "`stability`"}
    chapter = Chapter("stability_replicates", _lines, "stability.html", [stability])

    def stratify_by(self) -> str | None:
        return self.stratify

    def check(self, prepared: PreparedSearch) -> None:
        self._bootstrap(prepared)

    def width(self, prepared: PreparedSearch) -> int:
        return workers_for(prepared, self.replicates)

    def _bootstrap(self, prepared: PreparedSearch) -> Bootstrap:
        units = units_of(prepared)
        records = prepared.problem.records
        strata = np.zeros(units.max() + 1, dtype=np.intp)
        if not self.stratify:
            return Bootstrap(units, strata, self.seed)
        if not (records and records.strata):
            raise InputError(f"The backend {prepared.backend} cannot draw within strata.")
        strata[units] = np.nan_to_num(records.strata.values, nan=-1)
        if len(rows := records.row_numbers[strata[units] != records.strata.values]):
            raise InputError(
                f"--stratify needs one value for each resampled unit, but {self.stratify} is "
                f"missing or changes within one at row {rows[0]}."
            )
        if alone := [x for x, n in zip(records.strata.levels or (), np.bincount(strata)) if n == 1]:
            raise InputError(
                f"These levels of {self.stratify} hold one unit each, which every sample would "
                f"draw, so the search would look too stable: {listing(alone)}. Merge them."
            )
        return Bootstrap(units, strata, self.seed)

    def run(self, job: Job, search: Search) -> Findings:
        prepared = job.prepared
        draws = self._bootstrap(job.prepared)
        # Each replicate also refits the final model, which a repaired fit can change.
        final = prepared.space.ordered(search.trace.final.model)
        stem = digest(prepared.fingerprint, final, draws.seed, draws.strata)
        tasks = [
            (_replicate, (prepared.space, prepared.rules, draws, number, search.trace.final.model))
            for number in range(1, self.replicates + 1)
        ]
        rows = repeat(job, "resampling", "replicate", stem, tasks)
        refits = [row.get("estimates", {}) for row in rows]
        within = f", within each level of {self.stratify}" if self.stratify else ""
        listed = [
            {
                "replicate": number,
                "status": row["status"],
                "selected": join_names(row.get("selected", [])),
                "fits": row.get("fits", 0),
                "reason": row["reason"],
                "scheme": f"seed {self.seed}{within}",
            }
            for number, row in enumerate(rows, 1)
        ]
        models = [row["selected"] for row in rows if row["status"] == "complete"]
        names = prepared.space.candidates
        return Findings(
            {
                "stability_replicates": lambda: listed,
                "stability_effects": lambda: list(inclusion(models, names, final)),
                "stability_estimates": lambda: list(percentiles(search.finish.final, refits)),
                "stability_models": lambda: list(commonest(models)),
                "stability_pairs": lambda: sorted(
                    stand_ins(models, names), key=lambda r: r["correlation"]
                ),
            }
        )
