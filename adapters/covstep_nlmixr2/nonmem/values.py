"""$THETA, $OMEGA and $SIGMA in every spelling, and the same records with other values in them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import lark
import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.nonmem.stream import Edit, Record, Span, Stream, fortran_number, is_short_for
from covstep_nlmixr2.solve.program import Tree

_INFINITE = 1_000_000
"""NONMEM takes a bound of this size for none."""
_DIGITS = 7
_MARGIN = 2 * 10.0 ** (1 - _DIGITS)
"""A relative distance that rounding cannot cross."""
_SCALES = ("FIXED", "SD", "STANDARD", "VARIANCE", "CORRELATION", "COVARIANCE", "CHOLESKY")
_STRUCTURES = ("BLOCK", "DIAGONAL", "SAME", "VALUES", "NAMES")
_SEARCH_OPTIONS = ("ABORT", "NOABORT", "NOABORTFIRST")


@dataclass
class _Item:
    """A number, or numbers in brackets, with the options that go with it."""

    numbers: list[float | None]
    """None where two commas leave one out."""
    number_spans: list[Span]
    span: Span
    keywords: set[str] = field(default_factory=set)
    copies: int = 1
    label: str = ""
    """As in CL=(0,1)."""


@dataclass(frozen=True)
class Theta:
    """One THETA."""

    value: float
    lower: float = -math.inf
    upper: float = math.inf
    fixed: bool = False
    comment: str = ""

    def at(self, value: float) -> "Theta":
        """With another value, kept off the bounds and off 0, where NONMEM starts none."""
        if self.fixed:
            return replace(self, value=value)
        margins = [_MARGIN * abs(b) if math.isfinite(b) else 0 for b in (self.lower, self.upper)]
        inside = min(max(value, self.lower + margins[0]), self.upper - margins[1])
        return replace(self, value=inside or math.copysign(1e-10, self.upper or -1))

    def text(self) -> str:
        if self.fixed:
            return f"{shown(self.value)} FIX"
        parts = [self.lower, self.value, self.upper][: 3 if math.isfinite(self.upper) else 2]
        return (
            shown(self.value) if parts == [-math.inf, self.value] else f"({_listed(parts, ', ')})"
        )


@dataclass(frozen=True)
class Block:
    """A block of OMEGA or SIGMA. Each entry of a diagonal record is a block of its own."""

    first: int
    """The number of its first ETA or EPS."""
    matrix: Floats
    fixed: bool
    comments: tuple[str, ...]
    position: int
    same_as: int | None = None
    """The `first` of the block whose values it shares."""

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + len(self.matrix))


def shown(value: float) -> str:
    return f"{value:.{_DIGITS}G}"


def _listed(values: Sequence[float], separator: str = " ") -> str:
    return separator.join(map(shown, values))


def positive_definite(matrix: Floats) -> Floats:
    """The matrix, with its diagonal raised a little if rounding has spoilt it or could."""
    if not (sds := np.sqrt(matrix.diagonal())).all():
        return matrix
    shortfall = 10 * _MARGIN - np.linalg.eigvalsh(matrix / np.outer(sds, sds))[0]
    return np.asarray(matrix + max(0.0, shortfall) * np.diag(matrix.diagonal()))


class Values:
    """The initial values of a stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.labelled: dict[str, Tree] = {}
        """What a name such as THETA(CL) stands for, where a record labels its values."""
        self.thetas: list[Theta] = []
        self._theta_items: list[_Item] = []
        self._block_items: dict[tuple[str, int], tuple[list[_Item], set[str]]] = {}
        for record in stream.named("THETA"):
            self._read_thetas(record)
        self.omega = self._blocks("OMEGA", "ETA")
        self.sigma = self._blocks("SIGMA", "EPS")

    # Reading.

    def _items(self, record: Record) -> tuple[list[_Item], dict[str, _Item | None], list[str]]:
        """A record's values; its BLOCK, SAME and so on, with their brackets; and their labels."""
        items: list[_Item] = []
        structure: dict[str, _Item | None] = {}
        labels: list[str] = []
        early = set[str]()
        last = ""
        for part in self._stream.parse(record.body, "values").children:
            kind = part.type if isinstance(part, lark.Token) else "group"
            if kind == "group" and last == "NAMES":
                labels += [str(token).upper() for token in part.children if token.type == "KEYWORD"]
            elif kind == "group" and last in _STRUCTURES:
                structure[last] = self._item(record, part)
            elif kind in ("group", "NUMBER"):
                items.append(self._item(record, part))
                items[-1].keywords |= early
                items[-1].label = items[-1].label or (last[:-1].strip() if "=" in last else "")
                early = set()
            elif kind == "REPEAT" and items:
                items[-1].copies = int(part[1:])
                items[-1].span = Span(items[-1].span.start, record.body.start + part.end_pos)
            elif kind == "KEYWORD":
                part = self._keyword(record, part)
                if part in _STRUCTURES:
                    structure[part] = None
                else:
                    (items[-1].keywords if items else early).add(part)
            last = "" if kind == "group" else str(part).upper()
        if values := structure.get("VALUES"):
            values.keywords |= early
        return items, structure, labels

    def _keyword(self, record: Record, token: lark.Token) -> str:
        words = [w for w in (*_SCALES, *_STRUCTURES, *_SEARCH_OPTIONS) if is_short_for(token, w)]
        if not words:
            position = record.body.start + (token.start_pos or 0)
            self._stream.refuse(position, f"{token} in ${record.name}")
        return words[0].replace("STANDARD", "SD")

    def _item(self, record: Record, part: "lark.Token | lark.Tree[lark.Token]") -> _Item:
        def span_of(found: "lark.Token | lark.tree.Meta") -> Span:
            return Span(*(record.body.start + (n or 0) for n in (found.start_pos, found.end_pos)))

        tokens = [part] if isinstance(part, lark.Token) else list(part.scan_values(bool))
        item = _Item([], [], span_of(part if isinstance(part, lark.Token) else part.meta))
        for before, token in zip([None, *tokens], tokens):
            if token.type == "NUMBER":
                number = fortran_number(token)
                item.numbers.append(
                    float(token.upper().split("INF")[0] + "inf") if number is None else number
                )
                item.number_spans.append(span_of(token))
            elif token.type == "KEYWORD":
                item.keywords.add(self._keyword(record, token))
            elif token.type == "LABEL":
                item.label = token[:-1].strip().upper()
            elif before is None or before.type == "COMMA":
                item.numbers.append(None)
        return item

    def _comment(self, item: _Item, others: Sequence[_Item]) -> str:
        """The comment on the item's line, if no other item stands between."""
        end = self._stream.line_around(item.span.end).end
        is_last = not any(item.span.end <= other.span.start < end for other in others)
        comment = self._stream.text[item.span.end : end].partition(";")[2] if is_last else ""
        return (
            " ".join("".join(filter(str.isprintable, comment.replace("\t", " "))).split())
            or item.label
        )

    def _label(self, array: str, label: str, number: int) -> None:
        if label:
            self.labelled[f"{array}({label})"] = f"{array}({number})"

    def _read_thetas(self, record: Record) -> None:
        items, _, labels = self._items(record)
        for label, number in zip(labels, range(len(self.thetas) + 1, 10_000)):
            self._label("THETA", label, number)
        for item in items:
            if item.label in ("NUMBERPOINTS", "NUMPOINTS", "NUMBERPTS", "NUMPTS"):
                continue
            self._label("THETA", item.label, len(self.thetas) + 1)
            self.thetas += [self._theta(item, self._comment(item, items))] * item.copies
            self._theta_items.append(item)

    def _theta(self, item: _Item, comment: str) -> Theta:
        numbers = [None, *item.numbers] if len(item.numbers) == 1 else item.numbers
        if not 2 <= len(numbers) <= 3:
            self._stream.fail(item.span.start, "a THETA has one, two or three numbers")
        low, value, high = [*numbers, None][:3]
        lower = -math.inf if low is None or low <= -_INFINITE else low
        upper = math.inf if high is None or high >= _INFINITE else high
        value = (lower + upper) / 2 if value is None else value
        fixed = "FIXED" in item.keywords or lower == upper
        if not math.isfinite(value) or not (fixed or lower <= value <= upper):
            self._stream.fail(item.span.start, "a THETA needs an initial value within its bounds")
        theta = Theta(value, lower, upper, fixed, comment)
        return theta.at(value) if value in (lower, upper) else theta

    def _blocks(self, name: str, array: str) -> list[Block]:
        blocks: list[Block] = []
        for record in self._stream.named(name):
            items, structure, labels = self._items(record)
            first = sum(len(block.matrix) for block in blocks) + 1
            if "SAME" in structure:
                blocks += self._repeated(record, blocks, _count(structure["SAME"]))
                continue
            if "BLOCK" in structure:
                size = _count(structure["BLOCK"])
                own = [values] if (values := structure.get("VALUES")) else items
                if values:
                    values.keywords.add("VALUES")
                    values.keywords.update(*(item.keywords for item in items))
                    start = self._stream.text.upper().rfind("VAL", 0, values.span.start)
                    values.span = Span(start, values.span.end)
                labels = labels or [item.label for item in items if item.label]
                blocks.append(self._block(name, first, size, own, items, record))
            else:
                labels = labels or [item.label for item in items for _ in _entries([item])]
                for item in items:
                    for place, value in enumerate(_entries([item])):
                        single = replace(item, numbers=[value], copies=1)
                        number = sum(len(block.matrix) for block in blocks) + 1
                        blocks.append(self._block(name, number, 1, [single], items, record))
                        self._block_items[name, number] = [item] * (not place), {"DIAGONAL"}
            for number, label in enumerate(labels, first):
                self._label(array, label, number)
        return blocks

    def _repeated(self, record: Record, earlier: list[Block], count: int) -> Iterator[Block]:
        if not earlier:
            self._stream.fail(record.start, "SAME has no block before it")
        last = earlier[-1]
        for copy in range(1, count + 1):
            first = last.first + copy * len(last.matrix)
            yield replace(
                last, first=first, position=record.start, same_as=last.same_as or last.first
            )

    def _block(
        self,
        name: str,
        first: int,
        size: int,
        own: list[_Item],
        all_items: list[_Item],
        record: Record,
    ) -> Block:
        keywords = set[str]().union(*(item.keywords for item in own))
        rows, columns = np.tril_indices(size)
        entries = _entries(own)
        if "VALUES" in keywords and len(entries) == 2:
            entries = np.where(rows == columns, *entries).tolist()
        if len(entries) != len(rows):
            self._stream.fail(
                record.start, f"BLOCK({size}) needs {len(rows)} values, not {len(entries)}"
            )
        triangle = np.zeros((size, size))
        triangle[rows, columns] = entries
        matrix = _covariance(triangle, keywords)
        is_zero = not matrix.any() and "FIXED" in keywords
        if not is_zero and not np.linalg.eigvalsh(matrix)[0] > -1e-5 * matrix.max() < 0:
            self._stream.fail(
                record.start, f"this ${name} is not positive definite, or is 0 without FIX"
            )
        comments = [self._comment(item, all_items) for item in own for _ in _entries([item])]
        diagonal = np.flatnonzero((rows == columns) & (len(comments) == len(rows)))
        self._block_items[name, first] = own, keywords
        own_comments = tuple(comments[i] for i in diagonal) or ("",) * size
        return Block(
            first, positive_definite(matrix), "FIXED" in keywords, own_comments, record.start
        )

    # Writing.

    def theta_edits(self, values: Sequence[float]) -> Iterator[Edit]:
        """The edits that make these the initial values."""
        pairs = iter(zip(self.thetas, values))
        for item in self._theta_items:
            own = [next(pairs) for _ in range(item.copies)]
            theta, value = own[0]
            if all(old.value == new for old, new in own):
                continue
            if item.copies > 1 or None in item.numbers:
                yield item.span, " ".join(old.at(new).text() for old, new in own)
            else:
                yield item.number_spans[:2][-1], shown(theta.at(value).value)

    def block_edits(self, name: str, matrix: Floats) -> Iterator[Edit]:
        """The edits that put this whole OMEGA or SIGMA into its records, on each one's scale."""
        for block in self.omega if name == "OMEGA" else self.sigma:
            if block.fixed or block.same_as:
                continue
            items, keywords = self._block_items[name, block.first]
            if "DIAGONAL" in keywords:
                own = matrix.diagonal()[block.first - 1 :][: len(_entries(items))]
                entries = np.sqrt(own) if items and "SD" in items[0].keywords else own
            else:
                places = np.array(block.numbers) - 1
                triangle = _as_written(positive_definite(matrix[np.ix_(places, places)]), keywords)
                entries = triangle[np.tril_indices(len(triangle))]
            yield from _entry_edits(items, entries.tolist())


def _count(brackets: _Item | None) -> int:
    """The n of BLOCK(n) or SAME(n)."""
    return int(brackets.numbers[0] or 1) if brackets and brackets.numbers else 1


def _entries(items: Sequence[_Item]) -> list[float]:
    return [n for item in items for n in item.numbers * item.copies if n is not None]


def _entry_edits(items: Sequence[_Item], entries: list[float]) -> Iterator[Edit]:
    """Each number is replaced where it stands, unless it stood for several."""
    for item in items:
        count = len(entries) if "VALUES" in item.keywords else len(_entries([item]))
        own = entries[:count]
        entries = entries[count:]
        if item.copies == 1 and "VALUES" not in item.keywords:
            yield from zip(item.number_spans, map(shown, own))
        else:
            options = " ".join(sorted(item.keywords - {"VALUES"}))
            texts = (f"({shown(value)} {options})" if options else shown(value) for value in own)
            yield item.span, "\n ".join(texts)


def _covariance(triangle: Floats, keywords: set[str]) -> Floats:
    """From a block's lower triangle, on the scale that its options name."""
    if "CHOLESKY" in keywords:
        return triangle @ triangle.T
    variances = triangle.diagonal() ** (2 if "SD" in keywords else 1)
    below = np.tril(triangle, -1)
    if "CORRELATION" in keywords:
        below = below * np.sqrt(np.abs(np.outer(variances, variances)))
    return np.asarray(below + below.T + np.diag(variances))


def _as_written(matrix: Floats, keywords: set[str]) -> Floats:
    """The reverse of `_covariance`."""
    if "CHOLESKY" in keywords:
        return np.asarray(np.linalg.cholesky(matrix), dtype=float)
    sds = np.sqrt(matrix.diagonal())
    triangle = np.tril(matrix / np.outer(sds, sds) if "CORRELATION" in keywords else matrix)
    np.fill_diagonal(triangle, sds if "SD" in keywords else sds**2)
    return triangle
