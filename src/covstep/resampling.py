"""Stability: the whole search again, on subjects drawn with replacement."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from covstep import outputs
from covstep.data.columns import Ints
from covstep.digest import digest
from covstep.errors import InputError, SearchError
from covstep.fitter import Fitter, Resampler
from covstep.result import Result
from covstep.rules.effects import Space, join_names
from covstep.rules.walk import Rules
from covstep.running.driver import Driver
from covstep.running.job import Checked, Job
from covstep.running.workers import Borrowed, Lost
from covstep.tables import SCHEMAS, Row

FILES = tuple(f"{name}.csv" for name in SCHEMAS if name.startswith("stability"))
MAX_REPLICATES = 100_000
STAND_IN_CORRELATION = -0.3


@dataclass(frozen=True)
class Sampler:
    units: Ints
    """By record."""
    strata: Ints
    """By unit."""
    seed: int

    @classmethod
    def of(cls, study: Checked, seed: int, stratify: str | None) -> "Sampler":
        units, records = study.problem.units, study.problem.records
        if isinstance(units, str):
            raise InputError(f"Subjects cannot be resampled: {units}.")
        strata = np.zeros(units.max() + 1, dtype=np.intp)
        if stratify and records and records.strata:
            values = records.strata.values
            strata[units] = np.nan_to_num(values, nan=-1)
            if len(rows := records.row_numbers[strata[units] != values]):
                raise InputError(
                    f"--stratify needs one value for each resampled unit, but {stratify} is "
                    f"missing or changes within one at row {rows[0]}."
                )
        return cls(units, strata, seed)

    def draw(self, replicate: int) -> tuple[Ints, Ints]:
        """The records of one replicate, and the new unit that each belongs to."""
        rng = np.random.default_rng([self.seed, replicate])
        pools = [np.flatnonzero(self.strata == stratum) for stratum in np.unique(self.strata)]
        drawn = np.sort(np.concatenate([rng.choice(pool, len(pool)) for pool in pools]))
        sizes = np.bincount(self.units)
        copies = np.repeat(np.arange(len(drawn)), sizes[drawn])
        within = np.arange(len(copies)) - (np.cumsum(sizes[drawn]) - sizes[drawn])[copies]
        starts = (np.cumsum(sizes) - sizes)[drawn]
        return np.argsort(self.units, kind="stable")[starts[copies] + within], copies


def _replicate(fitter: Fitter, space: Space, rules: Rules, sampler: Sampler, number: int) -> Row:
    if not isinstance(fitter, Resampler):
        raise InputError("This backend cannot fit other records, so it cannot be resampled.")
    driver = Driver(space, Borrowed(fitter.resample(*sampler.draw(number))))
    try:
        trace = driver.run(rules)
    except SearchError as error:
        status, selected, reason = "failed", [], str(error)
    else:
        rows = (row for step in trace.steps for row in step.comparisons)
        reasons = (f"{row.effect}: {row.reason}" for row in rows if row.decision == "undecided")
        status = "complete" if trace.complete else "incomplete"
        selected = space.ordered(trace.final.model)
        reason = "" if trace.complete else next(reasons, trace.stopped)
    return {
        "status": status,
        "selected": selected,
        "fits": len(driver.new),
        "reason": reason,
        "transient": any(fit.transient for fit in driver.used.values()),
    }


def check_counts(replicates: int, seed: int) -> None:
    if not 1 <= replicates <= MAX_REPLICATES:
        raise InputError(f"replicates must be between 1 and {MAX_REPLICATES:,}, not {replicates}.")
    if seed < 0:
        raise InputError(f"seed must not be negative, and {seed} is.")


def stability(job: Job, sampler: Sampler, replicates: int, stratify: str | None) -> Result:
    study, journal = job.study, job.driver.journal
    result = outputs.search(job)
    stem = digest(study.fingerprint, sampler.seed, sampler.strata)
    stored = journal.all("replicate") if journal else {}
    done: dict[int, Row] = {}
    for number in range(1, replicates + 1):
        row = stored.get(f"{stem}/{number}")
        if row and (row["status"] == "complete" or not job.options.retry_failed):
            done[number] = row

    waiting = [number for number in range(1, replicates + 1) if number not in done]
    job.observers.covstep_work_started(what="resampling", count=len(waiting))
    tasks = [(_replicate, (study.space, study.rules, sampler, number)) for number in waiting]
    for index, found in job.driver.workers.run(tasks):
        number = waiting[index]
        if isinstance(found, Lost):
            found = {"status": "failed", "selected": [], "fits": 0, "reason": found.reason}
        elif journal and not found["transient"]:
            journal.put("replicate", {f"{stem}/{number}": found})
        done[number] = found
        job.observers.covstep_work_finished(label=f"replicate {number}: {found['status']}")

    rows = [{**row, "replicate": number} for number, row in sorted(done.items())]
    scheme = f"seed {sampler.seed}" + (f", within each level of {stratify}" if stratify else "")
    listed = [{**row, "selected": join_names(row["selected"]), "scheme": scheme} for row in rows]
    models = [row["selected"] for row in rows if row["status"] == "complete"]
    names = study.space.candidates
    tables: dict[str, Any] = {
        "stability_replicates": lambda: listed,
        "stability_effects": lambda: list(inclusion(models, names, result.selected)),
        "stability_models": lambda: list(commonest(models)),
        "stability_pairs": lambda: sorted(stand_ins(models, names), key=lambda r: r["correlation"]),
    }
    return outputs.publish(job, replace(result, sources={**result.sources, **tables}))


def wilson(count: int, total: int) -> tuple[float, float]:
    """The 95% score interval for a proportion."""
    z = 1.959964
    centre = (count + z**2 / 2) / (total + z**2)
    half = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def inclusion(
    models: Sequence[Sequence[str]], names: Sequence[str], final: Sequence[str]
) -> Iterator[Row]:
    counts = Counter(name for model in models for name in model)
    for name in sorted(names, key=lambda name: -counts[name]):
        row: Row = {"effect": name, "in_final_model": name in final, "count": counts[name]}
        if models:
            row["frequency"] = counts[name] / len(models)
            row["low"], row["high"] = wilson(counts[name], len(models))
        yield row


def commonest(models: Sequence[Sequence[str]]) -> Iterator[Row]:
    for effects, count in Counter(map(join_names, models)).most_common():
        yield {"effects": effects, "count": count, "frequency": count / len(models)}


def stand_ins(models: Sequence[Sequence[str]], names: Sequence[str]) -> Iterator[Row]:
    """Pairs where one tends to be in when the other is out."""
    chosen = {name: np.array([name in model for model in models]) for name in names}
    for first, second in combinations([n for n in names if len(set(chosen[n])) > 1], 2):
        a, b = chosen[first], chosen[second]
        if (correlation := float(np.corrcoef(a, b)[0, 1])) <= STAND_IN_CORRELATION:
            shares = {"both": a & b, "only_one": a ^ b, "neither": ~(a | b)}
            frequencies = {key: float(share.mean()) for key, share in shares.items()}
            yield {"first": first, "second": second, **frequencies, "correlation": correlation}
