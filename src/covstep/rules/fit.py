"""What a fitter reports. Plain values that survive a round trip through JSON."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from covstep.rules.effects import BASE, Model
from covstep.rules.reference import Stratum


@dataclass(frozen=True)
class Basis:
    """What two fits must share to be compared, read back from what was really fitted.

    None means unknown: the comparison goes ahead, and is reported as unverified.
    """

    records: str | None = None
    """A digest of the records, which differs if one is left out or changed."""
    likelihood: str | None = None
    """Its kind, such as "ML", with any setting that changes its value."""
    random_effects: str | None = None
    """Their structure."""
    observations: int | None = None

    @property
    def verified(self) -> bool:
        return None not in (self.records, self.likelihood, self.random_effects)

    def differences(self, other: "Basis") -> list[str]:
        """In words, each part that both know and that differs."""
        if self == other:
            return []
        pairs = ((f.name, getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return [
            f"{name.replace('_', ' ')} ({mine} against {theirs})"
            for name, mine, theirs in pairs
            if None not in (mine, theirs) and mine != theirs
        ]


@dataclass(frozen=True)
class Confirmation:
    """What a second engine makes of a fit's likelihood. With neither text, it agrees."""

    engine: str
    difference: str = ""
    """By how much it differs and why, where a third evaluation bears the fit out."""
    failure: str = ""
    """Why the fit cannot stand."""
    transient: bool = False
    """That was a timeout or a lost process, so a resumed run checks it again."""
    sample: str = ""
    """Such as "70 of 2,000 subjects", if the second engine was not asked about all."""

    @property
    def text(self) -> str:
        text = self.failure or self.difference or f"confirmed by {self.engine}"
        return f"{text} (on {self.sample})" if self.sample else text


@dataclass(frozen=True)
class Fit:
    """One model at its maximum, or the reason that none was reached."""

    loglik: float | None
    parameters: int | None
    """How many were really estimated: fixed and aliased ones do not count."""
    basis: Basis = Basis()
    tolerance: float = 0.0
    """How far `loglik` may lie below the true maximum."""
    failure: str = ""
    """Why the fit is unusable. Empty when it reached a maximum."""
    transient: bool = False
    """The failure was a timeout or a lost process, so a resumed run tries again."""
    estimates: dict[str, float] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    """Usable, but worth knowing: an estimate at a bound, a variance at zero."""
    retries: tuple[str, ...] = ()
    """What happened in each attempt that did not give this result."""
    evaluations: int | None = None
    warm: Any = None
    """The fitter's own JSON-ready data, handed back when this fit is a parent."""
    model: Model = BASE
    """Set by the engine."""
    route: str = ""
    """How the maximum was found, where a fitter has several ways."""
    strata: dict[str, Stratum] = field(default_factory=dict)
    """By effect, its degrees of freedom. Without them tests are against chi-square."""
    typical: dict[str, float] = field(default_factory=dict)
    """Positive parameters of the average subject, by the names that `Effect.target` uses. One that
    jumps at a step is flagged."""
    confirmation: Confirmation | None = None
    """Set by the engine, from a `Confirmer`."""

    @classmethod
    def failed(cls, reason: str, **known: Any) -> "Fit":
        return cls(None, None, failure=reason, **known)

    @property
    def fault(self) -> str:
        """Why the fit cannot be used, whatever its fitter claims. Empty when it can."""
        if self.failure:
            return self.failure
        if self.loglik is None or not math.isfinite(self.loglik) or self.parameters is None:
            return "it has no finite likelihood or no parameter count"
        return ""

    @property
    def deviance(self) -> float:
        """-2 loglik of a usable fit."""
        assert self.loglik is not None
        return -2 * self.loglik


@dataclass(frozen=True)
class Prediction:
    """The drop in -2 loglik that adding an effect is expected to give."""

    statistic: float
    df: int
    error: float | None = None
    """The most that the real drop can exceed it by, where the fitter can vouch for that."""
