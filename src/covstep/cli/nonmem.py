"""The keys of `[data]` from a NONMEM control stream's $INPUT and $DATA."""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from covstep.data.codes import USUAL_CODE
from covstep.data.expressions.syntax import Literal, Name, deparse
from covstep.data.plan_files import read_text
from covstep.data.table import Table
from covstep.errors import InputError
from covstep.plan import DataSection

_DATES = ("DATE", "DAT1", "DAT2", "DAT3")
_UNHONOURED = ("L2", "PCMT", "CALL", "CONT")
"""Data items that change what NONMEM fits, and that nlmixr2 lacks."""
_RESERVED = (*"ID L1 DV MDV TIME EVID AMT RATE SS II ADDL CMT".split(), *_DATES, *_UNHONOURED)
_NLMIXR2_ONLY = ("DUR", "CENS", "LIMIT", "DVID")
# Options of $DATA that do not change which records are read.
_HARMLESS = (
    "WIDE",
    "NOWIDE",
    "REWIND",
    "NOREWIND",
    "CHECKOUT",
    "NOOPEN",
    "LRECL",
    "BLANKOK",
    "NOFDATACSV",
)
# NONMEM compares a cell as text under these operators, and as a number under the next.
_AS_TEXT = {".EQ.": "==", "==": "==", "=": "==", ".NE.": "!=", "/=": "!="}
_AS_NUMBERS = {
    ".EQN.": "==", ".NEN.": "!=", ".LE.": "<=", ".LT.": "<", ".GE.": ">=", ".GT.": ">",
    "<=": "<=", "<": "<", ">=": ">=", ">": ">",
}  # fmt: skip
_HOLDS = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt,
    ">=": operator.ge,
}  # fmt: skip
_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_SYMBOLS = "|".join(map(re.escape, sorted(_AS_TEXT | _AS_NUMBERS, key=len, reverse=True)))
_VALUE = r"""'[^']*'|"[^"]*"|(?:(?!\.[A-Z]{2,4}\.)[^\s'"=<>()])+"""
_CONDITION = re.compile(rf"(\w+)\s*({_SYMBOLS}|\s)\s*({_VALUE})", re.IGNORECASE)
_EITHER = re.compile(r",|\.OR\.", re.IGNORECASE)
_OPTION = re.compile(
    r"""[\s,]*(?:(IGN\w*|ACC\w*)(?:\s*=\s*|\s*(?=[("'@#])|\s+)(\([^)]*\)|'.'|"."|\S)(?=[\s,]|$)"""
    r"""|([^\s=,(]+)(?:\s*=\s*(\S+))?|(\S))""",
    re.IGNORECASE,
)


def _number(text: str) -> float | None:
    try:
        return float(text.upper().replace("D", "E"))
    except ValueError:
        return None


@dataclass
class ControlStream:
    """What a control stream says of its data."""

    path: Path
    names: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    _labels: dict[str, str] = field(default_factory=dict)
    """By each name or synonym in $INPUT, the column's name here."""

    def _refuse(self, what: str, advice: str = "Write [data] by hand") -> NoReturn:
        raise InputError(f"{self.path}: covstep cannot honour {what}. {advice}.")

    def _record(self, name: str) -> str:
        """The text of every record of this name, without comments. Three letters name a record."""
        # Latin-1 reads any bytes, and only comments are likely to hold more than ASCII.
        text = re.sub(r";.*", "", read_text(self.path, "latin-1").removeprefix("\xef\xbb\xbf"))
        parts = re.split(r"(?m)^[ \t]*\$(\w+)", re.sub(r"&[ \t]*\n", "", text))[1:]
        labels = [label.upper().replace("INFILE", "DATA") for label in parts[::2]]
        if sum(label.startswith("PRO") for label in labels) > 1:
            self._refuse("several $PROBLEM records", "Keep one")
        own = [body for label, body in zip(labels, parts[1::2]) if label[:3] == name[:3]]
        if not own:
            raise InputError(f"{self.path} has no ${name} record.")
        return " ".join(own).strip()

    def _read_input(self) -> None:
        """Reads the columns' names, with their synonyms and DROP."""
        for item in re.split(r"[\s,]+", re.sub(r"\s*=\s*", "=", self._record("INPUT"))):
            sides = [side for side in item.split("=") if side.upper() not in ("DROP", "SKIP")]
            dropped = len(sides) <= item.count("=")
            name = next(
                (s.upper() for s in sides if s.upper() in _RESERVED), sides[0] if sides else ""
            )
            if name in _UNHONOURED and not dropped:
                self._refuse(f"{name} in $INPUT", f"If it does not matter, write {name}=DROP")
            if name.upper() in _NLMIXR2_ONLY and not dropped:
                meant = "named DUR_COLUMN, which it ignores" if name.upper() == "DUR" else "left so"
                self.remarks.append(
                    f"{name} has a meaning to nlmixr2 and none to NONMEM. It is {meant}."
                )
            special = name.upper() in (*_RESERVED, *_NLMIXR2_ONLY) and name not in _DATES
            if (dropped and special) or name.upper() == "DUR":
                name = f"{name.upper()}_COLUMN"
            self.names.append(name := "ID" if name == "L1" else name)
            self.dropped += [name] * dropped
            self._labels |= {side.upper(): name for side in sides}

    def section(self, path: Path | None, encoding: str) -> DataSection:
        """The `[data]` that reads the same records as NONMEM. `path` replaces the file of $DATA."""
        self._read_input()
        found = re.match(r"""("[^"]*"|'[^']*'|[^\s,]+)(.*)""", self._record("DATA"), re.DOTALL)
        if not found:
            self._refuse("a $DATA without a file")
        path = path or self.path.parent / found[1].strip("\"'").replace("\\", "/")
        comment = "#"
        lists: dict[str, list[str]] = {}
        for kind, value, other, setting, _ in _OPTION.findall(found[2].rstrip(", \n")):
            if value.startswith("(") and len(value) > 1:
                lists.setdefault(kind[:3].upper(), []).extend(_EITHER.split(value[1:-1]))
            elif kind.upper().startswith("IGN"):
                comment = value[len(value) // 2]
            elif not (other.upper() == "NULL" and setting in ("0", ".")) and not (
                len(other) > 2 and any(known.startswith(other.upper()) for known in _HARMLESS)
            ):
                self._refuse(f"{kind or other or 'a format'} in $DATA")
        if len(lists) > 1 or len(lists.get("ACC", [])) > 1:
            self._refuse("ACCEPT with other conditions", "Write them as IGNORE conditions")
        options = DataSection(path=path, names=self.names, comment=comment, encoding=encoding)
        table = Table.read(path, options)
        self.remarks.append("NONMEM reads an empty covariate as 0. Here it is missing.")
        ignore = [
            condition
            for kind, texts in lists.items()
            for text in texts
            for condition in self._condition(text.strip(), kind == "ACC", table)
        ]
        return options.model_copy(update={"ignore": ignore})

    def _condition(self, text: str, accepts: bool, table: Table) -> Iterator[str]:
        """One IGNORE or ACCEPT condition, as an R expression for `ignore`."""
        if not (found := _CONDITION.fullmatch(text)) or found[1].upper() not in self._labels:
            self._refuse(
                f"the condition {text!r}", "It must compare one column of $INPUT with one value"
            )
        name = self._labels[found[1].upper()]
        given = found[2].upper().strip() or "="
        value = found[3].strip("'\"")
        symbol = (_AS_TEXT | _AS_NUMBERS)[given]
        number = _number(value)
        symbol = _OPPOSITE[symbol] if accepts else symbol
        cells = set(table.cells(table.find(name)))
        if given in _AS_NUMBERS and number is None:
            self._refuse(f"the condition {text!r}", f"{value} is not a number")
        if given in _AS_TEXT and number is not None:
            for twin in (c for c in sorted(cells) if c != value and _number(c) == number):
                self._refuse(
                    f"{text}: it compares text, so NONMEM "
                    f"takes the file's {twin} for another value",
                    "Write .EQN. or .NEN. if they are meant to be equal",
                )
        column = deparse(Name(name))
        if value == ".":
            yield f"{'!' * (symbol == '!=')}is.na({column})"
            return
        parts = [f"{column} {symbol} {deparse(Literal(value if number is None else number))}"]

        def holds_for(cell: float) -> bool:
            return symbol == "!=" if given in _AS_TEXT else bool(_HOLDS[symbol](cell, number or 0))

        # To NONMEM an empty cell is 0, and -99 is a number like any other.
        if holds_for(0) and cells & {"", "."}:
            parts.append(f"is.na({column})")
        if holds_for(USUAL_CODE) and number != USUAL_CODE and USUAL_CODE in map(_number, cells):
            parts.append(f"{column} == {USUAL_CODE}")
        yield " | ".join(parts)
