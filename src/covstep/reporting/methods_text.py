"""The methods paragraph, generated from the plan."""

from collections.abc import Iterator

from covstep.errors import listing
from covstep.reporting.numbers import format_df
from covstep.results.search_result import SearchResult
from covstep.rules.methods import METHODS
from covstep.rules.tests import level_test


def methods_paragraph(result: SearchResult) -> str:
    return " ".join(_sentences(result))


def intervals_text(result: SearchResult) -> str:
    """Which intervals allow for the search, and which do not."""
    own = result.estimates[result.estimates["effect"].isin(result.selected)].dropna(subset="se")
    sentences = []
    if result.intervals == "plain":
        sentences.append(
            "Plain 95% intervals come first, as the plan asks; they ignore the search."
        )
    if own["median_unbiased"].notna().any():
        sentences.append(
            "The intervals and p-values that are adjusted for the search, and the median-unbiased "
            "estimates, allow for each effect's having been selected, in any of its forms and "
            "whatever else was."
        )
    elif (own["interval"] == "adjusted").any():
        # A stored run from before there were median-unbiased estimates.
        sentences.append(
            "The intervals and p-values that are adjusted for the search are conditional on its "
            "choosing this whole model."
        )
    unadjusted = own["median_unbiased"].isna() & (own["interval"] != "adjusted")
    if names := list(own["effect"][unadjusted].unique()):
        sentences.append(
            f"The intervals of {listing(names)} are unadjusted, since the search could not be "
            "replayed for them, and so are optimistic."
        )
    return " ".join(sentences)


def _sentences(result: SearchResult) -> Iterator[str]:
    rules = result.rules
    method = METHODS[rules.method]
    tested = [effect for effect in result.effects if not effect.forced]
    size = f" to {result.records:,} observations" if result.records and result.subjects else ""
    size += f" of {result.subjects:,} subjects" if size else ""
    yield f"Models were fitted{size} by {result.estimation}."
    yield f"{len(tested)} candidate effects were considered, each as a whole."
    if result.forced:
        forced = (effect for effect in result.effects if effect.forced)
        names = (e.name + ("" if e.fixed is None else f" (fixed at {e.fixed:g})") for e in forced)
        yield f"Every model included {listing(names, 50)}."
    if rules.screen is not None:
        justified = [effect.name for effect in tested if effect.justified]
        kept = f", or if justified in advance ({listing(justified, 50)})" if justified else ""
        yield f"Each was first tested alone, and went on if p < {rules.screen:g}{kept}."
    if result.start and "start" in method.keys:
        yield f"The search began with {listing(result.start, 50)} in the model."

    yield method.describe(rules)
    if rules.criterion == "bic_subjects":
        yield (
            "Each parameter cost the log of the number of subjects if its effect did not vary "
            "within them, and else the log of the number of observations."
        )
    if len(stages := sorted({effect.stage for effect in tested})) > 1:
        yield "Effects were settled stage by stage" + (
            ", and final removals covered all stages." if "stay" in method.keys else "."
        )
        for stage in stages:
            yield f"Stage {stage} had {listing((e.name for e in tested if e.stage == stage), 50)}."
    if method.takes_steps or rules.screen is not None:
        yield (
            "Each p came from the likelihood-ratio statistic, with the difference in estimated "
            f"parameters as its degrees of freedom. {level_test(rules).describe()}"
        )
        if len(
            tests := result.comparisons.query("df > 0 and level > 0").dropna(subset="critical_drop")
        ):
            low = tests["critical_drop"].min()
            high = tests["critical_drop"].max()
            yield f"The critical drop was {low:.2f}" + (
                f" to {high:.2f}." if high - low > 0.005 else "."
            )
        if len(residual := result.comparisons["residual_df"].dropna()):
            fewest = format_df(residual.min())
            most = format_df(residual.max())
            yield f"The residual df were {fewest} to {most}."
    if any(effect.requires for effect in tested):
        yield "An effect could be in a model only together with those that it requires."
    if result.exclusive:
        yield "At most one effect of each exclusive group could be in a model."
    if (result.comparisons["decision"] == "skipped").any():
        yield (
            "Forward steps fitted only the candidates predicted to be near the best. Every effect "
            "entered or left on a real test, and the forward search stopped only when each "
            "eligible candidate had been fitted or was predicted, with a margin, to be short of "
            "the level. The stopping rule is that of the full search, but the path may differ "
            "from it."
        )
    elif rules.shortcut:
        yield "The shortcut skipped no candidate, so this was a full search."
    yield "A comparison that involved a failed fit was left undecided, not counted as negative."
    if result.earlier:
        yield f"Earlier plans also tested {listing(result.earlier, 100)}."
    yield from filter(None, [result.labels.get("standard errors"), intervals_text(result)])
    yield f"The search used covstep {result.versions['covstep']}."
