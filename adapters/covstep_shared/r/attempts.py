"""Trying one model from several starts, for the fitters that call R."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from covstep.adapter import Fit
from covstep_shared.r.session import RError, RLost, Session

Start = TypeVar("Start")
Optimum = TypeVar("Optimum")


class Unsolved(Exception):
    """The model cannot be evaluated, or maximised, from here."""


FAILURES = (Unsolved, RError, RLost, np.linalg.LinAlgError)
"""What may go wrong with one model, and must not stop the search."""


@dataclass
class Attempts(Generic[Optimum]):
    """What came of the starts that were tried."""

    optima: list[Optimum] = field(default_factory=list)
    retries: tuple[str, ...] = ()
    """What went wrong from each start that failed."""
    lost: bool = False
    """Whether R crashed or ran out of time, so that a resumed run should try again."""

    def failed(self, advice: str = "") -> Fit:
        """The failed fit, with the first start's reason."""
        reason = f"{self.retries[0]}. {advice}" if advice else self.retries[0]
        return Fit.failed(reason, retries=self.retries, transient=self.lost)


def try_starts(
    session: Session,
    seconds: float,
    starts: Mapping[str, Start],
    minimise: Callable[[Start], Optimum],
    needs_second: Callable[[Optimum], bool],
) -> Attempts[Optimum]:
    """Minimises from each named start in turn, for at most `seconds` each, until one converges.

    If that optimum `needs_second`, it goes on until another does.
    """
    attempts = Attempts[Optimum]()
    for name, start in starts.items():
        try:
            session.recycle_if_grown()
            with session.limit(seconds), np.errstate(all="ignore"):
                attempts.optima.append(minimise(start))
        except FAILURES as error:
            attempts.retries += (f"from {name}, {error}",)
            attempts.lost |= isinstance(error, RLost)
            continue
        if len(attempts.optima) > 1 or not needs_second(attempts.optima[0]):
            break
    return attempts
