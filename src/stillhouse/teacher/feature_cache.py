"""A SQLite cache of feature rows, keyed by image hash. A corrupt row fails its checksum and reads as a cache miss."""

import logging
import sqlite3
import time
import zlib
from contextlib import closing, suppress
from pathlib import Path

logger = logging.getLogger(__name__)

MAX_CACHE_FILES = 8  # there is one file for each backbone, input size and precision
MAX_IDLE_SECONDS = 90 * 86_400
TIMEOUT_SECONDS = 60
CHECKSUM_BYTES = 4
TRANSIENT_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_BUSY", "SQLITE_CANTOPEN")


class FeatureCache:
    """The cache file at `path`. Opening it marks it as recently used, and prunes the other files in its directory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_writable = True
        with suppress(OSError):  # a full disk, which write_rows reports
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            prune_caches(path.parent)

    def read_rows(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """The rows for those `keys` that are cached and intact."""
        placeholders = ",".join("?" * len(keys))
        query = f"SELECT image, row FROM features WHERE image IN ({placeholders})"
        try:
            with closing(self.open_connection()) as connection:
                records = connection.execute(query, keys).fetchall()
        except sqlite3.Error as error:
            self.handle_error(error)
            return {}
        return {key: value[CHECKSUM_BYTES:] for key, value in records if has_valid_checksum(key, value)}

    def write_rows(self, rows: dict[bytes, bytes]) -> None:
        if not rows or not self.is_writable:
            return
        records = ((key, add_checksum(key, row)) for key, row in rows.items())
        try:
            with closing(self.open_connection()) as connection, connection:
                connection.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", records)
        except sqlite3.Error as error:
            self.handle_error(error)

    def open_connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, timeout=TIMEOUT_SECONDS)
        connection.execute("PRAGMA synchronous = OFF")  # the checksums detect writes torn by a power failure
        connection.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, row BLOB)")
        return connection

    def handle_error(self, error: sqlite3.Error) -> None:
        """Delete a corrupt file. Keep one that is full or locked, and stop writing to it."""
        if not getattr(error, "sqlite_errorname", "").startswith(TRANSIENT_ERRORS):
            self.path.unlink(missing_ok=True)
        elif self.is_writable:
            self.is_writable = False
            logger.warning(f"cannot write to the feature cache in {self.path.parent}: {error}.")


def add_checksum(key: bytes, row: bytes) -> bytes:
    return zlib.crc32(key + row).to_bytes(CHECKSUM_BYTES) + row


def has_valid_checksum(key: bytes, value: object) -> bool:
    return isinstance(value, bytes) and value == add_checksum(key, value[CHECKSUM_BYTES:])


def prune_caches(directory: Path) -> None:
    """Delete the least recently used files beyond MAX_CACHE_FILES, and any idle for more than MAX_IDLE_SECONDS."""
    last_used = {path: path.stat().st_mtime for path in directory.glob("*.db")}
    newest_first = sorted(last_used, key=last_used.__getitem__, reverse=True)
    for rank, path in enumerate(newest_first):
        if rank >= MAX_CACHE_FILES or time.time() - last_used[path] > MAX_IDLE_SECONDS:
            path.unlink(missing_ok=True)
