"""Recovery of a position in a log after the log has been renamed, copied or compressed."""

import glob
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fedids_flows.decoding import count_byte, open_compressed

HEAD_BYTES = 8192
_TAIL_BYTES = 256
_DATE_GLOB = "????-??-??"


@dataclass
class LogPosition:
    """A position in a log. It identifies the log by content, which rotation preserves."""

    offset: int = 0
    line: int = 1
    head: bytes = b""  # the first bytes read
    tail: bytes = b""  # the last bytes read
    header: bytes = b""  # the lines that recreate the parser
    modified: float = 0

    def seek_in(self, file: IO[bytes]) -> bool:
        """Return whether `file` contains this position, and if so seek to it."""
        file.seek(0)
        if file.read(len(self.head)) != self.head:
            return False
        file.seek(self.offset - len(self.tail))
        return file.read(len(self.tail)) == self.tail

    def advance(self, content: bytes) -> None:
        self.offset += len(content)
        self.line += count_byte(content, "\n")
        self.head += content[: HEAD_BYTES - len(self.head)]
        self.tail = (self.tail + content[-_TAIL_BYTES:])[-_TAIL_BYTES:]


def find_log_copies(log_path: Path, since: float) -> list[Path]:
    """Find the possible copies of `log_path` that were modified from `since` on, oldest first."""
    mtimes = {}
    for directory in _find_archive_directories(log_path) if since else ():
        for path in directory.glob(f"{glob.escape(log_path.stem)}*"):
            with suppress(OSError):
                if path.is_file() and (modified := path.stat().st_mtime) >= since:
                    mtimes[path] = modified
    # Each Zeek logger has its own spool directory, but they share the archive.
    logger = re.fullmatch(r"logger-\d+", log_path.resolve().parent.name)
    other_loggers = re.compile(rf"(?!{logger[0]}(\D|$))logger-\d" if logger else "(?!)")
    paths = (path for path in mtimes if not other_loggers.search(path.name))
    return sorted(paths, key=lambda path: (mtimes[path], path))


def find_log_archives(log_path: Path, after: float) -> list[Path]:
    """Find the copies modified `after` a time that have a rotated name, such as conn.log.1."""
    name, stem = re.escape(log_path.name), re.escape(log_path.stem)
    rotated = re.compile(rf"{name}[.-]\d|{stem}([.-]|__)\d+[:_T-]\d")
    copies = find_log_copies(log_path, after and after + 1e-6)
    return [path for path in copies if rotated.match(path.name)]


def open_log(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        archive: IO[bytes] | None = open_compressed(file.peek(), path)
    # Unbuffered, or previously buffered bytes could hide a truncation.
    return archive or path.open("rb", 0)


def _find_archive_directories(log_path: Path) -> set[Path]:
    """Return the directories in which Zeek may archive `log_path`.

    zeekctl's logs/current is spool/zeek, and is archived to logs/DATE. Under systemd,
    spool/zeek/logger-1 passes through spool/zeek/log-queue to logs/zeek/DATE.
    """
    parent = log_path.absolute().parent
    directories, real_parent = {parent, *parent.parent.glob(_DATE_GLOB)}, parent.resolve()
    for spool in (path for path in real_parent.parents[:2] if path.name == "spool"):
        logs = spool.with_name("logs")
        directories.add(real_parent.with_name("log-queue"))
        directories.update(logs.glob(_DATE_GLOB), logs.glob(f"zeek/{_DATE_GLOB}"))
    return {directory.resolve() for directory in directories}
