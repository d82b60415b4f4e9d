"""Cores that a task may use beside its own, while other workers have nothing to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CORES: ContextVar[int] = ContextVar("cores", default=1)


def cores() -> int:
    """How many cores the present task may keep busy. Its result must not depend on that."""
    return _CORES.get()


@contextmanager
def lending(count: int) -> Iterator[None]:
    token = _CORES.set(count)
    try:
        yield
    finally:
        _CORES.reset(token)
