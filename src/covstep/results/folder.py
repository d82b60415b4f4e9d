"""The run folder: whose it is, and writing into it without ever harming a file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from covstep.data.digest import digest
from covstep.errors import InputError, SearchError, listing
from covstep.running.codecs import load_fit
from covstep.running.journal import Journal

JOURNAL = "journal.sqlite"
RESULT = "result.json"


class Folder:
    """A run folder, held open and locked through its journal."""

    def __init__(self, path: Path, will_write: Iterable[str], durable: bool = True) -> None:
        """Opens the folder, and refuses it if a file that we `will_write` is someone else's."""
        self.path = path
        names = list(will_write)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot use {path} as the run folder: {error.strerror}.") from None
        if not (path / JOURNAL).exists():
            self._refuse_foreign(names, {})
        self.journal = Journal(path / JOURNAL, durable)
        try:
            self._refuse_foreign(names, self._written())
        except BaseException:
            self.journal.close()
            raise

    def close(self) -> None:
        self.journal.close()

    def _is_ours(self, name: str, written: Mapping[str, dict[str, str]]) -> bool:
        """Whether the file is there just as covstep wrote it."""
        path = self.path / name
        return name in written and path.is_file() and digest(path.read_bytes()) in written[name]

    def _refuse_foreign(self, names: Iterable[str], written: Mapping[str, dict[str, str]]) -> None:
        present = (name for name in names if os.path.lexists(self.path / name))
        if foreign := [name for name in present if not self._is_ours(name, written)]:
            raise InputError(
                f"{self.path} holds {listing(foreign)}, which covstep did not write or which was "
                "edited since, and would be overwritten. Move it away, or choose another --out."
            )

    def claim(self, identity: Mapping[str, str]) -> None:
        """Refuse to mix this study with an earlier one in the same folder."""
        earlier = self.journal.all("identity", str)
        changed = [name for name, value in identity.items() if earlier.get(name, value) != value]
        if changed and self._holds_work():
            if "backend" in changed:
                changed = ["backend"]
            elif "set of records" in changed:
                changed = [name for name in changed if not name.startswith("column ")]
            raise InputError(
                f"{self.path} holds an earlier run, and since then these changed: "
                f"{listing(changed)}. Its fits do not apply, and it is left as it is. "
                "Choose another --out."
            )
        if changed:
            for kind in ("fit", "effect", "prediction"):
                self.journal.put(kind, {}, replace_all=True)
        self.journal.put("identity", identity, replace_all=bool(changed))

    def _holds_work(self) -> bool:
        fits = self.journal.all("fit", load_fit).values()
        return bool(self._written()) or any(not fit.failure for fit in fits)

    def _written(self) -> dict[str, dict[str, str]]:
        """For each name, the digests that we wrote and the plan that each describes."""
        return self.journal.all("file", dict)

    def refuse_inputs(self, inputs: Iterable[Path]) -> None:
        """Refuses a plan that reads one of this folder's own outputs."""
        ours = {os.path.realpath(self.path / name) for name in self._written()}
        for path in (path for path in inputs if os.path.realpath(path) in ours):
            raise InputError(
                f"This plan reads {path}, which a run in {self.path} would replace. "
                "Choose another --out."
            )

    def kept(self, plan: str, names: Iterable[str]) -> dict[str, bytes]:
        """Those of the files that are there as we wrote them for this plan."""
        written = self._written()
        ours = (name for name in names if self._is_ours(name, written))
        return {n: (self.path / n).read_bytes() for n in ours if set(written[n].values()) == {plan}}

    def publish(self, files: Mapping[str, bytes], plan: str, obsolete: Iterable[str] = ()) -> None:
        """Write each file whole. Remove our own that are `obsolete` or describe another `plan`."""
        written = self._written()
        self._refuse_foreign(files, written)
        fresh = {name: {digest(content): plan} for name, content in files.items()}
        self.journal.put("file", {name: written.get(name, {}) | fresh[name] for name in files})
        stale = [n for n, plans in written.items() if n not in files and plan not in plans.values()]
        stale += obsolete
        staged = {name: self.path / f".{name}.covstep-partial" for name in files}
        try:
            for name, path in staged.items():
                with path.open("wb") as file:
                    file.write(files[name])
                    file.flush()
                    os.fsync(file.fileno())
            # result.json vouches for the rest, so it is the first to go and the last to come.
            for name in [*(n for n in files if n == RESULT), *stale]:
                if self._is_ours(name, written):
                    (self.path / name).unlink()
            for name in sorted(files, key=lambda name: name == RESULT):
                staged[name].replace(self.path / name)
        except OSError as error:
            raise SearchError(
                f"Cannot write {name} in {self.path}: {error.strerror}. Every fit is safe in the "
                "journal. Make room, and run the same command again."
            ) from None
        finally:
            for path in staged.values():
                path.unlink(missing_ok=True)
        kept = {name: plans for name, plans in written.items() if name not in stale}
        self.journal.put("file", kept | fresh, replace_all=True)
