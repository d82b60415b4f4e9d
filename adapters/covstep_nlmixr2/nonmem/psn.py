"""A configuration of PsN's scm, as the plan that comes nearest to it."""

import configparser
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from scipy.special import chdtrc

from covstep.adapter import DataSection, Draft, InputError, listing, suggestion
from covstep.adapter.toolkit import USUAL_CODE
from covstep_nlmixr2.nonmem.data import DataRecords
from covstep_nlmixr2.nonmem.drafts import model_draft
from covstep_nlmixr2.nonmem.flattening import ONE
from covstep_nlmixr2.nonmem.rows import Rows
from covstep_nlmixr2.nonmem.stream import Stream
from covstep_nlmixr2.nonmem.translation import Translation, translate

_TOP = "top"
_SECTIONS = (
    "test_relations valid_states included_relations code inits lower_bounds upper_bounds "
    "ofv_forward ofv_backward"
).split()
_KEYS = (
    "model search_direction continuous_covariates categorical_covariates p_forward p_backward "
    "p_value gof max_steps parallel_states logit time_varying missing_data_token linearize "
    # The others steer PsN's own fits, or its linearised approximation.
    "only_successful global_init foce second_order epsilon error error_code update_derivatives "
    "derivatives_data lst_file noabort nointer directory logfile do_not_drop threads retries "
    "tweak_inits picky seed nm_version nmfe_options abort_on_fail compress extra_files cpu_time "
    "model_subdir one_model_per_covariate fix base_ofv base_criteria_values clean"
).split()
_METHODS = {"forward": "forward", "backward": "backward", "both": "scm"}
_STATES = {1: "none", 2: "linear", 3: "hockey-stick", 4: "exponential", 5: "power"}
_FORMS = {
    "none": [], "linear": ["linear"], "hockey-stick": ["linear", "hinge"],
    "exponential": ["exponential"], "power": ["power"],
}  # fmt: skip
_AS_CODE = {
    "PARCOV=1": "none",
    "PARCOV=1+THETA1*COV-MEDIAN": "linear",
    "IFCOV.LE.MEDIANPARCOV=1+THETA1*COV-MEDIAN"
    "IFCOV.GT.MEDIANPARCOV=1+THETA2*COV-MEDIAN": "hockey-stick",
    "PARCOV=EXPTHETA1*COV-MEDIAN": "exponential",
    "PARCOV=COV/MEDIAN**THETA1": "power",
}
"""The built-in states as users copy them into [code], without spaces or brackets."""
_NEVER = 1e-300
"""A level that no p is below, for PsN's 0."""


class _Configuration:
    """The file's keys, by section."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            lines = map(str.strip, path.read_text("utf-8-sig", errors="replace").splitlines())
            text = "\n".join(line for line in lines if not line.startswith((";", "#")))
            parser = configparser.RawConfigParser(delimiters="=", strict=False)
            parser.optionxform = str  # type: ignore[assignment,method-assign]
            parser.read_string(f"[{_TOP}]\n" + text.replace("\\\n", " "))
        except OSError as error:
            self.fail(error.strerror or "it cannot be read")
        except configparser.ParsingError as error:
            self.fail(f"{error.errors[0][1]} is neither a [section] nor a key = value")
        self.sections = {name.strip().lower(): dict(parser[name]) for name in parser.sections()}
        self.keys = {
            key: value.partition(";")[0].strip() for key, value in self.section(_TOP).items()
        }
        for name in self.sections.keys() - {_TOP, *_SECTIONS}:
            self.fail(f"there is no section [{name}]. {suggestion(name, _SECTIONS)}".rstrip("."))
        for key in self.keys.keys() - set(_KEYS):
            if not key.startswith(("grid_", "lsf_", "run_on_", "sge_", "slurm_")):
                self.fail(f"there is no key {key!r}. {suggestion(key, _KEYS)}".rstrip("."))

    def fail(self, problem: str) -> NoReturn:
        raise InputError(f"{self.path}: {problem}{'.' * (problem[-1] != '?')}") from None

    def section(self, name: str) -> dict[str, str]:
        return self.sections.get(name, {})

    def names(self, key: str) -> list[str]:
        return _split(self.keys.get(key, ""))

    def number(self, text: str, what: str) -> float:
        try:
            return float(text)
        except ValueError:
            self.fail(f"{what} must be a number, and not {text!r}")

    def pairs(self, section: str) -> Iterator[tuple[str, str]]:
        """Each parameter on the left of a line, with each entry on its right."""
        for left, right in self.section(section).items():
            yield from (
                (name, entry) for name in _split(left) for entry in _split(right.partition(";")[0])
            )

    def function(self, parameter: str, covariate: str, state: int) -> str | None:
        """The name of a state's function, or None if it is the user's own code."""
        code = {"".join(key.upper().split()): text for key, text in self.section("code").items()}
        keys = (f"{p}:{c}-{state}" for p in (parameter, "*") for c in (covariate, "*"))
        if (text := next((code[key] for key in keys if key in code), None)) is None:
            return _STATES.get(state)
        plain = text.upper().replace(covariate, "COV").replace(f"{parameter}COV", "PARCOV")
        return (
            text.lower() if text.lower() in _FORMS else _AS_CODE.get(re.sub(r"[\s()]", "", plain))
        )


def _split(text: str) -> list[str]:
    return [name.strip().upper() for name in text.split(",") if name.strip()]


def scm_draft(path: Path, model: Path | None, given: DataSection) -> Draft:
    """`model` takes the place of the one that the file names."""
    config = _Configuration(path)
    if not (model or config.keys.get("model")):
        config.fail("it names no `model`. Give the control stream with --model")
    model = model or path.parent / config.keys["model"]
    data = DataRecords(Stream.read(model))
    rows = Rows(data, data.read(given.path or data.path, given.encoding))
    named = {
        name
        for section in ("test_relations", "included_relations")
        for name, _ in config.pairs(section)
    }
    translation = translate(rows, (), [*named, *(f"TV{name}" for name in named)])
    relations = _Relations(config, translation)
    base = model_draft(model)
    search = _search(config)
    if search["method"] != "backward" and relations.start:
        search["start"] = relations.start
    token = config.number(
        config.keys.get("missing_data_token", str(USUAL_CODE)), "missing_data_token"
    )
    data_keys: dict[str, Any] = {"categorical": relations.categorical, "missing": "impute"}
    if token != USUAL_CODE:
        data_keys |= {"missing_codes": [token], "real_values": [USUAL_CODE]}
    remarks = {
        "data": [
            "PsN gives a missing covariate the factor 1. Its median or commonest level gives",
            "the same, but covstep first carries a value over its gaps within a subject.",
        ],
        "search": list(_search_remarks(config, relations)),
        "candidates": relations.remarks,
    }
    tables = {"data": data_keys, "search": search, "candidates": relations.blocks()}
    return Draft({**base.tables, **tables}, {**base.remarks, **remarks})


def _search(config: _Configuration) -> dict[str, Any]:
    direction = config.keys.get("search_direction", "").lower()
    if direction not in _METHODS:
        config.fail(f"`search_direction` must be one of {listing(_METHODS)}")
    search: dict[str, Any] = {"method": _METHODS[direction]}
    for key, phase in (("enter", "forward"), ("stay", "backward")):
        text = config.keys.get(f"p_{phase}", config.keys.get("p_value", "0.05"))
        level = config.number(text, f"p_{phase}")
        if config.keys.get("gof", "").lower() == "ofv":
            drop = config.number(config.section(f"ofv_{phase}").get("1", "3.84"), f"[ofv_{phase}]")
            level = float(f"{chdtrc(1, abs(drop)):.4g}")
        if direction in (phase, "both"):
            search[key] = level or _NEVER
    return search | {"test": "chisq"}


def _search_remarks(config: _Configuration, relations: "_Relations") -> Iterator[str]:
    """Where covstep's search is not PsN's."""
    keys = config.keys
    yield "Chi-square is PsN's test. Without `test`, covstep allows for a small study."
    if relations.has_rivals:
        yield "PsN climbs a ladder: it tries a relation's next state in place of its present one."
        yield "Here all its forms compete from the start, and one must leave before another enters."
    if any("~hinge(" in name for name in relations.effects):
        yield "A hockey stick is two effects of 1 df: `linear`, and then `hinge`."
    if keys.get("gof", "").lower() == "ofv":
        yield "gof=ofv: the levels give its drops at 1 df. At other df chi-square decides."
    if "max_steps" in keys:
        yield f"max_steps={keys['max_steps']} is not used: the search goes on until nothing enters."
    if keys.get("linearize", "0") != "0":
        yield "linearize is not used: every model is fitted in full. `shortcut = true` is its like."
    if names := config.names("time_varying"):
        yield f"time_varying: {listing(names)} may change within subjects, as any covariate may."
        yield "Its centre is the median of the subjects' medians, and not PsN's weighted one."
        yield "That moves the knot of a hockey stick, and changes no other likelihood."
    if unused := [
        f"[{name}]" for name in ("inits", "lower_bounds", "upper_bounds") if config.section(name)
    ]:
        yield f"{listing(unused)}: not used. Bounds here only keep a factor positive."


class _Relations:
    """The effects that a configuration's relations and states stand for."""

    def __init__(self, config: _Configuration, translation: Translation) -> None:
        self._config = config
        self._translation = translation
        self._columns = {
            label: item.name for item in translation.rows.data.items for label in item.labels
        }
        self._columns |= translation.rows.data.columns
        self.effects: dict[str, str] = {}
        """By name, its scale."""
        self.start: list[str] = []
        self.remarks: list[str] = []
        self.has_rivals = False
        self._used = set[str]()
        for parameter, entry in config.pairs("included_relations"):
            covariate, _, state = entry.partition("-")
            self.start += self._add(parameter, covariate.strip(), state or "2")
        if not config.section("test_relations"):
            config.fail("it has no [test_relations]")
        if config.keys.get("search_direction", "").lower() == "backward":
            if not self.start:
                config.fail("a backward search needs [included_relations]")
            self.has_rivals = any(
                not name.partition("~")[2].startswith(("linear", "factor", "hinge"))
                for name in self.start
            )
            return
        for parameter, covariate in config.pairs("test_relations"):
            is_categorical = covariate in config.names("categorical_covariates")
            kind, usual = ("categorical", "1,2") if is_categorical else ("continuous", "1,2,3")
            states = _split(config.section("valid_states").get(kind, usual))
            found = [self._add(parameter, covariate, state) for state in states]
            self.has_rivals |= len({names[0] for names in found if names}) > 1

    @property
    def categorical(self) -> list[str]:
        return [
            self._columns[name]
            for name in self._config.names("categorical_covariates")
            if name in self._used
        ]

    def blocks(self) -> list[dict[str, Any]]:
        scales = dict.fromkeys(self.effects.values())
        return [
            {"effects": [n for n, own in self.effects.items() if own == s], "scale": s}
            for s in scales
        ]

    def _add(self, parameter: str, covariate: str, state: str) -> list[str]:
        """Declares the effects of one state, and returns their names."""
        config = self._config
        is_categorical = covariate in config.names("categorical_covariates")
        if not is_categorical and covariate not in config.names("continuous_covariates"):
            config.fail(f"{covariate} is in neither list of covariates")
        if covariate not in self._columns:
            config.fail(
                f"$INPUT has no {covariate}. {suggestion(covariate, self._columns)}".rstrip(".")
            )
        function = config.function(parameter, covariate, int(config.number(state, "a state")))
        is_logit = parameter in config.names("logit")
        relation = f"{parameter}:{covariate}-{state.strip()}"
        if function is None:
            self.remarks.append(
                f"Left out: {relation} has code of your own. Write it under [forms]."
            )
            return []
        forms = _FORMS[function]
        if forms and is_categorical:
            if function != "linear":
                config.fail(f"{relation} is {function}, and {covariate} is categorical")
            forms = ["factor"]
        if is_logit and function in ("exponential", "power"):
            self.remarks.append(
                f"Left out: {relation}. On a logit covstep has no {function} term like PsN's."
            )
            return []
        target = self._target(parameter, is_logit)
        names = [f"{target}~{form}({self._columns[covariate]})" for form in forms]
        self.effects |= dict.fromkeys(names, "additive" if is_logit else "proportional")
        self._used |= {covariate} if names else set()
        return names

    def _target(self, parameter: str, adds: bool) -> str:
        """PsN changes TVCL. The effect is named for CL, if that comes to the same."""
        variables = self._translation.variables
        typical = f"TV{parameter}"
        if typical not in variables and parameter not in variables:
            self._config.fail(f"the model's likelihood does not rest on {typical} or {parameter}")
        if typical not in variables or parameter not in variables:
            return parameter if parameter in variables else typical
        is_same = _follows(self._translation, variables[parameter], variables[typical], adds)
        return parameter if is_same else typical


def _follows(translation: Translation, name: str, typical: str, adds: bool) -> bool:
    """Whether changing the typical value changes the parameter alike, and nothing else."""
    equations = translation.equations
    if typical in equations.without(name, typical).slice(translation.outputs).reads:
        return False
    lines = equations.without(typical).slice([name])
    known: Mapping[str, Any] = {
        read: np.float64(0.0 if read in translation.eta_comments else 1.0 if read == ONE else 0.7)
        for read in lines.reads
    }
    with np.errstate(all="ignore"):
        (values,) = lines.compiled()({**known, typical: np.array([0.4, 0.8])})
    low, high = np.broadcast_to(values, 2)
    return bool(np.isclose(high, low + 0.4 if adds else 2 * low))
