"""Effects, and which sets of them make a legal model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from covstep.errors import InputError, suggestion

Model = frozenset[str]
"""The names of a model's effects. Forced ones belong to the base model and are left out."""

BASE: Model = frozenset()
MAX_CANDIDATES = 2000


@dataclass(frozen=True)
class Effect:
    """One thing that is tested whole, however many parameters it has."""

    name: str
    definition: str
    """All that decides what is fitted, given the records. Stored fits are keyed by it."""
    requires: frozenset[str] = frozenset()
    group: str | tuple[str, ...] | None = None
    """Effects that share a group are exclusive."""
    forced: bool = False
    justified: bool = False
    covariates: tuple[str, ...] = ()
    """The columns of the analysis set that it reads."""
    target: str = ""
    """The model parameter that it acts on, where a model has several."""
    df: int | None = None
    """Its parameters, given only its prerequisites. For display: tests count df from the fits."""
    reference: str = ""
    fixed: float | None = None
    stage: int = 1
    subjects: int | None = None
    """How many there are, if it does not vary within them and the criterion counts them."""
    starts: bool = False
    """The user's own model holds it, so it is in the first model."""


def join_names(names: Iterable[str]) -> str:
    return " + ".join(names)


def split_names(text: str, separator: str = " + ") -> list[str]:
    """Split at each separator that is outside brackets and backticks."""
    names = []
    start = 0
    depth = 0
    quoted = False
    for position, character in enumerate(text):
        if character == "`":
            quoted = not quoted
        elif not quoted:
            depth += (character in "([{") - (character in ")]}")
            if depth == 0 and position >= start and text.startswith(separator, position):
                names.append(text[start:position])
                start = position + len(separator)
    return [name.strip() for name in (*names, text[start:]) if name.strip()]


def is_writable(name: str) -> bool:
    """Whether a set that holds `name` can be written as text and read back."""
    return split_names(join_names([name, "x"])) == [name, "x"]


def merge(effects: Iterable[Effect]) -> dict[str, Effect]:
    """One effect per name, in declared order. A repeat may add flags and prerequisites."""
    merged: dict[str, Effect] = {}
    for effect in effects:
        first = merged.setdefault(effect.name, effect)
        if first.definition != effect.definition:
            raise InputError(
                f"{effect.name} is declared twice, with different settings. Keep one of them."
            )
        merged[effect.name] = replace(
            first,
            requires=first.requires | effect.requires,
            forced=first.forced or effect.forced,
            justified=first.justified or effect.justified,
            stage=min(first.stage, effect.stage),
        )
    return merged


def limit_candidates(count: int) -> None:
    """Refuses more effects than a search can take."""
    if count > MAX_CANDIDATES:
        raise InputError(
            f"The plan declares {count:,} effects; the limit is {MAX_CANDIDATES:,}. "
            "Declare fewer candidates."
        )


class Space:
    """The models that a search may visit: the effects, with what they require and exclude."""

    def __init__(
        self,
        effects: Iterable[Effect],
        exclusive: Iterable[Sequence[str]] = (),
        start: Sequence[str] = (),
    ) -> None:
        self.effects = merge(effects)
        limit_candidates(len(self.effects))
        self.position = {name: index for index, name in enumerate(self.effects)}
        groups = [tuple(group) for group in exclusive]
        self._check_names(groups, start)
        self._needs = self._prerequisites()
        """By effect, itself and all that it requires, directly or not."""
        self.groups = groups + self._implied_groups()
        self._rivals: dict[str, set[str]] = {name: set() for name in self.effects}
        for group in self.groups:
            for name in group:
                self._rivals[name].update(set(group) - {name})

        forced = (name for name, effect in self.effects.items() if effect.forced)
        self.forced: Model = frozenset(need for name in forced for need in self._needs[name])
        self.candidates = tuple(name for name in self.effects if name not in self.forced)
        self.given = self.closure(name for name, effect in self.effects.items() if effect.starts)
        """The model that the user gave."""
        self.start = self.closure(start) | self.given
        self.refuse_conflict(self.start, "The forced and `start` effects")
        self.stages = sorted({self.effects[name].stage for name in self.candidates})
        self._check_each_can_enter()

    def _check_each_can_enter(self) -> None:
        for name, needs in self._needs.items():
            for needed in self.ordered(needs - self.forced):
                if self.effects[needed].stage > self.effects[name].stage:
                    raise InputError(
                        f"{name} requires {needed}, which has a later `stage`. Change one."
                    )
            if clash := next((n for n in self.ordered(needs) if self._rivals[n] & needs), None):
                raise InputError(
                    f"{name} can never enter: it needs {clash} and an effect that excludes it. "
                    "Change `requires` or `exclusive`."
                )

    def _check_names(self, groups: list[tuple[str, ...]], start: Sequence[str]) -> None:
        for name in self.effects:
            if not is_writable(name):
                raise InputError(
                    f"The effect name {name!r} is empty, holds ' + ' outside brackets, or has an "
                    "unclosed bracket, so a list of effects could not be read back. Rename it."
                )
        mentions = [("`start`", start), *(("`exclusive`", group) for group in groups)]
        mentions += [(f"`requires` of {e.name}", sorted(e.requires)) for e in self.effects.values()]
        for where, names in mentions:
            for name in names:
                if name not in self.effects:
                    raise InputError(
                        f"{where} names {name!r}, which is not a candidate. "
                        + suggestion(name, self.effects)
                    )

    def _prerequisites(self) -> dict[str, Model]:
        graph = {name: self.ordered(effect.requires) for name, effect in self.effects.items()}
        needs: dict[str, Model] = {}
        try:
            for name in TopologicalSorter(graph).static_order():
                needs[name] = frozenset({name}).union(*(needs[other] for other in graph[name]))
        except CycleError as error:
            circle = " requires ".join(reversed(error.args[1]))
            raise InputError(f"`requires` is circular: {circle}. Remove one link.") from None
        return needs

    def _implied_groups(self) -> list[tuple[str, ...]]:
        """The exclusive groups that the backend gives, such as two forms of one covariate."""
        members: dict[str, list[str]] = {}
        for effect in self.effects.values():
            for group in [effect.group] if isinstance(effect.group, str) else effect.group or ():
                members.setdefault(group, []).append(effect.name)
        return [tuple(names) for names in members.values() if len(names) > 1]

    def closure(self, names: Iterable[str]) -> Model:
        """The smallest model that holds `names`."""
        return BASE.union(*(self._needs[name] for name in names)) - self.forced

    def without(self, model: Model, names: Iterable[str]) -> Model:
        """`model` less `names` and all that needs them."""
        gone = frozenset(names)
        return frozenset(name for name in model if self._needs[name].isdisjoint(gone))

    def rivals(self, model: Model) -> Model:
        """The effects that `model`, or a forced effect, excludes."""
        return BASE.union(*(self._rivals[name] for name in model | self.forced))

    def conflict(self, model: Model) -> list[str]:
        """The effects in `model`, forced ones too, that another one in it excludes."""
        return self.ordered(self.rivals(model) & (model | self.forced))

    def refuse_conflict(self, model: Model, subject: str, advice: str = "Keep one.") -> None:
        if clash := self.conflict(model):
            rival = self.ordered(self._rivals[clash[0]] & set(clash))[0]
            raise InputError(f"{subject} hold the exclusive {clash[0]} and {rival}. {advice}")

    def reachable(self) -> Model:
        """The candidates that no forced effect shuts out."""
        return self.without(frozenset(self.candidates), self.rivals(BASE))

    def eligible(self, model: Model) -> list[str]:
        """The candidates that could be added to `model`."""
        present = model | self.forced
        excluded = self.rivals(model)
        return [
            name
            for name in self.candidates
            if name not in model and name not in excluded and self.effects[name].requires <= present
        ]

    def removable(self, model: Model) -> list[str]:
        """The effects of `model` that no other one requires."""
        return self.ordered(model.difference(*(self.effects[name].requires for name in model)))

    def ordered(self, names: Iterable[str]) -> list[str]:
        """The names in declared order, which breaks every tie."""
        return sorted(names, key=self.position.__getitem__)

    def whole(self, model: Model) -> tuple[str, ...]:
        """What a fitter must fit for `model`: its effects and the forced ones."""
        return tuple(self.ordered(model | self.forced))

    def label(self, model: Model) -> str:
        return join_names(self.ordered(model))
