"""A fitter, and its optional abilities."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from covstep.adapter.summary import Summary
from covstep.data.columns import Floats, Ints
from covstep.rules.fit import Confirmation, Fit, Prediction
from covstep.rules.reference import Stratum


@dataclass(frozen=True)
class Request:
    """One model to fit."""

    effects: tuple[str, ...]
    """Every effect in the model, forced ones too, in declared order."""
    parent: Fit | None = None
    """A usable fit of a nearby model, to start from."""
    thorough: bool = False
    """An earlier fit of this model fell short of `parent`, so spare no effort."""


class Fitter(Protocol):
    """Fits the models of one `Problem`, in one process.

    If it has a method `warm_up`, a new worker calls that while it has nothing else to do.
    """

    def fit(self, requests: Sequence[Request]) -> Iterator[Fit]:
        """Yield one fit per request, in order, each as soon as it is done.

        A fit depends on its request alone. A model that cannot be fitted gives a failed fit.
        """

    def versions(self) -> Mapping[str, str]:
        """`Problem.versions`, as found in this process."""

    def close(self) -> None:
        """Release processes and files."""


@runtime_checkable
class Summariser(Protocol):
    """Gives users estimates, plots and exported files."""

    def summarise(self, effects: tuple[str, ...], fit: Fit, final: bool) -> Summary:
        """Standard errors and the rest, for one model. Files and `quadratic` only if `final`."""


@runtime_checkable
class Stratifier(Protocol):
    """Works out an effect's degrees of freedom only when it is tested, and not in every fit."""

    def strata(self, effects: tuple[str, ...], fit: Fit) -> Mapping[str, Stratum]:
        """By effect, its error stratum: at least for those that `fit.strata` lacks."""


@runtime_checkable
class Confirmer(Protocol):
    """Has a second engine check the fits that a search stands on."""

    def confirm(self, models: Sequence[tuple[tuple[str, ...], Fit]]) -> Sequence[Confirmation]:
        """One confirmation for each pair of a model's effects and its fit."""


@runtime_checkable
class Restarter(Protocol):
    """Lets the final model be checked for a better optimum."""

    def fit_scattered(self, effects: tuple[str, ...], fit: Fit, seed: int) -> Fit:
        """Fit the same model again, from a start that `seed` scatters well away from `fit`."""


@runtime_checkable
class Predictor(Protocol):
    """Serves `shortcut = true`."""

    def predict(
        self, effects: tuple[str, ...], fit: Fit, candidates: Sequence[str]
    ) -> Mapping[str, Prediction]:
        """Predict from `fit` alone what adding each candidate gains. Leave out what you cannot."""


@runtime_checkable
class Resampler(Protocol):
    """Poses the same problem on other records. See `covstep.running.samples`."""

    def resample(self, rows: Ints, units: Ints) -> Fitter:
        """A fitter for the records at `rows`, which now belong to `units`.

        A unit drawn twice has two numbers. The new fitter may share this one's resources, and is
        never closed.
        """


@runtime_checkable
class Validator(Resampler, Protocol):
    """Serves `validate`."""

    def learnt_from(self, rows: Ints) -> Fitter:
        """A fitter for the same records, with centres, knots and imputed values from `rows`."""

    def held_out(self, effects: tuple[str, ...], fit: Fit, other: Fitter, units: Ints) -> Floats:
        """The log likelihood of each of the `units` of `other`, at the estimates of `fit`."""


@runtime_checkable
class Simulator(Protocol):
    """Serves `test = "simulated"`."""

    def null_drops(
        self, effects: tuple[str, ...], fit: Fit, added: str, seed: int, numbers: Sequence[int]
    ) -> list[float | None]:
        """The drop in -2 loglik from adding an effect to `fit`, on data in which it has none.

        One for each number, which with `seed` alone decides the data. None where a fit fails.
        """


@runtime_checkable
class Examiner(Protocol):
    """Checks the base model's variances before the search."""

    def examine(self, effects: tuple[str, ...], fit: Fit) -> Sequence[str]:
        """A sentence on each fault that would break the tests' level, with what to add."""


Ability = type
"""One of the protocols above."""
ABILITIES: dict[Ability, str] = {
    Summariser: "estimates",
    Stratifier: "degrees of freedom on request",
    Confirmer: "checks by a second engine",
    Restarter: "fits from scattered starts",
    Predictor: "predicted drops",
    Resampler: "fits of other records",
    Validator: "likelihoods of held-out subjects",
    Simulator: "simulations",
    Examiner: "checks of the variances",
}
"""Each with what it gives, for messages."""


def abilities_of(fitter: Fitter) -> tuple[Ability, ...]:
    """The abilities whose methods the fitter has."""
    return tuple(ability for ability in ABILITIES if isinstance(fitter, ability))
