"""Before a search: does covstep's solver agree with rxode2 on the user's own records?

Two things are held apart. The equations are compared at rxode2's amounts, which shows whether they
were read rightly. Then the amounts are compared. If the exact solver's differ, `by_dose` decides.
"""

from dataclasses import dataclass

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.engine import Engine, Method
from covstep_nlmixr2.model.regimen import Mask
from covstep_nlmixr2.solve.by_dose import amounts_by_dose
from covstep_nlmixr2.solve.program import OUTPUT

_MOST_STIFF = 0.1
"""The share of subjects that the Runge-Kutta method may leave to rxode2."""
_MOST_DECIDED = 20
"""The most subjects that `by_dose` is asked about, since it is slow."""


@dataclass(frozen=True)
class Agreement:
    """covstep's solver may be used unless there is a `fault`."""

    fault: str = ""
    rxode2_misses: tuple[int, ...] = ()
    """The subjects for whom rxode2 is the one that is wrong."""

    def beside(self, other: "Agreement") -> "Agreement":
        misses = sorted({*self.rxode2_misses, *other.rxode2_misses})
        return Agreement(self.fault or other.fault, tuple(misses))


def _differ(ours: Floats, theirs: Floats, relative: float, floor: Floats) -> Mask:
    """By observation, whether any row differs. What neither side could solve is no difference."""
    close = np.abs(ours - theirs) <= relative * np.abs(ours) + floor
    both_failed = ~np.isfinite(ours) & ~np.isfinite(theirs)
    return np.asarray(~(close | both_failed).all(axis=0))


def agreement(
    engine: Engine, inputs: Floats, varying: dict[int, Floats], outputs: dict[str, Floats]
) -> Agreement:
    """Holds the engine's own solver against rxode2, for one set of inputs.

    `outputs` is what rxode2 gave for that set, with the ODEs' rates and amounts.
    """
    program = engine.program
    subjects = np.arange(inputs.shape[2])
    values = engine.values(subjects, inputs, varying)
    rows = np.flatnonzero(values.regimen.evid == 0)
    rxode2_amounts = {state: outputs[f"amount in {state}"] for state in program.needed_states}
    solved = np.isfinite(sum(rxode2_amounts.values(), np.zeros((1, len(rows)))))[0]

    # First the equations, at rxode2's amounts.
    lines = program.slice([*program.outputs.targets, *engine.compiler.shape["probes"]])
    ours = values.evaluate(lines, rows, rxode2_amounts)[:, 0]
    rxode2_values = np.array([outputs[name.removeprefix(OUTPUT)][0] for name in lines.targets])
    scale = np.nan_to_num(np.abs(rxode2_values), posinf=0).max(axis=1, keepdims=True)
    if _differ(ours, rxode2_values, 1e-7, 1e-9 * scale + 1e-12)[solved].any():
        return Agreement("rxode2 reads its equations in another way")
    # Then the amounts that predictions read. The others may jump at the very time of a sample, and
    # show later if they are wrong.
    read = [
        program.needed_states.index(program.states[number])
        for number in program.observed_compartments
    ]
    if not read:
        return Agreement()

    amounts = engine.amounts(values)[read, 0]
    owners: Ints = values.regimen.subjects[rows]
    largest = np.zeros((len(subjects), len(amounts)))
    np.fmax.at(largest, owners, np.abs(amounts.T))
    floor = 1e-5 * largest[owners].T + 1e-7
    differ = _differ(amounts, np.vstack(list(rxode2_amounts.values()))[read], 1e-4, floor)
    if engine.method is Method.RUNGE_KUTTA:
        # Where it gives up, rxode2 takes over.
        gave_up = np.isnan(amounts).any(axis=0)
        if len(np.unique(owners[gave_up])) > _MOST_STIFF * len(subjects):
            return Agreement("its ODEs are stiff")
        # rxode2 fails where its error takes an amount below 0 and into a power. That is no verdict.
        is_disputed = differ & ~gave_up & solved
        return Agreement("covstep's solver gives other amounts" * bool(is_disputed.any()))
    disputed = np.unique(owners[differ])
    for subject in disputed[:_MOST_DECIDED]:
        one = np.array([subject])
        alone = engine.values(one, inputs[..., one], varying)
        plain = amounts_by_dose(program, alone)[read]
        own = owners == subject
        if _differ(amounts[:, own], plain, 1e-5, floor[:, own]).any():
            return Agreement("its closed form is not what the doses give one by one")
    return Agreement(rxode2_misses=tuple(disputed.tolist()))
