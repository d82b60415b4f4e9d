"""Compiled models, kept between runs in the user's cache folder.

R works only in a private folder. Entries are copied in and out of it, and each appears under its
name by one rename. So two runs at once, or a kill, can leave no entry half written.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

MOST_ENTRIES = 300
"""Of about 400 kB each. The models that were used longest ago go first."""


def _root() -> Path:
    return user_cache_path("covstep") / "nlmixr2"


def _copy_new(source: Path, target: Path) -> None:
    # Libraries go before the files that refer to them.
    for entry in sorted(source.iterdir(), key=Path.is_file):
        if entry.name[0] == "." or entry.suffix == ".md5" or (target / entry.name).exists():
            continue
        with suppress(OSError), tempfile.TemporaryDirectory(prefix=".", dir=target) as staging:
            copy = shutil.copytree if entry.is_dir() else shutil.copy2
            Path(copy(entry, Path(staging, entry.name))).rename(target / entry.name)


def restore(key: str, private: Path) -> None:
    with suppress(OSError):
        os.utime(_root() / key)
        _copy_new(_root() / key, private)


def store(key: str, private: Path) -> None:
    """A cache that cannot be written costs only time."""
    with suppress(OSError):
        # What is in it gets loaded as code, so it is the user's alone.
        _root().mkdir(mode=0o700, parents=True, exist_ok=True)
        (_root() / key).mkdir(exist_ok=True)
        _copy_new(private, _root() / key)
        entries = 0
        for folder in sorted(_root().iterdir(), key=os.path.getmtime, reverse=True):
            if (entries := entries + 1 + len(list(folder.iterdir()))) > MOST_ENTRIES:
                discard(folder.name)


def discard(key: str) -> None:
    with suppress(OSError), tempfile.TemporaryDirectory(prefix=".", dir=_root().parent) as bin_:
        (_root() / key).rename(Path(bin_, key))
