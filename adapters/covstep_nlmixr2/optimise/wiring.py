"""Which of a model's inputs move its predictions in just the same way.

In cl <- exp(tcl + eta.cl) * exp(slot), only the sum of the three matters. Such inputs make one
direction, so an expansion along it serves them all, and stays valid however the sum is shared out.

NONMEM's MU referencing states the same thing by hand. Here it is found by moving each input and
comparing the predictions, so it does not matter how the model is written.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.effects.terms import Slot
from covstep_nlmixr2.optimise.population import Coordinate, Eta, Population, Theta, theta_coordinate
from covstep_shared.r.attempts import Unsolved

_MOVE = 0.05
"""The size of a trial move."""


class Solver(Protocol):
    """The structural model. Its inputs are the thetas, a subject's random effects and the slots."""

    def solve(
        self, subjects: Ints, inputs: Floats, varying: Mapping[int, Floats]
    ) -> Mapping[str, Floats]:
        """Gives "f", "endpoint" and the residual models' variables, each by (set, observation).

        `inputs` is by (set, input, subject). `varying` is added to some inputs, by (set, record).
        """


@dataclass(frozen=True)
class Direction:
    """Inputs of which only the sum matters: z = the thetas' u + (eta + slots) / unit."""

    moved_input: int
    """The input that is moved to solve at a given z."""
    unit: float
    thetas: tuple[int, ...]
    """The thetas, as indices of the population's coordinates."""
    slots: tuple[Slot, ...]


@dataclass(frozen=True)
class Wiring:
    """A model's directions. Those of the random effects come first, in their order."""

    population: Population
    slots: tuple[Slot, ...]
    directions: tuple[Direction, ...]
    unused_inputs: frozenset[int]
    """The inputs that changed none of the solver's outputs."""
    typical_variance: bool = False
    """Whether the residual variance is that at etas of 0, and differs from the subject's own."""

    @property
    def eta_count(self) -> int:
        """How many random effects a subject has, with one for each occasion."""
        return len(self.population.declared_eta)

    def slot_input(self, slot: Slot) -> int:
        """The slot's index among the inputs."""
        return len(self.population.thetas) + self.eta_count + self.slots.index(slot)

    def initial_inputs(self) -> Floats:
        """The inputs at the initial thetas, with no etas and no effects."""
        return np.pad(self.population.initial_thetas, (0, self.eta_count + len(self.slots)))


class _Move(NamedTuple):
    """A trial change of one input."""

    input: int
    scales: bool
    """Whether it multiplies the input. Otherwise it shifts it."""


def find_wiring(
    solver: Solver,
    subjects: int,
    thetas: Sequence[Theta],
    etas: Sequence[Eta],
    omega: Floats,
    slots: Sequence[Slot],
) -> Wiring:
    """Moves each input in turn, and joins those that change the predictions alike."""
    declared = np.repeat(np.arange(len(etas)), [eta.copies for eta in etas])
    sds = np.sqrt(omega.diagonal())[declared]
    first_eta = len(thetas)
    first_slot = len(thetas) + len(declared)
    # For each eta and slot, the size of a large move.
    units = {
        first_eta + i: 1.0 if etas[eta].shift else 3 * sds[i]
        for i, eta in enumerate(declared.tolist())
    }
    units |= {first_slot + i: slot.size for i, slot in enumerate(slots)}

    free = [index for index, theta in enumerate(thetas) if not theta.fixed]
    moves = [_Move(index, scales=False) for index in (*units, *free)]
    moves += [_Move(i, scales=True) for i in free if thetas[i].kind != "shift" and thetas[i].start]
    changes = _changes(solver, _trial_point(thetas, sds, slots, subjects), moves)

    coordinates: dict[int, Coordinate] = {}
    directions = []
    for leader, group in _equivalent_moves(changes, thetas, first_slot).items():
        unit = 1.0 if any(move.scales for move in group) else units[leader]
        curves = {m.input: "log" if m.scales else "linear" for m in group if m.input < first_eta}
        coordinates |= {i: theta_coordinate(thetas[i], curve, unit) for i, curve in curves.items()}
        own_slots = tuple(slots[m.input - first_slot] for m in group if m.input >= first_slot)
        directions.append(Direction(leader, unit, tuple(map(free.index, curves)), own_slots))
    directions += [Direction(i, 1.0, (free.index(i),), ()) for i in free if i not in coordinates]

    effective = {move.input for move, change in changes.items() if change.any()}
    unused = frozenset(move.input for move in moves) - effective
    population = Population(thetas, etas, omega, coordinates)
    return Wiring(population, tuple(slots), tuple(directions), unused)


def _trial_point(
    thetas: Sequence[Theta], sds: Floats, slots: Sequence[Slot], subjects: int
) -> Floats:
    """Inputs by (input, subject), scattered a little, since at 0 or 1 unlike things look alike."""
    scale = [
        *(0 if theta.fixed else abs(theta.start) or 1 for theta in thetas),
        *np.minimum(sds, 1),
        *(slot.size for slot in slots),
    ]
    noise = np.random.default_rng(0).uniform(-0.02, 0, (len(scale), subjects))
    initial = np.pad([theta.start for theta in thetas], (0, len(sds) + len(slots)))
    return np.asarray(initial[:, None] + noise * np.c_[scale])


def _equivalent_moves(
    changes: Mapping[_Move, Floats], thetas: Sequence[Theta], first_slot: int
) -> dict[int, list[_Move]]:
    """Groups the moves that change the outputs alike, under the eta or slot that leads each group.

    Every eta leads a group of its own. A theta that is like no eta or slot is in none.
    """
    groups: dict[int, list[_Move]] = {}
    for move, change in changes.items():
        if any(move.input == other.input for group in groups.values() for other in group):
            continue
        is_theta = move.input < len(thetas)
        is_eta = not is_theta and move.input < first_slot
        leaders = () if is_eta or not change.any() else groups
        leader = next((i for i in leaders if _alike(changes[_Move(i, False)], change)), None)
        if leader is None:
            if not is_theta:
                groups[move.input] = [move]
            continue
        # On a log scale a theta cannot change its sign, as a slope with no eta must be free to.
        if not (move.scales and leader >= first_slot and thetas[move.input].lower < 0):
            groups[leader].append(move)
    return groups


def _changes(solver: Solver, point: Floats, moves: Sequence[_Move]) -> dict[_Move, Floats]:
    """By move, the relative change that it makes in every output."""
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
