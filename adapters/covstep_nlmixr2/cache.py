"""Compiled models, kept between runs in the user's cache folder.

R works only in a private folder. What one call compiles there is kept as one zip file, which
appears by a rename and has checksums. So an entry is either whole or is seen not to be, and R
never gets the cache's own permissions.
"""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

MOST_ENTRIES = 100
"""Of up to 1 MB each. Those that were used longest ago go first."""


def _root() -> Path:
    return user_cache_path("covstep") / "nlmixr2"


def contents(private: Path) -> set[str]:
    """The files in R's private folder, but for the marks by which rxode2 knows it."""
    files = (path.relative_to(private) for path in private.rglob("*") if path.is_file())
    return {str(path) for path in files if path.suffix != ".md5" or len(path.parts) > 1}


def restore(key: str, private: Path) -> bool:
    """Unpacks an entry into `private`, and says whether that added anything.

    A damaged entry adds nothing.
    """
    entry = _root() / f"{key}.zip"
    present = contents(private)
    try:
        with zipfile.ZipFile(entry) as archive:
            if archive.testzip():
                return False
            # A library that R has loaded must not be written over.
            new = [name for name in archive.namelist() if name not in present]
            archive.extractall(private, new)
    except (OSError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        return False
    with suppress(OSError):
        os.utime(entry)
    return bool(new)


def store(key: str, private: Path, names: Collection[str]) -> None:
    """Keeps these files of `private` under `key`.

    A cache that cannot be written costs only time.
    """
    with suppress(OSError):
        # What is in it gets loaded as code, so it is the user's alone.
        _root().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=_root().parent) as staging:
            with zipfile.ZipFile(staged := Path(staging, "entry.zip"), "w") as archive:
                for name in names:
                    archive.write(private / name, name)
            staged.replace(_root() / f"{key}.zip")
        for old in sorted(_root().iterdir(), key=os.path.getmtime, reverse=True)[MOST_ENTRIES:]:
            if old.is_dir():
                shutil.rmtree(old)
            else:
                old.unlink()
