"""Signs of life from inside a long fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LISTENER: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def progress(text: str) -> None:
    """Say how a fit is getting on. It reaches the observers if they are in this process."""
    if listener := _LISTENER.get():
        listener(text)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Sends `progress` to `listener` while the block runs."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)
