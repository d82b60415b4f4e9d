"""NONMEM's control streams and PsN's configurations: reading, translating and writing them.

Nothing here needs R. Start at `run.py`, and then `translation.py`.
"""

from pathlib import Path


def is_stream(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (".mod", ".ctl")
