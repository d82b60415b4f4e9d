"""The plan: what to search, read from TOML or from keyword arguments."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from covstep.errors import InputError, listing, suggestion
from covstep.rules.effects import Effect
from covstep.rules.methods import METHODS
from covstep.rules.settings import CriterionName, Rules
from covstep.rules.tests import TESTS

if TYPE_CHECKING:
    MethodName = str
    TestName = str
else:
    MethodName = Literal[tuple(METHODS)]
    TestName = Literal[tuple(TESTS)]

MOST_DOSES = 100
NOTHING_TO_SEARCH = "There is nothing to search. Add a [[candidates]] block."
Level = Annotated[float, Field(gt=0, le=1)]
Number = Annotated[float, Field(allow_inf_nan=False)]
_ONE_OR_MORE = BeforeValidator(lambda x: [x] if isinstance(x, str | int | float | dict) else x)
Names = Annotated[list[str], _ONE_OR_MORE]
Intervals = Literal["adjusted", "plain"]
Scale = Literal["additive", "proportional", "logit"]
Code = float | str
Codes = list[Code | dict[str, Annotated[list[Code], _ONE_OR_MORE]]]
"""Values for every column, or by the column's name."""


class Section(BaseModel):
    """A table of the plan. An unknown key is an error that names the nearest known one."""

    heading: ClassVar[str] = "[model]"
    model_config = ConfigDict(
        extra="forbid", frozen=True, arbitrary_types_allowed=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggestion(key, cls.model_fields)}")
        return given

    def refuse(self, who: str, *keys: str) -> None:
        """Refuse those of `keys` that were given, so that none is silently ignored."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise InputError(f"{self.heading}: {who} has no use for `{key}`. Remove it.")

    @classmethod
    def parse(cls, given: Mapping[str, Any], where: str) -> Self:
        """The checked table, or one `InputError` for its first fault.

        `where` begins the message.
        """
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            keys = ".".join(str(k + 1 if isinstance(k, int) else k) for k in error["loc"])
            if error["type"] == "value_error":
                cause = str(error["ctx"]["error"])
            elif error["type"] == "missing":
                cause = "this key is required."
            elif error["type"] in ("greater_than", "less_than_equal") and "search" in error["loc"]:
                cause = f"a level must lie between 0 and 1, and {error['input']!r} does not."
            else:
                cause = f"{error['msg'].replace('Input should', 'should')}, not {error['input']!r}."
            raise InputError(f"{', '.join(filter(None, [where, keys]))}: {cause}") from None


class DataSection(Section):
    """The keys of `[data]`."""

    heading = "[data]"
    path: Path | None = None
    names: list[str] = []
    comment: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    rename: dict[str, str] = {}
    derive: dict[str, str] = {}
    ignore: Names = []
    categorical: Names = []
    missing: Literal["stop", "drop", "impute"] = "stop"
    missing_codes: Annotated[Codes, _ONE_OR_MORE] = [-99]
    real_values: Annotated[Codes, _ONE_OR_MORE] = []
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None


class SearchSection(Section):
    """The keys of `[search]`."""

    heading = "[search]"
    method: MethodName = "stepwise"
    enter: Level = 0.05
    stay: Level | None = None
    screen: Level | None = None
    criterion: CriterionName = "bic"
    start: Names = []
    exclusive: list[Annotated[list[str], Field(min_length=2)]] = []
    shortcut: bool = False
    test: TestName = "auto"
    seed: Annotated[int, Field(ge=0)] = 1

    @property
    def steered(self) -> bool:
        """Whether a criterion decides each step, in place of a test."""
        return "criterion" in self.model_fields_set and METHODS[self.method].takes_steps

    def rules(self) -> Rules:
        stay = self.stay or METHODS[self.method].default_stay
        return Rules(
            method=self.method,
            enter=self.enter,
            stay=stay,
            screen=self.screen,
            criterion=self.criterion,
            shortcut=self.shortcut,
            test=self.test,
            seed=self.seed,
            steered=self.steered,
        )


def _methods_using(key: str) -> list[str]:
    """The methods that use a key of `[search]`. Empty for a key that serves them all."""
    return [name for name, method in METHODS.items() if key in method.keys]


def used_keys(search: Mapping[str, Any]) -> dict[str, Any]:
    """A `[search]` table without the keys that its method and test have no use for."""

    def is_used(key: str) -> bool:
        if key == "seed":
            # A stored plan comes here unchecked, so its test may be no key of TESTS.
            return search.get("test") in [name for name, test in TESTS.items() if test.simulates]
        if key in ("enter", "stay") and "criterion" in search:
            return False
        if key in ("start", "test") and search.get("screen"):
            return True
        users = _methods_using(key)
        return not users or search.get("method", "stepwise") in users

    return {key: value for key, value in search.items() if is_used(key)}


class Candidates(Section):
    """One `[[candidates]]` block."""

    heading = "[[candidates]]"
    effects: Names = []
    parameters: Names = []
    covariates: Names = []
    forms: Names = []
    reference: Number | str | None = None
    fixed: Number | None = None
    forced: bool = False
    justified: bool = False
    requires: Names = []
    shared: bool = False
    scale: Scale | None = None
    stage: Annotated[int, Field(ge=1)] = 1
    subjects: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.fixed is not None and not self.forced:
            raise ValueError("only a forced effect may be `fixed`. Add forced = true.")
        if self.effects and self.forms and not self.covariates:
            raise ValueError("`forms` applies to `covariates`. An effect's name gives its form.")
        if self.shared and len(set(self.parameters)) < 2:
            raise ValueError("`shared` needs two or more `parameters`.")
        if self.forced and self.stage > 1:
            raise ValueError("a forced effect is in every model, so it has no `stage`.")
        if not self.effects and not self.covariates:
            raise ValueError("this block declares nothing. Give `covariates` or `effects`.")
        return self

    def effect(
        self, name: str, definition: str, requires: Iterable[str] = (), **described: Any
    ) -> Effect:
        """An effect that carries this block's flags and prerequisites."""
        return Effect(
            name,
            definition,
            frozenset([*self.requires, *requires]),
            forced=self.forced,
            justified=self.justified,
            fixed=self.fixed,
            stage=self.stage,
            subjects=self.subjects,
            **described,
        )


class Coefficient(Section):
    """One coefficient of a user's form."""

    start: Number
    lower: float = -math.inf
    upper: float = math.inf
    null: Number | None = None
    """Its value where the factor is 1. None if any will do."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        values = [self.start, self.start if self.null is None else self.null]
        if not self.lower <= min(values) <= max(values) <= self.upper or self.lower == self.upper:
            raise ValueError("`start` and `null` must lie between `lower` and `upper`.")
        return self


class OwnForm(Section):
    """One `[forms.NAME]` table."""

    factor: str
    coefficients: Annotated[dict[str, Coefficient], Field(min_length=1)]


class Regimen(Section):
    """The keys of `[report.regimen]`."""

    amount: Annotated[Number, Field(gt=0)]
    window: tuple[Number, Number]
    compartment: str | None = None
    duration: Annotated[Number, Field(gt=0)] | None = None
    every: Annotated[Number, Field(gt=0)] | None = None
    doses: Annotated[int, Field(ge=1, le=MOST_DOSES)] = 1
    steady_state: bool = False

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if (self.doses > 1 or self.steady_state) != (self.every is not None):
            raise ValueError("`every` goes with `doses` or `steady_state`. Give both, or neither.")
        if not 0 <= self.window[0] < self.window[1]:
            raise ValueError("`window` runs from one time after the first dose to a later one.")
        if self.steady_state and self.count > MOST_DOSES:
            raise ValueError(f"`window` may span at most {MOST_DOSES} doses.")
        return self

    @property
    def count(self) -> int:
        """The doses from time 0. A steady state goes on, unless `doses` says when it ends."""
        if not (self.steady_state and self.every) or "doses" in self.model_fields_set:
            return self.doses
        return math.ceil(self.window[1] / self.every - 1e-9)

    def in_words(self) -> str:
        parts = {
            f" into {self.compartment}": self.compartment,
            f", infused over {self.duration or 0:g}": self.duration,
            f", every {self.every or 0:g}": self.every,
            ", at steady state": self.steady_state,
            f", {self.doses} times": self.doses > 1,
            ", and then no more": self.steady_state and "doses" in self.model_fields_set,
        }
        how = "".join(text for text, given in parts.items() if given)
        start, end = self.window
        return f"The regimen is {self.amount:g}{how}, seen from time {start:g} to {end:g}."


def band_scale(band: Sequence[float]) -> str:
    """A band about 1 is for a "ratio", and one about 0 for a "difference"."""
    return "ratio" if band[0] > 0 else "difference"


class ReportSection(Section):
    """The keys of `[report]`. None of them changes the search."""

    heading = "[report]"
    values: dict[str, Annotated[list[Number], _ONE_OR_MORE]] = {}
    quantities: Names = []
    regimen: Regimen | None = None
    band: tuple[Number, Number] | None = None
    intervals: Intervals = "adjusted"

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.band and not (
            0 < self.band[0] < 1 < self.band[1] or self.band[0] < 0 < self.band[1]
        ):
            raise ValueError("`band` must lie about 1 for ratios, or about 0 for differences.")
        return self

    def values_of(self, name: str) -> list[float]:
        """The values at which the plan wants a covariate shown, whatever its case."""
        return next((v for key, v in self.values.items() if key.casefold() == name.casefold()), [])


class Plan(Section):
    """A whole plan. `[model]` is its adapter's to check."""

    data: DataSection = DataSection()
    model: dict[str, Any]
    search: SearchSection = SearchSection()
    candidates: list[Candidates] = []
    forms: dict[str, OwnForm] = {}
    report: ReportSection = ReportSection()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not isinstance(self.model.get("backend"), str):
            raise ValueError("[model] needs a `backend`. `covstep backends` lists them.")
        if self.search.screen is None and any(block.justified for block in self.candidates):
            raise ValueError("`justified` passes the screen, and [search] sets no `screen`.")
        for name in self.forms:
            if not any(
                name in b.forms or f"~{name}(" in "".join(b.effects).replace(" ", "")
                for b in self.candidates
            ):
                raise ValueError(
                    f"no candidate uses [forms.{name}]. List it under `forms`, or remove it."
                )
        return self

    def refuse_idle_keys(self) -> None:
        """Refuses keys of `[search]` that would have no effect.

        A level at its default asks for nothing, since `covstep init` writes both.
        """
        given = self.search.model_dump(exclude_unset=True)
        if not TESTS[self.search.test].simulates:
            self.search.refuse(f'test = "{self.search.test}"', "seed")
        stages = {block.stage for block in self.candidates if not block.forced}
        if len(stages) > 1 and not METHODS[self.search.method].takes_steps:
            raise InputError("Best subset takes no steps, so it has no use for `stage`. Remove it.")
        for key in ("enter", "stay") if self.search.steered else ():
            if given.get(key) not in (None, 0.05):
                raise InputError(
                    f"[search]: `criterion` takes the place of `{key}`. Remove one of them."
                )
        for key, value in given.items():
            if key not in used_keys(given) and key != "seed" and value not in (None, [], 0.05):
                raise InputError(
                    f"[search]: `{key}` has no effect on {self.search.method}; it serves "
                    f"{listing(_methods_using(key))}. Remove it, or change `method`."
                )
