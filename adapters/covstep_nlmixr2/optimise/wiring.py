"""Which of a model's inputs move its predictions in just the same way.

In cl <- exp(tcl + eta.cl) * exp(slot), only the sum of the three matters. Such inputs make one
direction, so an expansion along it serves them all, and stays valid however the sum is shared out.
They are found by trying, so it does not matter how the model is written.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.effects.terms import Slot
from covstep_nlmixr2.optimise.population import Coordinate, Eta, Population, Theta, theta_coordinate

_MOVE = 0.05


class Unsolved(Exception):
    """The model cannot be evaluated or maximised from here."""


class Solver(Protocol):
    """The structural model. Its inputs are the thetas, a subject's random effects and the slots."""

    def solve(
        self, subjects: Ints, inputs: Floats, varying: Mapping[int, Floats]
    ) -> Mapping[str, Floats]:
        """Arrays by set and observation: "f", "endpoint", and variables of the residual models.

        `inputs` is by set, input and subject. `varying` adds to some inputs, by set and record.
        """


@dataclass(frozen=True)
class Direction:
    """Inputs of which only the sum matters: z = the thetas' u + (eta + slots) / unit."""

    carrier: int
    """The input that is moved to solve at a given z."""
    unit: float
    thetas: tuple[int, ...]
    """As indices of the population's coordinates."""
    slots: tuple[Slot, ...]


@dataclass(frozen=True)
class Wiring:
    """A model's directions. Those of the random effects come first, in their order."""

    population: Population
    slots: tuple[Slot, ...]
    directions: tuple[Direction, ...]
    idle: frozenset[int]
    """The inputs that changed none of the solver's outputs."""
    typical_variance: bool = False
    """Whether the residual variance is that at etas of 0, and differs from the subject's own."""

    @property
    def random(self) -> int:
        return len(self.population.owners)

    def slot_input(self, slot: Slot) -> int:
        return len(self.population.thetas) + self.random + self.slots.index(slot)

    def at_rest(self) -> Floats:
        return np.pad(self.population.initial_thetas, (0, self.random + len(self.slots)))


def find_wiring(
    solver: Solver,
    subjects: int,
    thetas: Sequence[Theta],
    etas: Sequence[Eta],
    omega: Floats,
    slots: Sequence[Slot],
) -> Wiring:
    owners = np.repeat(np.arange(len(etas)), [eta.copies for eta in etas])
    sds = np.sqrt(omega.diagonal())[owners]
    first_eta = len(thetas)
    first_slot = len(thetas) + len(owners)
    units = {
        first_eta + i: 1.0 if etas[owner].shift else 3 * sds[i]
        for i, owner in enumerate(owners.tolist())
    }
    units |= {first_slot + i: slot.size for i, slot in enumerate(slots)}
    free = [index for index, theta in enumerate(thetas) if not theta.fixed]
    moves = [(index, False) for index in (*units, *free)]
    moves += [
        (index, True) for index in free if thetas[index].kind != "shift" and thetas[index].start
    ]
    # Scattered, since at 0 or 1 unlike things look alike.
    scale = [
        *(0 if theta.fixed else abs(theta.start) or 1 for theta in thetas),
        *np.minimum(sds, 1),
        *(s.size for s in slots),
    ]
    noise = np.random.default_rng(0).uniform(-0.02, 0, (len(scale), subjects))
    point = (
        np.pad([theta.start for theta in thetas], (0, len(units)))[:, None] + noise * np.c_[scale]
    )
    changes = _changes(solver, point, moves)

    members: dict[int, list[tuple[int, bool]]] = {}
    for move in moves:
        index, scales = move
        if any(index == other for group in members.values() for other, _ in group):
            continue
        may_join = not first_eta <= index < first_slot and changes[move].any()
        home = next(
            (c for c in members if may_join and _alike(changes[c, False], changes[move])), None
        )
        # On a log scale a theta cannot change its sign, as a slope with no eta must be free to.
        if home is not None and scales and home >= first_slot and thetas[index].lower < 0:
            home = None
        if home is not None:
            members[home].append(move)
        elif index in units:
            members[index] = [move]

    coordinates: dict[int, Coordinate] = {}
    directions = []
    for carrier, group in members.items():
        unit = 1.0 if any(scales for _, scales in group) else units[carrier]
        own = {index: "log" if scales else "linear" for index, scales in group if index < first_eta}
        coordinates |= {i: theta_coordinate(thetas[i], curve, unit) for i, curve in own.items()}
        fed = tuple(slots[index - first_slot] for index, _ in group if index >= first_slot)
        directions.append(Direction(carrier, unit, tuple(map(free.index, own)), fed))
    directions += [Direction(i, 1.0, (free.index(i),), ()) for i in free if i not in coordinates]
    idle = {index for index, _ in moves} - {index for (index, _), c in changes.items() if c.any()}
    population = Population(thetas, etas, omega, coordinates)
    return Wiring(population, tuple(slots), tuple(directions), frozenset(idle))


def _changes(
    solver: Solver, point: Floats, moves: Sequence[tuple[int, bool]]
) -> dict[tuple[int, bool], Floats]:
    """What each move does to every output. It shifts its input, or else scales it."""
    inputs = np.repeat(point[None], 1 + len(moves), axis=0)
    for moved, (index, scales) in zip(inputs[1:], moves):
        moved[index] = moved[index] * math.exp(-_MOVE) if scales else moved[index] - _MOVE
    outputs = np.hstack(list(solver.solve(np.arange(point.shape[1]), inputs, {}).values()))
    if not np.isfinite(outputs[0]).any():
        raise Unsolved("no subject could be solved at the initial values")
    outputs = outputs[:, np.isfinite(outputs[0])]
    size = np.abs(outputs[0]) + 1e-3 * np.abs(outputs[0]).mean() + 1e-300
    return dict(zip(moves, (outputs[1:] - outputs[0]) / size))


def _alike(a: Floats, b: Floats) -> bool:
    return bool(np.abs(a - b).max() <= 1e-4 * np.abs(a).max())
