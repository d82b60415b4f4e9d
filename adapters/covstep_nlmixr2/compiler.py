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
    """One model's calls. It outlives any one R."""

    session: Session
    shape: Mapping[str, Any]
    """The source, the slots, each eta's number of copies, and the probes."""
    code: Sequence[object]
    """What decides the compiled models: unlike the source, it has no initial values."""
    _done: dict[str, int] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.session, self.shape, self.code)

    def call_on_shape(self, function: str, **arguments: Any) -> Any:
        """Such a function compiles in its first call to each R."""
        session = self.session
        arguments |= {"key": digest(self.shape), "shape": self.shape}
        if session.pid and self._done.get(function) == session.starts:
            return session.call(function, **arguments)
        found = self.call(function, None, **arguments)
        self._done[function] = session.starts
        return found

    def call(self, function: str, variant: object, **arguments: Any) -> Any:
        """`variant` is whatever else decides what the function compiles."""
        with self.session.limit(COMPILE_SECONDS):
            where = self.session.call("where")
            key = digest(self.code, where["r"], function, variant)
            private = Path(where["compiled"])
            before = cache.contents(private)
            if cache.restore(key, private):
                try:
                    return self._stored(key, private, function, arguments, before)
                except (RError, RLost):
                    # Its libraries may no longer load. A new R without them shows who is to blame.
                    self.session.restart()
                    private = Path(self.session.call("where")["compiled"])
                    before = cache.contents(private)
            return self._stored(key, private, function, arguments, before)

    def _stored(
        self, key: str, private: Path, function: str, arguments: Mapping[str, Any], before: set[str]
    ) -> Any:
        restored = cache.contents(private)
        found = self.session.call(function, **arguments)
        if (now := cache.contents(private)) != restored:
            cache.store(key, private, now - before)
        return found
