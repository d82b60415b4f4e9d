"""Equations tried on a stream's rows, to see where one value rests on another."""

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from covstep.adapter import Floats
from covstep_nlmixr2.model.regimen import Mask
from covstep_nlmixr2.nonmem.equations import Equations, Origin
from covstep_nlmixr2.nonmem.flattening import CARRIED, HELD
from covstep_nlmixr2.nonmem.rows import Rows
from covstep_nlmixr2.nonmem.structure import Output
from covstep_nlmixr2.nonmem.trees import influence
from covstep_nlmixr2.solve.program import Slice, names_in

_SETS = 3
"""Of trial amounts for each row."""
_NONMEMS_OWN = re.compile(
    r"MIX\w+|DOS(TIM|REC.*)|TSTATE|MNOW|MNEXT.*|N\w*REC|IREP|NIND\w*|(OMEGA|SIGMA)\(.*"
)


class Trial:
    """Gives each name that equations read a value on each row."""

    def __init__(self, rows: Rows, parameters: Mapping[str, float], etas: Collection[str]) -> None:
        self.rows = rows
        self._parameters = parameters
        self._etas = etas
        self.columns: dict[str, Floats] = {}
        """Those that the translation has added to the data."""

    def data(self, name: str) -> Floats | None:
        """The column of this name, if it is one."""
        rows = self.rows
        if name in self.columns or name == "t":
            return self.columns.get(name, rows.time)
        for suffix, runs in ((HELD[0], rows.is_new_time), (HELD[1], rows.first)):
            if (
                name.endswith(suffix)
                and (column := rows.item(name.removesuffix(suffix))) is not None
            ):
                return np.asarray(column[runs][np.cumsum(runs) - 1])
        return rows.item(name)

    def _value(self, name: str) -> Any:
        """None for a name that means nothing. No value is 0 or 1, which would hide others."""
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        if name in self._parameters:
            return np.float64(self._parameters[name] * rng.uniform(1.001, 1.002) + 1e-9)
        if re.fullmatch(r"A\(\d+\)", name):
            # Of every size, so that both sides of a threshold are met.
            return 10 ** rng.uniform(-4, 4, (_SETS, len(self.rows)))
        if (column := self.data(name)) is not None:
            return column
        return (
            np.float64(rng.uniform(0.01, 0.02))
            if name in self._etas or name.endswith(CARRIED)
            else None
        )

    def given(self, equations: Equations, lines: Slice) -> dict[str, Any]:
        """A value for each name that the lines read. Refuses any that has none."""
        known = {name: self._value(name) for name in sorted(lines.reads)}
        stream = self.rows.data.stream
        for line in lines.lines:
            for name in sorted(n for n in names_in(line.tree) if known.get(n, 0) is None):
                position = equations.origins[line.target].position
                if name.endswith("()") or _NONMEMS_OWN.fullmatch(name):
                    stream.refuse(position, name.removesuffix("()"))
                is_dropped = any(name in item.labels for item in self.rows.data.items)
                stream.fail(
                    position,
                    f"{name} " + ("is dropped in $INPUT" if is_dropped else "is not defined"),
                )
        return known

    def evaluate(self, equations: Equations, targets: Iterable[str]) -> list[Floats]:
        """Each target by (set of amounts, row)."""
        lines = equations.slice(targets)
        known = self.given(equations, lines)
        with np.errstate(all="ignore"):
            values = lines.compiled()(known)
        return [np.broadcast_to(value, (_SETS, len(self.rows))) for value in values]

    def resting_on(
        self, equations: Equations, names: Collection[str], outputs: Mapping[str, Output]
    ) -> Mask:
        """The rows on which an output that matters there rests on any of these names."""
        traced = equations.needed(outputs)
        traced.origins = dict(traced.origins)
        marks: dict[str, Any] = dict.fromkeys(names, 1.0)
        for name, tree in list(traced.trees.items()):
            if mark := influence(tree, marks):
                marks[name] = traced.add(mark, traced.origins[name], f"{name} is reached")
        reached = [name for name in outputs if name in marks]
        found = np.zeros(len(self.rows), dtype=bool)
        for name, values in zip(reached, self.evaluate(traced, [marks[name] for name in reached])):
            found |= outputs[name].rows & (values != 0).any(axis=0)
        return found

    def refuse_undefined_logs(self, equations: Equations, outputs: Mapping[str, Output]) -> None:
        """rxode2 takes log(0) for a finite number, and a fit would end at a wrong likelihood."""
        reads = equations.slice(outputs).reads
        moving = equations.dependants({name for name in reads if self.data(name) is None})
        moving |= {name for name in reads if self.data(name) is None}
        marked = Equations(origins=dict(equations.origins))

        def guarded(tree: Any, origin: Origin) -> Any:
            if not isinstance(tree, list):
                return tree
            tree = [tree[0], *(guarded(argument, origin) for argument in tree[1:])]
            if tree[0] in ("log", "log10") and moving.isdisjoint(names_in(tree)):
                return ["ifelse", [">", tree[1], 0.0], tree, f"log {origin.position}{CARRIED}"]
            return tree

        for name, tree in equations.needed(outputs).trees.items():
            marked.trees[name] = guarded(tree, equations.origins[name])
        for mark in sorted(marked.slice(outputs).reads - reads):
            where = self.rows.data.stream.where(int(mark.removesuffix(CARRIED).split()[1]))
            problem = f"the LOG at {where} is undefined in rows {{}}. To NONMEM an empty cell is 0"
            self.rows.refuse(self.resting_on(marked, [mark], outputs), problem)
