"""What a reviewer should know before trusting the selected model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from covstep.adapter.summary import Summary
from covstep.analyses import model_checks
from covstep.analyses.analysis import Analysis, Findings
from covstep.errors import listing
from covstep.reporting.chapter import Chapter, Line
from covstep.results.search_result import LEADING, Diagnostic, SearchResult
from covstep.results.searching import Search
from covstep.rules.comparison import CHI_SQUARE, LikelihoodRatio
from covstep.rules.effects import Space
from covstep.rules.fit import Fit
from covstep.rules.methods import METHODS
from covstep.rules.settings import Rules
from covstep.rules.steps import CYCLE, Step, Trace, to_move
from covstep.rules.tests.chi_square import ChiSquareTest
from covstep.rules.tests.criterion import criterion
from covstep.rules.tests.test import Ratios, Test
from covstep.running.finishing import Finish
from covstep.running.job import Job

FAR_JUMP = 3.0


def _better_optimum(trace: Trace, finish: Finish) -> float:
    """How much log likelihood a scattered start gained beyond the fitter's tolerance, if any."""
    final = trace.final
    gains = [(final.deviance - fit.deviance) / 2 for fit in finish.scattered if not fit.fault]
    return max((gain for gain in gains if gain > max(final.tolerance, 1e-8)), default=0.0)


def _lines(result: SearchResult) -> Iterator[Line]:
    for found in (found for found in result.diagnostics if found.kind not in LEADING):
        style = "yellow" if found.severity == "attention" else None
        yield Line(f"{found.severity}: {found.message}", style)


class Diagnostics(Analysis):
    """Follows every search. The report shows its findings with the answer."""

    chapter = Chapter(lines=_lines)

    def run(self, job: Job, search: Search) -> Findings:
        prepared = search.prepared
        trace = search.trace
        finish = search.finish
        space = prepared.space
        records = prepared.problem.records
        in_model = [space.effects[name] for name in space.whole(trace.final.model)]
        found = [
            *(Diagnostic("variance structure", "attention", fault) for fault in search.faults),
            *_undecided(space, trace),
            *_close_calls(trace, prepared.rules),
            *_against_chi_square(trace),
            *_not_robust(space.removable(trace.final.model), prepared.rules, finish.final),
            *_scattered_starts(trace, finish),
            *_jumps(space, trace),
            *_confirmations(space, search.fits, trace.final),
            *_unfinished(finish),
            *_doubtful_fits(space, search.fits),
            *model_checks.flags(trace, finish.final),
            *model_checks.standard_errors(trace, finish.final),
            *model_checks.shrinkage(finish.final),
            *_earlier_plans(search.earlier),
            *(model_checks.covariates(records, in_model) if records else ()),
        ]
        faults = _better_optimum(trace, finish) or finish.final.failure or finish.base.failure
        return Findings(diagnostics=found, complete=not faults)


def _earlier_plans(names: Sequence[str]) -> Iterator[Diagnostic]:
    if names:
        text = (
            f"Earlier plans in this folder also tested {listing(names, 100)}. Neither the tests "
            "nor the intervals allow for that."
        )
        yield Diagnostic("earlier plans", "attention", text)


def _unfinished(finish: Finish) -> Iterator[Diagnostic]:
    for name, summary in (("final", finish.final), ("base", finish.base)):
        if summary.failure and (name == "final" or summary is not finish.final):
            text = f"The {name} model is not finished: {summary.failure}. A rerun tries again."
            yield Diagnostic("final model", "attention", text)


def _undecided(space: Space, trace: Trace) -> Iterator[Diagnostic]:
    if trace.stopped == CYCLE:
        yield Diagnostic("cycle", "attention", f"The search ended early: {CYCLE}.")
    for step in trace.steps:
        for row in step.comparisons:
            if row.decision == "undecided":
                given = space.label(row.given) or "the base model"
                text = (
                    f"Step {step.number}: {row.effect}, given {given}, is undecided: {row.reason}."
                )
                yield Diagnostic("undecided", "attention", text)


def _log_p_range(ratio: LikelihoodRatio) -> tuple[float, float]:
    """The least and greatest log p, if either fit is short by as much as its tolerance."""
    return (
        ratio.reference.log_p(ratio.drop + 2 * ratio.larger.tolerance, ratio.df),
        ratio.reference.log_p(ratio.drop - 2 * ratio.smaller.tolerance, ratio.df),
    )


def _close_calls(trace: Trace, rules: Rules) -> Iterator[Diagnostic]:
    """The decisions that an error within the fitter's tolerance could have changed."""
    for step in trace.steps:
        tested = [(row, row.ratio) for row in step.comparisons if row.ratio and row.ratio.df]
        ranges = {row.effect: _log_p_range(ratio) for row, ratio in tested}
        chosen = next((r.effect for r, _ in tested if r.decision in ("added", "removed")), None)
        for row, ratio in tested:
            low, high = ranges[row.effect]
            if step.level and low < math.log(step.level) <= high:
                problem = f"p = {math.exp(ratio.log_p):.4g} is so close to {step.level:g}"
            elif (
                chosen
                and not step.test.simulates
                and row.decision == "qualified"
                and low <= ranges[chosen][1]
                and ranges[chosen][0] <= high
            ):
                problem = f"its support is so close to that of {chosen}"
            else:
                continue
            margin = 2 * max(ratio.smaller.tolerance, ratio.larger.tolerance)
            text = f"{problem} that the fitter's tolerance could flip the decision"
            text += f" (-2 loglik is known to within {margin:.2g})"
            yield Diagnostic(
                "close call", "attention", f"Step {step.number}, {row.effect}: {text}."
            )
    scores = sorted(criterion(fit, rules.criterion, trace.base) for fit in trace.subsets)
    if len(scores) > 1 and scores[1] - scores[0] <= 2 * trace.final.tolerance:
        text = f"The two best sizes differ in {rules.criterion.upper()} by less than the tolerance."
        yield Diagnostic("close call", "attention", text)


def _against_chi_square(trace: Trace) -> Iterator[Diagnostic]:
    """The steps that chi-square would have decided otherwise."""
    for step in (step for step in trace.steps if step.level):
        ratios = {row.effect: row.ratio for row in step.comparisons if row.ratio}
        ours = {name: ratio for name, ratio in ratios.items() if ratio.decided}
        theirs = {name: ratio.against(CHI_SQUARE) for name, ratio in ours.items()}
        chi_square = ChiSquareTest(step.test.rules)
        moves = [_moves(step, step.test, ours), _moves(step, chi_square, theirs)]
        if moves[0] != moves[1]:
            verb = {"screen": "passed", "forward": "added", "backward": "removed"}[step.direction]
            mine, other = (listing(move, 20) or "nothing" for move in moves)
            text = f"Step {step.number} {verb} {mine}; chi-square would have {verb} {other}."
            yield Diagnostic("chi-square differs", "note", text)


def _moves(step: Step, test: Test, ratios: Ratios) -> list[str]:
    """The effects that a step would have passed, added or removed, by this test."""
    passing = [name for name, ratio in ratios.items() if test.passes(ratio, step.level or 1.0)]
    if step.direction == "screen":
        return passing
    failing = [name for name in ratios if name not in passing]
    qualified = passing if step.direction == "forward" else failing
    moved = to_move(step.direction, qualified, lambda name: test.weakness(ratios[name]))
    return [moved] if moved else []


def _not_robust(tested: Sequence[str], rules: Rules, final: Summary) -> Iterator[Diagnostic]:
    """The selected effects that a cluster-robust test does not support."""
    level = METHODS[rules.method].last_level(rules)
    for name, p in final.robust.items():
        if name in tested and p >= level:
            text = (
                f"A cluster-robust test does not support {name} (p = {p:.3g}). It may rest on a "
                "few subjects, or on variances that the base model gets wrong."
            )
            yield Diagnostic("robust test", "attention", text)


def _scattered_starts(trace: Trace, finish: Finish) -> Iterator[Diagnostic]:
    final = trace.final
    same = [
        fit
        for fit in finish.scattered
        if not fit.fault and fit.deviance <= final.deviance + 2 * final.tolerance
    ]
    if gain := _better_optimum(trace, finish):
        text = (
            f"From a scattered start the final model reaches a log likelihood {gain:.4g} higher, "
            "so the search compared local optima. Improve the initial values, and run it again."
        )
        yield Diagnostic("better optimum", "attention", text)
    elif finish.scattered:
        text = (
            f"Of {len(finish.scattered)} refits of the final model from scattered starts, "
            f"{len(same)} reached the same optimum and none a better one."
        )
        yield Diagnostic("scattered starts", "note" if same else "attention", text)


def _jumps(space: Space, trace: Trace) -> Iterator[Diagnostic]:
    """The steps at which a parameter with no new effect changes several times over."""
    for before, after in pairwise(trace.visited):
        moved = before.model ^ after.model
        targets = {name for effect in moved for name in space.effects[effect].target.split("+")}
        pairs = {name: (old, after.typical[name]) for name, old in before.typical.items()}
        jumps = [
            f"{name} from {old:.3g} to {new:.3g}"
            for name, (old, new) in pairs.items()
            if name not in targets and max(old, new) > FAR_JUMP * min(old, new)
        ]
        if jumps:
            verb = "Adding" if before.model < after.model else "Removing"
            text = (
                f"{verb} {space.label(moved)} takes {listing(jumps)}, with no new effect there. "
                "The two models may be different solutions, as when absorption and elimination "
                "change places (flip-flop). If one is implausible, bound or fix a parameter."
            )
            yield Diagnostic("jump", "attention", text)


def _confirmations(space: Space, fits: Sequence[Fit], final: Fit) -> Iterator[Diagnostic]:
    checked = {f.model: f.confirmation for f in fits if f.confirmation and not f.failure}
    if differing := {model: found for model, found in checked.items() if found.difference}:
        shown = final.model if final.model in differing else next(iter(differing))
        name = "the final model" if shown == final.model else space.label(shown) or "the base model"
        text = (
            f"For {name}, {differing[shown].difference}. A direct evaluation bears out covstep's "
            f"likelihood, which the search used. Of {len(checked)} models checked, "
            f"{len(differing)} differ: see `confirmation` in fits.csv."
        )
        yield Diagnostic("confirmation", "attention", text)
    elif checked:
        engine = next(iter(checked.values())).engine
        text = f"{engine} confirms the likelihood of the base model, and of each one moved to."
        if any(found.sample for found in checked.values()):
            text += " Since the study is large, it was given a random sample of subjects for each."
        yield Diagnostic("confirmation", "note", text)


def _doubtful_fits(space: Space, fits: Sequence[Fit]) -> Iterator[Diagnostic]:
    def labels(chosen: Iterable[Fit]) -> str:
        return listing((f"[{space.label(fit.model) or 'base model'}]" for fit in chosen), 4)

    if retried := [fit for fit in fits if fit.retries and not fit.failure]:
        text = f"{len(retried)} fits needed another start (see fits.csv): {labels(retried)}."
        yield Diagnostic("retried", "note", text)
    if unverified := [fit for fit in fits if not fit.failure and not fit.basis.verified]:
        text = (
            f"The basis of {len(unverified)} fits is unverified: nothing shows that they share "
            "their records, likelihood and random effects."
        )
        yield Diagnostic("unverified basis", "attention", text)
