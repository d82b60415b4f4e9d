"""From `[[candidates]]` blocks to named effects and their terms."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from covstep.adapter import (
    Candidates,
    Effect,
    Floats,
    InputError,
    Ints,
    OwnForm,
    Records,
    listing,
    suggestion,
)
from covstep_nlmixr2.effects.forms import FORMS, Form, with_own
from covstep_nlmixr2.effects.parameter import Parameter
from covstep_nlmixr2.effects.terms import Slot, Term, estimable, positive_range

_NAME = re.compile(r"\s*([^~]+?)\s*~\s*(\w+)\((.+)\)\s*")


@dataclass(frozen=True)
class EffectRequest:
    """A covariate from a block, before the data says which forms apply."""

    block: Candidates
    parameters: tuple[str, ...]
    """Several, if they share its coefficients."""
    covariate: str
    forms: tuple[Form, ...]
    by_name: bool = False
    """Whether it was listed under `effects`, and not made from `parameters` and `covariates`."""

    def name(self, form: str) -> str:
        return f"{'+'.join(self.parameters)}~{form}({self.covariate})"


def read(blocks: Sequence[Candidates], own: Mapping[str, OwnForm]) -> list[EffectRequest]:
    """The requests of all the blocks: one for each parameter, or shared set, and covariate."""
    requests = []
    known = with_own(own)

    def forms(names: Sequence[str]) -> tuple[Form, ...]:
        for name in (name for name in names if name not in known):
            raise InputError(
                f"[[candidates]]: there is no form {name!r}. {suggestion(name, known)}"
            )
        return tuple(known[name] for name in names)

    for block in blocks:
        if bool(block.covariates) != bool(block.parameters):
            raise InputError(
                "[[candidates]]: nlmixr2 needs `parameters` and `covariates` together, such as "
                'parameters = ["cl"] with covariates = ["WT"].'
            )
        parameter_sets = (
            [tuple(dict.fromkeys(block.parameters))]
            if block.shared
            else list(zip(block.parameters))
        )
        pairs = product(parameter_sets, block.covariates)
        requests += [
            EffectRequest(block, names, covariate, forms(block.forms)) for names, covariate in pairs
        ]
        for name in block.effects:
            inner = name[5:-1] if name.startswith("free(") and name.endswith(")") else name
            if not (match := _NAME.fullmatch(inner)):
                raise InputError(f"{name!r} is not an effect. Write it like 'cl~power(WT)'.")
            names = tuple(dict.fromkeys(map(str.strip, match[1].split("+"))))
            requests.append(EffectRequest(block, names, match[3], forms([match[2]]), by_name=True))
    return requests


@dataclass(frozen=True)
class Resolved:
    """One effect, with its form and reference settled by the data."""

    request: EffectRequest
    form: Form
    name: str
    reference: str
    """As it is shown."""
    terms: tuple[Term, ...]
    doubts: tuple[str, ...] = ()
    """Reasons why its test may not hold its level."""

    def take(self, rows: Ints) -> "Resolved":
        return replace(self, terms=tuple(term.take(rows) for term in self.terms))

    def declare(self, spanned: Mapping[Slot, Sequence[Floats]]) -> Effect:
        """The effect as the engine sees it. `spanned` is as for `estimable`."""
        request = self.request
        form = self.form
        own = self.form.own
        kept = {term.key for term in estimable(self.terms, spanned, strict=True)}
        if own and (aliased := {term.coefficient for term in self.terms if term.key not in kept}):
            raise InputError(
                f"{self.name}: {listing(sorted(map(str, aliased)))} cannot be estimated beside the "
                "form's other coefficients and the typical value. Write a number in its place."
            )
        frees = any(term.frees for term in self.terms)
        settings: list[object] = (
            [own.given.model_dump()] if own else [self.terms[0].null] if frees else []
        )
        references = [term.reference for term in self.terms]
        ways = [term.slot.way for term in self.terms]
        groups = (
            f"{'free ' * frees}{name}~{request.covariate.casefold()}" for name in request.parameters
        )
        return request.block.effect(
            self.name,
            repr((self.name, self.reference, references, request.block.fixed, ways, *settings)),
            requires=[request.name(form.extends)] if form.extends else [],
            group=None if form.extends else tuple(groups),
            covariates=(request.covariate,),
            target="+".join(request.parameters),
            df=len(kept) if request.block.fixed is None else 0,
            reference=self.reference,
        )


def resolve(
    wanted: Sequence[EffectRequest], records: Records, parameters: Mapping[str, Parameter]
) -> list[Resolved]:
    """The effects that the requests stand for on these records."""
    effects = []
    for request in wanted:
        if not request.block.forced:
            records.refuse_copy(request.covariate, records.columns[request.covariate])
        targets = [parameters[name] for name in request.parameters]
        for form in _forms(request, records, targets):
            name = request.name(form.name)
            reference, shown = _reference(request, form, records, name)
            slots = [owner.slot(form, request.block.scale) for owner in targets]
            if len({slot.multiplies for slot in slots}) > 1:
                raise InputError(
                    f"{name} would multiply one parameter and add to another, so they cannot "
                    "share a coefficient."
                )
            templates = (
                Term(name, slot, form, request.covariate, reference, np.empty(0)) for slot in slots
            )
            terms = tuple(term for one in templates for term in _terms(one, request, records))
            _check(terms, request, records)
            doubts = tuple(form.own.check(name, terms[0].values, reference)) if form.own else ()
            effects.append(
                Resolved(request, form, name, shown, terms, () if request.block.forced else doubts)
            )
    fixed = {t.place: (one, t) for one in effects for t in one.terms if t.fixed is not None}
    return [one if one.request.block.forced else _freeing(one, fixed) for one in effects]


def _freeing(
    effect: Resolved, fixed: Mapping[tuple[object, ...], tuple[Resolved, Term]]
) -> Resolved:
    """Turns a candidate in the place of a fixed coefficient into a test against that value."""
    pairs = [fixed[term.place] for term in effect.terms if term.place in fixed]
    if not pairs:
        return effect
    forced, first = pairs[0]
    name = f"free({effect.name})"
    settings = {(term.fixed, other.reference) for other, term in pairs}
    if len(pairs) < len(effect.terms) or len(settings) > 1:
        raise InputError(
            f"{name} needs all its parameters fixed at one value, with one `reference`."
        )
    if effect.request.block.reference is not None and effect.reference != forced.reference:
        raise InputError(f"{name} needs the `reference` of {forced.name}, {forced.reference}.")
    terms = (
        replace(first, effect=name, slot=term.slot, fixed=None, null=first.fixed or 0.0, frees=True)
        for term in effect.terms
    )
    return replace(effect, name=name, reference=forced.reference, terms=tuple(terms))


def _is_continuous(records: Records, name: str) -> bool:
    column = records.columns[name]
    return column.levels is None and not column.two_values()


def _forms(request: EffectRequest, records: Records, targets: Sequence[Parameter]) -> list[Form]:
    """The forms that apply to the request's covariate: those asked for, or its default."""
    column = records.columns[request.covariate]
    block = request.block
    # In a block of both kinds of covariate, the forms are meant for the continuous ones.
    mixed = not request.by_name and any(_is_continuous(records, name) for name in block.covariates)
    asked = [form for form in request.forms if form.has_levels == (column.levels is not None)]
    if column.levels is not None:
        has_numbers = any(records.columns[name].levels is None for name in block.covariates)
        if request.forms and not asked and (request.by_name or not has_numbers):
            raise InputError(f"{request.covariate} is categorical, so its only form is factor.")
        return [FORMS["factor"]]

    is_positive = (column.values > 0).all()
    if column.two_values():
        # Every form is then the same model, unless a factor would add where the others multiply.
        adds = block.scale is not None or all(owner.may_change_sign for owner in targets)
        if FORMS["factor"] in request.forms or (adds and (mixed or not asked)):
            return [FORMS["factor"]]
        asked = [form for form in asked if is_positive or not (mixed and form.needs_positive)]
    elif request.forms and not asked:
        raise InputError(f"To use {request.covariate} as a factor, list it under `categorical`.")
    if not asked:
        default = "power" if is_positive else "exponential"
        return [FORMS["linear" if block.scale in ("additive", "logit") else default]]
    needed = {p.name: p for form in asked for p in (FORMS.get(form.extends or ""), form) if p}
    return list(needed.values())


def _reference(
    request: EffectRequest, form: Form, records: Records, name: str
) -> tuple[float, str]:
    """The reference as a value or a level's code, and as it is shown."""
    given = request.block.reference
    column = records.columns[request.covariate]
    if (levels := column.levels) is None:
        if isinstance(given, str):
            raise InputError(f"{name}: `reference` must be a number, not {given!r}.")
        if (pair := column.two_values()) and given is not None and given not in pair:
            if any(_is_continuous(records, other) for other in request.block.covariates):
                given = None
            elif form.has_levels:
                raise InputError(f"{name}: `reference` must be {pair[0]:g} or {pair[1]:g}.")
        value = records.typical(request.covariate) if given is None else given
        return value, f"{value:.10g}"
    # A block that mixes both kinds of covariate means its number for the continuous ones.
    mixed = any(records.columns[other].levels is None for other in request.block.covariates)
    if given is None or (mixed and not isinstance(given, str)):
        index = int(records.typical(request.covariate))
        return index, levels[index]
    label = given if isinstance(given, str) else f"{given:.15g}"
    if label not in levels:
        raise InputError(f"{name}: there is no level {label!r}. {suggestion(label, levels)}")
    return levels.index(label), label


def _terms(template: Term, request: EffectRequest, records: Records) -> Iterator[Term]:
    """One term for each coefficient of the effect, in the slot of `template`."""
    column = records.columns[request.covariate]
    term = replace(template, values=column.values, fixed=request.block.fixed)
    centred = replace(term, centred=request.block.reference is None)
    if own := term.form.own:
        for name, given in own.given.coefficients.items():
            yield replace(
                centred, coefficient=name, null=given.start if given.null is None else given.null
            )
    elif not term.form.has_levels:
        yield centred
    else:
        numbers = {value: repr(value).removesuffix(".0") for value in column.two_values() or ()}
        levels: dict[float, str] = numbers or dict(enumerate(column.levels or ()))
        for value, level in levels.items():
            if value != term.reference:
                yield replace(term, reference=value, level=level, baseline=term.reference)


def _check(terms: Sequence[Term], request: EffectRequest, records: Records) -> None:
    """Refuses a form that the covariate's values, or a `fixed` coefficient, do not allow."""
    if not terms:
        return
    term = terms[0]
    if term.form.needs_positive:
        if len(rows := records.row_numbers[term.values <= 0]):
            raise InputError(
                f"{term.effect} needs {term.covariate} > 0, but it is not in rows {listing(rows)}. "
                "Use another form, or add the value to `missing_codes` if it means missing."
            )
        if term.reference <= 0:
            raise InputError(f"{term.effect} needs a `reference` above 0.")
    if term.fixed is None:
        return
    if term.form.own:
        raise InputError(f"{term.effect}: to fix a coefficient, write its number in the factor.")
    if len({other.key for other in terms}) > 1 or term.form.extends:
        raise InputError(f"{term.effect} has several coefficients, so it cannot be `fixed`.")
    low, high = positive_range(term.column()) if term.one_plus else (-math.inf, np.inf)
    if not low < term.fixed < high:
        raise InputError(
            f"{term.effect}: fixed = {term.fixed:g} makes the factor negative for some subjects. "
            f"It must lie between {low:.4g} and {high:.4g}."
        )
