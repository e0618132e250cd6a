"""Atomic file writes, output checks and directory locks."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from fedids_base.errors import FedidsError


@contextmanager
def atomic_write(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that durably replaces `path` on success. `private` sets mode 0600."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{token_hex(4)}.draft")
    try:
        with annotate_os_errors(path, temporary_path):
            temporary_path.touch(mode=0o600 if private else 0o666, exist_ok=False)
            yield temporary_path
            _sync_to_disk(temporary_path)
            temporary_path.replace(path)
            _sync_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def annotate_os_errors(path: Path, temporary_path: Path | None = None) -> Iterator[None]:
    """Set `path` on an OSError that names no file, as on a full disk, or `temporary_path`."""
    try:
        yield
    except OSError as error:
        if error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise


def write_atomically(path: Path, content: bytes | str, *, private: bool = False) -> None:
    with atomic_write(path, private=private) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def check_output_paths(*paths: Path, overwrite: bool) -> None:
    """Raise if any of `paths` is not writable or, without `overwrite`, already exists."""
    for path in paths:
        if path.exists() and not overwrite:
            raise FedidsError(f"{path} exists already", "choose another --out or pass --overwrite.")
        ancestor = next(parent for parent in path.absolute().parents if parent.exists())
        try:
            tempfile.TemporaryFile(dir=ancestor).close()
        except OSError as error:
            raise _create_write_error(ancestor, error) from error


@contextmanager
def lock_state_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other processes. The kernel unlocks it if this one is killed."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DirectoryLockedError(
                f"Another fedids process is using {directory}; stop it or choose another directory."
            ) from None
        for stale_path in directory.glob(".*.draft"):
            stale_path.unlink()
        yield


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other runs without a lock file, and remove it if it stays empty."""
    created = [parent for parent in (directory, *directory.parents) if not parent.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
    except OSError as error:
        raise _create_write_error(directory, error) from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DirectoryLockedError(
                f"Another fedids run is writing to {directory}", "wait or choose another --out."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # fails if the run wrote results
                for parent in created:
                    parent.rmdir()
    finally:
        os.close(descriptor)


class DirectoryLockedError(FedidsError):
    """Another process holds the lock on a directory."""


def _create_write_error(directory: Path, error: OSError) -> FedidsError:
    return FedidsError(f"Cannot write in {directory} ({error.strerror})", "choose another --out.")


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
