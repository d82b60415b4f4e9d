"""The journal: every finished piece of work, committed to SQLite as JSON."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import to_json

from covstep.errors import InputError, SearchError

T = TypeVar("T")
FORMAT = 1
_OF_KIND = "SELECT key, value FROM entries WHERE kind = ?"
_APPLICATION_ID = int.from_bytes(b"cvst")


class Journal:
    """Values by kind and key. While it is open, no other run can use its folder.

    The lock is SQLite's own, which the system releases when a process dies.
    """

    def __init__(self, path: Path, durable: bool = True) -> None:
        self.path = path
        with self._translated():
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            with self._translated():
                self._claim(durable)
        except BaseException:
            self._db.close()
            raise

    def _claim(self, durable: bool) -> None:
        """Takes the lock, and creates or checks the database."""
        run = self._db.execute
        # With an exclusive lock the write-ahead log needs no shared memory, so it works on NFS.
        run("PRAGMA locking_mode = EXCLUSIVE")
        run("BEGIN EXCLUSIVE")
        if not run("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            run(f"PRAGMA application_id = {_APPLICATION_ID}")
            run(f"PRAGMA user_version = {FORMAT}")
            run("CREATE TABLE entries (kind TEXT, key TEXT, value TEXT, PRIMARY KEY (kind, key))")
        run("COMMIT")
        if run("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it belongs to another program")
        if (found := run("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise InputError(f"{self.path} has format {found}, from a newer covstep. Upgrade.")
        run("PRAGMA journal_mode = WAL")
        # Either setting survives a killed process. Only slow fits are worth a flush to disk each.
        run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Turns SQLite's errors into ones that tell the user what to do."""
        try:
            yield
        except sqlite3.OperationalError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
            if code == sqlite3.SQLITE_BUSY:
                raise InputError(
                    f"{self.path.parent} is in use by another run. Wait for it to end, or choose "
                    "another --out."
                ) from None
            if code == sqlite3.SQLITE_ERROR:
                raise self._unreadable(error) from None
            raise SearchError(
                f"Cannot write {self.path}: {error}. The fits stored so far are safe. "
                "Check the disk's space and permissions, and run the same command again."
            ) from None
        except sqlite3.DatabaseError as error:
            raise self._unreadable(error) from None

    def get(self, kind: str, key: str, load: Callable[[Any], T]) -> T | None:
        with self._translated():
            query = "SELECT value FROM entries WHERE kind = ? AND key = ?"
            row = self._db.execute(query, (kind, key)).fetchone()
        return self._decoded(row[0], load) if row else None

    def all(self, kind: str, load: Callable[[Any], T]) -> dict[str, T]:
        with self._translated():
            rows = self._db.execute(_OF_KIND, (kind,)).fetchall()
        return {key: self._decoded(value, load) for key, value in rows}

    def _decoded(self, text: str, load: Callable[[Any], T]) -> T:
        try:
            return load(json.loads(text))
        except (ValueError, TypeError, LookupError):
            raise self._unreadable("one of its entries is damaged") from None

    def _unreadable(self, cause: object) -> InputError:
        return InputError(
            f"{self.path} is not a readable covstep journal: {cause}. Choose another --out."
        )

    def put(
        self,
        kind: str,
        values: Mapping[str, Any],
        replace_all: bool = False,
        **more: Mapping[str, Any],
    ) -> None:
        """Commit these values, and those of `more` kinds, all or none."""
        kinds = {kind: values, **more}.items()
        rows = [(k, key, to_json(value).decode()) for k, own in kinds for key, value in own.items()]
        with self._translated(), self._db:
            self._db.execute("BEGIN")
            if replace_all:
                self._db.execute("DELETE FROM entries WHERE kind = ?", (kind,))
            self._db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        self._db.close()


def peek(path: Path, kind: str) -> dict[str, Any]:
    """The entries of one kind, with no lock and no write. Empty if they cannot be read."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as db:
            return {key: json.loads(value) for key, value in db.execute(_OF_KIND, (kind,))}
    except (sqlite3.Error, ValueError):
        return {}
