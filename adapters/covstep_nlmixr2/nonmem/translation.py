"""A control stream on its rows, as an nlmixr2 model and the columns that it reads."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from covstep.adapter import Column, Floats, Ints, listing
from covstep_nlmixr2.model.events import RESERVED, SPECIAL
from covstep_nlmixr2.model.regimen import changes_within
from covstep_nlmixr2.nonmem import variability
from covstep_nlmixr2.nonmem.carrying import resolve_carried
from covstep_nlmixr2.nonmem.data import NULLS
from covstep_nlmixr2.nonmem.equations import Equations
from covstep_nlmixr2.nonmem.flattening import ONE
from covstep_nlmixr2.nonmem.rows import Rows
from covstep_nlmixr2.nonmem.structure import MEAN, Output, Structure, read_structure, state
from covstep_nlmixr2.nonmem.trees import substituted, total
from covstep_nlmixr2.nonmem.trial import Trial
from covstep_nlmixr2.nonmem.values import Theta, Values
from covstep_nlmixr2.nonmem.variability import SD, EtaBlock, eta
from covstep_nlmixr2.solve.program import Tree, calls_in

_USUAL_PARAMETERS = frozenset("Q N GAMMA BETA LAMBDA".split())
"""nlmixr2 takes these for variables, though not for columns."""
_MOST_ENDPOINTS = 10


@dataclass(frozen=True)
class Translation:
    """A stream in nlmixr2's terms."""

    rows: Rows
    values: Values
    thetas: Mapping[str, Theta]
    etas: list[EtaBlock]
    equations: Equations
    outputs: Mapping[str, Output]
    residual: Tree
    """The right side of the endpoint's line."""
    states: tuple[str, ...]
    columns: Mapping[str, Column]
    """The events, and whatever else the model reads."""
    variables: Mapping[str, str]
    """By each of the stream's variables that can carry an effect, its name in the model."""
    read_early: frozenset[str]
    """The variables that cannot, since something reads them before an effect would reach them."""
    endpoints: Column
    """By row, what it observes. nlmixr2 is given one endpoint, whose code tells them apart."""
    notes: tuple[str, ...]
    runs_pk_once: bool
    changes_in_lag: Ints
    """The rows of lagged doses whose bioavailability is another on the next row."""

    @property
    def residual_thetas(self) -> set[str]:
        """Those that no prediction depends on."""
        structural = self.equations.slice(name for name in self.outputs if name != "W.nm")
        return set(self.thetas) - structural.reads

    @property
    def random_parameters(self) -> list[str]:
        """The structural variables in which a theta and an eta first meet."""
        equations = self.equations
        random = equations.dependants(self.eta_comments)
        met = random & equations.dependants(self.thetas.keys() - self.residual_thetas)
        met -= equations.dependants([*self.states, "t"])
        met &= set(self.variables.values())
        first = {name for name in met if met.isdisjoint(equations.upstream(name))}
        return [own for own, name in self.variables.items() if name in first]

    @property
    def eta_comments(self) -> dict[str, str]:
        omega = self.values.omega
        return {eta(n): text for block in omega for n, text in zip(block.numbers, block.comments)}

    def ini(self) -> Iterator[Tree]:
        """The lines of nlmixr2's ini block."""
        for name, theta in self.thetas.items():
            bounded = ["c", theta.lower, theta.value, *[theta.upper] * math.isfinite(theta.upper)]
            is_free = bounded == ["c", -math.inf, theta.value]
            yield [
                "<-",
                name,
                ["fix", theta.value] if theta.fixed else theta.value if is_free else bounded,
            ]
        for block in self.etas:
            entries = block.matrix[np.tril_indices(len(block.matrix))].tolist()
            value: Tree = ["fix" if block.fixed else "c", *entries]
            value = entries[0] if len(entries) == 1 and not block.fixed else value
            names = total(map(eta, block.numbers))
            yield ["~", names, ["|", value, block.occasion] if block.occasion else value]

    def code(self) -> Iterator[Tree]:
        """The lines of nlmixr2's model block."""
        aliases = self._aliases()
        yield from (["<-", alias, name] for name, alias in aliases.items())
        for name, tree in self.equations.trees.items():
            target = self.outputs[name].target if name in self.outputs else ""
            yield ["<-", target or name, substituted(tree, aliases)]
        yield ["~", "Y", self.residual]

    def _aliases(self) -> dict[str, str]:
        """Other names for thetas and etas, since nlmixr2 parses no sum with two of either in it."""
        etas = {eta(number) for block in self.etas for number in block.numbers}
        aliases: dict[str, str] = {}
        for tree in self.equations.trees.values():
            for summands in _sums(tree):
                for kind in (self.thetas, etas):
                    bare = [part for part in summands if isinstance(part, str) and part in kind]
                    aliases |= {name: f"{name}.nm" for name in bare[1:]}
        return aliases


def _summands(tree: Tree) -> list[Tree]:
    if isinstance(tree, list) and tree[0] in ("+", "-"):
        return [part for side in tree[1:] for part in _summands(side)]
    return [tree]


def _sums(tree: Tree) -> Iterator[list[Tree]]:
    """The summands of each sum, at any depth."""
    return (_summands(["+", *sides]) for sides in calls_in(tree, ("+", "-")))


def translate(
    rows: Rows, codes: Collection[float] = (), parameters: Collection[str] = ()
) -> Translation:
    """`codes` are the numbers that mean missing in a candidate. `parameters` will carry effects."""
    plain = _translated(rows, codes, ())
    with_theta = plain.equations.dependants(plain.thetas)
    lacking = [name for name in parameters if plain.variables.get(name) not in with_theta]
    return _translated(rows, codes, lacking) if lacking else plain


def _translated(rows: Rows, codes: Collection[float], times_one: Collection[str]) -> Translation:
    stream = rows.data.stream
    stream.refuse_other_records()
    values = Values(stream)
    structure = read_structure(stream, values, rows, times_one)
    thetas = {f"theta{number}": theta for number, theta in enumerate(values.thetas, 1)}
    of_sigma, sds = variability.residual_thetas(values.sigma)
    named: dict[str, Tree] = {f"THETA({number})": name for number, name in enumerate(thetas, 1)}
    named |= {f"SIGMA({number},{number})": ["^", sd, 2.0] for number, sd in sds.items()}
    for array, name, blocks in (("ETA", "OMEGA", values.omega), ("EPS", "SIGMA", values.sigma)):
        named |= variability.zeros(array, blocks) | variability.fixed_entries(name, blocks)
    thetas |= of_sigma | {ONE: Theta(1.0, fixed=True, comment="holds the place of a THETA")}
    etas = [f"ETA({number})" for block in values.omega for number in block.numbers]
    trial = Trial(rows, {name: theta.value for name, theta in thetas.items()}, etas)

    equations = structure.equations.substituted(named)
    structure.equations, slopes = variability.slopes_by_eps(equations, list(sds))
    if not slopes:
        stream.refuse(
            equations.origins[MEAN].position, "a Y with no EPS that $SIGMA gives a variance"
        )
    residual = variability.residual_model(structure, trial, values.sigma, slopes)
    states = _keep_needed_compartments(structure, rows)
    copied = resolve_carried(structure, trial)
    trial.evaluate(structure.equations, structure.outputs)
    trial.refuse_undefined_logs(structure.equations, structure.outputs)
    changes_in_lag = _changes_in_lag(structure, trial)
    declared, in_etas, of_omega = variability.random_effects(structure, trial, values.omega)
    if not declared:
        stream.refuse(equations.origins[MEAN].position, "a model with no random effect")

    events = rows.events()
    notes = list(_notes(structure, rows))
    shift = _start_at_zero(structure, trial, events, notes)
    equations = structure.equations.substituted(in_etas | shift).needed(structure.outputs)
    reads = equations.slice(structure.outputs).reads
    columns = {
        name: found for name in sorted(reads - {"t"}) if (found := trial.data(name)) is not None
    }
    columns |= {
        block.occasion: trial.columns[block.occasion] for block in declared if block.occasion
    }
    column_names = {
        name: _column_name(name, rows, column, codes) for name, column in columns.items()
    }
    latest = equations.latest()
    variables = {own: _variable_name(own) for own in latest if own != "Y"}
    output_names = {name: name for name in structure.outputs} | {MEAN: "Y", SD: "W.nm"}
    names = {latest[own]: name for own, name in variables.items()}
    names |= output_names | column_names | {f"A({number})": state(number) for number in states}
    if len(states) > 1:
        places = np.searchsorted(states, structure.compartments) + 1.0
        events["CMT"] = Column(np.where(rows.is_dose, places, 1.0))
    unfit = equations.read_early() | copied
    used = reads | {name for word in calls_in(residual, ("add", "prop")) for name in word}
    return Translation(
        rows=rows,
        values=values,
        thetas={name: theta for name, theta in (thetas | of_omega).items() if name in used},
        etas=declared,
        equations=equations.tidied(names),
        outputs={output_names[name]: output for name, output in structure.outputs.items()},
        residual=substituted(residual, output_names),
        states=tuple(map(state, states)),
        columns=events | {column_names[name]: Column(column) for name, column in columns.items()},
        variables={own: name for own, name in variables.items() if own not in unfit},
        read_early=frozenset(unfit),
        endpoints=_endpoints(equations, trial),
        notes=(*notes, *_gaps(rows, columns)),
        runs_pk_once=structure.runs_pk_once,
        changes_in_lag=changes_in_lag,
    )


def _keep_needed_compartments(structure: Structure, rows: Rows) -> list[int]:
    """Leaves out those that no prediction needs, such as an AUC. Returns the others' numbers."""
    everything = structure.outputs
    count = max(output.compartment for output in everything.values())
    needed = {0}
    while True:
        structure.outputs = {name: o for name, o in everything.items() if o.compartment in needed}
        lines = structure.equations.slice(structure.outputs)
        amounts = {
            int(found[1]) for name in lines.reads if (found := re.fullmatch(r"A\((\d+)\)", name))
        }
        if max(amounts, default=0) > count:
            position = structure.equations.origins[MEAN].position
            rows.data.stream.refuse(
                position, f"A({max(amounts)}), which is no compartment of the model"
            )
        if amounts <= needed:
            break
        needed |= amounts
    dosed = set(structure.compartments[rows.is_dose].tolist())
    # A dose must still have somewhere to go.
    for name, output in everything.items():
        if output.compartment in dosed - needed and name.startswith("d/dt"):
            structure.equations.trees[name] = 0.0
            structure.outputs[name] = output
    return sorted((needed | dosed) - {0})


def _start_at_zero(
    structure: Structure, trial: Trial, events: dict[str, Column], notes: list[str]
) -> dict[str, Tree]:
    """NONMEM starts a subject at its first row, and nlmixr2 at time 0.

    Where that can matter, TIME is shifted in the `events`. Returns what then stands for the time.
    """
    rows = trial.rows
    starts = np.maximum(rows.time[rows.first], 0)[rows.subjects]
    kinetic = [
        name
        for name, output in structure.outputs.items()
        if name.startswith("d/dt") or name.endswith("(0)")
    ]
    empty = {f"A({output.compartment})": 0.0 for output in structure.outputs.values()}
    at_rest = trial.evaluate(structure.equations.substituted(empty), kinetic)
    if not (starts.any() and any(values.any() for values in at_rest)):
        return {}
    trial.columns["first.TIME"] = starts
    events["TIME"] = Column(rows.time - starts)
    notes.append(
        "Times are counted from each subject's first row, where NONMEM starts its amounts."
    )
    return {"t": ["+", "t", "first.TIME"]}


def _notes(structure: Structure, rows: Rows) -> Iterator[str]:
    stream = rows.data.stream
    for record in stream.later_problems[:1]:
        yield f"{stream.where(record.start)}: the second $PROBLEM, and all after it, is not used."
    if structure.exits:
        yield (
            f"{stream.where(structure.exits[0])}: EXIT only steers NONMEM's search, and is "
            "not used. Check that the estimates do not meet its condition."
        )
    if len(
        empty := rows.table.row_numbers[rows.observed & rows.cells("DV").isin(NULLS).to_numpy()]
    ):
        yield f"DV is empty in rows {listing(empty)}, which are fitted as 0, as in NONMEM."
    ids = rows.column("ID")[rows.first]
    if returning := len(ids) - len(np.unique(ids)):
        yield f"An ID comes back {returning:,} times. As in NONMEM, each time is another subject."


def _gaps(rows: Rows, columns: Collection[str]) -> Iterator[str]:
    for label in columns:
        name = rows.data.columns.get(label, "ID")
        if name not in RESERVED and (count := rows.cells(name).isin(NULLS).sum()):
            yield f"{label} is empty in {count:,} rows. The stream's own code reads 0 there."


def _changes_in_lag(structure: Structure, trial: Trial) -> Ints:
    changing = [np.zeros(0, dtype=np.intp)]
    for name, output in structure.outputs.items():
        if output.arrivals:
            doses, later = output.arrivals
            (values,) = trial.evaluate(structure.equations, [name])
            changing.append(doses[values[0, doses] != values[0, later]])
    return np.concatenate(changing)


def _is_taken(name: str) -> bool:
    """Whether nlmixr2 or the translation gives this name a meaning, in any letter case."""
    is_ours = re.fullmatch(r"(A|THETA|ETA)\d+|Y|(RX|NLMIXR|COVSTEP|M_).*", name.upper())
    return bool(is_ours) or name.upper() in RESERVED or name.lower() in SPECIAL


def _variable_name(variable: str) -> str:
    if variable in _USUAL_PARAMETERS or re.fullmatch(r"A\d+", variable) or not _is_taken(variable):
        return variable
    return f"nm.{variable}"


def _column_name(label: str, rows: Rows, column: Floats, codes: Collection[float]) -> str:
    """The plan's own name for a column, if a candidate would read the same numbers under it."""
    if (name := rows.data.columns.get(label)) is None:
        return f"data.{label}" if label.isidentifier() else re.sub(r"[(),]", "_", label)
    has_gaps = rows.cells(name).isin(NULLS).any() or np.isin(column, list(codes)).any()
    return f"data.{label}" if has_gaps or _is_taken(name) else name


def _endpoints(equations: Equations, trial: Trial) -> Column:
    """Tells observations apart by the items that change within subjects, and choose Y's formula."""
    rows = trial.rows
    observed = rows.observed
    choosing = set[str]()
    for line in equations.slice([MEAN]).lines:
        if equations.origins[line.target].record in ("ERROR", "PRED") or line.target.startswith(
            "F#"
        ):
            pairs = calls_in(line.tree, ("==", "!="))
            choosing.update(a for a, b in pairs if isinstance(a, str) and isinstance(b, float))
    first = np.diff(rows.subjects[observed], prepend=-1) != 0
    parts = []
    for label in sorted(choosing & rows.data.columns.keys() - {"DV", "TIME", "AMT"}):
        values = rows.column(rows.data.columns[label])[observed]
        is_named = label in ("CMT", "DVID") and np.ptp(values)
        if is_named or (changes_within([values], first).any() and not _numbers_occasions(label)):
            parts.append(np.array([f"{label} {value:g}" for value in values], dtype=object))
    levels, codes = np.unique(
        reduce(lambda a, b: a + ", " + b, parts or [np.array(["Y"])]), return_inverse=True
    )
    if len(levels) > _MOST_ENDPOINTS:
        return Column(np.where(observed, 0.0, np.nan), ("Y",))
    column = np.full(len(rows), np.nan)
    column[observed] = codes
    return Column(column, tuple(map(str, levels)))


def _numbers_occasions(label: str) -> bool:
    return bool(re.match(r"OCC|VIS|PER|DAY|WEEK|CYC", label))
