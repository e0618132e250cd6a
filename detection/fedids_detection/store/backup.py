"""A consistent copy of a state directory, taken while its process runs."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from fedids_base.errors import FedidsError

_MAX_PASSES = 100
_TRANSIENT_SUFFIXES = ".lock", ".draft", ".sqlite-wal", ".sqlite-shm", ".sqlite-journal"
_STATE_FILE_NAMES = "sensor.sqlite", "identity.json", "authority.json"


def back_up_state(state: Path, destination: Path) -> None:
    """Create the private directory `destination`, complete or not at all, as a copy of `state`."""
    if not any((state / name).exists() for name in _STATE_FILE_NAMES):
        raise FedidsError(
            f"--state {state} is not the state directory of a sensor, site or server."
        )
    if destination.exists() or destination.resolve().is_relative_to(state.resolve()):
        raise FedidsError(
            f"Cannot back up to {destination}", "name a new directory outside --state."
        )
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".draft", ".", destination.parent) as temporary_directory:
        (copy := Path(temporary_directory, "state")).mkdir(0o700)
        for path in state.rglob("*.sqlite"):
            _copy_database(path, copy / path.relative_to(state))
        _copy_files(state, copy)
        os.sync()
        copy.rename(destination)


def _copy_database(source: Path, target: Path) -> None:
    """Use SQLite's backup API, because recent commits may be only in the write-ahead log."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch(0o600)
    try:
        with (
            closing(sqlite3.connect(source, timeout=60)) as db,
            closing(sqlite3.connect(target)) as copy,
        ):
            db.backup(copy)
            if (result := copy.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(result)
    except sqlite3.Error as error:
        raise FedidsError(f"Cannot back up {source} ({error}).") from error


def _copy_files(state: Path, copy: Path) -> None:
    """Copy changed files until a pass finds none, so that all copies are from one moment."""
    copied: dict[Path, object] = {}
    for _ in range(_MAX_PASSES):
        with suppress(FileNotFoundError):  # the file was deleted during this pass
            versions = {
                path.relative_to(state): (status.st_ino, status.st_mtime_ns, status.st_size)
                for path in state.rglob("*")
                if path.is_file() and not path.name.endswith((".sqlite", *_TRANSIENT_SUFFIXES))
                for status in [path.stat()]
            }
            if versions == copied:
                return
            for name in copied.keys() - versions:
                (copy / name).unlink()
                del copied[name]
            for name, version in versions.items() - copied.items():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(state / name, copy / name)
                copied[name] = version
    raise FedidsError(f"The files in {state} keep changing", "try again when the run has finished.")
