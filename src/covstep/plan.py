"""The plan: what to search, read from TOML or from keyword arguments."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from covstep.errors import InputError, listing, suggestion
from covstep.rules.effects import Effect
from covstep.rules.reference import TestName
from covstep.rules.walk import Criterion, Method, Rules

Level = Annotated[float, Field(gt=0, le=1)]
Number = Annotated[float, Field(allow_inf_nan=False)]
_ONE_OR_MORE = BeforeValidator(lambda x: [x] if isinstance(x, str | int | float | dict) else x)
Names = Annotated[list[str], _ONE_OR_MORE]
Code = float | str
Codes = list[Code | dict[str, Annotated[list[Code], _ONE_OR_MORE]]]
"""Values for every column, or by the column's name."""


class Section(BaseModel):
    """A table of the plan. An unknown key is an error that names the nearest known one."""

    heading: ClassVar[str] = "[model]"
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)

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
    method: Method = "stepwise"
    enter: Level = 0.05
    stay: Level | None = None
    screen: Level | None = None
    criterion: Criterion = "bic"
    start: Names = []
    exclusive: list[Annotated[list[str], Field(min_length=2)]] = []
    shortcut: bool = False
    test: TestName = "auto"
    seed: Annotated[int, Field(ge=0)] = 1

    def rules(self) -> Rules:
        stay = self.stay or (0.01 if self.method == "scm" else 0.05)
        return Rules(
            self.method,
            self.enter,
            stay,
            self.screen,
            self.criterion,
            self.shortcut,
            self.test,
            self.seed,
        )


_USED_BY: dict[str, tuple[Method, ...]] = {
    "enter": ("stepwise", "forward", "scm"),
    "stay": ("stepwise", "backward", "scm"),
    "start": ("stepwise", "forward", "scm"),
    "criterion": ("best_subset",),
    "test": ("stepwise", "forward", "backward", "scm"),
}


def used_keys(search: Mapping[str, Any]) -> dict[str, Any]:
    """A `[search]` table without the keys that its method has no use for."""
    method = search.get("method", "stepwise")
    return {
        key: value
        for key, value in search.items()
        if (
            method in _USED_BY.get(key, [method])
            or (key in ("start", "test") and search.get("screen"))
        )
        and (key != "seed" or search.get("test") == "simulated")
    }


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

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.fixed is not None and not self.forced:
            raise ValueError("only a forced effect may be `fixed`. Add forced = true.")
        if self.effects and self.forms and not self.covariates:
            raise ValueError("`forms` applies to `covariates`. An effect's name gives its form.")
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
            **described,
        )


class Plan(Section):
    """A whole plan. `[model]` is its adapter's to check."""

    data: DataSection = DataSection()
    model: dict[str, Any]
    search: SearchSection = SearchSection()
    candidates: list[Candidates] = []

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not isinstance(self.model.get("backend"), str):
            raise ValueError("[model] needs a `backend`. `covstep backends` lists them.")
        if not self.candidates:
            raise ValueError("there is nothing to search. Add a [[candidates]] block.")
        if self.search.screen is None and any(block.justified for block in self.candidates):
            raise ValueError("`justified` passes the screen, and [search] sets no `screen`.")
        return self

    def refuse_idle_keys(self) -> None:
        """A level at its default asks for nothing: `covstep init` writes both."""
        given = self.search.model_dump(exclude_unset=True)
        if self.search.test != "simulated":
            self.search.refuse(f'test = "{self.search.test}"', "seed")
        for key, value in given.items():
            if key not in used_keys(given) and key != "seed" and value not in (None, [], 0.05):
                raise InputError(
                    f"[search]: `{key}` has no effect on {self.search.method}; it serves "
                    f"{listing(_USED_BY[key])}. Remove it, or change `method`."
                )

    def inputs(self, folder: Path) -> list[Path]:
        """Whatever in it may name a file to read."""
        named = [self.data.path, *self.model.values()]
        return [folder / name for name in named if isinstance(name, str | Path)]


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    try:
        return path.read_text(encoding=encoding)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_plan(path: Path) -> Plan:
    try:
        plan = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    return Plan.parse(_from_format_1(plan), str(path))


def _from_format_1(plan: dict[str, Any]) -> dict[str, Any]:
    """The replay.toml of a format 1 run spells out every key, whether or not it was used."""
    match plan:
        case {
            "model": {"backend": "recorded", "file": "fits.csv"},
            "search": {"method": str(), "enter": _, "stay": _, "criterion": _} as search,
            "candidates": [*blocks],
        } if all(isinstance(block, dict) for block in blocks):
            if "screen" not in search:
                blocks = [{**block, "justified": False} for block in blocks]
            return {**plan, "search": used_keys({"test": "chisq", **search}), "candidates": blocks}
    return plan
