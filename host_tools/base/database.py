"""Opens the SQLite files that several commands share."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sdk.errors import EdgeError

_BUSY_SECONDS = 30


@contextmanager
def open_database(
    path: Path, schema: str, newest: int, *, if_damaged: str, wal: bool = False
) -> Iterator[sqlite3.Connection]:
    """Open a database of a format up to `newest`, and give a new one its `schema`.

    With `wal` (a write-ahead log), writes block no reader, but a power cut may lose the last ones.
    An SQLite error within the block becomes an `EdgeError` with advice.
    """
    try:
        database = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
        with closing(database):
            [(found,)] = database.execute("PRAGMA user_version")
            if found > newest:
                raise EdgeError(
                    f"{path} has format {found}, and this edgeship reads up to {newest}. "
                    "Upgrade edgeship."
                )
            if found < newest:
                if wal:
                    database.execute("PRAGMA journal_mode = WAL")
                version = f"PRAGMA user_version = {newest};"
                database.executescript(f"BEGIN IMMEDIATE; {schema} {version} COMMIT;")
            if wal:
                database.execute("PRAGMA synchronous = NORMAL")
            yield database
    except sqlite3.DatabaseError as cause:
        raise EdgeError(f"Cannot use {path}: {cause}. {_advice(cause) or if_damaged}") from cause


def _advice(error: sqlite3.DatabaseError) -> str | None:
    """Return advice for an error that does not mean a damaged database, or else None."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_BUSY:
        return "Try again when the other command has ended."
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        return "Its disk may be full. Free some of the disk, and check that it can be written."
    if code == sqlite3.SQLITE_READONLY:
        return "Check its permissions, and its folder's."
    return None
