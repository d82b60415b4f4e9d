"""From `[[candidates]]` blocks to named effects and their terms."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from covstep.adapter import (
    Candidates,
    Effect,
    InputError,
    Records,
    limit_candidates,
    listing,
    suggestion,
)
from covstep_nlmixr2.terms import Slot, Term, estimable, multiplies, positive_range

FORMS = ("power", "exponential", "linear", "hinge", "factor")
_NAME = re.compile(r"\s*([^~\s]+)\s*~\s*(\w+)\((.+)\)\s*")


@dataclass(frozen=True)
class Wish:
    """A parameter and covariate from a block, before the data says which forms apply."""

    block: Candidates
    parameter: str
    covariate: str
    forms: tuple[str, ...]
    by_name: bool = False


def wishes(blocks: Sequence[Candidates]) -> list[Wish]:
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


def declare(
    wanted: Sequence[Wish], records: Records, slots: Mapping[str, Slot]
) -> tuple[list[Effect], dict[str, tuple[Term, ...]]]:
    effects: list[Effect] = []
    terms: dict[str, tuple[Term, ...]] = {}
    for wish in wanted:
        for form in _forms(wish, records):
            name = f"{wish.parameter}~{form}({wish.covariate})"
            reference, shown = _reference(wish, records, name)
            terms[name] = tuple(_terms(wish, form, name, reference, records))
            _check(terms[name], slots[wish.parameter], wish, records)
            linear = f"{wish.parameter}~linear({wish.covariate})"
            is_shape = form in ("linear", "power", "exponential")
            effects.append(
                wish.block.effect(
                    name,
                    repr((name, reference, wish.block.fixed)),
                    requires=[linear] if form == "hinge" else [],
                    group=f"{wish.parameter}~{wish.covariate}" if is_shape else None,
                    covariates=(wish.covariate,),
                    target=wish.parameter,
                    df=sum(term.fixed is None for term in estimable(terms[name], slots)),
                    reference=shown,
                )
            )
    return effects, terms


def _forms(wish: Wish, records: Records) -> list[str]:
    column = records.columns[wish.covariate]
    if column.levels is not None:
        if wish.by_name and wish.forms != ("factor",):
            raise InputError(f"{wish.covariate} is categorical, so its only form is factor.")
        return ["factor"]
    forms = [form for form in wish.forms if form != "factor"]
    if wish.forms and not forms:
        raise InputError(f"To use {wish.covariate} as a factor, list it under `categorical`.")
    if "hinge" in forms and "linear" not in forms:
        forms.insert(forms.index("hinge"), "linear")
    return forms or ["power" if (column.values > 0).all() else "exponential"]


def _reference(wish: Wish, records: Records, name: str) -> tuple[float, str]:
    given, levels = wish.block.reference, records.columns[wish.covariate].levels
    if levels is None:
        if isinstance(given, str):
            raise InputError(f"{name}: `reference` must be a number, not {given!r}.")
        value = records.typical(wish.covariate) if given is None else given
        return value, f"{value:.10g}"
    # A block that mixes both kinds of covariate means its number for the continuous ones.
    mixed = any(records.columns[other].levels is None for other in wish.block.covariates)
    if given is None or mixed:
        index = int(records.typical(wish.covariate))
        return index, levels[index]
    label = given if isinstance(given, str) else f"{given:.15g}"
    if label not in levels:
        raise InputError(f"{name}: there is no level {label!r}. {suggestion(label, levels)}")
    return levels.index(label), label


def _terms(wish: Wish, form: str, name: str, reference: float, records: Records) -> Iterator[Term]:
    column = records.columns[wish.covariate]
    head = (name, wish.parameter, form, wish.covariate)
    if column.levels is None:
        yield Term(*head, reference, column.values, fixed=wish.block.fixed)
    for index, level in enumerate(column.levels or ()):
        if index != reference:
            yield Term(*head, index, column.values, level, wish.block.fixed)


def _check(terms: Sequence[Term], slot: Slot, wish: Wish, records: Records) -> None:
    if not terms:
        return
    term = terms[0]
    if term.form == "power":
        if len(rows := records.row_numbers[term.values <= 0]):
            raise InputError(
                f"{term.effect} needs {term.covariate} > 0, but it is not in rows {listing(rows)}. "
                "Use another form, or add the value to `missing_codes` if it means missing."
            )
        if term.reference <= 0:
            raise InputError(f"{term.effect} needs a `reference` above 0.")
    if term.fixed is None:
        return
    if len(terms) > 1 or "hinge" in wish.forms:
        raise InputError(f"{term.effect} has several coefficients, so it cannot be `fixed`.")
    low, high = positive_range(term.column()) if multiplies(term, slot) else (-math.inf, np.inf)
    if not low < term.fixed < high:
        raise InputError(
            f"{term.effect}: fixed = {term.fixed:g} makes the factor negative for some subjects. "
            f"It must lie between {low:.4g} and {high:.4g}."
        )
