"""$SUBROUTINES and $MODEL: the compartments of each ADVAN, as differential equations."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from covstep_nlmixr2.nonmem.code import expression
from covstep_nlmixr2.nonmem.stream import Option, Stream, is_short_for
from covstep_nlmixr2.nonmem.trees import call, substituted, total
from covstep_nlmixr2.solve.program import Tree

Flows = dict[tuple[int, int], Tree]
"""Rate constants by (from, to). Compartment 0 is the outside."""

_K_OF_THREE = "ALPHA*BETA*GAMMA/(K21*K31)"
_SUM = "(ALPHA + BETA + GAMMA)"
_K13 = (
    f"(ALPHA*BETA + ALPHA*GAMMA + BETA*GAMMA + K31**2 - K31*{_SUM} - {_K_OF_THREE}*K21)/(K21 - K31)"
)
_K21 = "((AOB*BETA + ALPHA)/(AOB + 1))"
_DISPOSITIONS = {
    (1, 1): ["K"],
    (1, 2): ["CL/V"],
    (3, 1): ["K", "K12", "K21"],
    (3, 3): ["CL/V", "Q/V", "Q/(VSS - V)"],
    (3, 4): ["CL/V1", "Q/V1", "Q/V2"],
    (3, 5): [f"ALPHA*BETA/{_K21}", f"ALPHA + BETA - {_K21} - ALPHA*BETA/{_K21}", _K21],
    (3, 6): ["ALPHA*BETA/K21", "ALPHA + BETA - K21 - ALPHA*BETA/K21", "K21"],
    (10, 1): ["VM/(KM + A(1))"],
    (11, 1): ["K", "K12", "K21", "K13", "K31"],
    (11, 4): ["CL/V1", "Q2/V1", "Q2/V2", "Q3/V1", "Q3/V3"],
    (11, 6): [_K_OF_THREE, f"{_SUM} - {_K_OF_THREE} - {_K13} - K21 - K31", "K21", _K13, "K31"],
}
"""By ADVAN and TRANS, the rate constants along `_ROUTES`."""
_ROUTES = [(1, 0), (1, 2), (2, 1), (1, 3), (3, 1)]
_WITH_DEPOT = {2: 1, 4: 3, 12: 11}
"""These are another ADVAN behind a depot, with every compartment's number one higher."""
_GENERAL_LINEAR = (5, 7)
_DIFFERENTIAL = (6, 8, 9, 13, 14, 15, 18)
_TOLERANCES = ("TOL", "ATOL", "SSTOL", "SSATOL", "TOLC", "ATOLC", "SSTOLC", "SSATOLC")
_ATTRIBUTES = (
    "DEFDOSE",
    "DEFOBSERVATION",
    "INITIALOFF",
    "NOOFF",
    "NODOSE",
    "EQUILIBRIUM",
    "EXCLUDE",
)


@dataclass(frozen=True)
class Compartments:
    """A model's compartments, numbered from 1."""

    count: int
    default_dose: int
    default_observation: int
    position: int
    """Of $SUBROUTINES."""
    flows: Flows | None = None
    """None where the stream's own code gives the rates."""
    central: int | None = None
    """The compartment that SC scales."""
    has_des: bool = False
    initially_off: frozenset[int] = frozenset()
    numbers: dict[str, int] = field(default_factory=dict)
    """By the names of $MODEL."""

    def derivatives(self, assigned: Collection[str]) -> dict[int, Tree]:
        """Each amount's rate of change, in the stream's names. `assigned` are those of its code."""
        places = range(1, self.count + 1)
        if self.has_des:
            return {n: f"DADT({n})" if f"DADT({n})" in assigned else 0.0 for n in places}
        flows = self.flows or _named_flows(assigned, self.count)
        moved = {route: call("*", rate, f"A({route[0]})") for route, rate in flows.items()}
        derivatives = {}
        for place in places:
            change = total(amount for route, amount in moved.items() if route[1] == place)
            for amount in (amount for route, amount in moved.items() if route[0] == place):
                change = call("-", change, amount)
            derivatives[place] = change
        return derivatives


def read_compartments(stream: Stream) -> Compartments:
    position = stream.required("SUBROUTINES")[0].start
    chosen = {"ADVAN": 0, "TRANS": 1}
    for option in stream.options("SUBROUTINES", ["ADVAN", "TRANS", *_TOLERANCES]):
        text = f"{option.name}{option.value or ''}".upper()
        if found := re.fullmatch(r".*?(ADVAN|TRANS)(\d+)", text):
            chosen[found[1]] = int(found[2])
        elif not re.fullmatch(rf"({'|'.join(_TOLERANCES)}|SS|SSSS)\d+|DP|SUB\w*DP", text):
            stream.refuse(option.span.start, f"{option.name} in $SUBROUTINES")
    advan = chosen["ADVAN"]
    trans = chosen["TRANS"]
    if advan in (*_GENERAL_LINEAR, *_DIFFERENTIAL) and trans == 1:
        return _from_model(stream, position, advan in _DIFFERENTIAL)
    if not (rates := _DISPOSITIONS.get((_WITH_DEPOT.get(advan, advan), trans))):
        stream.refuse(position, f"ADVAN{advan} with TRANS{trans}")
    flows = dict(zip(_ROUTES, map(expression, rates)))
    if advan not in _WITH_DEPOT:
        return Compartments(len(rates) // 2 + 1, 1, 1, position, flows, central=1)
    return Compartments(len(rates) // 2 + 2, 1, 2, position, _behind_depot(flows), central=2)


def _behind_depot(flows: Flows) -> Flows:
    names = "V1 V2 V3 Q2 Q3 K12 K21 K13 K31".split()
    later = {name: re.sub(r"\d", lambda digit: str(int(digit[0]) + 1), name) for name in names}
    moved = {(a + 1, b and b + 1): substituted(rate, later) for (a, b), rate in flows.items()}
    return {(1, 2): "KA", **moved}


def _named_flows(assigned: Collection[str], count: int) -> Flows:
    """Those of ADVAN5 and 7, from names such as K12, K20 and K1T10."""
    flows: Flows = {}
    for source in range(1, count + 1):
        for target in (n for n in range(count + 2) if n != source):
            for name in (f"K{source}{target}", f"K{source}T{target}"):
                if name in assigned:
                    flows[source, target % (count + 1)] = name
    return flows


def _from_model(stream: Stream, position: int, has_des: bool) -> Compartments:
    stream.required("MODEL")
    if has_des:
        stream.required("DES")
    declared = []
    count = 0
    for option in stream.options("MODEL", ["COMPARTMENT", "NCOMPARTMENTS", "NPARAMETERS"]):
        name = option.name.upper()
        if name.startswith("COM") or not name:
            declared.append(_compartment(stream, option))
        elif name.startswith(("NCO", "NCM")) and (option.value or "").isdigit():
            count = int(option.value or 0)
        elif not option.is_short_for("NPARAMETERS"):
            stream.refuse(option.span.start, f"{option.name} in $MODEL")

    def having(word: str) -> list[int]:
        return [n for n, (name, own) in enumerate(declared, 1) if word in (name, *own)]

    count = max(count, len(declared))
    takes_doses = [n for n in range(1, count + 1) if n not in having("NODOSE")]
    return Compartments(
        count=count,
        default_dose=(having("DEFDOSE") + having("DEPOT") + takes_doses + [1])[0],
        default_observation=(having("DEFOBSERVATION") + having("CENTRAL") + [1])[0],
        position=position,
        has_des=has_des,
        initially_off=frozenset(having("INITIALOFF")),
        numbers={name: n for n, (name, _) in enumerate(declared, 1)},
    )


def _compartment(stream: Stream, option: Option) -> tuple[str, set[str]]:
    """The name and the attributes in COMP=(CENTRAL, DEFOBS)."""
    words = re.findall(
        r""""[^"]*"|'[^']*'|[^\s,()]+""", re.sub(";.*", "", (option.value or "").upper())
    )
    attributes = {
        word: attribute
        for word in words
        for attribute in _ATTRIBUTES
        if is_short_for(word, attribute, 4)
    }
    for attribute in {"EQUILIBRIUM", "EXCLUDE"} & set(attributes.values()):
        stream.refuse(option.span.start, f"{attribute} in $MODEL")
    name = next((word.strip("\"'") for word in words if word not in attributes), "")
    return name, set(attributes.values())
