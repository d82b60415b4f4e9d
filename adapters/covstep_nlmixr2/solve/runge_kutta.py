"""Smooth ODEs that are not stiff, by Dormand and Prince's method of order 8 (Hairer et al. 1993).

All periods advance together, each with steps of its own. A period's sets share their steps, so
differences between them are smooth. A step never crosses an event, and so a covariate that changes
costs nothing. Amounts are by (compartment, set, period).
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from covstep.adapter import Floats, Ints
from covstep_nlmixr2.model.regimen import Mask, Regimen
from covstep_nlmixr2.solve.hoisting import hoisted
from covstep_nlmixr2.solve.legs import NO_STOP, legs_of
from covstep_nlmixr2.solve.program import COMPARISONS, TIME, Program, calls_in
from covstep_nlmixr2.solve.run_in import settled_run_in
from covstep_nlmixr2.solve.values import Values

TOLERANCE = 1e-5
"""Of one step, relative to the amount. The method's estimate is about thirty times its error."""
_FLOOR = 1e-6
"""Below this share of its peak, an amount's tolerance shrinks no further."""
_MOST_STEPS = 200
"""In one leg. A period that needs more is stiff, or has no solution."""
_MOST_DOSES = 256
_MOST_GROWTH = 10
_STEPPED = {*COMPARISONS, "==", "!=", "!", "&", "&&", "|", "||", "floor", "ceil"}


def obstacles(program: Program, regimen: Regimen) -> Iterator[str]:
    """Why this method is not for a model whose lines NumPy can evaluate."""
    changing = hoisted(program.derivatives, {*program.needed_states, *TIME}).changing
    if any(any(calls_in(line.tree, _STEPPED)) for line in changing.lines):
        yield "its rates jump with time or with an amount"
    if ((regimen.steady == 2) | ((regimen.steady == 1) & (regimen.amount == 0))).any():
        yield "its ODEs are not linear, and its data has SS = 2 or a steady infusion"


def amounts(
    program: Program, values: Values, longest_step: float = np.inf, tolerance: float = TOLERANCE
) -> Floats:
    """The amounts by (compartment, set, observation). They are NaN where this method gives up."""

    def solve(values: Values, run_in: Floats) -> Floats:
        return _Integration(program, values, run_in, longest_step, tolerance).amounts()

    regimen = values.regimen
    run_in, unsettled = settled_run_in(
        lambda *both: solve(*both)[:, 0], values, regimen.steady > 0, _MOST_DOSES
    )
    is_lost = np.isin(regimen.subjects[regimen.evid == 0], regimen.subjects[unsettled])
    return np.where(is_lost, np.nan, solve(values, run_in))


@dataclass
class _Periods:
    """The periods that are still under way. They are the last axis of each array."""

    amounts: Floats
    peaks: Floats
    """The largest that each amount has been."""
    infusing: Floats
    """The rates of infusion, by (compartment, set, period)."""
    constants: Floats
    """Those of the ODEs in the present leg, by (constant, set, period)."""
    began: Floats
    """By (set, period), when the present leg began."""
    leg: Ints
    beyond: Ints
    """The leg after its last."""
    done: Floats
    """The share of the present leg that lies behind."""
    tries: Ints
    """How many steps have been tried in it."""
    step: Floats
    """The length of the next step."""
    opening: Floats
    """The length that suited the first step after the latest dose."""
    is_opening: Mask

    def take(self, kept: Ints) -> "_Periods":
        return _Periods(*(getattr(self, field.name).take(kept, -1) for field in fields(self)))


class _Integration:
    """One solve of some records."""

    def __init__(
        self,
        program: Program,
        values: Values,
        run_in: Floats,
        longest_step: float,
        tolerance: float,
    ) -> None:
        # Imported here: it takes longer than a small search's fits, which may not need it.
        from scipy.integrate import DOP853

        self._tableau = DOP853
        self._states = program.needed_states
        self._longest_step = longest_step
        self._tolerance = tolerance
        self._schedule = schedule = values.schedule(program)
        self._legs = legs_of(program, values, schedule, run_in)
        constants, slopes = odes = hoisted(program.derivatives, {*self._states, *TIME})
        self._slopes = slopes.compiled()
        self._reads_time = bool(slopes.reads & TIME)
        self._constants = values.evaluate(constants, schedule.stretch_starts)
        """By (constant, set, stretch)."""
        self._constant_names = constants.targets
        self._initial = values.evaluate(program.initial_amounts, schedule.rows[schedule.fresh])
        self._sets = np.arange(len(values.inputs))[:, None]
        watched = program.outputs.reads | odes.nonlinear_names()
        self._is_passive = np.array([name not in watched for name in self._states])[:, None, None]
        """The compartments that only pass drug on, in proportion, as the gut does."""
        # The last is for the legs that end at no stop.
        self._at_stops = np.full((*self._initial.shape[:2], len(schedule.rows) + 1), np.nan)

    def amounts(self) -> Floats:
        periods = self._at_start()
        while len(periods.leg):
            self._try_step(periods)
            self._arrive(periods, np.flatnonzero(periods.done == 1))
            goes_on = (periods.leg < periods.beyond) & (periods.tries < _MOST_STEPS)
            if not goes_on.all():
                periods = periods.take(np.flatnonzero(goes_on))
        rows = self._schedule.rows
        return self._at_stops[..., :NO_STOP][..., self._schedule.regimen.evid[rows] == 0]

    def _at_start(self) -> _Periods:
        legs = self._legs
        observed = np.flatnonzero(np.diff(legs.first))
        initial = self._initial[..., observed] * 1.0
        count = len(observed)
        return _Periods(
            amounts=initial,
            peaks=np.abs(initial),
            infusing=np.zeros(initial.shape),
            constants=self._constants[:, self._sets, legs.stretch[:, legs.first[observed]]],
            began=np.tile(legs.origin[observed], (len(self._sets), 1)),
            leg=legs.first[observed],
            beyond=legs.first[observed + 1],
            done=np.zeros(count),
            tries=np.zeros(count, dtype=np.intp),
            step=np.full(count, np.inf),
            opening=np.full(count, np.inf),
            is_opening=np.ones(count, dtype=bool),
        )

    def _stages(self, periods: _Periods, time: Floats, step: Floats) -> Floats:
        """Each stage's slopes times the `step`, by (stage, flattened amounts)."""
        tableau = self._tableau
        shape = periods.amounts.shape
        known = dict(zip(self._constant_names, periods.constants))
        is_infusing = periods.infusing.any()
        stages = np.empty((tableau.n_stages, *shape))
        flat = stages.reshape(len(stages), -1)
        for number, stage in enumerate(stages):
            amounts = (tableau.A[number, :number] @ flat[:number]).reshape(shape)
            amounts += periods.amounts
            known.update(zip(self._states, amounts))
            if self._reads_time:
                known.update(dict.fromkeys(TIME, time + tableau.C[number] * step))
            for row, slope in zip(stage, self._slopes(known)):
                np.multiply(slope, step, out=row)
            if is_infusing:
                stage += periods.infusing * step
        return flat

    def _try_step(self, periods: _Periods) -> None:
        """Advances each period whose step is accurate enough, and chooses its next step."""
        length = self._legs.length[:, periods.leg]
        longest = length.max(axis=0)
        left = 1 - periods.done
        # Equal steps to the end of the leg, so that the last is no sliver.
        wanted = np.minimum(periods.step, self._longest_step)
        count = np.maximum(np.ceil(left * longest / wanted), 1)
        share = left / count
        stages = self._stages(periods, periods.began + periods.done * length, share * length)
        new, error = self._outcome(periods, stages)

        is_good = error < 1
        periods.amounts = np.where(is_good, new, periods.amounts)
        periods.peaks = np.maximum(periods.peaks, np.abs(periods.amounts))
        periods.done += is_good * share
        periods.done[is_good & (count == 1)] = 1

        factor = np.clip(0.9 * (error + 1e-30) ** (-1 / 8), 0.2, _MOST_GROWTH)
        suited = share * longest * factor
        # A step that an event cut very short says nothing against the length that was wanted.
        periods.step = np.where(factor == _MOST_GROWTH, np.maximum(suited, periods.step), suited)
        periods.opening = np.where(periods.is_opening & is_good, periods.step, periods.opening)
        periods.is_opening &= ~is_good | (longest == 0)
        periods.tries += ~is_good | (periods.step < self._longest_step)

    def _outcome(self, periods: _Periods, stages: Floats) -> tuple[Floats, Floats]:
        """The amounts after a step, and by period its estimated error over what is allowed."""
        tableau = self._tableau
        weights = np.array([tableau.B, tableau.E5[:-1], tableau.E3[:-1]])
        change, fifth, third = (weights @ stages).reshape(3, *periods.amounts.shape)
        new = periods.amounts + change
        floor = self._floors(periods)
        size = np.maximum(np.abs(new), np.abs(periods.amounts))
        # The far end of a chain of compartments starts from nothing, with no digit right.
        allowed = self._tolerance * (np.maximum(size, floor) + 1e-9 * size.max(axis=0) + 1e-300)
        # Hairer's estimate, from the differences to the methods of order 5 and 3.
        fifth, third = (np.abs(part / allowed).max(axis=(0, 1)) for part in (fifth, third))
        error = np.nan_to_num(fifth**2 / (np.hypot(fifth, third / 10) + 1e-300), nan=1e30)
        # A trace that is left in the gut would keep the steps as short as its half-life.
        is_trace = (np.abs(new) < self._tolerance * floor).all(axis=1, keepdims=True)
        return np.where(self._is_passive & is_trace, 0.0, new), error

    def _floors(self, periods: _Periods) -> Floats:
        """The amounts below which the tolerance is absolute.

        A passive compartment matters in proportion to what is left in the others, each as a share
        of its peak. Any other may matter in traces, as a potent drug does.
        """
        left = (np.abs(periods.amounts) + 1e-300) / (periods.peaks + 1e-300)
        least_left = left.min(axis=0, where=~self._is_passive, initial=1)
        return np.asarray(periods.peaks * np.maximum(self._is_passive * least_left / 3, _FLOOR))

    def _arrive(self, periods: _Periods, arrived: Ints) -> None:
        """Carries out the events that these periods have reached, and begins their next legs."""
        legs = self._legs
        sets = self._sets
        leg = periods.leg[arrived]
        self._at_stops[:, sets, legs.stop[:, leg]] = periods.amounts[..., arrived]
        dosed = legs.compartment[:, leg], sets, arrived
        periods.amounts[dosed] += legs.bolus[:, leg]
        rate = periods.infusing[dosed] + legs.rate[:, leg]
        # Rounding must leave no trickle when the last infusion ends.
        periods.infusing[dosed] = rate * (np.abs(rate) > 1e-12 * np.abs(legs.rate[:, leg]))
        periods.began[:, arrived] += legs.length[:, leg]
        after_dose = arrived[(legs.stop[:, leg] == NO_STOP).any(axis=0)]
        periods.step[after_dose] = periods.opening[after_dose]
        periods.is_opening[after_dose] = True

        periods.leg[arrived] += 1
        periods.done[arrived] = 0
        periods.tries[arrived] = 0
        following = np.minimum(leg + 1, legs.first[-1] - 1)
        periods.constants[..., arrived] = self._constants[:, sets, legs.stretch[:, following]]
