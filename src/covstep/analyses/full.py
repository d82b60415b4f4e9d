"""Was an effect left out, or shown not to matter? Every candidate in one model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from covstep.adapter.fitter import Summariser
from covstep.analyses.analysis import Analysis, Findings
from covstep.errors import InputError, SearchError, listing
from covstep.reporting.chapter import Chapter, Grid, Line
from covstep.reporting.numbers import format_interval
from covstep.results.intervals import plain_contrast, plain_estimate, with_verdict
from covstep.results.search_result import SearchResult
from covstep.results.searching import Search
from covstep.results.tables import Schema
from covstep.rules.comparison import compare
from covstep.rules.effects import BASE, Model, Space, join_names
from covstep.rules.fit import Fit
from covstep.running.abilities import Needs
from covstep.running.finishing import summary_of
from covstep.running.job import Job

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _nested_models(space: Space) -> Iterator[Model]:
    """The models from adding each candidate in turn, unless an earlier one excludes it."""
    model = BASE
    for name in space.candidates:
        if name not in model and not space.conflict(larger := model | space.closure([name])):
            yield (model := larger)


def _fit_and_fault(job: Job, smaller: Fit, model: Model) -> tuple[Fit, str]:
    """The model's fit, and why it cannot be compared with the `smaller` one, if so."""
    fit = job.driver.fit_alone(model, smaller)
    if fit.fault or model == smaller.model:
        return fit, fit.fault
    fit = job.driver.with_strata(fit)
    tests = (compare(smaller, fit, name) for name in sorted(model - smaller.model))
    return fit, next((test.reason for test in tests if not test.decided), "")


def _failing_effects(job: Job, base: Fit) -> Iterator[str]:
    """The effects that fail when each is added in turn to those that did not."""
    space = job.prepared.space
    good = base
    earlier = BASE
    for model in _nested_models(space):
        added = space.without(model, earlier - good.model) - good.model
        earlier = model
        fit, fault = _fit_and_fault(job, good, good.model | added)
        if fault:
            yield f"{space.label(added)} ({fault})"
        else:
            good = fit


def full(result: SearchResult) -> "list[Figure]":
    """The forest plot of the full model, beside the selected one."""
    from covstep.reporting.forest import draw

    rows = result.table("full_contrasts")
    beside = rows[["selected_value", "selected_low", "selected_high"]].to_numpy()
    return draw(result, rows, beside, ("the full model", "the selected model"))


def _lines(result: SearchResult) -> Iterator[Line | Grid]:
    (model,) = result.table("full_model").to_dict("records")
    yield Line(f"\nThe full model: -2 loglik {-2 * model['loglik']:.3f}", "bold")
    yield Grid(
        ["contrast", "full model (95%)", "selected model (95%)", "verdict" if result.band else ""],
        (
            [
                row["label"],
                format_interval(row["value"], row["low"], row["high"]),
                format_interval(row["selected_value"], row["selected_low"], row["selected_high"]),
                row["verdict"],
            ]
            for row in result.table("full_contrasts").to_dict("records")
        ),
    )
    if model["left_out"]:
        yield Line(f"Left out, since an earlier effect excludes it: {model['left_out']}")


class Full(Analysis):
    """Run the plan, and fit every candidate at once. See `result.table("full_contrasts")`."""

    tables: ClassVar[dict[str, Schema]] = {
        "full_model": {
            "effects": "str", "left_out": "str", "loglik": "float64", "parameters": "int64",
            "flags": "str",
        },
        "full_estimates": {
            "name": "str", "kind": "str", "value": "float64", "se": "float64", "low": "float64",
            "high": "float64", "p_value": "float64", "effect": "str", "selected_value": "float64",
            "df": "float64", "inflation": "float64",
        },
        "full_contrasts": {
            "effect": "str", "label": "str", "value": "float64", "low": "float64",
            "high": "float64", "scale": "str", "verdict": "str", "selected_value": "float64",
            "selected_low": "float64", "selected_high": "float64",
        },
    }  # fmt: skip
    needs: ClassVar[Needs] = {Summariser: "`full`"}
    chapter = Chapter("full_model", _lines, "full.html", [full])

    def _fit(self, job: Job, search: Search) -> Fit:
        """The full model's fit. If there is none, the error names the effects that prevent it."""
        space = job.prepared.space
        trace = search.trace
        quadratic = search.finish.final.quadratic
        *_, model = BASE, *_nested_models(space)
        if quadratic and (aliased := space.ordered(quadratic.given(space.forced).aliased(model))):
            raise InputError(
                f"The full model cannot be estimated: the data cannot tell {listing(aliased, 30)} "
                "apart from each other or from the base model. Leave one out, or list them as "
                "`exclusive`."
            )
        fit, fault = _fit_and_fault(
            job, trace.final if trace.final.model <= model else trace.base, model
        )
        if fault:
            causes = "; ".join(_failing_effects(job, trace.base)) or f"no one effect ({fault})"
            raise SearchError(
                f"The full model cannot be estimated. Added in turn, these fail: {causes}. "
                "Leave them out of the plan."
            )
        return fit

    def run(self, job: Job, search: Search) -> Findings:
        space = job.prepared.space
        fit = self._fit(job, search)
        summary = summary_of(job, fit)
        if not summary.estimates:
            cause = summary.failure or f"the backend {job.prepared.backend} gives none"
            raise SearchError(f"The full model has no estimates: {cause}.")
        model = {
            "effects": space.label(fit.model),
            "left_out": join_names(n for n in space.candidates if n not in fit.model),
            "loglik": fit.loglik,
            "parameters": fit.parameters,
            "flags": "; ".join((*fit.flags, *summary.flags)),
        }
        values = {estimate.name: estimate.value for estimate in search.finish.final.estimates}
        chosen = {
            (row["effect"], row["label"]): {
                f"selected_{key}": row[key] for key in ("value", "low", "high")
            }
            for row in search.adjuster.contrasts()
        }
        rows = {
            "full_model": [model],
            "full_estimates": [
                plain_estimate(e, fit) | {"selected_value": values.get(e.name)}
                for e in summary.estimates
            ],
            "full_contrasts": [
                with_verdict(plain_contrast(c, fit), job.prepared.plan.report.band)
                | chosen.get((c.effect, c.label), {})
                for c in summary.contrasts
            ],
        }
        return Findings(
            {
                name: [{key: row.get(key) for key in self.tables[name]} for row in own].copy
                for name, own in rows.items()
            }
        )
