"""Calls to R that may compile a model, with the cache kept in step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covstep.adapter import digest
from covstep_nlmixr2 import cache
from covstep_shared.r.session import RError, RLost, Session

COMPILE_SECONDS = 3600.0


@dataclass
class Compiler:
    """Makes one model's calls to R, and keeps what they compile. It outlives any one R."""

    session: Session
    shape: Mapping[str, Any]
    """The model as R builds it: its source, its slots, each eta's number of copies, and the probes.
    """
    code: Sequence[object]
    """What decides the compiled models: unlike the source, it has no initial values."""
    optimises: bool = True
    """Whether the compiled code will run for long enough to repay the C compiler's optimising."""
    _done: dict[str, int] = field(default_factory=dict)
    """By function, which start of R it has been compiled in."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.session, self.shape, self.code, self.optimises)

    def call_on_shape(self, function: str, **arguments: Any) -> Any:
        """Calls an R function of `shape`, which compiles only in its first call to each R."""
        session = self.session
        arguments |= {"key": digest(self.shape), "shape": self.shape}
        if session.pid and self._done.get(function) == session.starts:
            return session.call(function, **arguments)
        result = self.call(function, None, **arguments)
        self._done[function] = session.starts
        return result

    def call(self, function: str, variant: object, **arguments: Any) -> Any:
        """Calls an R function, with what it compiled in an earlier run put back first.

        `variant` is whatever else than `code` decides what the function compiles.
        """
        with self.session.limit(COMPILE_SECONDS):
            where = self.session.call("where")
            key = digest(self.code, where["r"], function, variant, self.optimises)
            private = Path(where["compiled"])
            before = cache.contents(private)
            if cache.restore(key, private):
                try:
                    return self._call_and_store(key, private, function, arguments, before)
                except (RError, RLost):
                    # Its libraries may no longer load. A new R without them shows who is to blame.
                    self.session.restart()
                    private = Path(self.session.call("where")["compiled"])
                    before = cache.contents(private)
            return self._call_and_store(key, private, function, arguments, before)

    def _call_and_store(
        self, key: str, private: Path, function: str, arguments: Mapping[str, Any], before: set[str]
    ) -> Any:
        restored = cache.contents(private)
        self.session.call("set_optimising", optimises=self.optimises)
        result = self.session.call(function, **arguments)
        if (now := cache.contents(private)) != restored:
            cache.store(key, private, now - before)
        return result
