"""Every test of one effect, and why it is in or out."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from covstep.errors import InputError, listing, suggestion
from covstep.reporting.numbers import format_number, format_p, format_test
from covstep.results.search_result import DeclaredEffect, SearchResult
from covstep.rules.effects import split_names

Row = Mapping[Hashable, Any]


def explain(result: SearchResult, name: str) -> str:
    effects = {effect.name: effect for effect in result.effects}
    if name not in effects:
        raise InputError(f"{name!r} is not an effect of this run. {suggestion(name, effects)}")
    rows = [r for r in result.comparisons.to_dict("records") if name in split_names(r["effect"])]
    state = "in" if name in (*result.selected, *result.forced) else "out of"
    lines = [f"{name} is {state} the final model: {_why(result, effects[name], rows)}."]
    for row in rows:
        given = row["given"] or "the base model"
        stage = f", stage {row['stage']}" if row["stage"] else ""
        lines += ["", f"Step {row['step']} ({row['direction']}{stage}), given {given}"]
        lines.append(f"  {_evidence(row)}{row['decision']}: {row['reason']}")
    return "\n".join([*lines, *_in_subsets(result, name)])


def _evidence(row: Row) -> str:
    """A comparison's figures in words, to stand before its decision."""
    if row["decision"] == "skipped":
        return f"predicted drop in -2 loglik {row['predicted']:.2f}; "
    if row["decision"] == "undecided":
        return ""
    p = format_p(row["log10_p"])
    needs = format_number(row["critical_drop"], ".2f")
    who = "which" if format_number(row["level"]) else "and the criterion"
    test = format_test(row) + (f", {who} needs {needs}" if needs else "")
    return f"drop in -2 loglik {row['statistic']:.2f} on {row['df']} df, p = {p} by {test}; "


def _why(result: SearchResult, effect: DeclaredEffect, rows: Sequence[Row]) -> str:
    """The one reason that the effect is in the final model, or out of it."""
    present = {*result.selected, *result.forced}
    if effect.forced:
        return "it is forced into every model, and never tested"
    last = rows[-1] if rows else None
    if last and last["decision"] == "rejected" and last["direction"] == "screen":
        return "it did not pass the screen"
    if len(result.subsets):
        holds = "holds" if effect.name in present else "lacks"
        return f"the subset with the best {result.rules.criterion.upper()} {holds} it"

    outcome = f"at its last test, in step {last['step']}, it was {last['decision']}" if last else ""
    if effect.name in present:
        needing = [
            e.name for e in result.effects if e.name in present and effect.name in e.requires
        ]
        if needing:
            return f"it cannot leave while {listing(needing)} is in, which requires it"
        return outcome or "it is a start effect, and this method removes nothing"
    rivals = [
        n for group in result.exclusive if effect.name in group for n in group if n in present
    ]
    if rivals:
        return f"{rivals[0]} is in, and excludes it"
    if absent := [name for name in effect.requires if name not in present]:
        return f"it requires {listing(absent)}, which is out"
    return outcome or f"the search ended before it was tested ({result.stopped})"


def _in_subsets(result: SearchResult, name: str) -> Iterator[str]:
    if len(subsets := result.subsets):
        pairs = zip(subsets["size"], subsets["effects"])
        sizes = [size for size, effects in pairs if name in split_names(effects)]
        yield f"\nSizes whose best model holds it: {listing(sizes, 50) or 'none'}."
