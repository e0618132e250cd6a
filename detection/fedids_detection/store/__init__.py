"""The sensor's SQLite database. Other processes read it and record verdicts while a sensor runs."""

import ipaddress
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from fedids_base.errors import FedidsError
from fedids_base.files import atomic_write
from fedids_common.storage.versions import check_format_version
from fedids_detection.store import state_schema
from fedids_detection.store.case_schema import CASE_TABLES, FLEET_TABLES

STORE_FILE_NAME = "sensor.sqlite"
FLEET_FILE_NAME = "fleet.sqlite"  # A server's replica of its sites' cases, in the same tables.
FORMAT_VERSION = 2
_BUSY_TIMEOUT_SECONDS = 60


class StoreWriteError(FedidsError):
    """A transaction was rolled back, and can be retried."""


class SensorStore:
    """One connection to the database in `directory`, or to an in-memory database for None."""

    def __init__(self, directory: Path | None, *, create_fleet: bool = False) -> None:
        self.path = directory and (find_store_path(directory) or directory / STORE_FILE_NAME)
        if directory and create_fleet:
            self.path = directory / FLEET_FILE_NAME
        self.is_fleet = bool(self.path and self.path.name == FLEET_FILE_NAME)
        with self._translate_errors():
            if self.path and not self.path.exists():
                _create_file(self.path)
            self._db = sqlite3.connect(
                self.path or ":memory:",
                timeout=_BUSY_TIMEOUT_SECONDS,
                autocommit=True,
                check_same_thread=False,
            )
            try:
                self._initialize()
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @classmethod
    def open_existing(cls, directory: Path) -> Self:
        if not find_store_path(directory):
            raise FedidsError(
                f"No sensor has stored cases in {directory}; give the --state of `fedids detect`, "
                "of a client with --watch, or of a server."
            )
        return cls(directory)

    def query(self, sql: str, values: Any = ()) -> list[sqlite3.Row]:
        with self._translate_errors():
            return self._db.execute(sql, values).fetchall()

    def query_column(self, sql: str, values: Any = ()) -> list[Any]:
        return [row[0] for row in self.query(sql, values)]

    def query_value(self, sql: str, values: Any = ()) -> Any:
        """Return the first value that `sql` selects, or None if it selects no row."""
        return next(iter(self.query_column(sql, values)), None)

    def query_dict(self, sql: str, values: Any = ()) -> dict[Any, Any]:
        return dict(map(tuple, self.query(sql, values)))

    def get_metadata(self, key: str) -> Any:
        return self.query_value("SELECT value FROM metadata WHERE key = ?", (key,))

    def set_metadata(self, key: str, value: object) -> None:
        self.query("REPLACE INTO metadata VALUES (?, ?)", (key, value))

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Hold the write lock, and commit unless the block raises an exception."""
        with self._translate_errors():
            self._db.execute("BEGIN IMMEDIATE")
            try:
                yield self._db
                self._db.execute("COMMIT")
            finally:
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Make all queries in the block see one state of the database, without blocking writers."""
        self.query("SAVEPOINT snapshot")
        try:
            yield
        finally:
            if self._db.in_transaction:
                self.query("RELEASE snapshot")

    def truncate_log(self) -> None:
        """Remove deleted rows from the write-ahead log too, unless a reader still needs them."""
        self.query("PRAGMA busy_timeout = 1000")
        self.query("PRAGMA wal_checkpoint(TRUNCATE)")
        self.query(f"PRAGMA busy_timeout = {1000 * _BUSY_TIMEOUT_SECONDS}")

    def close(self) -> None:
        self._db.close()

    def _initialize(self) -> None:
        self._db.row_factory = sqlite3.Row
        self._db.create_function("matches_search", -1, _match_search_text, deterministic=True)
        self._db.execute("PRAGMA secure_delete = ON")  # Expired names must leave the file too.
        if not self.path:
            _create_tables(self._db)
        if not (version := self.query_value("PRAGMA user_version")):
            raise FedidsError(
                f"{self.path} is empty, so its cases and history are lost; restore it from a "
                "backup, or delete it to start without them."
            )
        check_format_version(self.path, version, FORMAT_VERSION)
        if version < FORMAT_VERSION:
            self._migrate()
        self._db.execute("PRAGMA journal_mode = WAL")  # Readers never block the writer.
        self._db.execute("PRAGMA journal_size_limit = 16000000")

    def _migrate(self) -> None:
        from fedids_detection.store.case_migration import migrate_cases
        from fedids_detection.store.state_migration import migrate_state

        try:  # SQLite leaves WAL mode only if no other connection is open.
            self._db.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:
            raise FedidsError(
                f"Cannot migrate {self.path} to format {FORMAT_VERSION} ({error}); stop any "
                "older fedids process that uses it, and try again."
            ) from error
        with self.transaction() as db:
            if self.query_value("PRAGMA user_version") < FORMAT_VERSION:
                db.execute("ALTER TABLE memory RENAME TO metadata")
                migrate_state(db)
                migrate_cases(db)
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise StoreWriteError(
                f"Cannot write {self.path} ({error}); check that its disk has free space."
            ) from error
        except sqlite3.DatabaseError as error:
            raise FedidsError(
                f"{self.path} is damaged ({error}); restore it from a backup."
            ) from error


def find_store_path(directory: Path) -> Path | None:
    """Return the sensor's or the server's database in `directory`, if there is one."""
    paths = directory / STORE_FILE_NAME, directory / FLEET_FILE_NAME
    return next(filter(Path.exists, paths), None)


def _create_file(path: Path) -> None:
    """Create the database atomically, so that an empty file always indicates data loss."""
    for suffix in ("-wal", "-shm"):  # SQLite would apply a deleted database's log to the new one.
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    with (
        atomic_write(path, private=True) as temporary_path,
        closing(sqlite3.connect(temporary_path, autocommit=True)) as db,
    ):
        db.execute("PRAGMA synchronous = OFF")  # `atomic_write` syncs the finished file.
        _create_tables(db)
        if path.name == FLEET_FILE_NAME:
            db.executescript(FLEET_TABLES)
        db.execute("PRAGMA journal_mode = WAL")


def _create_tables(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE metadata (key TEXT PRIMARY KEY, value NOT NULL)")
    state_schema.create_tables(db)
    db.executescript(CASE_TABLES)
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


@lru_cache(maxsize=64)
def parse_address(text: str) -> str | None:
    """Return the canonical form of `text` if it is a complete IP address."""
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        return None


@lru_cache(maxsize=64)
def _compile_search_pattern(text: str) -> re.Pattern[str]:
    spellings = [text := text.casefold()]
    if re.fullmatch(r"[0-9a-f]{2}(-?[0-9a-f]{2})+|([0-9a-f]{4}\.){2}[0-9a-f]{4}", text):
        spellings.append(":".join(re.findall(r"[0-9a-f]{2}", text)))  # All or part of a MAC.
    return re.compile("|".join(map(re.escape, spellings)))


def _match_search_text(text: str, *values: str | None) -> bool:
    """Match a complete IP address exactly, and any other `text` as a caseless substring."""
    if address := parse_address(text):
        return address in values
    return bool(_compile_search_pattern(text).search("\n".join(filter(None, values)).casefold()))
