"""A form that the plan defines: a factor in x, m and named coefficients."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from covstep.adapter import Column, Floats, InputError, OwnForm, Table, listing
from covstep.adapter.toolkit import Call, Expression, Name, Node, deparse, parse, rebuilt

# What rxode2 and its symbolic engine both know.
_FUNCTIONS = ("exp", "log", "sqrt", "abs", "ifelse")
_OPERATORS = ("+", "-", "*", "/", "^", "<", "<=", ">", ">=", "==", "!=", "&", "|")
_DOUBT = "so the test's level is uncertain"
_STEP = 1e-6


@dataclass(frozen=True)
class Factor:
    """One `[forms.NAME]` table, checked."""

    expression: Expression
    given: OwnForm

    @classmethod
    def read(cls, name: str, given: OwnForm) -> "Factor":
        names = list(given.coefficients)
        try:
            if not name.isidentifier() or not name.isascii():
                raise InputError("its name must be one plain word.")
            if len({n.casefold() for n in ("x", "m", *names)}) < len(names) + 2:
                raise InputError("each coefficient needs a name of its own, and not x or m.")
            table = Table.from_frame(pd.DataFrame(0.0, [0], ["x", "m", *names]), "The form")
            expression = Expression.bind(parse(given.factor), table)
            _refuse_unsupported(expression.tree)
            if unused := [n for n in ("x", *names) if n not in expression.columns]:
                raise InputError(f"its factor does not use {listing(unused)}.")
        except InputError as error:
            raise InputError(f"[forms.{name}]: {error}") from None
        return cls(expression, given)

    def _setting(self, key: str) -> Floats:
        """Each coefficient's "start", "lower", "upper" or "null". An absent null is its start."""
        own = self.given.coefficients.values()
        return np.array([c.start if getattr(c, key) is None else getattr(c, key) for c in own])

    @property
    def trial_values(self) -> Floats:
        """Coefficients a little off their starts, where a 0 or a 1 cannot hide one of them."""
        start = self._setting("start")
        step = 0.0731 * self._sizes
        up = self._setting("upper") - start
        down = start - self._setting("lower")
        return start + np.where(up >= down, np.minimum(step, up / 2), -np.minimum(step, down / 2))

    @property
    def _sizes(self) -> Floats:
        """A natural size for each coefficient."""
        return np.where(self._setting("start"), np.abs(self._setting("start")), 1.0)

    def at(self, x: Floats, m: float, points: Floats) -> Floats:
        """The factor by (point, x), where each row of `points` is a set of coefficients."""
        values = {"x": np.tile(x, len(points)), "m": np.full(len(x) * len(points), m)}
        values |= dict(zip(self.given.coefficients, points.T.repeat(len(x), axis=1)))
        found = self.expression.evaluate({name: Column(v) for name, v in values.items()})
        return found.values.reshape(len(points), -1)

    def log(self, x: Floats, m: float, coefficients: Floats) -> tuple[Floats, Floats]:
        """The factor's log by x, and its slopes by (coefficient, x).

        The finite differences stay within the bounds.
        """
        moves = np.diag(_STEP * self._sizes)
        up = np.minimum(coefficients + moves, self._setting("upper"))
        down = np.maximum(coefficients - moves, self._setting("lower"))
        with np.errstate(all="ignore"):
            logs = np.log(self.at(x, m, np.vstack([coefficients, up, down])))
        return logs[0], np.subtract(*np.split(logs[1:], 2)) / (up - down).diagonal()[:, None]

    def check(self, effect: str, x: Floats, m: float) -> Iterator[str]:
        """Refuse a factor that could not be tested, and yield doubts about the test's level."""
        x = np.unique(x)
        null = self._setting("null")
        own = self.given.coefficients
        if not np.isfinite(np.vstack(self.log(x, m, self._setting("start")))).all():
            raise InputError(
                f"{effect}: at its starts the factor is not positive for every record."
            )
        moved = np.where(np.eye(len(null)), self.trial_values, null)
        at_null, *others = np.abs(self.at(x, m, np.vstack([null, moved])) - 1).max(axis=1) < 1e-9
        idle = [name for name, is_one in zip(own, others) if is_one]
        if not at_null or any(c.null is None and n not in idle for n, c in own.items()):
            raise InputError(
                f"{effect}: the factor is not 1 for every record at the `null` values, so the "
                "model without it would not be nested in the model with it. Correct them."
            )
        if idle:
            yield f"{effect}: where the factor is 1, {listing(idle)} has no meaning, {_DOUBT}."
        if edge := [n for n, c in own.items() if c.null in (c.lower, c.upper)]:
            yield f"{effect}: the null of {listing(edge)} is on its bound, {_DOUBT}."

    def in_r(self, thetas: Mapping[str, str]) -> str:
        """The factor as R code, with the names in `thetas` for its coefficients."""

        def named(node: Node) -> Node:
            return (
                Name(thetas.get(node.text, node.text))
                if isinstance(node, Name)
                else rebuilt(node, named)
            )

        return f"({deparse(named(self.expression.tree))})"


def _refuse_unsupported(node: Node) -> Node:
    """Refuses any function or operator that nlmixr2 could not differentiate."""
    used = [symbol for symbol, _ in getattr(node, "rest", ()) if symbol not in _OPERATORS]
    if isinstance(node, Call) and (
        node.function not in (*_FUNCTIONS, "(", "-") or node.named or len(node.arguments) == 2
    ):
        used = [node.function]
    if used:
        raise InputError(
            f"{used[0]} cannot be used so. "
            f"A factor takes arithmetic, comparisons, {listing(_FUNCTIONS)}."
        )
    return rebuilt(node, _refuse_unsupported)
