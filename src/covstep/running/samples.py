"""The same problem on other records. A sample is indices, and knows nothing of any backend."""

from dataclasses import dataclass

import numpy as np

from covstep.adapter.fitter import Fitter, Resampler
from covstep.data.columns import Ints
from covstep.errors import InputError
from covstep.rules.effects import Space
from covstep.running.driver import Driver
from covstep.running.preparing import PreparedSearch
from covstep.running.workers import InlineWorker


@dataclass(frozen=True)
class Sample:
    """Records of the analysis set, and the independent unit that each now belongs to."""

    rows: Ints
    units: Ints

    @classmethod
    def of(cls, units: Ints, chosen: Ints) -> "Sample":
        """The records of the `chosen` units. One that is chosen twice counts as two."""
        sizes = np.bincount(units)
        copies = np.repeat(np.arange(len(chosen)), sizes[chosen])
        within = np.arange(len(copies)) - (np.cumsum(sizes[chosen]) - sizes[chosen])[copies]
        starts = (np.cumsum(sizes) - sizes)[chosen]
        return cls(np.argsort(units, kind="stable")[starts[copies] + within], copies)

    def fitter(self, whole: Fitter) -> Fitter:
        assert isinstance(whole, Resampler)
        return whole.resample(self.rows, self.units)

    def driver(self, whole: Fitter, space: Space) -> Driver:
        """Runs any method on this sample, in this thread."""
        return Driver(space, InlineWorker(self.fitter(whole)))


def units_of(prepared: PreparedSearch) -> Ints:
    """For each record, the unit that is drawn or held out whole."""
    if isinstance(units := prepared.problem.units, str):
        raise InputError(f"Subjects cannot be resampled: {units}.")
    return units
