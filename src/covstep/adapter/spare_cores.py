"""Cores that a task may use beside its own, while other workers have nothing to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CORES: ContextVar[int | None] = ContextVar("cores", default=1)


def cores() -> int:
    """How many cores the present task may keep busy. Its result must not depend on that."""
    if count := _CORES.get():
        return count
    from loky import cpu_count

    return int(cpu_count())


@contextmanager
def lending(count: int | None) -> Iterator[None]:
    """Lets the block use so many cores. None is all of them."""
    token = _CORES.set(count)
    try:
        yield
    finally:
        _CORES.reset(token)
