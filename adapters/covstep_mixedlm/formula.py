"""lme4's formula notation. formulaic expands the terms; the bars are read here."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

from covstep.adapter import InputError, split_names
from covstep_mixedlm.factors import Factor, column_factor, expression_factor

_PARSER = DefaultFormulaParser(include_intercept=False)
_PATSY_QUOTE = re.compile(r"""\bQ\(\s*(["'])(.*?)\1\s*\)""")

Term = tuple[Factor, ...]
"""A product of factors. The empty one is the intercept."""


def term_key(term: Term) -> frozenset[str]:
    return frozenset(factor.key for factor in term)


def term_text(term: Term) -> str:
    return ":".join(factor.text for factor in term) or "1"


@dataclass(frozen=True)
class RandomBlock:
    """Random effects that are free to correlate."""

    terms: tuple[Term, ...]
    group: tuple[str, ...]


@dataclass(frozen=True)
class Formula:
    response: Factor
    fixed: tuple[Term, ...]
    offsets: tuple[Factor, ...]
    random: tuple[RandomBlock, ...]
    pieces: tuple[str, str, str]
    """The response, fixed and random parts as they were written."""

    def text(self, more: tuple[str, ...] = ()) -> str:
        response, fixed, random = self.pieces
        return f"{response} ~ " + " + ".join(filter(None, [fixed, *more, random]))

    def covariates(self) -> list[str]:
        terms = [*self.fixed, self.offsets, *(t for block in self.random for t in block.terms)]
        return [name for term in terms for factor in term for name in factor.columns]


def parse_terms(text: str, intercept: bool = False) -> tuple[Term, ...]:
    """The terms of `text`, lower orders first."""
    source = _PATSY_QUOTE.sub(r"`\2`", text)
    try:
        parsed = _PARSER.get_terms(f"1 + {source}" if intercept else source)
        terms = [[f for f in term.factors if f.expr != "1"] for term in parsed.root]
    except (FormulaicError, SyntaxError, AttributeError, TypeError) as error:
        cause = str(error).partition("\n")[0] if isinstance(error, FormulaicError) else ""
        raise InputError(
            f"{text!r} is not a column or a formula term. {cause} "
            "Inside a formula, put a name with spaces or symbols in backticks."
        ) from None
    return tuple(
        tuple(
            (column_factor if f.eval_method.value == "lookup" else expression_factor)(f.expr)
            for f in factors
        )
        for factors in sorted(terms, key=len)
    )


def parse_formula(text: str) -> Formula:
    sides = split_names(text, "~")
    if len(sides) != 2:
        raise InputError(f"The formula {text!r} must read: response ~ terms + (terms | group).")
    parts = [part for piece in split_names(sides[1], "+") for part in _detach(piece)]
    bars = [part for part in parts if _is_bar(part)]
    if not bars:
        raise InputError(f"The formula {text!r} has no random effects. Add one, such as (1 | id).")
    fixed_text = " + ".join(part for part in parts if part not in bars).replace(" + -", " -")
    terms = parse_terms(fixed_text or "1", intercept=True)
    offsets = [term for term in terms if len(term) == 1 and term[0].text.startswith("offset(")]
    response = _PATSY_QUOTE.sub(r"`\2`", sides[0])
    return Formula(
        expression_factor(response),
        tuple(term for term in terms if term not in offsets),
        tuple(term[0] for term in offsets),
        tuple(block for bar in bars for block in _blocks(bar)),
        (sides[0], fixed_text, " + ".join(bars)),
    )


def _is_bar(part: str) -> bool:
    return part[0] + part[-1] == "()" and len(split_names(part[1:-1], "|")) > 1


def _detach(piece: str) -> list[str]:
    """`(1 | g) - 1` is a random term, and then a change to the fixed ones."""
    first, *rest = split_names(piece, "-") or [piece]
    return [first, *(f"- {part}" for part in rest)] if _is_bar(first) else [piece]


def _blocks(bar: str) -> Iterator[RandomBlock]:
    independent = len(split_names(bar[1:-1], "||")) == 2
    sides = split_names(bar[1:-1], "|")
    if len(sides) != 2 or not (terms := parse_terms(sides[0], intercept=True)):
        raise InputError(f"The random term {bar} must read: (terms | group).")
    for group in parse_terms(sides[1]):
        if not group or any(len(factor.columns) != 1 or not factor.is_label for factor in group):
            raise InputError(f"In {bar} the group must be a column, or columns joined by : or /.")
        names = tuple(factor.columns[0] for factor in group)
        for block in [(term,) for term in terms] if independent else [terms]:
            yield RandomBlock(block, names)
