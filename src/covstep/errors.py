"""The errors that users see, and the wording helpers they share."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The plan, data, model or run folder cannot be used as given. Exit status 2."""


class SearchError(RuntimeError):
    """Valid input, but the search cannot go on. Exit status 1."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The items with commas between them, cut short after `most`."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that names the nearest of `known`, or lists them."""
    by_fold = {word.casefold(): word for word in known}
    if near := get_close_matches(name.casefold(), by_fold, 1, cutoff):
        return f"Did you mean {by_fold[near[0]]!r}?"
    return f"Choose from: {listing(by_fold.values(), 20)}." if by_fold else "There are none."
