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
    Records,
    limit_candidates,
    listing,
    suggestion,
)
from covstep_nlmixr2.effects.forms import FORMS, Form
from covstep_nlmixr2.effects.terms import Slot, Term, estimable, positive_range

_NAME = re.compile(r"\s*([^~\s]+)\s*~\s*(\w+)\((.+)\)\s*")


@dataclass(frozen=True)
class Wish:
    """A parameter and covariate from a block, before the data says which forms apply."""

    block: Candidates
    parameter: str
    covariate: str
    forms: tuple[str, ...]
    by_name: bool = False


def read(blocks: Sequence[Candidates]) -> list[Wish]:
    limit_candidates(sum(len(b.parameters) * len(b.covariates) + len(b.effects) for b in blocks))
    found = []
    for block in blocks:
        if bool(block.covariates) != bool(block.parameters):
            raise InputError(
                "[[candidates]]: nlmixr2 needs `parameters` and `covariates` together, such as "
                'parameters = ["cl"] with covariates = ["WT"].'
            )
        pairs = product(block.parameters, block.covariates)
        found += [Wish(block, parameter, name, tuple(block.forms)) for parameter, name in pairs]
        for name in block.effects:
            if not (match := _NAME.fullmatch(name)):
                raise InputError(f"{name!r} is not an effect. Write it like 'cl~power(WT)'.")
            found.append(Wish(block, match[1], match[3], (match[2],), by_name=True))
    for form in (form for wish in found for form in wish.forms if form not in FORMS):
        raise InputError(f"[[candidates]]: there is no form {form!r}. {suggestion(form, FORMS)}")
    return found


@dataclass(frozen=True)
class Parameter:
    """Where effects enter one parameter. The two slots differ only if its eta is added to it."""

    factor: Slot
    other: Slot


def resolve(
    wanted: Sequence[Wish], records: Records, parameters: Mapping[str, Parameter]
) -> list[tuple[Wish, str, Form, str, tuple[Term, ...]]]:
    """Each effect's wish, name, form, reference as it is shown, and terms."""
    found = []
    for wish in wanted:
        parameter = parameters[wish.parameter]
        if not wish.block.forced:
            records.refuse_copy(wish.covariate, records.columns[wish.covariate])
        for form in _forms(wish, records):
            name = f"{wish.parameter}~{form.name}({wish.covariate})"
            reference, shown = _reference(wish, records, name)
            slot = parameter.factor if form.always_multiplies else parameter.other
            terms = tuple(
                _terms(
                    Term(name, slot, form, wish.covariate, reference, np.empty(0)), wish, records
                )
            )
            _check(terms, wish, records)
            found.append((wish, name, form, shown, terms))
    return found


def declare(
    wish: Wish,
    name: str,
    form: Form,
    shown: str,
    terms: Sequence[Term],
    spanned: Mapping[Slot, Sequence[Floats]],
) -> Effect:
    return wish.block.effect(
        name,
        repr((name, shown, [term.reference for term in terms], wish.block.fixed)),
        requires=[f"{wish.parameter}~{form.extends}({wish.covariate})"] if form.extends else [],
        group=f"{wish.parameter}~{wish.covariate.casefold()}" if form.is_shape else None,
        covariates=(wish.covariate,),
        target=wish.parameter,
        df=sum(term.fixed is None for term in estimable(terms, spanned)),
        reference=shown,
    )


def _forms(wish: Wish, records: Records) -> list[Form]:
    column, block = records.columns[wish.covariate], wish.block
    has_levels = column.levels is not None
    suited = [form for form in FORMS.values() if form.has_levels == has_levels]
    asked = [FORMS[name] for name in wish.forms if FORMS[name] in suited]
    # In a block of both kinds of covariate, the forms are meant for the continuous ones.
    mixed = not wish.by_name and any(records.columns[n].levels is None for n in block.covariates)
    if wish.forms and not asked and not (has_levels and mixed):
        if has_levels:
            raise InputError(f"{wish.covariate} is categorical, so its only form is factor.")
        raise InputError(f"To use {wish.covariate} as a factor, list it under `categorical`.")
    needed = (part for form in asked for part in (FORMS.get(form.extends or ""), form) if part)
    usable = (form for form in suited if not form.needs_positive or (column.values > 0).all())
    return list(dict.fromkeys(needed)) or [next(usable)]


def _reference(wish: Wish, records: Records, name: str) -> tuple[float, str]:
    given, levels = wish.block.reference, records.columns[wish.covariate].levels
    if levels is None:
        if isinstance(given, str):
            raise InputError(f"{name}: `reference` must be a number, not {given!r}.")
        value = records.typical(wish.covariate) if given is None else given
        return value, f"{value:.10g}"
    # A block that mixes both kinds of covariate means its number for the continuous ones.
    mixed = any(records.columns[other].levels is None for other in wish.block.covariates)
    if given is None or (mixed and not isinstance(given, str)):
        index = int(records.typical(wish.covariate))
        return index, levels[index]
    label = given if isinstance(given, str) else f"{given:.15g}"
    if label not in levels:
        raise InputError(f"{name}: there is no level {label!r}. {suggestion(label, levels)}")
    return levels.index(label), label


def _terms(like: Term, wish: Wish, records: Records) -> Iterator[Term]:
    column = records.columns[wish.covariate]
    term = replace(like, values=column.values, fixed=wish.block.fixed)
    if column.levels is None:
        yield replace(term, centred=wish.block.reference is None)
    for index, level in enumerate(column.levels or ()):
        if index != term.reference:
            yield replace(term, reference=index, level=level)


def _check(terms: Sequence[Term], wish: Wish, records: Records) -> None:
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
    if len(terms) > 1 or term.form.extends:
        raise InputError(f"{term.effect} has several coefficients, so it cannot be `fixed`.")
    low, high = positive_range(term.column()) if term.one_plus else (-math.inf, np.inf)
    if not low < term.fixed < high:
        raise InputError(
            f"{term.effect}: fixed = {term.fixed:g} makes the factor negative for some subjects. "
            f"It must lie between {low:.4g} and {high:.4g}."
        )
