"""A control stream's text and its records, with the place of everything that is read from it."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import lark

from covstep.adapter import InputError

_HONOURED = (
    "PROBLEM INPUT DATA SUBROUTINES MODEL PK DES ERROR PRED THETA OMEGA SIGMA ESTIMATION "
    "ABBREVIATED SIMULATION"
).split()
_HARMLESS = (
    "COVARIANCE TABLE SCATTERPLOT SIZES WARNINGS TOL NONPARAMETRIC ETAS PHIS CHAIN ANNEAL"
).split()
"""Records that have no bearing on the likelihood."""
_OTHER_SPELLINGS = {
    "INFILE": "DATA", "SUBS": "SUBROUTINES", "THTA": "THETA", "ESTM": "ESTIMATION",
    "ESTIMATE": "ESTIMATION", "SIML": "SIMULATION", "SIMULATE": "SIMULATION",
    "COVR": "COVARIANCE",
}  # fmt: skip
_STARTS = {"records": ["options", "conditions", "values"], "code": ["block", "expression"]}
_RECORD = re.compile(r"^[ \t\ufeff]*\$([A-Za-z]+)", re.MULTILINE)


class Span(NamedTuple):
    """A stretch of a stream's text."""

    start: int
    end: int


Edit = tuple[Span, str]
"""A stretch, and the text to put in its place."""


@dataclass(frozen=True)
class Record:
    """From one $ to the next."""

    name: str
    """In full and in capitals, however it was written."""
    start: int
    body: Span


@dataclass(frozen=True)
class Option:
    """Such as NOABORT, METHOD=1 or IGNORE=(ID.EQ.2). Brackets with no name have the name ""."""

    name: str
    value: str | None
    span: Span

    def is_short_for(self, word: str, letters: int = 3) -> bool:
        return is_short_for(self.name, word, letters)

    @property
    def value_span(self) -> Span:
        return Span(self.span.end - len(self.value or ""), self.span.end)


def is_short_for(given: str, word: str, letters: int = 3) -> bool:
    """Whether `given` is the word, or at least so many of its first letters."""
    return len(given) >= min(letters, len(word)) and word.startswith(given.upper())


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def fortran_number(text: str) -> float | None:
    """The number that NONMEM reads, or None. D may stand for E."""
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([EeDd][-+]?\d+)?", text, re.ASCII):
        return None
    return float(text.upper().replace("D", "E"))


@cache
def parser(grammar: str) -> lark.Lark:
    text = (files(__package__) / "grammars" / f"{grammar}.lark").read_text()
    return lark.Lark(text, parser="lalr", start=_STARTS[grammar], propagate_positions=True)


def _full_name(given: str) -> str:
    names = {name: name for name in (*_HONOURED, *_HARMLESS)} | _OTHER_SPELLINGS
    known = (name for word, name in names.items() if is_short_for(given, word))
    return "INFN" if given.upper() == "INFN" else next(known, given.upper())


@dataclass(frozen=True)
class Stream:
    """A control stream."""

    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> "Stream":
        """Bytes that are not UTF-8, as in an old comment, are kept to be written back."""
        try:
            return cls(path, path.read_bytes().decode("utf-8", "surrogateescape"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    def as_bytes(self) -> bytes:
        return self.text.encode("utf-8", "surrogateescape")

    def edited(self, edits: Iterable[Edit]) -> "Stream":
        """The stream after edits that do not overlap. New lines end as the stream's own do."""
        text = self.text
        newline = "\r\n" if "\r\n" in text else "\n"
        for (start, end), new in sorted(edits, key=lambda edit: edit[0])[::-1]:
            text = text[:start] + re.sub(r"\r?\n", newline, new) + text[end:]
        return replace(self, text=text)

    def commenting_out(self, record: Record) -> Edit:
        text = self.text[record.start : record.body.end]
        return Span(record.start, record.body.end), re.sub(r"(?m)^(?=[ \t]*[^;\s])", "; ", text)

    def line_around(self, position: int) -> Span:
        """The line that holds this position, without its line break."""
        start = self.text.rfind("\n", 0, position) + 1
        rest = re.compile(r"[^\r\n]*").match(self.text, position)
        return Span(start, rest.end() if rest else position)

    def where(self, position: int) -> str:
        line = self.text.count("\n", 0, position) + 1
        return f"{self.path}, line {line}"

    def fail(self, position: int, problem: str) -> NoReturn:
        """For what NONMEM would not take either."""
        raise InputError(f"{self.where(position)}: {problem}.")

    def refuse(self, position: int, what: str, advice: str = "") -> NoReturn:
        """For what NONMEM would take, and covstep cannot."""
        self.fail(position, f"covstep cannot honour {what}" + (advice and f". {advice}"))

    @cached_property
    def _every_record(self) -> list[Record]:
        found = list(_RECORD.finditer(self.text))
        if not found:
            raise InputError(f"{self.path} is no control stream: no line begins with a $.")
        ends = [match.start() for match in found[1:]] + [len(self.text)]
        return [
            Record(_full_name(match[1]), match.start(1) - 1, Span(match.end(), end))
            for match, end in zip(found, ends)
        ]

    @cached_property
    def later_problems(self) -> list[Record]:
        """The records from a second $PROBLEM on, which can only simulate or make tables."""
        problems = [n for n, record in enumerate(self._every_record) if record.name == "PROBLEM"]
        later = self._every_record[problems[1] :] if problems[1:] else []
        if any(record.name == "ESTIMATION" for record in later):
            self.refuse(later[0].start, "a second $PROBLEM that estimates", "Keep one of them")
        return later

    @cached_property
    def records(self) -> list[Record]:
        """Those of the first problem."""
        return self._every_record[: len(self._every_record) - len(self.later_problems)]

    def named(self, name: str) -> list[Record]:
        return [record for record in self.records if record.name == name]

    def required(self, name: str) -> list[Record]:
        if not (records := self.named(name)):
            raise InputError(f"{self.path} has no ${name} record.")
        return records

    def refuse_other_records(self) -> None:
        """Refuses a record that would change the likelihood, or that is not known not to."""
        for record in self.records:
            if record.name not in (*_HONOURED, *_HARMLESS):
                self.refuse(record.start, f"${record.name}")
            if record.name == "SIMULATION":
                self.refuse(record.start, "$SIMULATION, which replaces the data", "Remove it")

    def parse(self, span: Span, start: str) -> Any:
        """A stretch by the grammar's rule `start`. Positions in the tree count from the stretch."""
        text = self.text[span.start : span.end]
        is_code = start in _STARTS["code"]
        if is_code:
            text = re.sub("[a-z]+", lambda word: word[0].upper(), text)
        try:
            grammar = parser("code" if is_code else "records")
            return grammar.parse(text + "\n" * (start == "block"), start)
        except lark.UnexpectedInput as error:
            position = min(span.start + (error.pos_in_stream or 0), span.end)
            is_unfinished = getattr(getattr(error, "token", None), "type", "") == "$END"
            if is_unfinished:
                self.fail(
                    position, "the record ends too early. Look for a missing ENDIF or bracket"
                )
            line = self.text[slice(*self.line_around(position))].partition(";")[0].strip()
            self.fail(position, f"covstep cannot read {line!r}")

    def options(self, name: str, with_values: Collection[str] = ()) -> list[Option]:
        """The options of all records of this name. Those `with_values` may leave out their =."""
        return [o for record in self.named(name) for o in self.options_of(record, with_values)]

    def options_of(self, record: Record, with_values: Collection[str] = ()) -> list[Option]:
        options: list[Option] = []
        is_awaited = False
        for token in self.parse(record.body, "options").children:
            start = record.body.start + token.start_pos
            end = record.body.start + token.end_pos
            last = options[-1] if options and options[-1].value is None else None
            if token.type == "EQUALS":
                is_awaited = True
                continue
            takes_value = last and any(map(last.is_short_for, with_values))
            if last and (is_awaited or takes_value or token.type == "BRACKETED"):
                options[-1] = Option(last.name, str(token), Span(last.span.start, end))
            elif token.type == "BRACKETED":
                options.append(Option("", str(token), Span(start, end)))
            else:
                options.append(Option(str(token), None, Span(start, end)))
            is_awaited = False
        return options
